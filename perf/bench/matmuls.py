"""The floor under every implementation: a LoRA layer's eight matrix products, with no elementwise pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perf.bench.models import DTYPES
from perf.bench.subject import ADAPTER, Subject, overridden
from perf.dora.backends import TORCH, best_backend
from perf.dora.support import base_weight
from perf.dora.torch_backend import TorchBackend


@contextmanager
def products_only(subject: Subject, requested_backend: str) -> Iterator[str]:
    """Yields the name of the back end, whose products are those of `fused`."""
    dtype = DTYPES[subject.workload.precision]
    on_cpu = subject.device.type == "cpu"
    backend = best_backend(subject.device, dtype, dtype) if on_cpu and requested_backend == "auto" else TORCH

    def forward_of(layer: Any) -> Any:
        a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        casts = (a.detach().to(dtype), b.detach().to(dtype))  # before the clock starts
        return partial(_Products.apply, a, b, casts, layer, backend)

    with overridden(subject.layers, "forward", forward_of):
        yield backend.name


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _a: Tensor, _b: Tensor, casts: Any, layer: Any, backend: TorchBackend, x: Tensor
    ) -> Tensor:
        (a, b), weight, scaling = casts, base_weight(layer), layer.scaling[ADAPTER]
        rows = x.flatten(0, -2).to(a.dtype)
        hidden = backend.product(rows, a.T)
        y = backend.add_product_(backend.product(hidden, b.T, scaling), rows, weight.T)
        ctx.save_for_backward(rows, hidden)
        ctx.rest = (a, b, weight, scaling, backend)
        if layer.base_layer.bias is not None:
            y += layer.base_layer.bias
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, hidden), (a, b, weight, scaling, backend) = ctx.saved_tensors, ctx.rest
        shape, dy, dx = dy.shape[:-1], dy.flatten(0, -2), None
        dhidden = backend.product(dy, b, scaling)
        if ctx.needs_input_grad[-1]:
            dx = backend.add_product_(backend.product(dhidden, a), dy, weight).view(*shape, -1)
        return backend.product(dhidden.T, rows), backend.product(dy.T, hidden, scaling), None, None, None, dx
