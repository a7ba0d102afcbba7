"""`recompute="auto"`: a layer goes without its checkpoint where the pass's budget has room for it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from perf.dora.ops import modes
from perf.dora.ops.spare import Budget

# transformers and diffusers call this attribute for every layer that they checkpoint.
FUNCTION = "_gradient_checkpointing_func"
DRAWS_ANEW = "its checkpoints draw other random numbers when they recompute, which changes the gradients"
COMMUNICATES = "its layers talk to other processes, which must all recompute the same ones"


class AsNeeded:
    """Stands in for the user's checkpoint function."""

    def __init__(self, checkpoint: Callable[..., Any], stack: Any) -> None:
        self.checkpoint, self.stack = checkpoint, stack

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.checkpoint,)  # a copy of the model puts its own in place

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_inner = torch.compiler.is_compiling() or modes.in_backward_pass() or modes.in_checkpoint()
        current = None if is_inner or not torch.is_grad_enabled() else self.stack.current()
        if not (current and (budget := current.budget)) or self.stack.why_recomputed or kwargs:
            return self.checkpoint(layer, *args, **kwargs)
        keeps = budget.keep_layer()
        self.stack.checkpoints[keeps] += 1
        if not budget.counts_layers:
            return layer(*args) if keeps else self.checkpoint(layer, *args)

        counted, messages = partial(_counted, budget, keeps, layer), _collectives()
        outputs = counted(*args) if keeps else self.checkpoint(counted, *args)
        if _collectives() != messages:
            self.stack.why_recomputed = COMMUNICATES
        return outputs


def _counted(budget: Budget, keeps: bool, layer: Callable[..., Any], *args: Any) -> Any:
    """Runs the layer, and notes the bytes that it saves beyond its weights and inputs."""
    saved: dict[int, int] = {}
    counting: AbstractContextManager[Any] = nullcontext()
    if keeps or modes.in_backward_pass():
        pack, unpack = modes.saving_hooks() or (Tensor.detach, Tensor.detach)

        @wraps(pack)  # by its name a checkpoint is recognised
        def count(tensor: Tensor) -> Any:
            if modes.is_plain(tensor) and not any(
                isinstance(t, nn.Parameter) for t in (tensor, tensor._base)
            ):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return pack(tensor)

        counting = saved_tensors_hooks(count, unpack)
    try:
        with counting:
            return layer(*args)
    finally:  # a recomputation ends early, by an exception
        for given in filter(modes.is_plain, tree_leaves((args, getattr(layer, "keywords", ())))):
            saved.pop(given.untyped_storage().data_ptr(), None)
        budget.largest_layer = max(budget.largest_layer, sum(saved.values()))
        budget.held_bytes += keeps * sum(saved.values())


def _collectives() -> int:
    """How many this process has started."""
    groups: Any = distributed.distributed_c10d._world.pg_map if distributed.is_available() else ()
    return sum(group._get_sequence_number_for_group() for group in groups)


def install(module: nn.Module, stack: Any) -> None:
    """Before each pass, since turning checkpointing on replaces the function."""
    if (found := vars(module).get(FUNCTION)) and not isinstance(found, AsNeeded):
        vars(module)[FUNCTION] = AsNeeded(found, stack)
        if getattr(found, "keywords", {}).get("preserve_rng_state") is False:
            stack.why_recomputed = DRAWS_ANEW


def remove(module: nn.Module) -> None:
    if isinstance(found := vars(module).get(FUNCTION), AsNeeded):
        vars(module)[FUNCTION] = found.checkpoint
