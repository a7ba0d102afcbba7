"""One pass's padding. A site, such as a fused unit, takes the live rows of its input and spreads its outputs.

The batch keeps its shape between sites, so examples never meet. Every gradient that comes back to a site is
looked at, both while the sites are watched and once they skip. A layer that runs flat is one site.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Set
from functools import cached_property
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from perf.dora.ops import modes
from perf.dora.ops.selective import is_selective


class Padding:
    def __init__(
        self, live: Tensor, sites: Set[Hashable] | None, conclude: Callable[["Padding", bool], None]
    ) -> None:
        """`live` is [batch, length], on the CPU. Without `sites` that may skip, all are computed and watched.

        `conclude` hears after a backward pass whether a gradient has reached a position that is not live.
        """
        self.live, self.sites, self._conclude = live, sites, conclude
        self.watched: set[Hashable] = set()
        # What is worked out once for all layers, beside the tensor that it is from, whose `id` is in the key.
        self.derived: dict[Hashable, Any] = {}
        # The same, but dropped after the forward pass, since the loss that follows may be the peak of memory.
        self.at_hand: dict[Hashable, Any] = {}
        self._flat_shape: torch.Size | None = None
        self._indices: dict[torch.device, Tensor] = {}
        self._gradients: dict[torch.device, list[Tensor]] = defaultdict(list)  # their norms by position
        self._awaits_end = False

    def fits(self, x: Tensor) -> bool:
        """A selective checkpoint needs the same operations in both of its passes, which ours are not."""
        return modes.is_plain(x) and x.ndim > 2 and x.shape[:2] == self.live.shape and not is_selective()

    def skips(self, site: Hashable) -> bool:
        """A site is named by its `id`, so that nothing here keeps a layer alive."""
        return self.sites is not None and site in self.sites

    def rows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._indices_on(x.device))

    def padded(self, rows: Tensor, filler: float = 0.0) -> Tensor:
        """Zeros, because a model that clears its own padding may rely on that where no gradient shows it."""
        y = rows.new_full((*self.live.shape, *rows.shape[1:]), filler)
        y.flatten(0, 1).index_copy_(0, self._indices_on(rows.device), rows)
        return y

    def _indices_on(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = self.live.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        return self._indices[device]

    def take(self, x: Tensor) -> Tensor:
        """`rows` under autograd. If x has just been spread, they are still at hand."""
        spread, rows, state = self.at_hand.get(_Spread, (None, x, None))
        is_same = spread and spread() is x and state == (x._version, x.grad_fn)
        return rows if is_same and not (x._backward_hooks or x.retains_grad) else _Take.apply(x, self)

    def flat(self, x: Tensor) -> Tensor:
        """A batch of one row, with all live positions."""
        row = self.take(x).unsqueeze(0)
        self._flat_shape = row.shape[:2]
        return row

    def is_flat(self, x: Tensor) -> bool:
        return x.shape[:2] == self._flat_shape

    def in_batch_shape(self, forward: Callable[..., Tensor], x: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Calls code that must not see a flat row."""
        if not (modes.is_plain(x) and self.is_flat(x)):
            return forward(x, *args, **kwargs)
        return self.flat(forward(self.spread(x.squeeze(0)), *args, **kwargs))

    @cached_property
    def lengths(self) -> list[int]:
        """Of the examples that have a live position."""
        return list(filter(None, self.live.sum(1).tolist()))

    def spread(self, rows: Tensor, is_taken_next: bool = False, filler: float = 0.0) -> Tensor:
        y = _Spread.apply(rows, self, filler)
        if is_taken_next:
            self.at_hand[_Spread] = ref(y), rows, (y._version, y.grad_fn)
        return y

    def watch(self, site: Hashable, y: Tensor, positions: int = 1) -> Tensor:
        """For an output that has every position, in the dimension `positions`."""

        def look(dy: Tensor | None) -> None:
            self.watched.add(site)
            if dy is not None:
                self.look_at(dy.transpose(1, positions))

        if y.requires_grad and (self.sites is None or site in self.sites):
            y.register_hook(look)
        return y

    def look_at(self, dy: Tensor) -> None:
        if not modes.is_batched(dy):
            self.await_end()
            norms = torch.linalg.vector_norm(dy.detach(), dim=tuple(range(2, dy.ndim)))
            self._gradients[dy.device].append(norms)

    def await_end(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            modes.after_backward_pass(self._end)

    def _end(self) -> None:
        """It waits for each device once."""
        found = [torch.stack(norms).amax(0).float().cpu() for norms in self._gradients.values()]
        self._awaits_end = False
        self._gradients.clear()
        self.derived.clear()
        self.at_hand.clear()
        # An overflow in fp16 spreads NaN to every position, and a loss of zero reaches none.
        if found and (norms := torch.stack(found).amax(0)).isfinite().all() and norms.any():
            self._conclude(self, bool(norms[~self.live].any()))


class _Take(torch.autograd.Function):
    """Autograd's own would add the rows up atomically, and save the indices through a checkpoint's hooks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: Padding) -> Tensor:
        ctx.padding = padding
        return padding.rows(x)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor, None]:
        return ctx.padding.padded(drows), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, padding: Padding, filler: float) -> Tensor:
        ctx.padding = padding
        return padding.padded(rows, filler)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        ctx.padding.look_at(dy)
        return ctx.padding.rows(dy), None, None
