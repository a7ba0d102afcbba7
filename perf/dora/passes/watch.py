"""Whether a pass may skip its padding: watch, then skip.

Padding matters to the loss only if a gradient reaches it. That depends on the model and on the loss, so the
first micro-batch of each layout is computed in full, and its backward pass decides. No list of models
is needed.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Set
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.dora.ops import modes
from perf.dora.passes.padding import Padding
from perf.keeping import skipping_pays

NO_LABEL = -100
# Assumed rates of matrix products: a CPU's, and a GPU multiprocessor's by its major compute capability.
CPU_FLOPS = 1e11
MULTIPROCESSOR_FLOPS = {7: 0.6e12, 8: 1.5e12, 9: 5e12, 10: 10e12, 12: 1.5e12}

TOO_SMALL = "because skipping would save less time than it takes"
LABELLED = "because the labels put a loss on the padding"
WATCHED = "to see whether padding matters to the loss"
MATTERS = "because a gradient reaches the padding, so it matters to the loss"
REACHED = (
    "A gradient has reached padding that was skipped, though none did in the micro-batch that was watched. "
    "This step's gradients are wrong, and must not be applied. Give skip_padding=False to FuseCallback or "
    "fuse, or leave the padding out of the loss."
)


class Layout(NamedTuple):
    """A model may ignore its mask, and then padding matters only before the text, or only under a label."""

    before_text: bool
    after_text: bool
    labelled: bool


class Watch:
    """One stack's."""

    def __init__(self, layer_weights: float) -> None:
        self._layer_weights = layer_weights
        self._sites: dict[Layout, Set[Hashable]] = {}  # that may skip
        self._matters: set[Layout] = set()
        self.in_full: Counter[str] = Counter()  # passes, by the reason
        self.positions = self.skipped = 0

    @property
    def has_vouched(self) -> bool:
        return bool(self._sites)

    def padding_of(self, mask: Tensor, batch: Mapping[str, Any]) -> Padding | None:
        """`batch` is what the whole model was given. It waits for the mask, unless that is very small."""
        self.positions += mask.numel()
        if not self._pays(mask.numel(), mask):  # one example is hardly ever padded, and not worth a report
            return self._in_full(TOO_SMALL) if len(mask) > 1 else None
        if (text := mask.cpu() != 0).all() or not text.any():
            return None
        # The last position of left padding predicts the first token.
        unlabelled, labelled = text | _previous(text), _labelled(text, batch)
        live = unlabelled | labelled
        if not self._pays(skipped := int((~live).sum()), mask):
            return self._in_full(LABELLED if self._pays(int((~unlabelled).sum()), mask) else TOO_SMALL)

        flags = text[:, 1:] > text[:, :-1], text[:, 1:] < text[:, :-1], labelled & ~text
        if (layout := Layout(*(bool(each.any()) for each in flags))) in self._matters:
            return self._in_full(MATTERS)
        if (sites := self._sites.get(layout)) is None:
            self.in_full[WATCHED] += 1
        else:
            self.skipped += skipped
        return Padding(live, sites, partial(self._conclude, layout))

    def _in_full(self, reason: str) -> Padding | None:
        self.in_full[reason] += 1
        return None

    def _pays(self, skipped: int, mask: Tensor) -> bool:
        return skipping_pays(skipped, mask.numel(), self._layer_weights, _flops(mask.device))

    def _conclude(self, layout: Layout, padding: Padding, is_reached: bool) -> None:
        if is_reached:
            self._matters.add(layout)
            self._sites.pop(layout, None)
            if padding.sites is not None:
                raise RuntimeError(REACHED)
            self.in_full -= Counter([WATCHED])
            self.in_full[MATTERS] += 1
        elif padding.sites is None and layout not in self._matters:
            self._sites[layout] = frozenset(padding.watched)


def _previous(positions: Tensor) -> Tensor:
    return torch.nn.functional.pad(positions[:, 1:], (0, 1))


def _labelled(text: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """A label is predicted at its own position, or by a language model at the one before."""
    found = torch.zeros_like(text)
    for labels in filter(modes.is_plain, map(batch.get, ("labels", "shift_labels"))):
        if labels is not None and labels.shape == text.shape:
            own = labels.cpu() != NO_LABEL
            found |= own | _previous(own)
    return found


@cache
def _flops(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_FLOPS
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * MULTIPROCESSOR_FLOPS.get(card.major, MULTIPROCESSOR_FLOPS[8])
