"""Selective checkpointing, which saves the results of the operations that a policy picks.

It needs the same operations in both of its passes, and results that nobody writes to afterwards. Ours reuse
norms and accumulate in place. So the policy is shown only a unit's matrix products, each as a plain `mm`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

aten = torch.ops.aten


def is_selective() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) and isinstance(
        _get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode
    )


@contextmanager
def hidden_from_policy() -> Iterator["ShowProducts"]:
    with _pop_mode_temporarily() as checkpoint:
        yield ShowProducts(checkpoint)


class ShowProducts(TorchDispatchMode):
    def __init__(self, checkpoint: TorchDispatchMode) -> None:
        super().__init__()
        self.checkpoint = checkpoint

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is aten.addmm.out:  # onto a bias
            operator, args = aten.addmm_.default, (kwargs["out"].copy_(args[0]), *args[1:])
        if operator is not aten.addmm_.default:
            return operator(*args, **kwargs)
        (out, *factors), beta, alpha = args, kwargs.get("beta", 1), kwargs.get("alpha", 1)
        product = self.checkpoint.__torch_dispatch__(aten.mm.default, types, tuple(factors))
        return (out.mul_(beta) if beta else out.zero_()).add_(product, alpha=alpha)
