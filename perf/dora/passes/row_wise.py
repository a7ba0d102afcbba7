"""Modules without an adapter that treat each position alone, and so can skip padding as fused units do.

Those are linear layers, gated MLPs and norms. Each takes on a subclass of its own class, under the same name.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from perf.dora.blocks import tracing
from perf.dora.hooks import change_class, is_hooked, subclass_with
from perf.dora.ops import modes

STACK = "in_fused_stack"
FOUR_BIT = "bitsandbytes.nn.modules.Linear4bit"


class RowWise(nn.Module):
    stock: ClassVar[type[nn.Module]]

    def fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        current: Any = None if torch.compiler.is_compiling() else vars(self)[STACK].current()
        padding = current and current.padding
        if not (padding and len(args) == 1 and not kwargs and padding.fits(args[0])):
            return self.stock.forward(self, *args, **kwargs)
        if not padding.skips(id(self)) or current.is_hooked(id(self), any(map(is_hooked, self.children()))):
            return padding.watch(id(self), self.stock.forward(self, *args))
        rows = self.stock.forward(self, padding.take(args[0]))
        # A norm's output goes straight to the next site, unless a hook wants it.
        return padding.spread(rows, is_taken_next=_is_norm(self) and not self._forward_hooks)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """A copy has the stock class."""
        attributes = {name: value for name, value in self.__getstate__().items() if name != STACK}
        return object.__new__, (self.stock,), attributes


def find(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones inside `module`."""
    for child in module.children():
        if _is_linear(child) or _is_plain_mlp(child) or (_is_norm(child) and _treats_rows_alone(child)):
            yield child
        elif not isinstance(child, BaseTunerLayer):
            yield from find(child)


def _is_linear(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind in (nn.Linear, Conv1D) or f"{kind.__module__}.{kind.__name__}" == FOUR_BIT
    return is_known and not hasattr(module.weight, "device_mesh")  # tensor parallelism goes by the shape


def _is_plain_mlp(module: nn.Module) -> bool:
    layers, forward = (
        [module._modules[name] for name in tracing.linear_children(module)],
        type(module).forward,
    )
    if not (
        all(layer and _is_linear(layer) for layer in layers) and tracing.looks_like_gated_mlp(module, forward)
    ):
        return False
    return bool(tracing.layout_of(module, forward))


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not (module._modules or module._buffers)


@torch.no_grad()
def _treats_rows_alone(norm: Any) -> bool:
    """A name proves nothing, so it is tried on a batch, and on some of its rows in another order."""
    with suppress(Exception):
        weight, generator = norm.weight, torch.Generator().manual_seed(0)
        if weight.ndim == 1 and len(inspect.signature(type(norm).forward).parameters) == 2:
            x: Tensor = torch.randn(2, 3, len(weight), generator=generator, device="cpu").to(weight)
            whole, rows = (
                type(norm).forward(norm, x),
                type(norm).forward(norm, x[:, 1:].flatten(0, 1).flip(0)),
            )
            return modes.is_plain(whole) and torch.equal(whole[:, 1:].flatten(0, 1).flip(0), rows)
    return False


def install(module: nn.Module, stack: Any) -> None:
    if STACK not in vars(module):
        stock: type = type(module)
        change_class(module, subclass_with(RowWise, stock))
        vars(module)[STACK] = stack


def remove(module: nn.Module) -> None:
    if "stock" in vars(type(module)) and isinstance(module, RowWise):
        del vars(module)[STACK]
        change_class(module, module.stock)
