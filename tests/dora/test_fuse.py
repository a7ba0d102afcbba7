import copy
import pickle
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from perf.dora import fuse, reuse_norms, unfuse, what_ran
from tests.dora.helpers import (
    DEVICES,
    adapted,
    dora_linear,
    dora_llama,
    gradients,
    layer_of,
    llama,
    outputs,
    perturb,
)


def assert_same_as_stock(model, x, dy):
    stock = copy.deepcopy(model)
    fuse(model)
    torch.testing.assert_close(outputs(model, x, dy), outputs(stock, x, dy))
    assert layer_of(model).last_backend != "peft"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_transformer_trains_as_with_stock_peft(checkpointing, device):
    def train(fused):
        model = dora_llama().to(device).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, fused=True)
        if fused:
            assert len(fuse(model).fused) == 14
        losses = []
        for window in torch.randint(64, (2, 2, 3, 9)).repeat(3, 1, 1, 1).to(device):
            with reuse_norms(model) if fused else nullcontext():
                for tokens in window:
                    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
                    loss.backward()
                    losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
        return losses

    stock, fused = train(False), train(True)
    assert stock[-1] < stock[0] - 0.1
    assert fused == pytest.approx(stock, abs=1e-4)


def test_unfuse_restores_stock_peft():
    model, x = dora_linear(), torch.randn(4, 72)
    attributes, before = set(vars(layer_of(model))), model(x)
    fuse(model)
    fuse(model)
    unfuse(model)
    assert type(layer_of(model)) is Linear
    assert set(vars(layer_of(model))) == attributes
    assert torch.equal(model(x), before)


def test_a_saved_adapter_loads_in_plain_peft(tmp_path):
    model, tokens = dora_llama(), torch.randint(64, (1, 7))
    keys = list(model.state_dict())
    fuse(model)
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    logits = model(tokens).logits
    torch.testing.assert_close(PeftModel.from_pretrained(llama(), tmp_path)(tokens).logits, logits)
    torch.testing.assert_close(model.merge_and_unload()(tokens).logits, logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_uses_its_own_weights(clone):
    model, x = dora_linear(bias=False), torch.randn(4, 72)
    fuse(model)
    with reuse_norms(model):
        before = model(x)
        twin = clone(layer_of(model))
    twin.lora_magnitude_vector["default"].weight.data *= 2
    torch.testing.assert_close(twin(x), 2 * before)
    assert twin.last_backend != "peft"
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("out_features", [24, 40])
def test_conv1d(out_features, device):
    model = adapted(Conv1D(out_features, 24), fan_in_fan_out=True, device=device)
    assert_same_as_stock(model, torch.randn(5, 24).to(device), torch.randn(5, out_features).to(device))


@pytest.mark.parametrize("device", DEVICES)
def test_strided_inputs_and_gradients(device):
    x, dy = torch.randn(72, 5, 3).to(device).permute(2, 1, 0), torch.randn(104).to(device).expand(3, 5, 104)
    assert_same_as_stock(dora_linear(use_rslora=True, device=device), x, dy)


def test_an_input_without_gradient_and_an_output_changed_in_place():
    def trained(model):
        model(torch.ones(2, 3, 72)).relu_().sum().backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    model = dora_linear()
    fuse(model)
    torch.testing.assert_close(trained(model), trained(dora_linear()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [(0,), (2, 0)])
def test_an_empty_input(tokens, device):
    x, dy = torch.empty(*tokens, 72, device=device), torch.empty(*tokens, 104, device=device)
    assert_same_as_stock(dora_linear(device=device), x, dy)


def test_rank_and_alpha_patterns():
    patterns = {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"q_proj": 3, "up_proj": 40}}
    model, tokens = dora_llama(use_rslora=True, **patterns), torch.randint(64, (2, 5))
    expected = gradients(model, tokens)
    assert not fuse(model).skipped
    torch.testing.assert_close(gradients(model, tokens), expected)


def test_gpt2_with_its_biases_trained():
    torch.manual_seed(0)
    base = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=64))
    config = LoraConfig(use_dora=True, target_modules="all-linear", fan_in_fan_out=True, bias="all")
    model, tokens = perturb(get_peft_model(base, config)).eval(), torch.randint(64, (2, 5))
    expected = gradients(model, tokens)
    assert len(fuse(model).fused) == 4
    torch.testing.assert_close(gradients(model, tokens), expected)


def test_a_wrong_input_raises_pefts_error():
    model = dora_linear()
    fuse(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.randn(4, 36))


def test_a_model_without_an_adapter_is_an_error():
    with pytest.raises(ValueError, match="no DoRA or LoRA layer"):
        fuse(nn.Linear(2, 2))


def test_fusing_one_model_leaves_others_alone():
    @dataclass
    class Unrelated(nn.Module):
        width: int

        def __post_init__(self):
            super().__init__()
            self.layer = nn.Linear(self.width, self.width)

    fuse(dora_linear())
    assert Unrelated(3).layer.in_features == 3
    assert not nn.modules.module._global_module_registration_hooks


def test_a_later_adapter_gets_fused_blocks_and_an_unfused_layer_stays_so():
    model = dora_llama(["q_proj", "v_proj"])
    fuse(model)
    unfuse(model.get_submodule(left := "base_model.model.model.layers.0.self_attn.q_proj"))
    model.add_adapter("more", LoraConfig(use_dora=True, target_modules="all-linear"))
    model.set_adapter("more")
    model(torch.ones(1, 3, dtype=torch.long))
    assert list(what_ran(model).skipped) == [left] and len(what_ran(model).blocks) == 4


def test_changing_a_layers_input_in_place_names_the_cause_and_the_remedy():
    fuse(model := dora_linear(72, 72))
    h = 2 * torch.randn(4, 72, requires_grad=True)
    h += model(h)
    with pytest.raises(RuntimeError, match=r"Write `h = h \+ layer\(h\)`"):
        h.sum().backward()
