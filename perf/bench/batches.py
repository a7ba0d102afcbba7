"""A micro-batch of random tokens, and the ways to be rid of its padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Batch(NamedTuple):
    inputs: Tensor  # tokens, or a single layer's input
    targets: Tensor  # labels, or the gradient of that layer's output
    arguments: dict[str, Tensor] = {}  # noqa: RUF012  (what else the model is called with)
    share: float = 1.0  # of the micro-batch's loss


class Example(NamedTuple):
    tokens: Tensor
    labels: Tensor  # of its last tokens


def padded(examples: Sequence[Example]) -> list[Batch]:
    """On the right, as TRL's collator does."""
    tokens = pad_sequence([each.tokens for each in examples], batch_first=True)
    mask = pad_sequence([torch.ones_like(each.tokens) for each in examples], batch_first=True)
    starts = range(0, tokens.numel(), tokens.shape[1])
    return [_batch(examples, tokens, starts, attention_mask=mask)]


def flattened(examples: Sequence[Example]) -> list[Batch]:
    """As TRL's `padding_free`: one row, in which positions that start again mark the examples."""
    positions = torch.cat([torch.arange(len(each.tokens), device=each.tokens.device) for each in examples])
    tokens, starts = torch.cat([each.tokens for each in examples]), (positions == 0).nonzero()[:, 0].tolist()
    return [_batch(examples, tokens[None], starts, position_ids=positions[None])]


def one_at_a_time(examples: Sequence[Example]) -> list[Batch]:
    """A batch size of 1, with gradient accumulation."""
    labels = sum(len(each.labels) for each in examples)
    return [
        _batch([each], each.tokens[None], [0])._replace(share=len(each.labels) / labels) for each in examples
    ]


def _batch(examples: Sequence[Example], tokens: Tensor, starts: Sequence[int], **arguments: Tensor) -> Batch:
    ends = [start + len(each.tokens) for start, each in zip(starts, examples, strict=True)]
    scored = torch.cat(
        [torch.arange(end - len(each.labels), end) for end, each in zip(ends, examples, strict=True)]
    )
    labels = torch.cat([each.labels for each in examples])
    return Batch(tokens, labels, arguments | {"scored": scored.to(tokens.device)})
