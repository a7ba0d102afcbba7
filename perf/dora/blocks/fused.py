"""The class that a block takes on, in front of its own."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from perf.dora.blocks import tracing
from perf.dora.blocks.shared_input import Together, hand_out
from perf.dora.blocks.tracing import Forward, Layout
from perf.dora.hooks import (
    REPLACED,
    bound_forward_name,
    change_class,
    is_forward_replaced,
    is_hooked,
    subclass_with,
)
from perf.dora.layers import plan
from perf.dora.layers.adapter import Unsupported
from perf.dora.layers.linear import FusedProduct
from perf.dora.passes.attention import knowing_mask
from perf.dora.passes.stack import MASK, Pass
from perf.dora.state import LayerState
from perf.options import Options

PLAIN_VALUES = (bool, int, float, str, type(None))


class BlockState(LayerState):
    def __init__(
        self, options: Options, _pickled_by_0_3: object = None, own_forward: Forward | None = None
    ) -> None:
        super().__init__(options)
        self.own_forward = own_forward  # one that was put on the instance, as Liger does
        self.layout: Layout | None = None
        # The attributes, its own and its activation's, that could steer its forward, and what the trace saw.
        self.read: list[tuple[str, list[str]]] = []
        self.seen: list[Any] = []
        self.latest_call = Pass()  # stands in for a pass, where there is none

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockState, (self.options, None, self.own_forward)


class FusedBlock(nn.Module):
    stock: ClassVar[type[nn.Module]]
    fused_state: BlockState

    def fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        state, forward = self.fused_state, self.stock_forward()
        if torch.compiler.is_compiling():  # the compiler fuses across layers by itself
            return forward(self, *args, **kwargs)
        current = state.current_pass()
        try:
            layers, gate = self.fast_layers(current)
            if gate:
                inputs = (*args, *kwargs.values())
                if len(inputs) != 1:
                    raise Unsupported("the call has further arguments")
                return plan.run(state, layers, inputs[0], gate)[0]
        except Unsupported as obstacle:
            state.record_obstacle(str(obstacle))
            layers = []
        if current and current.padding and MASK in kwargs:
            kwargs[MASK] = knowing_mask(current.padding, (id(state), MASK), kwargs[MASK])
        if not layers:
            return forward(self, *args, **kwargs)

        try:
            hand_out(layers, Together(state, layers))
            return forward(self, *args, **kwargs)
        finally:
            hand_out(layers, None)

    def stock_forward(self) -> Forward:
        return self.fused_state.own_forward or self.stock.forward

    def fast_layers(self, current: Pass | None = None) -> tuple[Sequence[FusedProduct], Any]:
        """The layers that may run together now, and an MLP's gate. Raises `Unsupported`."""
        state = self.fused_state
        if self._now_seen() != state.seen:
            self.adopt(tracing.layout_of(self, self.stock_forward()))
        if (layout := state.layout) is None:
            raise Unsupported(why_untraceable(self, self.stock_forward()))
        found: list[Any] = [self._modules[name] for name in layout.layers]
        layers = [layer for layer in found if isinstance(layer, FusedProduct)]
        if len(layers) < (len(found) if layout.gate else 2):
            raise Unsupported("too few of its layers are fused")

        is_hooked_now = any(
            is_hooked(module)
            for module in (self._modules.values() if layout.gate else layers)
            if module is not None
        )
        if (current or state.latest_call).is_hooked(id(state), is_hooked_now):
            raise Unsupported("a module inside it has hooks, or a forward that is not its own")
        return layers, layout.gate

    def adopt(self, layout: Layout | None) -> None:
        """Takes the result of a trace, and notes what that could have read."""
        state = self.fused_state
        inner = {name: child for name, child in self._modules.items() if tracing.is_traced_into(child)}
        state.read = [
            (name, [key for key, value in vars(module).items() if _may_steer(key, value)])
            for name, module in {"": self, **inner}.items()
        ]
        state.layout, state.plan = layout, None
        state.seen = self._now_seen()

    def _now_seen(self) -> list[Any]:
        children = self._modules
        seen: list[Any] = [self.stock_forward(), *map(type, children.values())]
        for name, keys in self.fused_state.read:
            attributes = vars(children.get(name, self))
            seen += [attributes.get(key) for key in keys]
        return seen

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and not is_candidate(self):  # PEFT has unloaded its adapters
            unfuse_block(self)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """Its class is made at run time, and cannot be found by name."""
        return _blank, (self.stock,), self.__getstate__()


def _may_steer(key: str, value: Any) -> bool:
    return not (key == "training" or key.startswith("_")) and (
        isinstance(value, PLAIN_VALUES) or callable(value)
    )


def _blank(stock: type) -> FusedBlock:
    return object.__new__(subclass_with(FusedBlock, stock))


def is_candidate(module: nn.Module) -> bool:
    """Whether it has the layers of a gated MLP or of attention, and enough of them are adapted."""
    adapted = sum(hasattr(module._modules[name], "lora_A") for name in tracing.linear_children(module))
    if adapted < 2 or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return False
    forward = getattr(module, "stock", type(module)).forward
    return len(tracing.linear_children(module)) > 2 or tracing.looks_like_gated_mlp(module, forward)


def why_untraceable(module: nn.Module, forward: Forward) -> str:
    if tracing.looks_like_gated_mlp(module, forward):
        return "it computes something other than down(act(gate) ⊙ up) with SiLU or GELU"
    return "none of its layers are seen to read one input in a row"


def traced(module: nn.Module) -> tuple[Layout, Forward | None]:
    """Also a method that was put on the instance in place of its forward. Raises `Unsupported`."""
    own_forward = module.fused_state.own_forward if isinstance(module, FusedBlock) else None
    if is_forward_replaced(module):
        found = vars(module)[bound_forward_name(module)]
        if not (isinstance(found, MethodType) and found.__self__ is module):
            raise Unsupported(REPLACED)
        own_forward = found.__func__
    forward = own_forward or getattr(module, "stock", type(module)).forward
    if (layout := tracing.layout_of(module, forward)) is None:
        raise Unsupported(why_untraceable(module, forward))
    return layout, own_forward


def fuse_block(module: Any, options: Options) -> None:
    """A block that cannot run as one keeps its class."""
    try:
        layout, own_forward = traced(module)
    except Unsupported:
        return
    if is_forward_replaced(module):
        vars(module)[name := bound_forward_name(module)] = MethodType(type(module).forward, module)
        if name == "forward":
            del vars(module)[name]
    if not isinstance(module, FusedBlock):
        stock: type = type(module)
        change_class(module, subclass_with(FusedBlock, stock))
        vars(module)["fused_state"] = BlockState(options)
    state = module.fused_state
    state.options, state.own_forward = options, own_forward
    module.adopt(layout)


def unfuse_block(block: FusedBlock) -> None:
    own_forward, was_replaced = vars(block).pop("fused_state").own_forward, is_forward_replaced(block)
    change_class(block, block.stock)
    if own_forward and not was_replaced:
        vars(block)[bound_forward_name(block)] = MethodType(own_forward, block)
