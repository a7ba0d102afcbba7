"""DoRA as it is defined, with no shortcuts: what every fast path is checked against.

Shapes throughout the package: weight [out, in], a [rank, in], b [out, rank], magnitude [out].
"""

import torch
from torch import Tensor
from torch.nn.functional import linear


def row_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    return torch.linalg.vector_norm((weight + scaling * b @ a).detach(), dim=1)


def dora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    magnitude: Tensor | None,
    scaling: float,
    dropped: Tensor | None = None,
    formula: str = "peft",
) -> Tensor:
    """`dropped` is dropout(x), if there is dropout. Without a magnitude this is plain LoRA."""
    gain = 1.0 if magnitude is None else magnitude / row_norms(weight, a, b, scaling)
    return gained_linear(x, weight, bias, a, b, gain, scaling, dropped, formula)


def gained_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    gain: Tensor | float,
    scaling: float,
    dropped: Tensor | None,
    formula: str,
) -> Tensor:
    """The adapter's products are in A's dtype, which may be wider than the weight's."""
    seen, base = (x if dropped is None else dropped).to(a.dtype), linear(x.to(weight.dtype), weight)
    low_rank = linear(linear(seen, a), b) * (gain * scaling)
    if formula == "adapter" or dropped is None:
        y = gain * base + low_rank
    else:
        y = base + ((gain - 1) * linear(seen, weight.to(a.dtype)) + low_rank)
    return y if bias is None else y + bias
