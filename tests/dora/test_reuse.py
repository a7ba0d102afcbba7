import copy

import pytest
import torch

from perf.dora import fuse, norm, reuse, reuse_norms, unfuse
from tests.dora.helpers import BF16, dora_linear, dora_llama, layer_of, outputs, weights_of


@pytest.fixture
def model():
    model = dora_linear()
    fuse(model)
    return model


@pytest.fixture
def norms_computed(monkeypatch):
    calls, row_norms = [], norm.row_norms
    monkeypatch.setattr(norm, "row_norms", lambda *args: calls.append(1) or row_norms(*args))
    return calls


def assert_fresh(model):
    stock, x = copy.deepcopy(model), torch.randn(4, 72)
    unfuse(stock)
    torch.testing.assert_close(model(x), stock(x))


def test_a_window_computes_one_norm_and_the_same_gradients(model, norms_computed):
    x, dy = torch.randn(4, 72), torch.randn(4, 104)
    expected = outputs(model, x, dy, BF16, reentrant=False)
    assert len(norms_computed) == 2
    with reuse_norms(model):
        with reuse_norms(model):
            outputs(model, x, dy, BF16, reentrant=False)
        actual = outputs(model, x, dy, BF16, reentrant=False)
    assert len(norms_computed) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weight", "a", "b", "magnitude"])
def test_nothing_is_stale_after_a_window_even_one_that_raised(model, name):
    with pytest.raises(KeyError), reuse_norms(model):
        model(torch.randn(4, 72))
        raise KeyError
    weights_of(model)[name].data.mul_(1.5)
    assert_fresh(model)


def test_generation_inside_a_window_keeps_nothing_weight_sized(norms_computed):
    model, prompt = dora_llama().eval(), torch.randint(64, (1, 5))
    expected = model.generate(input_ids=prompt, max_new_tokens=6, min_new_tokens=6)
    fuse(model)
    with reuse_norms(model):
        assert torch.equal(model.generate(input_ids=prompt, max_new_tokens=6, min_new_tokens=6), expected)
        for layer, window in reuse._windows.items():
            (kept,) = window.kept.values()
            assert sum(tensor.numel() for tensor in kept) < layer.base_layer.weight.numel() / 2
    assert len(norms_computed) == 14


def test_an_optimizer_step_inside_a_window_is_noticed(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1, fused=True)
    with reuse_norms(model):
        model(torch.randn(4, 72)).sum().backward()
        optimizer.step()
        assert_fresh(model)


def test_scale_autocast_and_inference_mode_may_change_inside_a_window(model):
    x = torch.randn(4, 72)
    with reuse_norms(model):
        with torch.autocast("cpu", dtype=BF16):
            assert model(x).dtype == BF16
        with torch.inference_mode():
            model(x)
        assert_fresh(model)
        layer_of(model).set_scale("default", 0.5)
        assert_fresh(model)
