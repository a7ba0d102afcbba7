"""The sizes of the micro-batches that a model trains on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from perf.dora.passes.stack import MASK

MAX_SEQUENCES = 1000


class BatchSizes:
    """Its sums are tensors, so that counting neither waits for the device nor makes a compiler start anew."""

    def __init__(self, device: torch.device) -> None:
        # The lengths of every micro-batch's longest example, of its second longest, and so on.
        self._lengths = torch.zeros(MAX_SEQUENCES, dtype=torch.int64, device=device)
        self._sums = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(5)]

    def reset_means(self) -> None:
        """The longest still counts."""
        for each in (self._lengths, *self._sums[:-1]):
            each.zero_()

    def listen_to(self, model: Any) -> Sequence[Any]:
        """Returns the hooks to remove. Some losses call only the model's body, and PEFT calls past hooks."""
        whole = model.get_base_model() if hasattr(type(model), "get_base_model") else model
        body = getattr(whole, "base_model", whole)
        return [(model if body is whole else body).register_forward_pre_hook(self._count, with_kwargs=True)]

    def _count(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
        x, mask = next((each for each in given if each is not None), None), kwargs.get(MASK)
        if not (module.training and torch.is_grad_enabled() and torch.is_tensor(x) and x.ndim in (2, 3)):
            return
        passes, sequences, positions, tokens, longest = self._sums
        batch, length = x.shape[:2]
        passes.add_(1), sequences.add_(batch), positions.add_(batch * length), longest.clamp_(min=length)
        if mask is None:
            lengths = self._lengths.new_full((batch,), length)
        elif torch.is_tensor(mask) and mask.shape == (batch, length):
            lengths = (mask != 0).sum(1).to(tokens.device)
        else:  # it does not tell the padding
            return
        tokens.add_(lengths.sum())
        self._lengths[:batch].add_(lengths.sort(descending=True).values[:MAX_SEQUENCES])

    @property
    def tokens(self) -> int:
        return int(self._sums[3])

    def means(self) -> dict[str, Any]:
        """`lengths` is the mean micro-batch, and `seq_len` what that is padded to."""
        passes, sequences, positions, tokens, longest = map(int, self._sums)
        if not positions:
            return {}
        batch = round(sequences / passes)
        sizes = {"batch": batch, "seq_len": round(positions / sequences), "longest": longest}
        lengths = [max(1, round(total / passes)) for total in self._lengths[:batch].tolist()]
        return sizes | ({"padding": 1 - tokens / positions, "lengths": lengths} if tokens else {})
