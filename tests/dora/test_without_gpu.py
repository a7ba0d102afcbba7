"""What can be shown of the Triton path on a machine that has no GPU."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from perf import paths
from perf.dora.ops import backends, self_check
from perf.dora.ops.gate import GELU, GELU_TANH, SILU
from perf.estimate.pricing import INSTRUCTIONS_PER_ELEMENT
from tests.dora.blocks import backend_after_self_check
from tests.dora.helpers import BF16, F16, F32, Operations

triton = pytest.importorskip("triton")

POINTERS = {F32: "*fp32", BF16: "*bf16", F16: "*fp16"}
# The most shared memory that a block gets, by compute capability: CUDA's programming guide.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def test_kernels_in_the_interpreter():
    # Triton reads the variable on import, and a process that has it cannot compile.
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_liger.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *files]
    if not find_spec("duckdb"):  # only the library is installed
        command += ["-k", "not benchmark"]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
    assert "skipped" not in done.stdout


def build(kernel, capability, pointers, constants, **options):
    """Compile as a launch on aligned tensors would."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from perf.dora.ops.kernels.launch import OPTIONS

    types = {"scaling": "fp32", **pointers, **dict.fromkeys(constants, "constexpr")}
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name not in {*constants, *kernel.do_not_specialize, "scaling"}
    }
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS | options)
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
    from perf.dora.ops.kernels import norm

    for kernel, *_ in elementwise_kernels():
        assert type(kernel) is triton.JITFunction and "tokens" in kernel.do_not_specialize
    assert "tokens" not in norm.norm_kernel.arg_names


def pointer_types(base, adapter):
    narrow = ["weight", "bias", "y", "dy", "x", "dropped", "h", "dh"]
    wide = ["a", "b", "z", "dz", "gradient", "z_gate", "z_up", "dz_gate", "dz_up", "ddropped"]
    types = dict.fromkeys(narrow, POINTERS[base]) | dict.fromkeys(wide, POINTERS[adapter])
    types |= dict.fromkeys(["gain", "partials"], "*fp32") | {"mask": "*i64"}
    return {f"{name}_ptr": kind for name, kind in types.items()}


def elementwise_kernels(activation=SILU):
    """Each as "adapter" dropout launches it."""
    from perf.dora.ops.kernels import activation as mlp
    from perf.dora.ops.kernels import compose, dropout

    return [
        (compose.compose_kernel, {"Z_HAS_BIAS": True}),
        (compose.compose_backward_kernel, {}),
        (dropout.drop_kernel, {}),
        (mlp.activate_kernel, {"ACTIVATION": activation}),
        (mlp.activate_backward_kernel, {"ACTIVATION": activation}),
    ]


def assert_lean(built, capability, folder):
    assert_no_spills(built, folder)
    assert re.search(r"cp\.async\.cg\.shared\.global.*(0x10|16)\b|ld\.global\.v4", built.asm["ptx"])
    assert built.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]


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
    from perf.dora.ops.kernels import norm

    pointers = pointer_types(base, adapter)
    for kernel, constants in elementwise_kernels():
        assert_lean(build(kernel, capability, pointers, constants), capability, tmp_path)

    for rank in (16, 384):
        constants = {**norm.norm_constants(4096, rank, adapter, capability), "stride_in": 1}
        options = {"num_warps": norm.NUM_WARPS, "num_stages": norm.NUM_STAGES}
        built = build(norm.norm_kernel, capability, pointers, constants, **options)
        assert_lean(built, capability, tmp_path)
        assert ("mma" in built.asm["ptx"]) == (adapter != F32 and capability >= 80), (
            "fp32 must not become TF32"
        )


@pytest.mark.parametrize(
    ("activation", "mask", "absent"),
    [(GELU, "*u1", ["bias"]), (GELU_TANH, None, ["mask", "gain", "partials", "ddropped", "gradient"])],
)
def test_the_kernels_other_forms_compile(activation, mask, absent, tmp_path):
    pointers = pointer_types(BF16, BF16) | {"mask_ptr": mask}
    for kernel, constants in elementwise_kernels(activation)[0 if mask else 3 :]:
        constants |= {name: None for name in kernel.arg_names if name.removesuffix("_ptr") in absent}
        assert_lean(build(kernel, 90, pointers, constants), 90, tmp_path)


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("nested", [False, True])
def test_the_nf4_kernel_compiles_to_16_byte_stores_without_shared_memory(capability, nested, tmp_path):
    from perf.dora.ops.kernels.nf4 import nf4_kernel

    pointers = {name: "*fp32" for name in nf4_kernel.arg_names if name.endswith("_ptr")}
    pointers |= {"packed_ptr": "*u8", "weight_ptr": "*fp16", "scales_ptr": "*u8" if nested else "*fp32"}
    absent = dict.fromkeys(() if nested else ("scale_table_ptr", "outer_scales_ptr", "offset_ptr"))
    built = build(nf4_kernel, capability, pointers, {"BLOCK": 64, "OUTER_BLOCK": 256} | absent)
    assert_no_spills(built, tmp_path)
    assert "st.global.v4" in built.asm["ptx"] and not built.metadata.shared


def test_estimates_count_the_instructions_that_the_kernels_have():
    from perf.dora.ops.kernels import launch

    counted = {}
    for kernel, constants in elementwise_kernels():
        code = build(kernel, 90, pointer_types(BF16, BF16), constants).asm["ptx"]
        (loop,) = re.findall(r"(?ms)^(\$L__BB\w+):.*?bra(?:.uni)?\s+\1;", code)
        body = code[code.index(f"{loop}:") : code.rindex(f"{loop};")]
        a_thread = launch.BLOCK_TOKENS.value * launch.BLOCK_COLUMNS.value // 128
        counted[kernel.__name__] = len(re.findall(r"(?m)^\s+[@a-z].*;", body)) / a_thread
    assert counted == pytest.approx(INSTRUCTIONS_PER_ELEMENT, rel=0.25)


@pytest.mark.skipif(not shutil.which("gcc"), reason="the mock driver is built with gcc")
@pytest.mark.parametrize("words", ["train 90 adapter peft", "compare_launches 80"])
def test_the_compiled_kernels_on_a_mock_card(words):
    program, *arguments = words.split()
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", f"tests.mock_gpu.{program}", *arguments]
    done = subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "fusion" not in done.stderr, done.stderr[-3000:]


class Sound(backends.TorchBackend):
    name = "sound"

    def drop(self, mask, p, x, gradient=None):
        return super().drop(self.drawn(mask, p, x), p, x, gradient)

    def activate_backward(self, gate, zs, gain, mask, p, dh, ddropped):
        return super().activate_backward(gate, zs, gain, self.drawn(mask, p, dh), p, dh, ddropped)

    def drawn(self, mask, p, x):
        """The check gives seeds, as the Triton back end draws them."""
        seeded = torch.Generator().manual_seed(0)
        return mask if mask.dtype is torch.bool else torch.rand(x.shape, generator=seeded) >= p


class WrongGradient(Sound):
    def compose_backward(self, dys, zs, *rest):
        return super().compose_backward(dys, [z * 1.05 for z in zs], *rest)


class WrongActivation(Sound):
    def activate(self, gate, *rest):
        return super().activate(gate._replace(name=GELU), *rest)


class DropsTooLittle(Sound):
    def drawn(self, mask, p, x):
        return super().drawn(mask, 0.5 * p, x)


class OtherMaskBackward(Sound):
    def activate_backward(self, gate, zs, gain, mask, p, dh, ddropped):
        return super().activate_backward(gate, zs, gain, self.drawn(mask, p, dh).flip(0), p, dh, ddropped)


class OneWrongRow(Sound):
    def squared_norms(self, *arguments):
        squares = super().squared_norms(*arguments)
        squares[-1] += 0.05 * squares.max()
        return squares


class CannotLaunch(Sound):
    def compose(self, *_):
        raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (WrongGradient, "compose_backward"),
        (WrongActivation, "activate"),
        (DropsTooLittle, "was dropped"),
        (OtherMaskBackward, "activate_backward"),
        (OneWrongRow, "norm"),
        (CannotLaunch, "compiler"),
    ],
)
def test_a_failed_self_check_warns_and_falls_back(broken, cause, monkeypatch):
    with pytest.warns(RuntimeWarning, match=cause):
        assert backend_after_self_check(monkeypatch, broken, BF16, BF16) == "torch"


def test_the_self_check_is_outside_the_callers_modes_and_leaves_the_random_stream_alone(monkeypatch):
    def run(kind):
        with Operations() as operations:
            name = backend_after_self_check(monkeypatch, kind, BF16, BF16)
        return name, operations.names, torch.rand(1)

    checked = run(Sound)
    monkeypatch.setattr(self_check, "_run_unit", lambda *_: None)
    monkeypatch.setattr(self_check, "_run_norm", lambda *_: None)
    assert checked[0] == "sound" and checked == run(Sound)
