"""Cross-entropy in fp32, in the three ways that trainers compute it. They differ in memory, not in value."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from perf.workload.settings import CHUNKED_LOSS, FUSED_LOSS, LOSS_CHUNK_TOKENS, PLAIN_LOSS


def plain(logits: Tensor, _head: nn.Module, labels: Tensor) -> Tensor:
    return cross_entropy(logits.float(), labels)


def chunked(hidden: Tensor, head: nn.Module, labels: Tensor) -> Tensor:
    sums = [checkpoint(_summed, head, *chunk, use_reentrant=False) for chunk in _chunks(hidden, labels)]
    return torch.stack(sums).sum() / len(labels)


class _Fused(torch.autograd.Function):
    """The head is frozen, so the only gradient is that of the hidden states, which is kept in their place."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: nn.Module, labels: Tensor) -> Tensor:
        sums, gradients = [], list[Tensor]()
        for rows, own_labels in _chunks(hidden.detach(), labels):
            with torch.enable_grad():
                total = _summed(head, rows.requires_grad_(), own_labels)
            gradients += torch.autograd.grad(total, rows)
            sums.append(total.detach())
        ctx.save_for_backward(torch.cat(gradients))
        return torch.stack(sums).sum() / len(labels)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * (dloss / len(gradient)), None, None


def _chunks(hidden: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(hidden.split(LOSS_CHUNK_TOKENS), labels.split(LOSS_CHUNK_TOKENS), strict=True)


def _summed(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(head(hidden).float(), labels, reduction="sum")


# From the model's output, which only for the plain loss has been through the head.
BY_NAME: dict[str, Callable[[Tensor, nn.Module, Tensor], Tensor]] = {
    PLAIN_LOSS: plain,
    CHUNKED_LOSS: chunked,
    FUSED_LOSS: _Fused.apply,
}
