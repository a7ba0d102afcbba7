"""What our units cost: layers that read one input, and a whole gated MLP. They are in perf/dora/ops."""

from collections.abc import Sequence

from perf.estimate.pricing import FP32_PRODUCTS, HALF_PRODUCTS, INSTRUCTIONS, INSTRUCTIONS_PER_ELEMENT
from perf.estimate.sketch.stock import Layer
from perf.estimate.sketch.tensors import BOOL, HALF, NF4, Tensor, product
from perf.workload.implementations import BASE_PRODUCTS, ELEMENTWISE, NORM, REST, Implementation

Tensors = Sequence[Tensor]
# Operations on gains and gradients, too small to count but for their launches.
SMALL_FOR_NORMS, SMALL_FOR_GAINS, SMALL_FOR_PEFTS_FORMULA = 4, 2, 7


def shared_input(x: Tensor, layers: Sequence[Layer], method: Implementation, drops: bool) -> Tensors:
    x.tape.part = ELEMENTWISE
    group = _Group(x, layers, method, drops)
    x, needs_dx = x.to(group.base), x.slot is not None
    ys = [x.like(group.output, width) for width in group.widths]
    group.forward(x)
    x.tape.saves()
    x.tape.record(ys, [x, group.adapters[0].a], lambda *dys: [group.backward(x, needs_dx)])
    x.tape.part = REST
    return ys


def gated_mlp(x: Tensor, layers: Sequence[Layer], method: Implementation, drops: bool) -> Tensor:
    """The activation's kernel also drops h, and applies the gains of gate and up where it can."""
    tape, width = x.tape, layers[-1].weight.columns
    tape.part = ELEMENTWISE
    inward = _Group(x, layers[:-1], method, drops, feeds_activation=True)
    down = _Group(x.like(inward.output, width), layers[-1:], method, drops, is_fed=True)
    x, needs_dx = x.to(inward.base), x.slot is not None
    y = x.like(down.output)
    ys = [] if method.is_dora and not inward.composes else [x.like(columns=own) for own in inward.widths]
    inward.forward(x)
    tape.saves()  # a checkpoint's second pass never reaches down
    first = len(tape.calls)
    h, *dropped = (x.like(columns=width) for _ in range(1 + drops))
    _kernel("activate_kernel", h, *(ys or inward.zs), *down.masks, *dropped)
    down.forward(h)
    if method.is_dora:
        tape.down = range(first, len(tape.calls)), sum(z.nbytes for z in down.zs)

    def backward(dy: Tensor) -> Sequence[Tensor | None]:
        dhs = [down.backward(x.view(width), needs_dx=True), *([x.like(columns=width)] if drops else [])]
        dys = [x.like(columns=own) for own in (*inward.widths, width)]
        _kernel("activate_backward_kernel", dys[-1], *(ys or inward.zs), *filter(None, dhs), *dys[:-1])
        del dhs, dys[-1]
        return [inward.backward(x, needs_dx)]

    tape.record([y], [x, inward.adapters[0].a], backward)
    tape.part = REST
    return y


def _kernel(name: str, first: Tensor, *others: Tensor) -> None:
    work = INSTRUCTIONS_PER_ELEMENT[name] * first.numel
    first.tape.launch(f"triton::{name}", first, *others, unit=INSTRUCTIONS, work=work)


class _Group:
    """Layers that read one input, with all that they save but that input."""

    def __init__(
        self,
        x: Tensor,
        layers: Sequence[Layer],
        method: Implementation,
        drops: bool,
        feeds_activation: bool = False,
        is_fed: bool = False,
    ) -> None:
        self.tape = tape = x.tape
        self.weights = [layer.weight for layer in layers]
        self.adapters = [layer.adapter for layer in layers if layer.adapter]
        self.widths = [weight.rows for weight in self.weights]
        own_masks, stored = drops and method.options.dropout == "peft", self.adapters[0].a
        self.drops, self.doubles = drops and not is_fed, own_masks and method.is_dora
        self.composes = method.is_dora and (self.doubles or not feeds_activation)
        self.base, self.rank, quantized = layers[0].compute, stored.rows, self.weights[0].dtype == NF4
        self.products = HALF if tape.autocasts else max(self.base, stored.dtype)
        self.output = x.dtype if quantized else self.base

        since, sides = len(tape.calls), len(layers) * x.columns + sum(self.widths)
        self.casts = Tensor(tape, self.rank, sides, self.products, counted=self.products != stored.dtype)
        tape.launch("aten::_foreach_copy_", self.casts, self.casts, self.casts)
        if method.is_dora:
            self._norms()
            tape.not_recomputed(since, once=method.reuses_norms)
            if method.reuses_norms:
                self.casts.keep_for_the_iteration()
        tape.beside_checkpoint += self.casts.held

        self.masks = [x.like(BOOL) for _ in layers] if own_masks else []
        for mask in self.masks:
            drawn = x.like(x.dtype if quantized and tape.autocasts else stored.dtype)
            tape.launch("aten::native_dropout", drawn, drawn, mask)
        self._small(drops and not own_masks)
        self.zs = [x.like(self.products, width) for width in self.widths] if method.is_dora else []
        self.hidden = x.like(self.products, self.rank * len(layers))

    def _norms(self) -> None:
        self.tape.part = NORM
        unit = HALF_PRODUCTS if self.products == HALF else FP32_PRODUCTS
        for weight in self.weights:
            dense = self._dense(weight) if weight.dtype == NF4 else weight
            self.tape.launch("triton::norm_kernel", dense, unit=unit, work=2 * self.rank * dense.numel)
        self._small(SMALL_FOR_NORMS + len(self.weights))
        self.tape.part = ELEMENTWISE

    def _dense(self, weight: Tensor) -> Tensor:
        if weight.dtype != NF4:
            return weight.to(self.base)
        self.tape.launch("triton::nf4_kernel", weight, dense := weight.like(self.base), part=BASE_PRODUCTS)
        return dense

    def _small(self, count: int) -> None:
        for _ in range(count):
            self.tape.launch("small operations")

    def _thin(self, wide: Tensor, count: int = 1) -> None:
        """Products with a side of the rank, which read or write `wide` once."""
        for _ in range(count):
            factor = Tensor(self.tape, self.rank, wide.columns, self.products, counted=False)
            product(wide.view(dtype=self.products), factor, wide.columns, thin=True)

    def _inputs(self, x: Tensor, *gradient: Tensor) -> Tensors:
        """The adapter's, under each mask."""
        dropped = [x.like() for _ in range(len(self.masks) or 1)] if self.drops else [x.view()]
        for each in dropped if self.drops else ():
            _kernel("drop_kernel", x, each, *gradient, *gradient)
        return [each.to(self.products) for each in dropped]

    def _base_products(self, narrow: Tensor, weight: Tensor, onto: Tensor) -> None:
        """PEFT's dropout formula has a second one, in the dtype of the adapter's products."""
        dense = self._dense(weight)
        product(narrow, dense, narrow.columns, into=onto, adds=True)
        if self.doubles:
            product(narrow.view(dtype=self.products), dense.to(self.products), narrow.columns, into=onto)
        if self.products != self.base:  # it cannot accumulate across dtypes
            self.tape.launch("aten::add_", *[onto.like(self.products)] * 3)

    def forward(self, x: Tensor) -> None:
        for dropped in (inputs := self._inputs(x)):
            self._thin(dropped)
        for weight in self.weights:
            self._thin(y := x.view(weight.rows))
            self._base_products(x, weight, y)
            self._small(self.doubles)
            if self.composes:
                _kernel("compose_kernel", y.view(dtype=self.products), y)
        del inputs

    def backward(self, x: Tensor, needs_dx: bool) -> Tensor | None:
        dzs = [z.like() for z in self.zs] if self.composes else []
        for dz in dzs:
            _kernel("compose_backward_kernel", dz, dz, dz.view(dtype=self.base))
        for width in self.widths:
            self._thin(x.view(width), 2)
        self._small(1 + SMALL_FOR_GAINS * bool(self.zs) + SMALL_FOR_PEFTS_FORMULA * self.doubles)
        dx = [x.like(self.products)] if needs_dx else []
        weights = list(map(self._dense, self.weights)) if self.doubles and dx else self.weights
        for index, dropped in enumerate(self._inputs(x, *dx)):
            self._thin(dropped, 1 + needs_dx)
            if index and dx:
                self.tape.launch("aten::add_", *dx * 3)
        del dropped
        for weight in weights if dx else ():
            self._base_products(x.view(weight.rows), weight, dx[0])
        for parameter in (each for adapter in self.adapters for each in adapter):
            if parameter and parameter.slot:
                self.tape.add_to_parameter(parameter.slot)
        return dx[0] if dx else None
