"""What the fast path does not handle gives PEFT's own result, and the report says why."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig
from torch import nn

from perf.dora import fuse, unfuse
from tests.dora.helpers import adapted, dora_linear, layer_of, perturb, weights_of


def fuse_nothing(model):
    with pytest.warns(UserWarning, match="Fused 0 of 1"):
        return fuse(model)


def add_second(model):
    model.add_adapter("second", LoraConfig(r=4, target_modules=["0"], use_dora=True))
    return perturb(model)


def activating(*names):
    return lambda model: add_second(model).base_model.set_adapter(list(names))


def output_and_gradients(model, x):
    model.zero_grad()
    y = model(x.clone().requires_grad_())
    y.square().sum().backward()
    return [y, *(p.grad for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({}, activating("second", "default"), "several adapters"),
        ({}, activating("default", "second"), "several adapters"),
        ({}, lambda m: m.merge_adapter(), "merged"),
        ({}, lambda m: m.disable_adapter_layers(), "disabled"),
        ({}, lambda m: weights_of(m)["weight"].requires_grad_(), "trainable"),
        ({}, lambda m: layer_of(m).base_layer.register_forward_hook(lambda _, x, y: y + 1), "hooks"),
        (
            {},
            lambda m: layer_of(m).lora_A["default"].register_forward_pre_hook(lambda _, x: 2 * x[0]),
            "hooks",
        ),
        ({}, lambda m: layer_of(m.train()).lora_dropout.update({"default": nn.Tanh()}), "nn.Dropout"),
        ({}, lambda m: layer_of(m).lora_B.bfloat16() and layer_of(m).lora_A.bfloat16(), "dtype"),
    ],
)
def test_a_change_after_fuse_returns_the_layer_to_peft(options, change, reason):
    model, x = dora_linear(**options).eval(), torch.randn(4, 72)
    fuse(model)
    change(model)
    actual = output_and_gradients(model, x)
    assert layer_of(model).last_backend == "peft"

    report = fuse_nothing(model)
    assert not report.fused
    assert reason in report.skipped["base_model.model.0"]
    assert reason in str(report)

    unfuse(model)
    torch.testing.assert_close(actual, output_and_gradients(model, x), rtol=0, atol=0)


def switch_to_second(model):
    add_second(model).set_adapter("second")


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


def disable_for_a_while(model):
    with model.disable_adapter():
        model(torch.ones(1, 72))


def load_other_weights(model):
    model.load_state_dict(dora_linear(seed=5).state_dict())


def rescale(model):
    layer_of(model).scale_layer(0.25)


@pytest.mark.parametrize(
    "change", [switch_to_second, merge_and_unmerge, disable_for_a_while, load_other_weights, rescale]
)
def test_the_fast_path_follows_the_model(change):
    model, stock, x = dora_linear(), dora_linear(), torch.randn(4, 72)
    fuse(model)
    model(x)
    for each in (model, stock):
        torch.manual_seed(2)
        change(each)
    torch.testing.assert_close(
        output_and_gradients(model, x), output_and_gradients(stock, x), rtol=1e-4, atol=1e-4
    )
    assert layer_of(model).last_backend == "torch"


def test_hooks_on_the_layer_itself_still_run():
    model, x = dora_linear(), torch.randn(4, 72)
    layer_of(model).register_forward_hook(lambda _, x, y: y + 1)
    expected = model(x)
    assert fuse(model).fused
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("layer", "x", "reason"),
    [
        (nn.Conv2d(4, 4, 2, groups=2), torch.ones(1, 4, 3, 3), "grouped"),
        (nn.Embedding(9, 6, max_norm=1.0), torch.arange(9), "max_norm"),
    ],
)
def test_other_unusual_layers_are_reported(layer, x, reason):
    model = adapted(layer)
    stock = copy.deepcopy(model)
    assert reason in str(fuse_nothing(model))
    assert torch.equal(model(x), stock(x))


def test_weights_on_the_meta_device_are_reported_and_fused_once_they_arrive():
    loaded, x = dora_linear(), torch.randn(4, 72)
    model = copy.deepcopy(loaded).to("meta")
    assert "meta device" in str(fuse_nothing(model))
    model.load_state_dict(loaded.state_dict(), assign=True)
    torch.testing.assert_close(model(x), loaded(x))
    assert layer_of(model).last_backend == "torch"


@pytest.mark.parametrize("fused_first", [False, True])
def test_offloaded_weights(fused_first):
    model, x = dora_linear(), torch.randn(4, 72)
    expected = model(x)
    if fused_first:
        fuse(model)
    cpu_offload(model, torch.device("cpu"), preload_module_classes=["Linear", "FusedLinear"])
    assert not fuse_nothing(model).fused
    torch.testing.assert_close(model(x), expected)
