"""A call takes the previous call's plan. Whatever changes between the two, the result is PEFT's."""

import pytest
import torch
from torch import nn

from perf.dora import fuse, reuse_norms
from perf.dora.layers.linear import FusedLinear
from tests.dora.helpers import BF16, counted, dora_linear, layer_of, weights_of
from tests.dora.test_fallbacks import activating, load_other_weights, rescale, switch_to_second
from tests.dora.test_reuse import assign_parameters, replace_it


def step(model):
    weights = weights_of(model)["b"]
    weights.grad = torch.ones_like(weights)
    torch.optim.AdamW([weights], 0.1, fused=True).step()


CHANGES = {
    "disable": lambda m: m.disable_adapter_layers(),
    "merge": lambda m: m.merge_adapter(),
    "switch": switch_to_second,
    "two adapters": activating("default", "second"),
    "replace": lambda m: replace_it(m, None),
    "load": load_other_weights,
    "assign": lambda m: assign_parameters(m, None),
    "rescale": rescale,
    "step": step,
    "train": lambda m: m.train(),
    "bias": lambda m: weights_of(m)["bias"].add_(1),
    "another bias": lambda m: setattr(layer_of(m).base_layer, "bias", nn.Parameter(torch.ones(104))),
    "hook": lambda m: layer_of(m).lora_A["default"].register_forward_hook(lambda _, x, y: 2 * y),
    "forward": lambda m: setattr(layer_of(m).base_layer, "forward", lambda x: torch.ones(1, 104)),
    "base": lambda m: setattr(layer_of(m), "base_layer", nn.Linear(72, 104)),
    "dropout": lambda m: setattr(layer_of(m.train()).lora_dropout["default"], "p", 0.9),
    "plain LoRA": lambda m: layer_of(m).lora_variant.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_tokens_is_noticed(change):
    def second_token(model):
        model(x), model(x)
        torch.manual_seed(2)
        CHANGES[change](model)
        return model(x)

    model, stock = (dora_linear(lora_dropout=0.5).eval() for _ in range(2))
    fuse(model)
    x = torch.randn(1, 72)
    with reuse_norms(model):
        actual = second_token(model)
    torch.testing.assert_close(actual, second_token(stock))


def test_only_the_first_token_decides_until_the_circumstances_change(monkeypatch):
    model, x = dora_linear().eval(), torch.randn(1, 72)
    expected = model(x)
    fuse(model)
    decisions = counted(monkeypatch, FusedLinear, "fast_adapter")
    with reuse_norms(model):
        with torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(model(x), expected)
            assert len(decisions) == 1
            with torch.autocast("cpu", BF16):
                assert model(x).dtype == BF16
        assert model(x).requires_grad
    weights_of(model)["magnitude"].data.zero_()
    with torch.no_grad():
        assert torch.equal(model(x)[0], weights_of(model)["bias"])


@torch.inference_mode()
def test_a_model_that_was_built_in_inference_mode():
    model, x = dora_linear().eval(), torch.randn(1, 72)
    expected = model(x)
    fuse(model)
    with reuse_norms(model):
        torch.testing.assert_close([model(x), model(x)], [expected] * 2)
