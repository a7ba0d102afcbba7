import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from perf.dora import fuse, reuse_norms, unfuse, what_ran
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F16,
    F32,
    Operations,
    assert_within_twice_pefts_error,
    counted,
    float64_outputs,
    gradients,
    layer_of,
    llama,
    outputs,
    perturb,
    precision_id,
    yardstick,
)

bnb = pytest.importorskip("bitsandbytes")


def nf4(dtype=F32, compute=F32, device="cpu", nested=False, width=96, **config):
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(128, width, compute_dtype=compute, quant_type="nf4", compress_statistics=nested)
    layer.weight.data, layer.bias.data = layer.weight.data.to(dtype), layer.bias.data.to(compute)
    base = nn.Sequential(layer).to(device)
    base.is_loaded_in_4bit = True
    return perturb(get_peft_model(base, LoraConfig(r=8, target_modules=["0"], **{"use_dora": True} | config)))


def dequantised(model):
    weight = layer_of(model).base_layer.weight
    return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dropout", "nested", "formula"), [(0.0, False, "peft"), (0.1, True, "peft"), (0.1, False, "adapter")]
)
@pytest.mark.parametrize(  # (input, compute, autocast)
    "precision",
    [
        (F32, F32, None),
        (BF16, BF16, None),
        (BF16, BF16, BF16),
        (F32, BF16, BF16),
        (BF16, F32, BF16),
        (F16, F32, None),  # how transformers 4 loads a 4-bit model by default
    ],
    ids=precision_id,
)
def test_nf4_has_at_most_twice_pefts_error(precision, dropout, nested, formula, device):
    dtype, compute, autocast = precision
    model = nf4(compute, compute, device, nested, lora_dropout=dropout)
    x, dy = torch.randn(3, 29, 128).to(device, dtype), torch.randn(3, 29, 96).to(device, compute)
    stock, pefts_exact = yardstick(model, x, dy, formula, autocast, weight=dequantised(model))
    if device == "cuda" and autocast:  # the dtype of PEFT's LoRA, as the test of that below says
        stock["y"] = stock["y"].to(dtype)
    assert fuse(model, dropout=formula).fused
    fused = outputs(model, x, dy, autocast)
    assert layer_of(model).last_backend != "peft"
    exact = float64_outputs(model, x, dy, formula, weight=dequantised(model))
    assert_within_twice_pefts_error(fused, stock, exact, pefts_exact)


@pytest.mark.parametrize("formula", ["peft", "adapter"])
def test_autocast_overrides_the_default_fp32_compute_dtype(formula):
    model = nf4(BF16, F32, lora_dropout=0.1)
    fuse(model, backend="torch", dropout=formula)
    with Operations() as seen:
        outputs(model, torch.randn(9, 128).to(BF16), torch.randn(9, 96), BF16)
    assert seen.product_dtypes == {BF16}


@pytest.mark.parametrize("formula", ["peft", "adapter"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_nf4_is_dequantised_no_more_often_than_under_lora(formula, reentrant):
    def count(model):
        with Operations() as seen:
            model.zero_grad()
            x = torch.randn(9, 128, requires_grad=True)
            (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=False)).sum().backward()
        # bitsandbytes' product dequantises inside, unless it has a kernel for so few tokens.
        return sum("4bit" in name for name in seen.names)

    model = nf4(lora_dropout=0.1)
    fuse(model, dropout=formula)
    assert 2 <= count(model) <= count(nf4(lora_dropout=0.1, use_dora=False))


@pytest.mark.parametrize("sequences", [*range(1, 9), 256])
@pytest.mark.parametrize("width", [96, 128], ids=["oblong", "square"])
@torch.no_grad()
def test_decoding_goes_through_bitsandbytes_own_product(width, sequences, monkeypatch):
    from perf.dora.layers import four_bit

    model, x = nf4(width=width), torch.randn(sequences, 1, 128)
    expected = model(x)  # in training mode, where a CPU does not repack the weight
    fuse(model.eval())
    with reuse_norms(model):
        model(x)
        products = counted(monkeypatch, four_bit, "matmul_4bit")
        monkeypatch.setattr(four_bit, "functional", None)
        torch.testing.assert_close(model(x), expected)
    assert len(products) == 1


@pytest.mark.parametrize("given", [BF16, F32])
def test_under_cudas_autocast_nf4_returns_the_dtype_that_pefts_lora_returns(given):
    model, lora, x = nf4(BF16, BF16), nf4(BF16, BF16, use_dora=False), torch.randn(4, 128).to(given)
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.autocast("cpu", BF16):
            assert (model(x).dtype, lora(x).dtype) == (F32, given)
            fuse(model), fuse(lora)
            assert model(x).dtype == lora(x).dtype == given
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_dequantised_weight_waits_for_the_backward_pass(compiled):
    model, saved = nf4(), []
    fuse(model)
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    forward(x := torch.randn(2, 128, requires_grad=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        forward(x)
    assert max(saved) <= 128 * 96 // 2
    if not compiled:  # which saves only activations through autograd
        held = [t for t in tree_leaves(forward(x).grad_fn.memo.unit) if isinstance(t, torch.Tensor)]
        assert max(each.nbytes for each in held) == 128 * 96 // 2


@pytest.mark.skipif(not hasattr(bnb.functional, "_convert_weight_packed_for_cpu"), reason="it never repacks")
def test_nf4_stays_right_after_inference_has_repacked_it():
    model, x = nf4(BF16, BF16), torch.randn(4, 128).to(BF16)
    fuse(model)
    expected, weight = model(x), layer_of(model).base_layer.weight
    # What bitsandbytes does by itself on a CPU with native bf16. It rounds the block scales to bf16.
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    torch.testing.assert_close(
        model(x), expected, rtol=0, atol=2 * torch.finfo(BF16).eps * expected.abs().max().item()
    )


def test_nf4_copies_unfuses_and_compiles():
    model, x, dy = nf4(), torch.randn(4, 128), torch.randn(4, 96)
    stock_class, expected = type(layer_of(model)), outputs(model, x, dy)
    fuse(model)
    torch.testing.assert_close(outputs(copy.deepcopy(model), x, dy), expected)
    torch.testing.assert_close(
        outputs(torch.compile(model, fullgraph=True, backend="aot_eager"), x, dy), expected
    )
    unfuse(model)
    assert type(layer_of(model)) is stock_class


def loaded_by_transformers(folder, adapter=None, **quantisation):
    llama().save_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(**quantisation), device_map="cpu", dtype=F32
    )
    config = LoraConfig(**{"use_dora": True, "target_modules": "all-linear"} | (adapter or {}))
    return perturb(get_peft_model(base, config))


@pytest.mark.parametrize(
    "adapter", [{}, {"lora_dropout": 0.1}, {"lora_dropout": 0.1, "use_dora": False}], ids=str
)
def test_an_nf4_transformer_trains_as_with_stock_peft(adapter, tmp_path):
    model = loaded_by_transformers(tmp_path, adapter, load_in_4bit=True, bnb_4bit_quant_type="nf4").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(64, (2, 5))
    expected = gradients(model, tokens)
    fuse(model)
    with reuse_norms(model):
        for _ in range(2):
            torch.testing.assert_close(gradients(model, tokens), expected)
    assert (len(what_ran(model).fused), len(what_ran(model).blocks)) == (14, 4)


@torch.no_grad()
def test_int8_is_reported(tmp_path):
    # Two models, because on a CPU stock PEFT's int8 DoRA crashes on its second call.
    stock, model = (loaded_by_transformers(tmp_path, load_in_8bit=True) for _ in range(2))
    tokens = torch.randint(64, (1, 5))
    with pytest.warns(UserWarning, match="Fused 0 of 14"):
        assert set(fuse(model).skipped.values()) == {"Linear8bitLt layers are not supported"}
    assert torch.equal(model(tokens).logits, stock(tokens).logits)


@pytest.mark.parametrize("device", DEVICES)
def test_a_base_that_was_loaded_in_fp32_is_dequantised_as_a_cast_would_round_it(device):
    fuse(model := nf4(device=device))
    direct, state = layer_of(model).frozen().dense(BF16), layer_of(model).base_layer.weight.quant_state
    assert state.dtype is F32
    assert torch.equal(direct, dequantised(model).bfloat16())
