"""Tensors that have only a size, and as much of autograd and autocast as the layers need.

A tensor's bytes are counted for as long as Python refers to it, just as PyTorch's are. So a backward
function must refer to exactly what the real one saves.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perf.estimate.pricing import FP32_PRODUCTS, HALF_PRODUCTS, STREAMING, STRIDED, Call
from perf.workload.implementations import ADAPTER_PRODUCTS, BASE_PRODUCTS, ELEMENTWISE, REST

# A dtype is known by its bytes for one element. NF4 has an fp32 scale for every 64 weights.
FP32, HALF, BOOL, NF4 = 4, 2, 1, 1 / 2 + 4 / 64
Backward = Callable[..., Sequence["Tensor | None"]]


@dataclass(slots=True)
class Slot:
    """Where a tensor's gradient is summed. It outlives the tensor."""

    numel: float
    dtype: float
    is_parameter: bool = False
    gradient: "Tensor | None" = None


class Tape:
    """What one micro-batch launches, the memory that it holds, and its autograd graph."""

    def __init__(self, micro_batches: int, autocast: bool, training: bool) -> None:
        self.micro_batches, self.autocasts, self.training = micro_batches, autocast, training
        self.part = REST
        self.calls: list[Call] = []
        self.rarer_calls: dict[Call, int] = defaultdict(int)  # with their number in a whole iteration
        self.recomputed = 0  # how many calls a checkpoint repeats: it stops once the last tensor is saved
        self.down = range(0), 0.0  # the calls that repeat a last `down` unless it is kept, and its bytes
        self.live = self.peak = 0.0
        self.cached = 0.0  # bytes that stay from the first micro-batch to the last
        self.beside_checkpoint = (
            0.0  # bytes that the graph holds, even where a checkpoint drops what is saved
        )
        self._nodes: list[tuple[Backward, list[Slot | None], list[Slot], str]] = []

    def launch(
        self, operator: str, *tensors: "Tensor", unit: str = STREAMING, work: float = 0, part: str = ""
    ) -> None:
        """One kernel, which reads or writes each tensor once."""
        self.calls.append(Call(part or self.part, operator, unit, work, sum(t.nbytes for t in tensors)))

    def not_recomputed(self, since: int, once: bool = True) -> None:
        """The calls from that index on are made in forward passes alone, or `once` in an iteration.

        In inference the weights never change, so those were made before it.
        """
        while len(self.calls) > since:
            self.rarer_calls[self.calls.pop()] += self.training if once else self.micro_batches

    def saves(self) -> None:
        self.recomputed = len(self.calls)

    def record(self, outputs: Sequence["Tensor"], inputs: Sequence["Tensor"], backward: Backward) -> None:
        """`backward` takes a gradient for each output, and gives one for each input."""
        slots = [tensor.slot for tensor in inputs]
        if self.training and any(slots):
            own = [Slot(tensor.numel, tensor.dtype) for tensor in outputs]
            for tensor, slot in zip(outputs, own, strict=True):
                tensor.slot = slot
            self._nodes.append((backward, slots, own, self.part))

    def backward(self) -> None:
        while self._nodes:
            self._run_last_node()

    def _run_last_node(self) -> None:
        backward, inputs, outputs, self.part = self._nodes.pop()
        dys = [slot.gradient for slot in outputs]
        for output in outputs:
            output.gradient = None
        gradients = backward(*dys) if any(dys) else ()
        del dys
        for slot, gradient in zip(inputs, gradients, strict=False):
            if slot and gradient:
                self.accumulate(slot, gradient)

    def accumulate(self, slot: Slot, gradient: "Tensor") -> None:
        if gradient.numel > slot.numel:  # it was broadcast
            gradient = gradient.pass_to("aten::sum", 1, slot.numel)
        gradient = gradient.to(slot.dtype)
        if slot.is_parameter:
            self.add_to_parameter(slot)
        else:
            slot.gradient = pointwise("aten::add", slot.gradient, gradient) if slot.gradient else gradient

    def add_to_parameter(self, slot: Slot) -> None:
        """The first micro-batch's gradient is taken as it is."""
        addition = Call(REST, "aten::add_", STREAMING, 0, 3 * slot.numel * slot.dtype)
        self.rarer_calls[addition] += self.micro_batches - 1


class Tensor:
    """A matrix, or a stack of `copies` of one. Without `counted`, its memory is someone else's to count."""

    __slots__ = ("base", "columns", "copies", "dtype", "held", "nbytes", "numel", "rows", "slot", "tape")

    def __init__(
        self, tape: Tape, rows: float, columns: float, dtype: float, copies: float = 1, counted: bool = True
    ) -> None:
        self.tape, self.rows, self.columns, self.dtype, self.copies = tape, rows, columns, dtype, copies
        self.numel = rows * columns * copies
        self.nbytes = self.numel * dtype
        self.held = self.nbytes if counted else 0
        self.slot: Slot | None = None  # only if it needs a gradient
        self.base: Tensor | None = None  # that a view keeps alive, or a parameter's cast under autocast
        tape.live += self.held
        if tape.live > tape.peak:
            tape.peak = tape.live

    def __del__(self) -> None:
        self.tape.live -= self.held

    def like(self, dtype: float = 0, columns: float = 0) -> "Tensor":
        return Tensor(self.tape, self.rows, columns or self.columns, dtype or self.dtype, self.copies)

    def view(self, columns: float = 0, dtype: float = 0) -> "Tensor":
        """Detached, and perhaps of only some columns."""
        view = Tensor(self.tape, self.rows, columns or self.columns, dtype or self.dtype, self.copies, False)
        view.base = self
        return view

    def pass_to(self, operator: str, rows: float, columns: float, dtype: float = 0) -> "Tensor":
        """One pass that gives another shape, as a sum or a gather does."""
        result = Tensor(self.tape, rows, columns, dtype or self.dtype)
        self.tape.launch(operator, self, result)
        return result

    def to(self, dtype: float) -> "Tensor":
        if dtype == self.dtype:
            return self
        result = self.like(dtype)
        if self.dtype == NF4:
            part = REST if self.tape.part == REST else BASE_PRODUCTS
            self.tape.launch("bitsandbytes::dequantize_4bit", self, result, part=part)
        elif dtype < self.dtype:  # narrowing has a vectorized kernel of its own
            self.tape.launch("aten::_to_copy", self, result)
        else:
            self.tape.launch("aten::_to_copy", self, result, unit=STRIDED, work=self.numel)
        self.tape.record([result], [self], _unchanged)
        return result

    def autocast(self) -> "Tensor":
        """Autocast keeps its cast of a parameter that is trained."""
        tape = self.tape
        if not tape.autocasts or self.dtype != FP32:
            return self
        if not (self.slot and self.slot.is_parameter):
            return self.to(HALF)
        if self.base is None:
            since, self.base = len(tape.calls), self.to(HALF)
            tape.not_recomputed(since)
            self.base.keep_for_the_iteration()
        return self.base

    def keep_for_the_iteration(self) -> None:
        self.tape.live -= self.held
        self.tape.cached += self.held
        self.held = 0

    def __add__(self, other: "Tensor") -> "Tensor":
        result = pointwise("aten::add", self, other)
        self.tape.record([result], [self, other], lambda dy: (dy, dy))
        return result

    def __mul__(self, other: "Tensor") -> "Tensor":
        factors = (other if self.slot else None, self if other.slot else None)
        if any(factors):
            self.tape.saves()
        result = pointwise("aten::mul", self, other)
        self.tape.record(
            [result],
            [self, other],
            lambda dy: [each and pointwise("aten::mul", dy, each) for each in factors],
        )
        return result

    def scaled(self) -> "Tensor":
        result = pointwise("aten::mul", self)
        self.tape.record([result], [self], lambda dy: [pointwise("aten::mul", dy)])
        return result

    def split(self, widths: Sequence[float]) -> list["Tensor"]:
        if len(widths) == 1:
            return [self]
        parts, columns = [self.view(width) for width in widths], self.columns
        self.tape.record(parts, [self], lambda *dys: [dys[0].pass_to("aten::cat", dys[0].rows, columns)])
        return parts


def _unchanged(dy: Tensor) -> Sequence[Tensor]:
    return (dy,)


def pointwise(operator: str, first: Tensor, second: Tensor | None = None, strided: bool = False) -> Tensor:
    """Operands of unlike dtypes or layouts make CUDA work out each element's address by itself."""
    if second is None:
        operands, result = [first], first.like()
    else:
        largest = first if first.numel >= second.numel else second
        operands, result = [first, second], largest.like(max(first.dtype, second.dtype))
        strided = strided or (first.nbytes != second.nbytes and second.dtype != BOOL)
    if strided or any(each.base and each.base.columns > each.columns for each in operands):
        first.tape.launch(operator, *operands, result, unit=STRIDED, work=result.numel)
    else:
        first.tape.launch(operator, *operands, result)
    return result


def product(
    left: Tensor,
    right: Tensor,
    inner: float,
    thin: bool = False,
    into: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """Over the side of length `inner`, and `into` a tensor if one is given. An adapter's is `thin`."""
    tape, rows, columns = left.tape, left.numel / inner, right.rows * right.columns / inner
    result, part = into or Tensor(tape, rows, columns, left.dtype), tape.part
    if part == ELEMENTWISE:
        part = ADAPTER_PRODUCTS if thin else BASE_PRODUCTS
    unit = HALF_PRODUCTS if left.dtype == HALF else FP32_PRODUCTS
    tensors = (left, right, result, result) if adds else (left, right, result)
    tape.launch("aten::mm", *tensors, unit=unit, work=2 * rows * inner * columns, part=part)
    return result


def linear(x: Tensor, weight: Tensor, thin: bool = False) -> Tensor:
    """`weight` is [out, in]. A 4-bit one is dequantized in each direction."""
    weight, x = weight.autocast(), x.autocast()
    saved_x, saved_weight = x if weight.slot else None, weight if x.slot else None
    size = weight.rows, weight.columns, x.dtype, weight.copies
    if saved_x or saved_weight:
        x.tape.saves()
    y = product(x, weight.to(x.dtype), x.columns, thin)

    def backward(dy: Tensor) -> Sequence[Tensor | None]:
        dweight = saved_x and product(dy, saved_x, dy.rows, thin, into=Tensor(dy.tape, *size))
        return saved_weight and product(dy, saved_weight.to(dy.dtype), dy.columns, thin), dweight

    x.tape.record([y], [x, weight], backward)
    return y


def dropout(x: Tensor) -> Tensor:
    y, mask = x.like(), x.like(BOOL)
    x.tape.launch("aten::native_dropout", x, y, mask)
    x.tape.record([y], [x], lambda dy: [pointwise("aten::native_dropout_backward", dy, mask)])
    return y
