"""Adapted linear layers that read one input, forward and backward, on any back end. With d = dropout(x):

    y = z + bias                                       z = x·Wᵀ + s·(d·Aᵀ)·Bᵀ     plain LoRA
    y = g ⊙ z + bias                                   z = x·Wᵀ + s·(d·Aᵀ)·Bᵀ     "adapter", or no dropout
    y = (g − 1) ⊙ z + bias + (d·Aᵀ)·(g ⊙ sB)ᵀ + x·Wᵀ    z = d·Wᵀ                   "peft"

In the first two, the z that is stored includes the bias. It is added before the product is rounded, as in a
plain linear layer, so that a fresh adapter changes nothing.

In both directions the small terms come first and the base product is accumulated onto them: no further
full-size tensor exists, and the large term is rounded only once. The layers share one buffer for dx. Unless
each has a mask of its own, they also share one product for their A and one for its gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perf.dora.ops.dropout import Dropout
from perf.dora.ops.norm import Gains
from perf.dora.ops.torch_backend import TorchBackend, cast, joined


class Frozen(NamedTuple):
    """The base weight as it is stored, and how to get [out, in] from that."""

    stored: Tensor
    unpack: Callable[[Tensor, torch.dtype], Tensor] | None = None  # it may leave the cast to us
    # x·Wᵀ straight from a quantised weight, or None for so many tokens that unpacking it is faster.
    multiply: Callable[[Tensor, Tensor], Tensor | None] | None = None

    def dense(self, dtype: torch.dtype) -> Tensor:
        return cast(self.stored if self.unpack is None else self.unpack(self.stored, dtype), dtype)


def transposed(weight: Tensor, _dtype: torch.dtype) -> Tensor:
    return weight.T


class Dtypes(NamedTuple):
    """Of the base's products, of the adapter's, which may be wider, of dropout's input and of the output."""

    base: torch.dtype
    adapter: torch.dtype
    dropout: torch.dtype
    output: torch.dtype


class Settings(NamedTuple):
    """All that is decided without looking at a tensor's values."""

    backend: TorchBackend
    dtypes: Dtypes
    rank: int
    widths: tuple[int, ...]  # of each layer's output
    scalings: tuple[float, ...]
    dropout: Dropout | None
    is_dora: bool

    @property
    def drops_from_base(self) -> bool:
        return self.is_dora and self.dropout is not None and self.dropout.formula == "peft"

    @property
    def dropout_scale(self) -> float:
        return 1.0 if self.dropout is None else self.dropout.scale


class Parameters(NamedTuple):
    """Of one group's layers. They receive the gradients; the values come from the unit."""

    a: Sequence[Tensor]
    b: Sequence[Tensor]
    magnitudes: Sequence[Tensor]  # none in plain LoRA
    biases: Sequence[Tensor | None]


class Casts(NamedTuple):
    """Each layer's A and B in the dtype of the adapter's products."""

    a: Sequence[Tensor]
    b: Sequence[Tensor]
    joined_a: Tensor | None = None  # if the casts of A are its rows


@torch.no_grad()
def casts(a: Sequence[Tensor], b: Sequence[Tensor], dtype: torch.dtype) -> Casts:
    """In one operation."""
    if a[0].dtype is dtype:
        return Casts(a, b)
    rank, width = a[0].shape
    joined_a = a[0].new_empty((len(a) * rank, width), dtype=dtype)
    own = Casts(joined_a.chunk(len(a)), [torch.empty_like(each, dtype=dtype) for each in b], joined_a)
    torch._foreach_copy_([*own.a, *own.b], [*a, *b])
    return own


class Results(NamedTuple):
    """What `forward` fills in, as rows."""

    ys: Sequence[Tensor]  # if there are none, only what the backward pass needs is computed
    hidden: Tensor  # d·Aᵀ of all layers, side by side
    zs: Sequence[Tensor]  # DoRA's, for the magnitude's gradient. If there are none, y overwrites each


class Upstream(NamedTuple):
    """The backward pass, as far as it goes without the layers' input."""

    dys: Sequence[Tensor]
    dzs: Sequence[Tensor]
    dhidden: Tensor
    db: Tensor  # the layers' rows are joined, here and in the gain's gradient
    dgain: Tensor | None


class Projections(NamedTuple):
    """The layers as one call finds them. Its tensors are matrices, with a row for each token."""

    settings: Settings
    weights: Sequence[Frozen]
    biases: Sequence[Tensor | None]
    casts: Casts
    gains: Gains | None

    def allocate(self, x: Tensor, keep_z: bool, ys: Sequence[Tensor] = ()) -> Results:
        """For as many tokens as x has."""
        settings, tokens = self.settings, x.numel() // x.shape[-1]
        dtype, widths = settings.dtypes.adapter, settings.widths
        zs = [x.new_empty((tokens, width), dtype=dtype) for width in widths if keep_z and settings.is_dora]
        return Results(ys, x.new_empty((tokens, len(widths) * settings.rank), dtype=dtype), zs)

    def dropped(self, mask: Tensor | None, x: Tensor, gradient: Tensor | None = None) -> Tensor:
        """The adapter's input, unscaled. The same elements of `gradient` are zeroed in place."""
        settings = self.settings
        if mask is not None and settings.dropout:
            x = settings.backend.drop(mask, settings.dropout.p, x, gradient)
        return cast(x, settings.dtypes.adapter)

    def forward(self, x: Tensor, dropped: Sequence[Tensor], results: Results) -> None:
        """`dropped` has the adapter's input under each mask."""
        settings, (ys, hidden, zs) = self.settings, results
        backend, dtype, drops_from_base = settings.backend, settings.dtypes.adapter, settings.drops_from_base
        hiddens = self._parts(hidden)
        if len(dropped) == 1:
            backend.addmm_(hidden, dropped[0], self._joined_a().T, beta=0.0, alpha=1.0)
        else:
            for part, own, a in zip(hiddens, dropped, self.casts.a, strict=True):
                backend.addmm_(part, own, a.T, beta=0.0, alpha=1.0)
        if not (ys or zs):
            return

        gains = self._gains_of_z()
        for index, (frozen, bias, b, scaling) in enumerate(
            zip(self.weights, self.biases, self.casts.b, self._scalings(), strict=True)
        ):
            y = ys[index] if ys else None
            if zs:
                z = zs[index]
            elif ys[index].dtype is dtype:
                z = ys[index]
            else:
                z = torch.empty_like(ys[index], dtype=dtype)
            if drops_from_base:
                weight = frozen.dense(x.dtype).T
                backend.addmm_(z, dropped[index], cast(weight, dtype), beta=0.0, alpha=settings.dropout_scale)
                if y is not None:
                    backend.compose(z, gains[index], bias, y)
                    backend.add_product_(y, hiddens[index], self._gained_b(index).T, scaling)
                    backend.add_product_(y, x, weight)
                continue
            backend.biased_product_(z, bias, hiddens[index], b.T, scaling)
            if frozen.multiply and (product := frozen.multiply(x, frozen.stored)) is not None:
                z.add_(product)
            else:
                backend.add_product_(z, x, frozen.dense(x.dtype).T)
            if y is not None and gains:
                backend.compose(z, gains[index], bias, y, True)
            elif y is not None and y is not z:
                y.copy_(z)

    def upstream(
        self, dys: Sequence[Tensor], hidden: Tensor, zs: Sequence[Tensor], dgain: Tensor | None = None
    ) -> Upstream:
        """Without `zs`, no gain stands between z and y, or the caller has been through it and has `dgain`."""
        settings = self.settings
        backend, dtype, drops_from_base = settings.backend, settings.dtypes.adapter, settings.drops_from_base
        if zs:
            biases = () if drops_from_base else self.biases
            dzs, dgain = backend.compose_backward(dys, zs, self._gains_of_z(), biases)
        else:
            dzs = [cast(dy, dtype) for dy in dys]
        dhidden, db = torch.empty_like(hidden), hidden.new_empty((sum(settings.widths), settings.rank))
        dbs = db.split_with_sizes(settings.widths) if len(dys) > 1 else (db,)
        for index, (own, downstream, scaling) in enumerate(
            zip(self._parts(hidden), self._parts(dhidden), self._scalings(), strict=True)
        ):
            dlow_rank = cast(dys[index], dtype) if drops_from_base else dzs[index]
            b = self._gained_b(index) if drops_from_base else self.casts.b[index]
            backend.addmm_(dbs[index], dlow_rank.T, own, beta=0.0, alpha=scaling)
            backend.addmm_(downstream, dlow_rank, b, beta=0.0, alpha=scaling)
        if drops_from_base and self.gains and dgain is not None:
            db = cast(db, dgain.dtype)  # so far, that of g ⊙ B
            dgain = (db * joined(self.casts.b)).sum(1).add_(dgain)
            db.mul_(self.gains.joined[:, None])
        return Upstream(dys, dzs, dhidden, db, dgain)

    def backward(
        self, x: Tensor, masks: Sequence[Tensor], upstream: Upstream, needs_dx: bool
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of x and of the joined A."""
        backend, dhidden, dx = self.settings.backend, upstream.dhidden, None
        da = dhidden.new_empty((dhidden.shape[1], x.shape[1]))
        layers = self.unpacked() if needs_dx else self
        lanes: Iterable[tuple[Tensor | None, Tensor, Tensor, Tensor]]
        if len(masks) > 1:
            lanes = zip(masks, self._parts(dhidden), self.casts.a, da.chunk(len(masks)), strict=True)
        else:
            lanes = [(masks[0] if masks else None, dhidden, self._joined_a(), da)]
        for index, (mask, own, a, own_da) in enumerate(lanes):
            ddropped = layers.through_dropped(index, own, a, upstream) if needs_dx else None
            backend.addmm_(own_da, own.T, self.dropped(mask, x, ddropped), beta=0.0, alpha=1.0)
            dx = ddropped if dx is None or ddropped is None else dx.add_(ddropped)
        if dx is not None:
            for index in range(len(self.weights)):
                backend.add_product_(dx, *layers.base_factors(index, upstream))
        return dx, da

    def through_dropped(self, index: int, dhidden: Tensor, a: Tensor, upstream: Upstream) -> Tensor:
        """The share of dx that dropout masks."""
        backend, dtypes = self.settings.backend, self.settings.dtypes
        ddropped = backend.product(dhidden, a)
        if self.settings.drops_from_base:
            weight = cast(self.weights[index].dense(dtypes.base), dtypes.adapter)
            backend.add_product_(ddropped, upstream.dzs[index], weight, self.settings.dropout_scale)
        return ddropped

    def base_factors(self, index: int, upstream: Upstream) -> tuple[Tensor, Tensor]:
        """Their product is one layer's share of dx that dropout does not mask."""
        settings = self.settings
        gradients, dtype = upstream.dys if settings.drops_from_base else upstream.dzs, settings.dtypes.base
        return cast(gradients[index], dtype), self.weights[index].dense(dtype)

    def unpacked(self) -> "Projections":
        """For a backward pass. PEFT's formula multiplies by each weight twice, and should unpack it once."""
        if not self.settings.drops_from_base:
            return self
        return self._replace(weights=[Frozen(each.dense(self.settings.dtypes.base)) for each in self.weights])

    def _parts(self, hidden: Tensor) -> Sequence[Tensor]:
        return hidden.chunk(count, 1) if (count := len(self.weights)) > 1 else (hidden,)

    def _joined_a(self) -> Tensor:
        """Where nothing was cast, a copy is not worth keeping."""
        return joined(self.casts.a) if self.casts.joined_a is None else self.casts.joined_a

    def _scalings(self) -> Sequence[float]:
        scale = self.settings.dropout_scale
        return [scale * scaling for scaling in self.settings.scalings]

    def _gains_of_z(self) -> Sequence[Tensor]:
        if self.gains is None:
            return ()
        return self.gains.beyond_one if self.settings.drops_from_base else self.gains.each

    def _gained_b(self, index: int) -> Tensor:
        assert self.gains
        b = self.casts.b[index]
        return torch.mul(b, self.gains.columns[index], out=torch.empty_like(b))
