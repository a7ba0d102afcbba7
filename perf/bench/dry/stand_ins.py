"""Makes this process take CUDA's path on fake CPU tensors. It cannot be undone.

Fake CUDA tensors would need none of this, but a CPU build of PyTorch cannot differentiate them.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import linear
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import masking_utils

from perf.bench.dry.meter import Meter
from perf.dora import window
from perf.dora.ops import backends, modes, spare
from perf.keeping import Kept

aten = torch.ops.aten
# Those of CUDA's autocast rules that a language model meets and a CPU's autocast lacks: they run in fp32.
WIDENED_ON_CUDA = (
    *("exp", "expm1", "log", "log1p", "reciprocal", "rsqrt", "softplus", "pow.Tensor_Scalar"),
    *("layer_norm", "rms_norm", "group_norm"),
)
ACCUMULATED_IN_FP32 = (
    "sum",
    "sum.dim_IntList",
    "cumsum",
    "softmax.int",
    "log_softmax.int",
    "linalg_vector_norm",
)
RECENT_CAPABILITY = (9, 0)
DELTA_RULE_CHUNK = 64
_rules = torch.library.Library("aten", "IMPL")
_four_bit_rules = torch.library.Library("bitsandbytes", "IMPL")


def install(as_cuda: bool) -> None:
    vars(modes)["PLAIN_TENSORS"] += (FakeTensor,)
    vars(window)["fingerprint"] = lambda weights: Meter.current().fingerprint(weights)
    vars(torch.utils)["swap_tensors"] = _swap
    # Unable to look at the positions, transformers would take each sequence for several, and mask it.
    vars(masking_utils)["find_packed_sequence_indices"] = lambda _positions: None
    if find_spec("bitsandbytes"):
        _fake_bitsandbytes()
    # A step in the middle of a run, on a device with room. What a job can do without is no part of its peak.
    vars(spare)["what_to_keep"] = lambda *_: Kept(casts=True, downs=True)
    keep = lambda _, tensors: Meter.current().uncounted(tensors) if as_cuda else tensors  # noqa: E731
    setattr(spare.Budget, "keep_down", keep)  # noqa: B010
    if not as_cuda:
        vars(backends)["best_backend"] = lambda *_: backends.TORCH
        return

    setattr(FakeTensor, "is_cpu", False)  # noqa: B010
    setattr(FakeTensor, "is_cuda", True)  # noqa: B010
    vars(torch.cuda)["get_device_capability"] = lambda _device: RECENT_CAPABILITY
    _follow_cudas_autocast()
    _rules.impl("dropout", _fused_dropout, "AutogradCPU")
    _rules.impl("scaled_dot_product_attention", _fused_attention, "AutogradCPU")
    register_module_module_registration_hook(_use_delta_rule_kernels)
    kernels = _recording_triton_backend()
    if find_spec("triton"):
        _record_others_kernels()
    vars(backends)["best_backend"] = lambda *_: kernels


def _swap(old: Tensor, new: Tensor) -> None:
    """For `Module.to`. PyTorch's own refuses tensors that are weakly referred to, as a fake mode's are."""
    old.__dict__, new.__dict__ = new.__dict__, old.__dict__
    torch._C._swap_tensor_impl(old, new)


def _follow_cudas_autocast() -> None:
    for name in (*WIDENED_ON_CUDA, *ACCUMULATED_IN_FP32):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        _rules.impl(name, _in_fp32(operator, name in ACCUMULATED_IN_FP32), "AutocastCPU")
    # PEFT, and our layers after it, ask about CUDA's autocast by name.
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    vars(torch)["is_autocast_enabled"] = lambda _device="cuda": enabled("cpu")
    vars(torch)["get_autocast_dtype"] = lambda _device: dtype("cpu")


def _in_fp32(operator: Any, takes_dtype: bool) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            if not takes_dtype:
                return operator(*map(widened, args), **kwargs)
            named = dict(zip(names[1:], args[1:], strict=False)) | kwargs
            if args[0].is_floating_point() and named.get("dtype") is None:
                named["dtype"] = torch.float32
            return operator(args[0], **named)

    return call


def _fused_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout(x, p, True)[0] if train and p else x


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    _dropout: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    """Like CUDA's kernels, the CPU's keeps no square of scores. PyTorch would not always choose it."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_zeros(()))
    if value.shape[-1] != query.shape[-1]:  # which only the CPU's cannot take
        padded = torch.nn.functional.pad(value, (0, query.shape[-1] - value.shape[-1]))
        return _fused_attention(query, key, padded, mask, 0.0, is_causal)[..., : value.shape[-1]]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=mask
    )[0]


class _DeltaRule(torch.autograd.Function):
    """flash-linear-attention's kernels, as passes over their operands and over a state for every chunk.

    Without that package transformers loops over the chunks in Python, which nobody trains with for long.
    """

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        return _DeltaRule.passes(operands, torch.empty_like(operands[2]))[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        _DeltaRule.passes(operands := ctx.saved_tensors, dy)  # the states are computed again
        return _DeltaRule.passes(operands, *map(torch.empty_like, operands))

    @staticmethod
    def passes(operands: tuple[Tensor, ...], *outputs: Tensor) -> tuple[Tensor, ...]:
        (batch, tokens, _, key_size), value = operands[1].shape, operands[2]
        states = value.new_empty(batch, -(-tokens // DELTA_RULE_CHUNK), key_size, *value.shape[2:])
        Meter.current().kernel("delta_rule_states", [*operands, states])
        Meter.current().kernel("delta_rule", [*operands, states, *outputs])
        return outputs


def _use_delta_rule_kernels(parent: torch.nn.Module, *_: Any) -> None:
    def kernels(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
        return _DeltaRule.apply(query, key, value, g, beta), None

    if "torch_chunk_gated_delta_rule" in (names := vars(sys.modules[type(parent).__module__])):
        names["torch_chunk_gated_delta_rule"] = kernels


def _recording_triton_backend() -> Any:
    """The library's own back end and launchers, imported with a stand-in for Triton, which may be missing."""
    names = ("tensor", "float32", "bfloat16", "float16")
    language = SimpleNamespace(**dict.fromkeys(names), constexpr=lambda value: SimpleNamespace(value=value))
    triton = SimpleNamespace(
        jit=lambda function=None, **_: function or (lambda decorated: decorated),
        next_power_of_2=lambda size: 1 << (size - 1).bit_length(),
        language=language,
    )
    stand_ins: dict[str, Any] = {"triton": triton, "triton.language": language}
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    from perf.dora.ops.kernels import launch

    vars(launch)["launch"] = lambda kernel, _grid, tensors, *_, **__: Meter.current().kernel(
        kernel.__name__, tensors
    )
    from perf.dora.ops.triton_backend import TritonBackend

    for name in stand_ins:
        del sys.modules[name]
    sys.modules.update(real)
    return TritonBackend()


def _record_others_kernels() -> None:
    """Liger's."""
    from triton import JITFunction

    def run(kernel: Any, *arguments: Any, **more: Any) -> None:
        Meter.current().kernel(kernel.__name__, [*arguments, *more.values()])

    JITFunction.run = run


def _fake_bitsandbytes() -> None:
    from bitsandbytes import functional, nn

    class Params4bit(FakeTensor):
        """bitsandbytes' class cannot wrap a fake tensor, and PEFT knows it by this name."""

        compress_statistics, quant_type = False, "nf4"

    def quantized(_class: type, weight: Tensor, *_: Any, **__: Any) -> Tensor:
        packed, state = functional.quantize_4bit(weight, compress_statistics=False, quant_type="nf4")
        parameter = torch.nn.Parameter(packed, requires_grad=False)
        parameter.__class__ = Params4bit  # type: ignore[assignment]
        vars(parameter)["quant_state"] = state
        return parameter

    def product(
        x: Tensor,
        packed: Tensor,
        shape: Any,
        scales: Tensor,
        block: int,
        kind: str,
        bias: Any = None,
        *_: Any,
    ) -> Tensor:
        """As on CUDA for more than a few tokens."""
        weight = torch.ops.bitsandbytes.dequantize_4bit(packed, scales, block, kind, shape, x.dtype)
        return linear(x, weight, bias)

    nn.Params4bit.__new__ = quantized
    # PEFT copies a layer only to read its weight. A fake bias would take the whole fake mode with it.
    nn.Linear4bit.__deepcopy__ = lambda layer, _memo: layer
    functional.create_dynamic_map = lambda **_: torch.empty(2**8)  # the 8-bit optimizer's table
    _four_bit_rules.impl("gemm_4bit", product, "AutogradCPU")
