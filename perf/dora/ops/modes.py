"""What autograd is doing around the present call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# DataParallel's replicas and `functional_call` put plain tensors where the parameters were.
PLAIN_TENSORS = (nn.Parameter, Tensor)
CHECKPOINT_HOOKS = ("_checkpoint_hook.", "_recomputation_hook.")

is_batched = torch._C._functorch.is_legacy_batchedtensor


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN_TENSORS and not x.is_nested and x.layout is torch.strided


def transforms_active() -> bool:
    """torch.func's transforms and forward-mode differentiation see only into plain operations."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_capturing() -> bool:
    """A CUDA graph can neither wait for the device nor change its shapes."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def in_backward_pass() -> bool:
    """A forward call is then a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() >= 0


def after_backward_pass(callback: Callable[[], None]) -> None:
    """What it raises, `backward()` raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saving_hooks() -> Any:
    """The two functions that pack and unpack what autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_checkpoint() -> bool:
    """Of the non-reentrant kind, in its forward pass or its recomputation."""
    return bool(hooks := saving_hooks()) and getattr(hooks[0], "__qualname__", "").startswith(
        CHECKPOINT_HOOKS
    )


def checkpoint_draws_anew() -> bool:
    """Whether the checkpoint whose forward pass this is was given `preserve_rng_state=False`."""
    frame = _enclosed(inspect.unwrap(saving_hooks()[0]), "frame")
    return _enclosed(getattr(frame, "recompute_fn", None), "preserve_rng_state") is False


def _enclosed(function: Any, name: str) -> Any:
    """`inspect.getclosurevars` takes fifty times as long."""
    names = function.__code__.co_freevars if function else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None
