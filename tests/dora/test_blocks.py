"""Whole blocks compute what their layers would, one by one."""

import copy
import inspect
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import autograd, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoConfig, AutoModelForCausalLM

from perf.dora import fuse, reuse_norms, unfuse, what_ran
from perf.dora.ops import torch_backend
from tests.dora.blocks import (
    HIDDEN,
    KINDS,
    WIDTH,
    Attention,
    Mlp,
    adapted_block,
    block_of,
    compare_block,
    results,
)
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F16,
    F32,
    PRECISIONS,
    Operations,
    dora_llama,
    gradients,
    llama,
    perturb,
    precision_id,
)

DROPOUTS = [(0.0, "peft"), (0.1, "peft"), (0.1, "adapter")]
TOKENS = torch.arange(10).view(2, 5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_dora", [True, False])
@pytest.mark.parametrize(("dropout", "formula"), DROPOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_at_most_twice_pefts_error(kind, dropout, formula, use_dora, device):
    for reentrant in (None, False, True):
        model = adapted_block(KINDS[kind], BF16, device=device, lora_dropout=dropout, use_dora=use_dora)
        compare_block(model, (BF16, F32, BF16), formula, reentrant)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_dora", [True, False])
@pytest.mark.parametrize(("dropout", "formula"), DROPOUTS)
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_each_precision_has_at_most_twice_pefts_error(
    precision, dropout, formula, use_dora, device, monkeypatch
):
    monkeypatch.setattr(torch_backend, "CACHE_BLOCK_ELEMENTS", 1000)  # two blocks of rows, the second ragged
    for make in (Mlp, Attention):
        model = adapted_block(make, *precision[:2], device, lora_dropout=dropout, use_dora=use_dora)
        compare_block(model, precision, formula)


@pytest.mark.parametrize("use_dora", [True, False])
@pytest.mark.parametrize("kind", ["biases", "joined", "attention"])
def test_pefts_random_stream_trained_biases_and_second_derivatives(kind, use_dora):
    def everything():
        found = [results(model, x), torch.rand(3)]
        torch.manual_seed(1)
        first = autograd.grad(model(x).tanh().sum(), trained, create_graph=True)
        return found, first, autograd.grad(sum(each.square().sum() for each in first), trained)

    model = adapted_block(KINDS[kind], lora_dropout=0.2, use_dora=use_dora, bias="all").double()
    x = torch.randn(2, 3, HIDDEN, dtype=torch.float64, requires_grad=True)
    trained = [x, *(p for p in model.parameters() if p.requires_grad)]
    expected = everything()
    assert fuse(model).blocks
    torch.testing.assert_close(everything(), expected)


def test_down_may_have_its_own_rank_and_every_layer_its_own_scaling():
    model = adapted_block(rank_pattern={"down_proj": 3}, alpha_pattern={"up_proj": 40})
    compare_block(model, (F32, F32, None))


@pytest.mark.parametrize("shape", [(HIDDEN,), (0, HIDDEN), (2, 0, HIDDEN)])
def test_a_vector_and_an_empty_input(shape):
    model, x = adapted_block(use_dora=False), torch.randn(shape)
    expected = results(model, x)
    fuse(model)
    torch.testing.assert_close(results(model, x), expected)


@pytest.mark.parametrize("use_dora", [True, False])
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_a_fresh_adapter_changes_nothing(dtype, use_dora):
    torch.manual_seed(0)
    base, x = nn.Sequential(Mlp()).to(dtype), torch.randn(40, HIDDEN).to(dtype)
    expected, config = base(x), LoraConfig(target_modules=r".*_proj", use_dora=use_dora)
    model = get_peft_model(base, config, autocast_adapter_dtype=False)
    assert fuse(model, backend="torch").blocks
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("use_dora", [True, False])
def test_an_mlp_saves_two_tensors_of_its_width(use_dora):
    model, saved = adapted_block(use_dora=use_dora, lora_dropout=0.1), []
    fuse(model, dropout="adapter")
    with autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(torch.randn(9, HIDDEN))
    # On this back end the mask is a tensor too, of a byte an element.
    assert sorted(t.element_size() for t in saved if t.shape == (9, WIDTH)) == [1, 4, 4]


def test_layers_that_read_one_input_share_their_products_with_a():
    def products(blocks):
        fuse(
            model := adapted_block(Attention, lora_dropout=0.1, use_dora=False),
            dropout="adapter",
            blocks=blocks,
        )
        with Operations() as seen:
            results(model, torch.randn(9, HIDDEN))
        return seen.names.count("addmm_")

    # Three for each layer's A: forward, for its gradient, and for that of x.
    assert products(blocks=False) - products(blocks=True) == 2 * 3


FAMILIES = {"llama": 4, "qwen2": 4, "qwen3": 4, "mistral": 4, "gemma2": 4, "olmo2": 4, "phi3": 2, "glm4": 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_own_models_run_whole(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        family, num_hidden_layers=2, vocab_size=64, head_dim=8, pad_token_id=0, **sizes
    )
    adapter = LoraConfig(r=4, use_dora=True, lora_dropout=0.1, target_modules="all-linear")
    model = perturb(get_peft_model(AutoModelForCausalLM.from_config(config), adapter)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = gradients(model, TOKENS)
    foreseen = fuse(model)
    for _ in range(2):  # the second keeps what the first computed again
        torch.testing.assert_close(gradients(model, TOKENS), expected)
    assert what_ran(model).blocks == foreseen.blocks and len(foreseen.blocks) == FAMILIES[family]
    assert not foreseen.skipped_blocks


def test_q_and_v_share_their_input_without_k():
    model = dora_llama(["q_proj", "v_proj"], lora_dropout=0.1).train()
    expected = gradients(model, TOKENS)
    fuse(model)
    torch.testing.assert_close(gradients(model, TOKENS), expected)
    assert [name.rpartition(".")[2] for name in what_ran(model).blocks] == ["self_attn"] * 2


def test_a_layer_that_is_called_by_itself_computes_nothing_ahead():
    model, x = adapted_block(Attention, lora_dropout=0.1), torch.randn(4, HIDDEN)

    def q_alone():
        torch.manual_seed(1)
        return block_of(model).q(x), torch.rand(3)

    expected = q_alone()
    fuse(model)
    model(x)
    torch.testing.assert_close(q_alone(), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_whole_on_its_own_weights(clone):
    model, x = adapted_block(), torch.randn(4, HIDDEN)
    fuse(model)
    before, twin = model(x), clone(model.base_model.model)
    twin[0].down_proj.lora_magnitude_vector["default"].weight.data *= 2
    torch.testing.assert_close(twin(x), 2 * before)
    assert what_ran(twin).blocks == ["0"] and torch.equal(model(x), before)


@pytest.mark.parametrize("undo", [unfuse, lambda model: fuse(model, blocks=False)])
def test_blocks_are_restored(undo):
    model = adapted_block()
    attributes = set(vars(block_of(model)))
    fuse(model)
    assert type(block_of(model)).__name__ == "Mlp" and isinstance(block_of(model), Mlp)
    assert list(inspect.signature(block_of(model).forward).parameters) == ["x"]
    undo(model)
    assert type(block_of(model)) is Mlp and set(vars(block_of(model))) == attributes


def test_a_merged_and_unloaded_model_is_an_ordinary_one():
    model = dora_llama()
    fuse(model)
    logits, merged = model(TOKENS).logits, model.merge_and_unload()
    torch.testing.assert_close(merged(TOKENS).logits, logits)
    assert [type(m) for m in merged.modules()] == [type(m) for m in llama().modules()]


@pytest.mark.parametrize("window", [nullcontext, reuse_norms])
def test_neither_a_plan_nor_a_finished_graph_keeps_weights_alive(window):
    model = adapted_block(base=BF16)
    fuse(model)
    base = block_of(model).up_proj.base_layer
    with window(model), torch.autocast("cpu", BF16):
        (loss := model(torch.randn(4, HIDDEN)).sum()).backward()
        old, base.weight = weakref.ref(base.weight), nn.Parameter(base.weight.clone(), requires_grad=False)
        assert old() is None and loss.grad_fn


def test_an_adapter_that_changes_before_its_backward_pass_is_an_error_as_in_peft():
    model = adapted_block()
    for _ in range(2):
        y = model(torch.randn(4, HIDDEN, requires_grad=True))
        with torch.no_grad():
            block_of(model).up_proj.lora_B["default"].weight.mul_(2)
        with pytest.raises(RuntimeError, match=r"modified (by an inplace|in place)"):
            y.sum().backward()
        fuse(model)


@pytest.mark.parametrize("use_dora", [True, False])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_selective_checkpointing_that_saves_pytorchs_products(targets, use_dora):
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    context = partial(create_selective_checkpoint_contexts, products)
    model = dora_llama(targets, use_dora=use_dora, lora_dropout=0.1).train()
    expected = gradients(model, TOKENS)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": context})
    fuse(model)
    with reuse_norms(model):
        for _ in range(2):
            torch.testing.assert_close(gradients(model, TOKENS), expected)
