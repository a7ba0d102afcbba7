"""What can be shown of the Triton path on a machine that has no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from perf.dora.ops import backends
from perf.dora.ops.backends import TORCH
from tests.dora.helpers import BF16, F16, F32

triton = pytest.importorskip("triton")

POINTERS = {F32: "*fp32", BF16: "*bf16", F16: "*fp16"}
# The most shared memory that a block gets, by compute capability: CUDA's programming guide.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def test_kernels_in_the_interpreter():
    # Triton reads the variable on import, and a process that has it cannot compile.
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_liger.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *files]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
    assert "skipped" not in done.stdout


def build(kernel, capability, pointers, constants, **options):
    """Compile as a launch on aligned tensors would."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types = {"scaling": "fp32", **pointers, **dict.fromkeys(constants, "constexpr")}
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name not in {*constants, "tokens", "scaling", "dropped_levels"}
    }
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert not races(built)
    return built


def races(built):
    """The tiles that a pipelined loop may overwrite while an asynchronous product still reads them.

    Such a product needs a buffer for every stage. Triton gives a tile one fewer if other arithmetic reads it
    too: https://github.com/triton-lang/triton/issues/6691.
    """
    code = built.asm["ttgir"]
    rings = re.findall(r"(%\w+) = ttg.memdesc_index %\w+\[.*?memdesc<(\d+)x", code)
    waits = re.findall(r"warp_group_dot_wait (.*) \{pendings = [1-9]", code)
    in_flight = {operand for operands in waits for operand in operands.split(", ")}
    return [tile for tile, buffers in rings if tile in in_flight and int(buffers) < built.metadata.num_stages]


def assert_no_spills(built, folder):
    (cubin := folder / "kernel.cubin").write_bytes(built.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage


def test_a_new_sequence_length_compiles_and_tunes_nothing():
    from perf.dora.ops.kernels import compose, norm

    for kernel in (compose.compose_kernel, compose.compose_backward_kernel):
        assert type(kernel) is triton.JITFunction and "tokens" in kernel.do_not_specialize
    assert "tokens" not in norm.norm_kernel.arg_names


@pytest.mark.parametrize(
    ("capability", "base", "adapter"),
    [
        (capability, base, adapter)
        for capability in SHARED_MEMORY_KIB
        for base, adapter in [(BF16, BF16), (F16, F16), (F32, F32), (BF16, F32)]
        if capability >= 80 or base != BF16  # which Turing lacks
    ],
    ids=str,
)
def test_kernels_compile_with_16_byte_loads_and_no_spills(capability, base, adapter, tmp_path):
    from perf.dora.ops.kernels import compose, dropout, norm

    narrow, wide = POINTERS[base], POINTERS[adapter]
    pointers = {
        **dict.fromkeys(["weight_ptr", "bias_ptr", "y_ptr", "dy_ptr", "x_ptr", "dropped_ptr"], narrow),
        **dict.fromkeys(["a_ptr", "b_ptr", "gram_ptr", "z_ptr", "dz_ptr", "gradient_ptr"], wide),
        **dict.fromkeys(["terms_ptr", "gain_ptr", "partials_ptr"], "*fp32"),
        "seed_ptr": "*i64",
    }
    blocks = {"BLOCK_TOKENS": compose.BLOCK_TOKENS, "BLOCK_OUT": compose.BLOCK_OUT}
    elementwise = [
        (compose.compose_kernel, blocks),
        (compose.compose_kernel, {**blocks, "bias_ptr": None}),
        (compose.compose_backward_kernel, {**blocks, "TOKENS_PER_PARTIAL": compose.TOKENS_PER_PARTIAL}),
        (dropout.drop_kernel, {"BLOCK": dropout.BLOCK}),
    ]
    for kernel, constants in elementwise:
        built = build(kernel, capability, pointers, constants, num_warps=compose.NUM_WARPS)
        assert_no_spills(built, tmp_path)
        assert "ld.global.v4" in built.asm["ptx"]
        assert built.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]

    for rank in (16, 384) if base == adapter else ():
        constants = {**norm.norm_constants(4096, rank, adapter, capability), "stride_in": 1}
        options = {"num_warps": norm.NUM_WARPS, "num_stages": norm.NUM_STAGES}
        built = build(norm.norm_kernel, capability, pointers, constants, **options)
        assert_no_spills(built, tmp_path)
        assert re.search(r"cp\.async\.cg\.shared\.global.*(0x10|16)\b|ld\.global\.v4", built.asm["ptx"])
        assert built.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]
        assert ("mma" in built.asm["ptx"]) == (adapter != F32 and capability >= 80), (
            "fp32 must not become TF32"
        )


class WrongGradient(backends.TorchBackend):
    def compose_backward(self, dy, z, gain):
        return super().compose_backward(dy, z * 1.05, gain)


class CannotLaunch(backends.TorchBackend):
    def norm_terms(self, *_):
        raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("broken", "cause"), [(WrongGradient, "magnitude gradient"), (CannotLaunch, "compiler")]
)
def test_a_failed_self_check_warns_and_falls_back(broken, cause, monkeypatch):
    monkeypatch.setattr("perf.dora.ops.triton_backend.TritonBackend", broken)
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=cause):
        assert backends.checked_triton(torch.device("cpu"), BF16, BF16) is TORCH
    assert torch.equal(torch.get_rng_state(), random_state)
