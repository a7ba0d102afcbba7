"""What runs as one autograd function: layers that read one input, or a whole gated MLP.

Each kind first allocates its outputs and what it saves for the backward pass. `forward` then fills them in.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from perf.dora.ops import dropout
from perf.dora.ops.gate import Gate
from perf.dora.ops.projections import Projections, Results, Upstream
from perf.dora.ops.torch_backend import cast

Tensors = Sequence[Tensor]
# The gradient of x, and for each group of layers that of their joined A and all the others.
Gradients = tuple[Tensor | None, Sequence[tuple[Tensor, Upstream]]]
Saved = Sequence[Results]  # for each group of layers


def flat(saved: Saved) -> list[Tensor]:
    return [tensor for own in saved for tensor in (*own.ys, own.hidden, *own.zs)]


def counts(saved: Saved) -> list[tuple[int, int]]:
    return [(len(own.ys), len(own.zs)) for own in saved]


def regrouped(tensors: Iterator[Tensor], counts: Sequence[tuple[int, int]]) -> list[Results]:
    """The reverse of `flat`."""
    return [Results([*islice(tensors, ys)], next(tensors), [*islice(tensors, zs)]) for ys, zs in counts]


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _outputs(layers: Projections, x: Tensor) -> Tensors:
    """In their final shape: autograd forbids in-place changes to a view that a Function returns."""
    tokens, dtype = x.shape[:-1], layers.settings.dtypes.output
    return [x.new_empty((*tokens, width), dtype=dtype) for width in layers.settings.widths]


def _with_outputs(saved: Results, outputs: Tensors) -> Results:
    return Results(list(map(rows, outputs)), saved.hidden, saved.zs)


def _draw(layers: Projections, x: Tensor, width: int | None = None) -> Tensors:
    return dropout.draw(layers.settings.backend, layers.settings.dropout, x, len(layers.weights), width)


def _project(layers: Projections, x: Tensor, masks: Tensors, results: Results) -> None:
    dropped = [layers.dropped(mask, x) for mask in masks] or [layers.dropped(None, x)]
    layers.forward(x, dropped, results)


class SharedInput(NamedTuple):
    """One layer, or several such as q, k and v. It saves the adapters' hidden state, and for DoRA each z."""

    layers: Projections
    gate: None = None

    @property
    def groups(self) -> Sequence[Projections]:
        return (self.layers,)

    def draw(self, x: Tensor) -> Tensors:
        return _draw(self.layers, x)

    def allocate(self, x: Tensor, for_backward: bool) -> tuple[Tensors, Saved]:
        return _outputs(self.layers, x), [self.layers.allocate(x, for_backward)]

    def forward(self, x: Tensor, masks: Tensors, outputs: Tensors, saved: Saved) -> None:
        _project(self.layers, rows(x), masks, _with_outputs(saved[0], outputs))

    def backward(self, x: Tensor, masks: Tensors, saved: Saved, dys: Tensors, needs_dx: bool) -> Gradients:
        upstream = self.layers.upstream(list(map(rows, dys)), saved[0].hidden, saved[0].zs)
        dx, da = self.layers.backward(rows(x), masks, upstream, needs_dx)
        return dx, [(da, upstream)]


class GatedMlp(NamedTuple):
    """down(h) for h = act(gate(x)) ⊙ up(x). It saves two tensors of h's width, and h follows from them.

    Those are the outputs of gate and up, or for DoRA their z, since the activation's pass applies the gains.
    A bias, or PEFT's dropout formula, adds further terms to DoRA's y. Then both z and y are saved.
    """

    inward: Projections  # gate and up, or the one layer that joins them
    down: Projections
    gate: Gate

    @property
    def groups(self) -> Sequence[Projections]:
        return self.inward, self.down

    @property
    def width(self) -> int:
        return sum(self.inward.settings.widths) // 2

    def draw(self, x: Tensor) -> Tensors:
        return [*_draw(self.inward, x), *_draw(self.down, x, self.width)]

    def split_masks(self, masks: Tensors) -> tuple[Tensors, Tensor | None]:
        return (masks[:-1], masks[-1]) if self.down.settings.dropout else (masks, None)

    def allocate(self, x: Tensor, for_backward: bool) -> tuple[Tensors, Saved]:
        inward, folded = self.inward, self._folded_gain() is not None
        tokens = x.numel() // x.shape[-1]
        ys = [] if folded else [x.new_empty((tokens, width)) for width in inward.settings.widths]
        saved = inward.allocate(x, for_backward or folded, ys), self.down.allocate(x, for_backward)
        return _outputs(self.down, x), saved

    def forward(self, x: Tensor, masks: Tensors, outputs: Tensors, saved: Saved) -> None:
        self.first_half(x, masks, saved)
        self.second_half(masks, outputs, saved)

    def first_half(self, x: Tensor, masks: Tensors, saved: Saved) -> None:
        _project(self.inward, rows(x), self.split_masks(masks)[0], saved[0])

    def second_half(self, masks: Tensors, outputs: Tensors, saved: Saved) -> None:
        """Without `outputs`, it computes only what the backward pass needs."""
        (inward, own), down, mask = saved, self.down, self.split_masks(masks)[1]
        backend, dtypes = down.settings.backend, down.settings.dtypes
        h = own.hidden.new_empty((own.hidden.shape[0], self.width), dtype=dtypes.base)
        dropped = backend.activate(self.gate, inward.ys or inward.zs, self._folded_gain(), mask, self._p(), h)
        down.forward(h, [cast(dropped, dtypes.adapter)], _with_outputs(own, outputs))

    def backward(self, x: Tensor, masks: Tensors, saved: Saved, dys: Tensors, needs_dx: bool) -> Gradients:
        (inward, own), (masks, mask) = saved, self.split_masks(masks)
        backend = self.down.settings.backend
        from_down = self.down.upstream([rows(dys[0])], own.hidden, own.zs)
        gradients, dgain, dropped = backend.activate_backward(
            self.gate, inward.ys or inward.zs, self._folded_gain(), mask, self._p(), *self._dh(from_down)
        )
        da_down = backend.product(from_down.dhidden.T, cast(dropped, own.hidden.dtype))
        del dropped

        upstream = self.inward.upstream(gradients, inward.hidden, inward.zs if inward.ys else (), dgain)
        dx, da = self.inward.backward(rows(x), masks, upstream, needs_dx)
        return dx, [(da, upstream), (da_down, from_down)]

    def _dh(self, upstream: Upstream) -> tuple[Tensor, Tensor | None]:
        """The gradient of h: the share that dropout leaves alone, and the share that it masks."""
        down, backend = self.down.unpacked(), self.down.settings.backend
        ddropped = down.through_dropped(0, upstream.dhidden, down.casts.a[0], upstream)
        if down.settings.dropout:
            return backend.product(*down.base_factors(0, upstream)), ddropped
        return backend.add_product_(ddropped, *down.base_factors(0, upstream)), None

    def _folded_gain(self) -> Tensor | None:
        """The gain of gate and up, if the activation's pass applies it."""
        inward = self.inward
        if (
            inward.gains is None
            or inward.settings.drops_from_base
            or any(b is not None for b in inward.biases)
        ):
            return None
        return inward.gains.joined

    def _p(self) -> float:
        return self.down.settings.dropout.p if self.down.settings.dropout else 0.0


Unit = SharedInput | GatedMlp


def unit_of(groups: Sequence[Projections], gate: Gate | None) -> Unit:
    return GatedMlp(groups[0], groups[1], gate) if gate else SharedInput(groups[0])


def places_of(gate: Gate | None) -> Sequence[slice]:
    """Of each group among a unit's layers. An MLP's `down` comes last."""
    return (slice(-1), slice(-1, None)) if gate else (slice(None),)
