"""Our units, after perf/dora/ops: layers that read one input, and a whole gated MLP."""

from collections.abc import Sequence

from perf.estimate.pricing import FP32_PRODUCTS, HALF_PRODUCTS, INSTRUCTIONS, INSTRUCTIONS_PER_ELEMENT
from perf.estimate.sketch.stock import Layer
from perf.estimate.sketch.tensors import BOOL, FP32, HALF, NF4, Tensor, pointwise, product
from perf.workload.implementations import ELEMENTWISE, NORM, REST, Implementation

Tensors = Sequence[Tensor]
# Up to so many tokens bitsandbytes multiplies by itself, and its product is then added to ours.
MAX_TOKENS_OF_BITSANDBYTES = 1536


def shared_input(x: Tensor, layers: Sequence[Layer], method: Implementation, drops: bool) -> Tensors:
    tape = x.tape
    tape.part = ELEMENTWISE
    group = _Group(x, layers, method, drops)
    x, needs_dx = x.to(group.base), x.slot is not None
    ys = [x.like(group.output, width) for width in group.widths]
    group.forward(x, group.drop(x, group.masks), ys)
    tape.saves()
    tape.record(ys, [x, group.adapters[0].a], lambda *dys: [group.backward(x, dys, needs_dx)])
    tape.part = REST
    return ys


def gated_mlp(x: Tensor, layers: Sequence[Layer], method: Implementation, drops: bool) -> Tensor:
    tape, width = x.tape, layers[-1].weight.columns
    tape.part = ELEMENTWISE
    inward = _Group(x, layers[:-1], method, drops)
    down = _Group(x.like(inward.output, width), layers[-1:], method, drops)
    x, needs_dx = x.to(inward.base), x.slot is not None
    y = x.like(down.output)
    # The activation's pass applies the gains, unless PEFT's dropout formula adds further terms.
    folded = method.is_dora and not inward.drops_from_base
    ys = [] if folded else [x.like(columns=own) for own in inward.widths]
    inward.forward(x, inward.drop(x, inward.masks), ys)
    tape.saves()  # a checkpoint's second pass never reaches down
    h = x.like(columns=width)
    dropped = h.like() if drops else h
    _kernel("activate_kernel", h, *(ys or inward.zs), *down.masks, *([dropped] if drops else []))
    down.forward(h, [dropped.to(down.products)], [y])

    def backward(dy: Tensor) -> Sequence[Tensor | None]:
        (dz,), (weight,) = down.upstream([dy]), down.unpacked()
        dhs = [down.through_dropped(0, dz, weight)]
        factors = (dy if down.drops_from_base else dz).to(down.base), weight.to(down.base)
        if drops:
            dhs.append(product(*factors, dy.columns))
        else:
            _add_product(dhs[0], *factors)
        del factors, weight
        dys, h = [x.like(columns=own) for own in inward.widths], x.like(columns=width)
        _kernel("activate_backward_kernel", h, *(ys or inward.zs), *down.masks, *dhs, *dys)
        del dhs
        if folded:
            inward.on_gains("aten::sum")
        product(down.hidden, h.to(down.products), h.rows, thin=True)
        del h
        down.hand_over_gradients()
        return [inward.backward(x, dys, needs_dx, through_gains=not folded)]

    tape.record([y], [x, inward.adapters[0].a], backward)
    tape.part = REST
    return y


def _kernel(name: str, first: Tensor, *others: Tensor) -> None:
    work = INSTRUCTIONS_PER_ELEMENT[name] * first.numel
    first.tape.launch(f"triton::{name}", first, *others, unit=INSTRUCTIONS, work=work)


def _add_product(onto: Tensor, left: Tensor, right: Tensor, thin: bool = False) -> None:
    if onto.dtype == left.dtype:
        product(left, right, left.columns, thin, onto, adds=True)
    else:
        pointwise("aten::add_", onto, product(left, right, left.columns, thin))


class _Group:
    """Layers that read one input, with all that they save but that input."""

    def __init__(self, x: Tensor, layers: Sequence[Layer], method: Implementation, drops: bool) -> None:
        self.tape = tape = x.tape
        self.weights = [layer.weight for layer in layers]
        self.adapters = [layer.adapter for layer in layers if layer.adapter]
        self.widths = [weight.rows for weight in self.weights]
        self.is_dora, self.drops = method.is_dora, drops
        self.drops_from_base = drops and method.is_dora and method.dropout == "peft"
        self.base, stored, quantized = layers[0].compute, self.adapters[0].a, self.weights[0].dtype == NF4
        self.products = HALF if tape.autocasts else max(self.base, stored.dtype)
        self.output = x.dtype if quantized else self.base

        rank, since = stored.rows, len(tape.calls)
        counted = self.products != stored.dtype
        self.a = [Tensor(tape, rank, x.columns, self.products, counted=counted) for _ in layers]
        self.b = [Tensor(tape, width, rank, self.products, counted=counted) for width in self.widths]
        if counted:
            parameters = [each for own in self.adapters for each in (own.a, own.b)]
            tape.launch("aten::_foreach_copy_", *self.a, *self.b, *parameters)
        if method.is_dora:
            self._norms()
        if method.is_dora and method.reuses_norms:
            tape.only_once(since)
            for cast in (*self.a, *self.b):
                cast.keep_for_the_iteration()
        tape.beside_checkpoint += sum(cast.held for cast in (*self.a, *self.b))
        # What was dequantized for the norms serves the forward pass too.
        norms_each_time = method.is_dora and not method.reuses_norms
        self.dense = [weight.to(self.base) for weight in self.weights] if norms_each_time else self.weights

        self.masks: list[Tensor] = []  # PEFT's own, one for each layer. Ours is only a seed
        if drops and method.dropout == "adapter":
            tape.launch("aten::randint")
        elif drops:
            drawn_as = x.dtype if quantized and tape.autocasts else stored.dtype
            self.masks = [x.like(BOOL) for _ in layers]
            for mask in self.masks:
                tape.launch("aten::native_dropout", x.like(drawn_as), x.like(drawn_as), mask)
        self.hidden = x.like(self.products, rank * len(layers))
        self.zs = [x.like(self.products, width) for width in self.widths] if method.is_dora else []

    def _norms(self) -> None:
        self.tape.part = NORM
        unit = HALF_PRODUCTS if self.products == HALF else FP32_PRODUCTS
        for weight, a, b in zip(self.weights, self.a, self.b, strict=True):
            dense = Tensor(self.tape, weight.rows, weight.columns, self.base, counted=False)
            self.tape.launch("triton::norm_kernel", dense, a, b, unit=unit, work=2 * a.rows * dense.numel)
            self.on_gains("aten::sum")
        self.on_gains("aten::sqrt_", "aten::threshold_", "aten::div")
        if len(self.weights) > 1:
            self.on_gains("aten::cat", "aten::cat")
        if self.adapters[0].a.dtype != FP32:
            self.on_gains("aten::_to_copy", "aten::_to_copy", "aten::_to_copy")
        self.tape.part = ELEMENTWISE
        if self.drops_from_base:
            self.on_gains("aten::sub")

    def on_gains(self, *operators: str) -> None:
        """Their tensors are too small to count."""
        for operator in operators:
            self.tape.launch(operator)

    def drop(self, x: Tensor, masks: Sequence[Tensor | None], dx: Tensor | None = None) -> Tensors:
        """The adapter's input under each mask. `dx` is masked in the same pass."""
        if not self.drops:
            return [x.view().to(self.products)]
        dropped = []
        for mask in masks or [None]:
            dropped.append(x.like())
            _kernel("drop_kernel", x, dropped[-1], *filter(None, (mask, dx)))
        return [each.to(self.products) for each in dropped]

    def _joined_a(self) -> Tensor:
        """Casts are made as rows of one tensor. Parameters have to be joined."""
        a, count = self.a[0], len(self.a)
        joined = Tensor(self.tape, count * a.rows, a.columns, a.dtype, counted=False)
        if count > 1 and a.dtype == self.adapters[0].a.dtype:
            self.tape.launch("aten::cat", joined, joined)
        return joined

    def forward(self, x: Tensor, dropped: Tensors, ys: Tensors) -> None:
        for own, a in zip(dropped, self.a if len(dropped) > 1 else [self._joined_a()], strict=True):
            product(own, a, x.columns, thin=True)
        hidden = self.hidden.view(self.a[0].rows)
        weights, self.dense = self.dense, []
        for index, (weight, b) in enumerate(zip(weights, self.b, strict=True)):
            y = ys[index] if ys else None
            z = self.zs[index] if self.zs else y  # plain LoRA computes in its output
            if z is None or z.dtype != self.products:
                z = x.like(self.products, b.rows)
            if self.drops_from_base and y:
                dense = weight.to(self.base)
                product(dropped[index], dense.to(self.products), x.columns, into=z)
                _kernel("compose_kernel", z, y)
                _add_product(y, hidden, pointwise("aten::mul", b, strided=True), thin=True)
                _add_product(y, x, dense)
                del dense
                continue
            product(hidden, b, b.columns, thin=True, into=z)
            if weight.dtype == NF4 and x.rows <= MAX_TOKENS_OF_BITSANDBYTES:
                self.tape.launch("aten::add_", z, z, product(x, weight.to(self.base), x.columns))
                # In its first pass, DoRA has the weight at hand from the norm.
                self.tape.rarer_calls[self.tape.calls[-1]] -= self.is_dora and self.tape.training
            else:
                _add_product(z, x, weight.to(self.base))
            if y and self.is_dora:
                _kernel("compose_kernel", z, y)
            elif y and y is not z:
                self.tape.launch("aten::copy_", z, y)

    def upstream(self, dys: Tensors, through_gains: bool = True) -> Tensors:
        """The gradient of each z, and with it those of B and the hidden state."""
        if self.is_dora and through_gains:
            dzs = [z.like() for z in self.zs]
            for tensors in zip(dys, self.zs, dzs, strict=True):
                _kernel("compose_backward_kernel", *tensors)
            self.on_gains("aten::sum")
        else:
            dzs = [dy.to(self.products) for dy in dys]
        hidden = self.hidden.view(self.a[0].rows)
        for dy, dz, b in zip(dys, dzs, self.b, strict=True):
            if self.drops_from_base:
                dz, b = dy.to(self.products), pointwise("aten::mul", b, strided=True)
            product(dz, hidden, dz.rows, thin=True)
            product(dz, b, dz.columns, thin=True)
        if self.drops_from_base:
            db = Tensor(self.tape, sum(self.widths), hidden.columns, self.products)
            if len(dys) > 1:
                pointwise("aten::cat", db)
            pointwise("aten::mul_", pointwise("aten::mul", db.to(FP32), db), strided=True)
            self.on_gains("aten::sum", "aten::add_")
        return dzs

    def unpacked(self) -> Tensors:
        """PEFT's formula multiplies by each weight twice, and dequantizes it once."""
        return [weight.to(self.base) for weight in self.weights] if self.drops_from_base else self.weights

    def through_dropped(self, index: int | None, dz: Tensor, weight: Tensor) -> Tensor:
        """The share of dx that dropout masks: of one layer, or of all."""
        a = self._joined_a() if index is None else self.a[index]
        ddropped = product(self.hidden.view(a.rows), a, a.rows, thin=True)
        if self.drops_from_base:
            _add_product(ddropped, dz, weight.to(self.products))
        return ddropped

    def backward(self, x: Tensor, dys: Tensors, needs_dx: bool, through_gains: bool = True) -> Tensor | None:
        dzs, dx = self.upstream(dys, through_gains), None
        weights = self.unpacked() if needs_dx else self.weights
        for index in range(len(self.masks) or 1):
            lane = index if self.masks else None
            ddropped = self.through_dropped(lane, dzs[index], weights[index]) if needs_dx else None
            hidden = self.hidden.view(self.a[0].rows) if self.masks else self.hidden
            product(hidden, self.drop(x, self.masks[index : index + 1], ddropped)[0], x.rows, thin=True)
            if dx and ddropped:
                self.tape.launch("aten::add_", dx, dx, ddropped)
            dx = dx or ddropped
        for gradient, weight in zip(dys if self.drops_from_base else dzs, weights, strict=True):
            if dx:
                _add_product(dx, gradient.to(self.base), weight.to(self.base))
        self.hand_over_gradients()
        return dx

    def hand_over_gradients(self) -> None:
        """They are cast while they are still joined."""
        a = self.adapters[0].a
        Tensor(self.tape, len(self.a) * a.rows, a.columns, self.products).to(a.dtype)
        dtype_of_db = FP32 if self.drops_from_base else self.products
        Tensor(self.tape, sum(self.widths), a.rows, dtype_of_db).to(a.dtype)
        if self.is_dora:
            self.on_gains("aten::div_", *(["aten::_to_copy"] if a.dtype != FP32 else []))
        for parameter in (each for adapter in self.adapters for each in adapter):
            if parameter and parameter.slot:
                self.tape.add_to_parameter(parameter.slot)
