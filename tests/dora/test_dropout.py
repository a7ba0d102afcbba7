"""The two dropout formulas: their masks, their agreement and their cost."""

import pytest
import torch

from perf.dora import fuse, reuse_norms
from perf.dora.ops import backends
from perf.dora.ops.backends import TORCH
from tests.dora.helpers import BF16, DEVICES, F32, Operations, counted, dora_linear, outputs

FORMULAS = ["peft", "adapter"]


def assert_independent(kept, other, p):
    """Each share is within five standard errors of what independent draws give."""
    pairs = [(kept.flatten(), kept.flatten().roll(shift)) for shift in (1, 2, 4, 8, 1024)]
    shares = [(kept, 1 - p), *((a & b, (1 - p) ** 2) for a, b in [(kept, other), *pairs])]
    for events, expected in shares:
        assert (
            abs(events.double().mean() - expected) < 5 * (2 * expected * (1 - expected) / kept.numel()) ** 0.5
        )


@pytest.mark.parametrize("p", [1 / 1024, 0.0625, 0.5])
def test_masks_are_independent_and_follow_pytorchs_seed(p):
    torch.manual_seed(0)
    x = torch.ones(301, 1031)
    kept, other = TORCH.draw_mask(x.shape, x.device, p), TORCH.draw_mask(x.shape, x.device, p)
    assert_independent(kept, other, p)
    torch.manual_seed(0)
    assert torch.equal(TORCH.draw_mask(x.shape, x.device, p), kept)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("formula", FORMULAS)
@torch.no_grad()
def test_both_formulas_average_to_the_output_of_eval_mode(formula, device):
    model, x = dora_linear(lora_dropout=0.3, device=device), torch.randn(1, 72).to(device)
    expected = model.eval()(x)
    fuse(model, dropout=formula)
    torch.testing.assert_close(model(x), expected)
    draws = model.train()(x.expand(4000, 72))
    assert ((draws.mean(0) - expected).abs() < 5 * draws.std(0) / 4000**0.5).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("p", [0.1, 1.0])
def test_pefts_formula_leaves_the_random_stream_where_peft_does(p, device):
    def run():
        results = outputs(model, x, dy)
        return results, torch.rand(3, device=device)

    model = dora_linear(lora_dropout=p, device=device).train()
    x, dy = torch.randn(9, 72).to(device), torch.randn(9, 104).to(device)
    expected = run()
    fuse(model)
    torch.testing.assert_close(run(), expected)


def test_adapter_dropout_of_one_leaves_the_rescaled_base():
    model = dora_linear(lora_dropout=1.0).train()
    fuse(model, dropout="adapter")
    results = outputs(model, torch.randn(9, 72), torch.randn(9, 104))
    assert not results["a"].any() and not results["b"].any()
    assert all(results[name].isfinite().all() and results[name].any() for name in ("y", "x", "magnitude"))


def launches(model, window):
    """For the second micro-batch of a window, forward and backward."""
    x, dy = torch.randn(2, 29, 72).to(BF16), torch.randn(2, 29, 104).to(BF16)
    with window, torch.autocast("cpu", BF16):
        model(x).backward(dy)
        with Operations() as seen:
            model(x.requires_grad_()).backward(dy)
    return seen.names


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_adapter_dropout_launches_no_more_operations_than_lora(backend, monkeypatch):
    kernels = []
    if backend == "triton":
        triton = pytest.importorskip("triton")
        from perf.dora.ops.triton_backend import TritonBackend

        monkeypatch.setattr("perf.dora.ops.kernels.launch._compiled", {})
        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # only launches are counted
        monkeypatch.setattr(backends, "best_backend", lambda *_: TritonBackend())
        kernels = counted(monkeypatch, triton.JITFunction, "run")
    monkeypatch.setattr("perf.dora.window.fingerprint", lambda _: [])  # one for a whole model's layers
    options = {"base": BF16, "adapter": F32, "lora_dropout": 0.05}
    model = dora_linear(**options).train()
    fuse(model, backend="torch" if backend == "torch" else "auto", dropout="adapter")
    ours = len(launches(model, reuse_norms(model))) + len(kernels) // 2
    lora = launches(dora_linear(use_dora=False, **options).train(), torch.enable_grad())
    # A GPU's dropout is one operation each way, where a CPU's is these two more.
    assert ours <= len([name for name in lora if name not in ("bernoulli_", "div_")])


def test_the_report_names_the_faster_formula_only_where_there_is_dropout():
    assert 'dropout="adapter" is faster' in str(fuse(dora_linear(lora_dropout=0.05).eval()))
    assert "only on the adapter's inputs" in str(fuse(dora_linear(lora_dropout=0.05), dropout="adapter"))
    assert str(fuse(dora_linear())) == "Fused 1 of 1 DoRA layers."
