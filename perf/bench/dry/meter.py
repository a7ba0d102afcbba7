"""Hears every operation on fake tensors, and counts its work, its memory traffic and the live bytes."""

import math
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from perf.bench.breakdown import is_base_product
from perf.dora.profiling import LAYER_SPAN, NORM_SPAN, UNPACK_SPAN
from perf.estimate.pricing import (
    ATTENTION,
    FP32_PRODUCTS,
    HALF_PRODUCTS,
    INSTRUCTIONS,
    INSTRUCTIONS_PER_ELEMENT,
    STREAMING,
    STRIDED,
    Call,
)
from perf.workload.implementations import ADAPTER_PRODUCTS, BASE_PRODUCTS, ELEMENTWISE, NORM, REST

aten = torch.ops.aten
LAUNCH_NOTHING = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.lift_fresh, aten._local_scalar_dense, aten.set_),
}
# They write their first argument without reading it, or take only its shape.
IGNORE_FIRST_VALUES = {
    *(aten.copy_, aten.fill_, aten.zero_, aten.bernoulli_),
    *(aten.ones_like, aten.zeros_like, aten.new_zeros, aten.new_ones, aten.full_like),
}
READ_A_FEW_ROWS = {aten.embedding, aten.nll_loss_forward, aten.index_select, aten.index}
COPIES = {aten._to_copy, aten.copy_, aten.clone}
FORWARD_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu_backward
PARTS_OF_SPANS = {NORM_SPAN: NORM, UNPACK_SPAN: BASE_PRODUCTS}
UNDERSTOOD = ("aten", "bitsandbytes")
DEVICE = torch.ops.prim.device.default
BLOCK_BYTES = 512  # CUDA's allocator rounds up to this


class Moment(NamedTuple):
    after: tuple[str, int]  # an operator and the bytes that it made, by which two models' moments are matched
    live_bytes: int


class Meter(TorchDispatchMode):
    def __init__(self, resident: Iterable[Tensor], tokens: int) -> None:
        super().__init__()
        self.calls: Counter[Call] = Counter()
        # A list for each pass, forward or backward.
        self.passes: list[list[Moment]] = []
        self._tokens, self._in_backward = tokens, True
        self._live_bytes, self._storages = 0, weakref.WeakSet[torch.UntypedStorage]()
        self._spans: list[tuple[str, tuple[int, ...]]] = []
        # A backward node belongs to the layer whose forward made it, which its number tells.
        self._first_nodes: list[int] = [0]
        self._layers: list[tuple[int, ...]] = [()]
        self._track(resident)

    @staticmethod
    def current() -> "Meter":
        return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Meter))

    @contextmanager
    def span(self, name: str, sizes: tuple[int, ...]) -> Iterator[None]:
        self._spans.append((name, sizes))
        if name == LAYER_SPAN:
            self._nodes_now_belong_to(sizes)
        try:
            yield
        finally:
            self._spans.pop()
            if name == LAYER_SPAN:
                self._nodes_now_belong_to(())

    def uncounted(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Others like them, whose bytes are no part of the peak."""
        with _pop_mode_temporarily():
            twins = [torch.empty_like(tensor) for tensor in tensors]
        self._storages.update(twin.untyped_storage() for twin in twins)
        return twins

    def kernel(self, name: str, arguments: Sequence[Any]) -> None:
        """A Triton kernel: one pass over its tensors. The norm's also multiplies B by A."""
        tensors, unit, work = _tensors(arguments), STREAMING, 0
        if self._part() == NORM:
            weight, a = tensors[:2]
            unit, work = _product_unit(a), 2 * len(a) * weight.numel()
        elif name in INSTRUCTIONS_PER_ELEMENT:
            unit, work = INSTRUCTIONS, INSTRUCTIONS_PER_ELEMENT[name] * tensors[0].numel()
        self.calls[Call(self._part(), f"triton::{name}", unit, work, _bytes(tensors))] += 1

    def fingerprint(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """They are read, written and read again. Its chunks would not grow evenly with the model's depth."""
        self.calls[Call(NORM, "fingerprint", STREAMING, 0, 3 * _bytes(weights))] += 1
        return []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is DEVICE:  # half of all calls, and no work of a real run's
            return args[0].fake_device
        packet, kwargs = operator.overloadpacket, kwargs or {}
        if packet is aten._local_scalar_dense and args[0].dtype is torch.int64 and args[0].constant is None:
            return 1  # the seed of a CPU's dropout mask, or Liger's count of labels
        if packet is aten._local_scalar_dense and self._part() == NORM:
            return False  # whether the factored norm has cancelled
        if packet is aten.equal:
            return True  # Liger asks whether the loss is scaled
        result = operator(*args, **kwargs)
        if operator.is_view or not (
            outputs := _tensors(result) or _tensors(args)[: operator._schema.is_mutable]
        ):
            return result

        in_backward = torch._C._current_graph_task_id() >= 0
        if in_backward != self._in_backward or not self.passes:
            self._in_backward = in_backward
            self.passes.append([])
        made = self._track(outputs)
        self.passes[-1].append(Moment((operator.name(), made), self._live_bytes))
        if packet not in LAUNCH_NOTHING:
            self.calls[self._call(operator, args, kwargs, result, outputs)] += 1
        return result

    def _track(self, tensors: Iterable[Tensor]) -> int:
        made = 0
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._storages:
                self._storages.add(storage)
                made += (size := BLOCK_BYTES * math.ceil(storage.nbytes() / BLOCK_BYTES))
                weakref.finalize(storage, self._free, size)
        self._live_bytes += made
        return made

    def _free(self, size: int) -> None:
        self._live_bytes -= size

    def _nodes_now_belong_to(self, layer: tuple[int, ...]) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._layers.append(layer)

    def _layer(self) -> tuple[int, ...]:
        """The inputs and outputs of each adapted layer that is at work."""
        if self._spans:
            return next((sizes for name, sizes in self._spans if name == LAYER_SPAN), ())
        # With gradients on, it is a checkpointed block that runs again inside a node.
        if not torch.is_grad_enabled() and (node := torch._C._current_autograd_node()):
            return self._layers[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        return ()

    def _part(self) -> str:
        if self._spans and (part := PARTS_OF_SPANS.get(self._spans[-1][0])):
            return part
        return ELEMENTWISE if self._layer() else REST

    def _call(self, operator: Any, args: Any, kwargs: Any, result: Any, outputs: list[Tensor]) -> Call:
        packet, part, name = operator.overloadpacket, self._part(), operator._schema.name
        inputs = _tensors([args, {key: value for key, value in kwargs.items() if key != "out"}])
        if packet in IGNORE_FIRST_VALUES | READ_A_FEW_ROWS or kwargs.get("beta") == 0:
            inputs = inputs[1:]
        if packet is aten._foreach_copy_:
            inputs, outputs = args[1], args[0]
        elif result is None:  # an optimizer's, which writes about all that it reads
            outputs = inputs
        traffic = _bytes(inputs) + _bytes(outputs)

        if packet in (FORWARD_ATTENTION, BACKWARD_ATTENTION):
            unit = ATTENTION if args[0].element_size() == 2 else FP32_PRODUCTS
            return Call(part, name.replace("_for_cpu", ""), unit, _attention_flops(operator, args), traffic)
        if formula := flop_registry.get(aten.addmm if packet is aten.addmm_ else packet):
            if part == ELEMENTWISE:
                sides = [*inputs[-2].shape[-2:], inputs[-1].shape[-1]]
                is_base = is_base_product(sides, [self._tokens], self._layer())
                part = BASE_PRODUCTS if is_base else ADAPTER_PRODUCTS
            return Call(
                part, name, _product_unit(outputs[0]), formula(*args, **kwargs, out_val=result), traffic
            )
        if packet is aten._grouped_mm:  # each row by one expert's weight
            return Call(part, name, _product_unit(result), 2 * args[0].numel() * args[1].shape[-1], traffic)
        if operator.namespace not in UNDERSTOOD:
            raise NotImplementedError(f"the work of {name} is unknown")
        if part == ELEMENTWISE and operator.namespace == "bitsandbytes":
            part = BASE_PRODUCTS
        if (packet in COPIES or torch.Tag.pointwise in operator.tags) and _is_strided(
            packet, inputs, outputs[0]
        ):
            return Call(part, name, STRIDED, outputs[0].numel(), traffic)
        return Call(part, name, STREAMING, 0, traffic)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _product_unit(operand: Tensor) -> str:
    return HALF_PRODUCTS if operand.element_size() == 2 else FP32_PRODUCTS


def _attention_flops(operator: Any, args: Any) -> int:
    """Two products forward and five backward. A causal kernel skips half, a masked one nothing."""
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
    products = 5 if operator.overloadpacket is BACKWARD_ATTENTION else 2
    return products * named["query"].numel() * named["key"].shape[2] * (1 if named.get("is_causal") else 2)


def _is_strided(packet: Any, inputs: list[Tensor], output: Tensor) -> bool:
    """CUDA loads whole vectors only where all operands have one dtype and layout. Else it works out each
    element's address and type by itself. Narrowing fp32 to half precision has a kernel of its own.
    """
    operands = [tensor for tensor in inputs if tensor.ndim]
    narrows = (
        packet in COPIES and output.element_size() == 2 and all(t.dtype == torch.float32 for t in operands)
    )
    dtypes = {tensor.dtype for tensor in (*operands, output)} - {torch.bool}
    return (len(dtypes) > 1 and not narrows) or any(_layout(t) != _layout(output) for t in operands)


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    return [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
