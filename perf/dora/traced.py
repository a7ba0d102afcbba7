"""The same layer for torch.compile: whole-tensor operations without side effects, which it fuses itself."""

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from perf.dora.function import Frozen
from perf.dora.norm import norms_from
from perf.dora.torch_backend import sum_dtype


def traced_dora(
    x: Tensor,
    dropped: Tensor | None,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    magnitude: Tensor,
    frozen: Frozen,
    scaling: float,
) -> Tensor:
    """`x` is in the dtype of the base's products; `dropped`, `a` and `b` are in that of the adapter's."""
    wide = sum_dtype(a.dtype)

    def product(inputs: Tensor) -> Tensor:
        return linear(inputs, frozen.dense().to(x.dtype).to(inputs.dtype))

    def base(inputs: Tensor) -> Tensor:
        # Recomputed, or every dequantised weight would stay alive until the backward pass.
        return product(inputs) if frozen.unpack is None else checkpoint(product, inputs, use_reentrant=False)

    with torch.no_grad():
        weight = frozen.dense().to(x.dtype)
        mixed = 2 * linear(weight.to(a.dtype), a).to(wide) + scaling * (b @ (a @ a.T)).to(wide)
        norms = norms_from(weight.to(wide).square().sum(1), scaling * (mixed * b).sum(1))
    gain = magnitude.to(wide) / norms

    low_rank = scaling * linear(linear(x.to(a.dtype) if dropped is None else dropped, a), b).to(wide)
    if dropped is None:
        y = gain * (base(x) + low_rank)
    else:
        y = base(x) + (gain - 1) * base(dropped) + gain * low_rank
    return y if bias is None else y + bias
