import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

from perf.dora import fuse
from perf.dora.ops import backends, torch_backend, widened_backend
from perf.dora.ops.backends import WIDENED
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F16,
    F32,
    PRECISIONS,
    assert_within_twice_pefts_error,
    dora_linear,
    error,
    float64_outputs,
    layer_of,
    outputs,
    precision_id,
    weights_of,
    yardstick,
)


def compare(model, precision, backend="auto", reentrant=None, formula="peft", tokens=(3, 29)):
    base, _, autocast = precision
    weight = weights_of(model)["weight"]
    x = torch.randn(*tokens, weight.shape[1]).to(weight.device, base)
    dy = torch.randn(*tokens, weight.shape[0]).to(weight.device, autocast or base)
    stock, pefts_exact = yardstick(model, x, dy, formula, autocast, reentrant)
    assert fuse(model, backend=backend, dropout=formula).fused
    fused = outputs(model, x, dy, autocast, reentrant)
    assert layer_of(model).last_backend != "peft"
    exact = float64_outputs(model, x, dy, formula)
    assert_within_twice_pefts_error(fused, stock, exact, pefts_exact)

    torch.manual_seed(1)
    with torch.no_grad(), torch.autocast(x.device.type, dtype=autocast, enabled=autocast is not None):
        assert torch.equal(model(x), fused["y"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_error_is_at_most_twice_pefts(precision, bias, reentrant, backend, device):
    model = dora_linear(bias=bias, base=precision[0], adapter=precision[1], device=device)
    compare(model, precision, backend, reentrant)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("formula", ["peft", "adapter"])
@pytest.mark.parametrize(("dropout", "reentrant"), [(0.05, None), (0.1, False), (0.1, True), (0.8, None)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_dropout_follows_its_formula(precision, bias, dropout, reentrant, formula, device):
    base, adapter, _ = precision
    model = dora_linear(bias=bias, base=base, adapter=adapter, lora_dropout=dropout, device=device)
    compare(model.train(), precision, reentrant=reentrant, formula=formula)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_decoding(precision, bias, device):
    base, adapter, autocast = precision
    model = dora_linear(72, 1000, bias, base=base, adapter=adapter, device=device).eval()
    x = torch.randn(2, 1, 72).to(device, base)
    exact = float64_outputs(model, x, torch.ones(2, 1, 1000, device=device))
    with torch.no_grad(), torch.autocast(device, dtype=autocast, enabled=autocast is not None):
        stock = model(x)
        fuse(model)
        assert_within_twice_pefts_error({"y": model(x)}, {"y": stock}, {"y": exact["y"]})


@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_a_rank_so_high_that_the_norm_is_not_factored(precision):
    compare(dora_linear(rank=64, base=precision[0], adapter=precision[1]), precision)


@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_widened_products_and_blocks_with_ragged_edges(precision, monkeypatch):
    monkeypatch.setattr(backends, "best_backend", lambda *_: WIDENED)
    monkeypatch.setattr(widened_backend, "TILE", 32)
    monkeypatch.setattr(torch_backend, "CACHE_BLOCK_ELEMENTS", 1000)
    compare(dora_linear(base=precision[0], adapter=precision[1]), precision)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gain", [0.01, 1.001, 30.0])
def test_gains_near_one_and_far_from_it(gain, device):
    model = dora_linear(base=BF16, device=device)
    w = weights_of(model)
    with torch.no_grad():
        w["magnitude"].copy_(gain * (w["weight"] + 2 * w["b"] @ w["a"]).norm(dim=1))
    compare(model, (BF16, F32, BF16))


@pytest.mark.parametrize("device", DEVICES)
def test_a_trainable_bias(device):
    model = dora_linear(base=BF16, device=device)
    weights_of(model)["bias"].requires_grad_()
    compare(model, (BF16, F32, BF16))


@given(
    in_features=st.integers(1, 70),
    out_features=st.integers(1, 70),
    rank=st.integers(1, 80),
    tokens=st.lists(st.integers(1, 5), max_size=3),
    bias=st.booleans(),
)
def test_any_shape_agrees_with_the_definition(in_features, out_features, rank, tokens, bias):
    model = dora_linear(in_features, out_features, bias, rank=rank).double()
    x, dy = torch.randn(*tokens, in_features).double(), torch.randn(*tokens, out_features).double()
    fuse(model)
    fused, exact = outputs(model, x, dy), float64_outputs(model, x, dy)
    assert layer_of(model).last_backend == "torch"
    assert all(error(fused[name], exact[name]) < 1e-9 for name in exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("rank", [12, 64])
def test_zero_and_cancelled_rows_stay_finite(rank, dtype, device):
    model = dora_linear(rank=rank, base=dtype, adapter=dtype, device=device)
    w = weights_of(model)
    with torch.no_grad():
        w["weight"][0], w["b"][0], w["magnitude"][0] = 0, 0, 0
        w["weight"][1:40] = -2 * (w["b"] @ w["a"])[1:40]
    fuse(model)
    x, dy = torch.randn(5, 72).to(device, dtype), torch.randn(5, 104).to(device, dtype) / 10
    results = outputs(model, x, dy)
    assert all(tensor.isfinite().all() for tensor in results.values())
    assert (results["y"][:, 0] == w["bias"][0]).all()


INITIALISATIONS = [True, False, "gaussian", "orthogonal", "olora", "pissa", "pissa_niter_2"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "precision", [(F32, F32, None), (BF16, F32, BF16), (F16, F32, F16)], ids=precision_id
)
@pytest.mark.parametrize("initialisation", INITIALISATIONS)
def test_every_initialisation_even_where_the_adapter_cancels(initialisation, precision, device):
    torch.manual_seed(0)
    options = {"r": 16, "lora_alpha": 256, "use_rslora": True, "init_lora_weights": initialisation}
    base = nn.Sequential(nn.Linear(200, 120, bias=False)).to(device, precision[0])
    model = get_peft_model(base, LoraConfig(target_modules=["0"], use_dora=True, **options))
    x, dy = (torch.randn(40, width).to(device, precision[0]) for width in (200, 120))
    stock, exact = outputs(model, x, dy, precision[2]), float64_outputs(model, x, dy)
    fuse(model)
    fused = outputs(model, x, dy, precision[2])
    assert_within_twice_pefts_error(
        *({k: v for k, v in r.items() if exact[k].any()} for r in (fused, stock, exact))
    )


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("inputs", [10, 72, 2000])
def test_a_fresh_adapter_changes_nothing(dtype, bias, inputs):
    torch.manual_seed(0)
    base, x = nn.Sequential(nn.Linear(inputs, 104, bias=bias)).to(dtype), torch.randn(40, inputs).to(dtype)
    expected, config = base(x), LoraConfig(target_modules=["0"], use_dora=True)
    model = get_peft_model(base, config, autocast_adapter_dtype=False)
    fuse(model, backend="torch")  # widened products sum in another order
    assert torch.equal(model(x), expected)
