"""The kernels' numbers: on a GPU, or in Triton's interpreter, which test_without_gpu.py starts."""

from functools import partial

import pytest
import torch

from perf.dora import fuse, what_ran
from perf.dora.ops import backends, norm, reference
from perf.dora.ops.backends import TORCH
from perf.dora.ops.gate import ACTIVATIONS, Gate
from tests.dora.blocks import KINDS, adapted_block, backend_after_self_check, compare_block
from tests.dora.helpers import (
    BF16,
    F16,
    F32,
    INTERPRETED,
    KERNEL_MARKS,
    counted,
    dora_linear,
    error,
    layer_of,
    outputs,
)
from tests.dora.helpers import KERNEL_DEVICE as DEVICE
from tests.dora.test_accuracy import compare
from tests.dora.test_dropout import assert_independent

pytest.importorskip("triton")

pytestmark = KERNEL_MARKS

DTYPE_PAIRS = [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32), (F16, F32)]


@pytest.fixture
def triton():
    from perf.dora.ops.triton_backend import TritonBackend

    torch.manual_seed(0)
    return TritonBackend()


@pytest.fixture
def chosen(triton, monkeypatch):
    monkeypatch.setattr(backends, "best_backend", lambda *_: triton)
    return triton


@pytest.fixture(autouse=True)
def tall_tiles(request, monkeypatch):
    """The interpreter's time goes with the number of tiles. Tests of single kernels keep the real ones."""
    if INTERPRETED and ("chosen" in request.fixturenames or "self_check" in request.node.name):
        monkeypatch.setattr("perf.dora.ops.kernels.launch.BLOCK_TOKENS.value", 32)


def random(dtype, *size):
    return torch.randn(size).to(DEVICE, dtype)


def assert_rounded_once(actual, exact):
    """One unit in the last place, since the interpreter truncates, on top of the fp32 arithmetic."""
    slack = 4 * torch.finfo(F32).eps * exact.abs().max().item()
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps, atol=slack)


@pytest.mark.parametrize(("base", "adapter"), DTYPE_PAIRS)
@pytest.mark.parametrize("shape", [(67, 100, 5), (128, 192, 16), (70, 33, 150)])
@pytest.mark.parametrize("transposed", [False, True])
def test_norm(triton, base, adapter, shape, transposed):
    out_features, in_features, rank = shape
    weight = (
        random(base, in_features, out_features).T if transposed else random(base, out_features, in_features)
    )
    a, b = random(adapter, rank, in_features), random(adapter, out_features, rank) / rank
    exact = reference.row_norms(weight.double(), a.double(), b.double(), 1.5)
    eager = error(norm.row_norms(TORCH, [weight], [a], [b], [1.5]), exact)
    assert error(norm.row_norms(triton, [weight], [a], [b], [1.5]), exact) <= 2 * eager


@pytest.mark.parametrize(("base", "adapter"), DTYPE_PAIRS)
@pytest.mark.parametrize("shape", [(1, 1), (37, 67), (130, 272)])
def test_compose_forward_and_backward(triton, base, adapter, shape):
    z, dy = random(adapter, *shape), random(base, *reversed(shape)).T
    gain, bias = 1 + random(F32, shape[1]) / 100, random(base, shape[1])
    scaled = z.double() * gain

    assert_rounded_once(triton.compose(z, gain, None, dy.new_empty(shape)), scaled)
    assert_rounded_once(triton.compose(z, gain, bias, dy.new_empty(shape)), scaled + bias)
    rounded = z.to(base)  # beforehand, since the interpreter cuts digits off where a GPU rounds
    fresh = triton.compose(rounded.to(adapter), torch.ones_like(gain), bias, dy.new_empty(shape), True)
    assert torch.equal(fresh, rounded)
    without_bias = triton.compose_backward([dy], [z], [gain], [bias])[1]
    assert error(without_bias, (dy.double() * (z.double() - bias)).sum(0)) < 1e-5
    (dz,), dgain = triton.compose_backward([dy], [z], [gain])
    assert_rounded_once(dz, dy.double() * gain)
    assert_rounded_once(dgain, (dy.double() * z).sum(0))
    assert_rounded_once(triton.compose(z, gain, None, z), scaled)


@pytest.mark.parametrize(("base", "adapter"), DTYPE_PAIRS)
def test_the_self_check_passes(triton, base, adapter, monkeypatch):
    assert backend_after_self_check(monkeypatch, type(triton), base, adapter, DEVICE) == "triton"


# bf16 through a whole layer is left to the GPU cases of test_accuracy.py: the interpreter rounds it wrongly.
@pytest.mark.parametrize("precision", [(F32, F32, None), (F16, F32, F16), (F16, F32, None), (F16, F16, None)])
@pytest.mark.parametrize(("dropout", "formula"), [(0.0, "peft"), (0.1, "peft"), (0.1, "adapter")])
def test_a_whole_layer(chosen, dropout, formula, precision):
    model = dora_linear(base=precision[0], adapter=precision[1], lora_dropout=dropout, device=DEVICE)
    compare(model, precision, formula=formula)


@pytest.mark.parametrize(
    ("kind", "formula", "use_dora", "precision"),
    [
        ("silu", "adapter", True, (F16, F32, F16)),
        ("silu", "peft", True, (F16, F32, None)),
        ("tanh gelu", "adapter", False, (F32, F32, None)),
        ("gelu, up first", "adapter", True, (F32, F32, None)),
        ("biases", "adapter", True, (F16, F16, None)),
        ("joined", "peft", False, (F16, F32, F16)),
        ("joined, gate last", "adapter", True, (F16, F32, None)),
        ("attention", "adapter", True, (F16, F32, F16)),
        ("attention", "peft", True, (F32, F32, None)),
    ],
)
def test_a_whole_block(chosen, kind, formula, use_dora, precision):
    model = adapted_block(KINDS[kind], *precision[:2], DEVICE, lora_dropout=0.1, use_dora=use_dora)
    compare_block(model, precision, formula, reentrant=False)
    assert set(what_ran(model).backends.values()) == {"triton"}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_activations_stay_finite_far_from_zero(triton, name):
    zs = [torch.tensor([[-6e4, -100.0, 0.0, 100.0, 6e4]], device=DEVICE), torch.ones(1, 5, device=DEVICE)]
    (dgate, _), _, h = triton.activate_backward(Gate(name, True), zs, None, None, 0.0, zs[1].clone(), None)
    torch.testing.assert_close(h, zs[0].relu())
    torch.testing.assert_close(dgate.cpu(), torch.tensor([[0.0, 0.0, 0.5, 1.0, 1.0]]))


def test_the_dropout_kernel_draws_independent_masks_again_from_their_seeds(triton):
    x, p = random(F32, 61, 1031), 0.25
    seeds = [triton.draw_mask(x.shape, x.device, p) for _ in range(2)]
    kept, other = (triton.drop(seed, p, x) != 0 for seed in seeds)
    assert_independent(kept.cpu(), other.cpu(), p)
    gradient = x.half()
    assert torch.equal(triton.drop(seeds[0], p, x, gradient), x * kept)
    assert torch.equal(gradient, x.half() * kept)


def test_a_norm_keeps_its_digits_where_the_adapter_cancels(triton):
    weight, a, b = random(BF16, 70, 200) / 50, random(BF16, 8, 200), random(BF16, 70, 8)
    norms = norm.row_norms(triton, [weight], [torch.cat([a, a])], [torch.cat([b, -b], 1)], [20.0])
    assert error(norms, weight.double().norm(dim=1)) < 1e-3


def test_compiled_code_keeps_the_norms_kernel_and_fuses_the_rest_itself(chosen, monkeypatch):
    model, x, dy = dora_linear(device=DEVICE), random(F32, 4, 72), random(F32, 4, 104)
    expected = outputs(model, x, dy)
    launches = [
        counted(monkeypatch, chosen, name) for name in ("squared_norms", "compose", "compose_backward")
    ]
    fuse(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outputs(compiled, x, dy), expected)
    assert launches == [[1], [], []]


@pytest.mark.gpu
@pytest.mark.parametrize("base", [F32, BF16])
def test_the_self_check_passes_under_tf32(triton, base, request, monkeypatch):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    assert backend_after_self_check(monkeypatch, type(triton), base, F32, DEVICE) == "triton"


@pytest.mark.gpu
def test_cuda_picks_triton():
    model = dora_linear(device="cuda")
    fuse(model)
    model(torch.randn(4, 72, device="cuda"))
    assert layer_of(model).last_backend == "triton"


@pytest.mark.gpu
def test_offsets_beyond_32_bits(triton):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB")
    z = torch.ones((1 << 19) + 1, 4096, dtype=BF16, device="cuda")
    triton.compose(z, torch.full((4096,), 2.0, device="cuda"), None, z)
    assert (z[-1] == 2).all()


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "block"), [((130, 192), 64), ((6, 37), 64), ((9, 4096), 2048)])
def test_nf4_is_unpacked_to_bitsandbytes_own_bits(triton, bitsandbytes, dtype, nested, shape, block):
    functional, weight = bitsandbytes.functional, random(dtype, *shape) * random(dtype, shape[0], 1)
    packed, state = functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type="nf4"
    )
    if INTERPRETED:  # which truncates to half precision
        state.dtype = F32
    assert torch.equal(
        triton.unpack_nf4(packed, state, state.dtype), functional.dequantize_4bit(packed, state)
    )


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("backend", "launches"), [("auto", 2), ("torch", 0)])
def test_a_4_bit_layer_unpacks_with_the_kernel(triton, bitsandbytes, nested, backend, launches, monkeypatch):
    from perf.dora.ops.kernels import nf4 as kernel
    from tests.dora.test_quantised import nf4

    monkeypatch.setattr(backends, "best_backend", lambda *_: backends.SelfChecking.of(type(triton)))
    model, x, dy = nf4(device=DEVICE, nested=nested), random(F32, 5, 128), random(F32, 5, 96)
    expected = outputs(model, x, dy)
    fuse(model, backend=backend)
    outputs(model, x, dy), model.zero_grad()  # with the self-check
    calls = counted(monkeypatch, kernel, "launch")
    torch.testing.assert_close(outputs(model, x, dy), expected)
    assert len(calls) == launches
