import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

from perf.dora import fuse, reuse_norms, unfuse
from tests.dora.helpers import DEVICES, adapted, dora_linear, layer_of, outputs, perturb, weights_of

SECOND_ADAPTER = LoraConfig(r=4, target_modules=["0"], use_dora=True)


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape))


def dora_llama(targets="all-linear"):
    return perturb(get_peft_model(llama(), LoraConfig(r=4, use_dora=True, target_modules=targets)))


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
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, fused=True)
        if fused:
            assert len(fuse(model).fused) == 14
        losses = []
        for window in torch.randint(64, (2, 2, 3, 9)).repeat(3, 1, 1, 1).to(device):
            with reuse_norms(model):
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
    def gradients(model):
        model(torch.ones(2, 3, 72)).relu_().sum().backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    model = dora_linear()
    fuse(model)
    torch.testing.assert_close(gradients(model), gradients(dora_linear()))


def activate_two(model):
    model.add_adapter("second", SECOND_ADAPTER)
    model.base_model.set_adapter(["second", "default"])


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"lora_dropout": 0.3}, lambda m: m.train(), "dropout"),
        ({}, activate_two, "several adapters"),
        ({}, lambda m: m.merge_adapter(), "merged"),
        ({}, lambda m: m.disable_adapter_layers(), "disabled"),
        ({}, lambda m: weights_of(m)["weight"].requires_grad_(), "trainable"),
        ({}, lambda m: layer_of(m).base_layer.register_forward_hook(lambda _, x, y: y + 1), "hooks"),
        ({"adapter": torch.bfloat16}, lambda m: m.train(), "dtype"),
    ],
)
def test_what_is_not_handled_stays_on_peft_and_is_reported(options, change, reason):
    model, x = dora_linear(**options).eval(), torch.randn(4, 72)
    fuse(model)
    change(model)
    torch.manual_seed(1)
    actual = model(x)
    assert layer_of(model).last_backend == "peft"

    report = fuse(model)
    assert not report.fused
    assert reason in report.skipped["base_model.model.0"]
    assert reason in str(report)

    unfuse(model)
    torch.manual_seed(1)
    assert torch.equal(model(x), actual)


def test_other_kinds_of_layer_are_reported():
    report = fuse(dora_llama(["embed_tokens", "q_proj"]))
    assert len(report.fused) == 2
    assert report.skipped == {"base_model.model.model.embed_tokens": "Embedding layers are not supported"}


def test_odd_inputs_behave_as_in_peft():
    model = dora_linear()
    fuse(model)
    assert model(torch.empty(0, 72)).shape == (0, 104)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.randn(4, 36))


def test_a_model_without_dora_is_an_error():
    with pytest.raises(ValueError, match="no DoRA layer"):
        fuse(dora_linear(use_dora=False))
    with pytest.raises(ValueError, match="no DoRA layer"):
        fuse(nn.Linear(2, 2))
