"""The modules that own a stack of fused layers, and the hooks on them that open and close each pass."""

import threading
from collections.abc import Iterator
from typing import Any
from weakref import finalize, ref

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from perf.dora.hooks import remove_hooks, undone_later
from perf.dora.passes import flat, recompute, row_wise
from perf.dora.passes.stack import Pass, Stack, layers_of, stacks

STACK = "fused_stack"

_called = threading.local()  # its `batch` is what the whole model is being called with


def _owners(module: nn.Module) -> Iterator[nn.Module]:
    """Of the outermost lists that hold something fused."""
    layers = set(layers_of(module))
    if not isinstance(module, nn.ModuleDict) and any(
        "fused_state" in vars(inner) for layer in layers for inner in layer.modules()
    ):
        yield module
    for child in module.children():
        if child not in layers and not isinstance(child, nn.ModuleList):
            yield from _owners(child)


def attach(model: nn.Module, options: Any) -> None:
    trained_bytes = sum(
        each.numel() * each.element_size() for each in model.parameters() if each.requires_grad
    )
    if options.skip_padding:
        model.register_forward_pre_hook(_note_batch, with_kwargs=True)
        model.register_forward_hook(_forget_batch, always_call=True)
    for owner in _owners(model):
        vars(owner)[STACK] = Stack(options, trained_bytes)
        adopt(owner)
        if options.skip_padding:
            flat.install(layers_of(owner))
    for module in model.modules():
        if STACK in vars(_owner_behind(module)):
            module.register_forward_pre_hook(_open, with_kwargs=True)
            module.register_forward_hook(_close, always_call=True, prepend=True)


def _owner_behind(module: Any) -> Any:
    """PEFT's wrapper calls the `forward` of its model directly, past that model's hooks."""
    return module.model if isinstance(module, BaseTuner) else module


def detach(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(STACK, None)
        remove_hooks(module, (_open, _close, _note_batch, _forget_batch, flat.flatten, flat.unflatten))
        row_wise.remove(module)
        recompute.remove(module)
        if state := vars(module).get("fused_state"):
            state.stack = None


def adopt(module: nn.Module) -> None:
    """If it owns a stack that does not know its layers yet, as a copy's does not."""
    if (stack := vars(module).get(STACK)) and stack.states is None:
        for state in stack.adopt(module):
            finalize(state, _detach_if_unused, ref(module)).atexit = False


def _detach_if_unused(known: ref[nn.Module]) -> None:
    """PEFT's `merge_and_unload` drops the layers, and must leave a model that needs nothing of ours."""
    if (owner := known()) is not None and STACK in vars(owner):
        states = vars(owner)[STACK].states
        if states is not None and not any(states):
            detach(owner)


def stacks_in(model: nn.Module) -> list[Stack]:
    return [vars(module)[STACK] for module in model.modules() if STACK in vars(module)]


def _stack_of(owner: Any) -> Stack | None:
    """An exported model must run without this library, and DataParallel's replicas last for one call."""
    is_foreign = torch.compiler._is_exporting_flag or getattr(owner, "_is_replica", False)
    return None if is_foreign else getattr(owner, STACK, None)


def _open(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (stack := _stack_of(owner := _owner_behind(module))) is None:
        return
    if torch.compiler.is_compiling():
        undone_later(_set_ticket, stack, _open_compiled(stack.handle))
    else:
        adopt(owner)
        stack.open(owner, args, kwargs, getattr(_called, "batch", {}))


def _close(module: nn.Module, _args: Any, output: Any) -> None:
    if (stack := _stack_of(_owner_behind(module))) is None:
        return
    if stack.ticket is not None:
        undone_later(_set_ticket, stack, None)
    if not torch.compiler.is_compiling():
        stack.close(output)


def _set_ticket(stack: Stack, ticket: Tensor | None) -> None:
    stack.ticket = ticket


@torch.library.custom_op("dorabench::open_pass", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _open_compiled(handle: Tensor) -> Tensor:
    if stack := stacks.find(handle):
        stack.compiled_pass = Pass()
    return torch.zeros_like(handle)


_open_compiled.register_fake(torch.empty_like)


def _note_batch(_model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    """The labels never reach the owner of the layers."""
    if not torch.compiler.is_compiling():
        _called.batch = kwargs


def _forget_batch(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _called.batch = {}
