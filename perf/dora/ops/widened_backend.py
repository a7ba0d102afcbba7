"""Half-precision products for CPUs that have no half-precision arithmetic.

There PyTorch emulates them, several times slower than its fp32 products. Half-precision values are exact in
fp32 and both ways sum in fp32, so widening tiles of the operands gives the same result sooner. The gain has
nothing to do with DoRA, which is why this back end has its own name in reports and results.
"""

import torch
from torch import Tensor

from perf.dora.ops.torch_backend import TorchBackend, spans
from perf.dora.profiling import PRODUCT_SPAN, span

TILE = 1024
# Thinner products are bound by memory traffic, which widening would multiply.
MIN_WIDENED_SIDE = 8


class WidenedBackend(TorchBackend):
    name = "torch_widened"

    def biased_product_(
        self, out: Tensor, bias: Tensor | None, left: Tensor, right: Tensor, alpha: float
    ) -> Tensor:
        start = out if bias is None else out.copy_(bias)
        return self.addmm_(start, left, right, beta=float(bias is not None), alpha=alpha)

    def addmm_(self, out: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
        if out.dtype.itemsize > 2 or min(out.shape) < MIN_WIDENED_SIDE:
            return super().addmm_(out, left, right, beta=beta, alpha=alpha)
        with span(PRODUCT_SPAN, *left.shape, right.shape[1]):  # its tiles no longer show its size
            for rows in spans(out.shape[0], TILE):
                wide_left = left[rows].float()
                for columns in spans(out.shape[1], TILE):
                    tile = out[rows, columns]
                    wide = tile.float() if beta else torch.empty_like(tile, dtype=torch.float32)
                    tile.copy_(wide.addmm_(wide_left, right[:, columns].float(), beta=beta, alpha=alpha))
        return out
