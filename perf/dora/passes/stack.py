"""A `Pass` is one call of the module that owns a stack of layers, such as a decoder. Its hooks open it.

A recomputation gets the pass of its own forward, so that both decide alike. Without a pass, nothing in a stack
is reused, skipped or kept.
"""

import inspect
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any
from weakref import WeakSet, WeakValueDictionary, finalize, ref

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from perf.dora.blocks.tracing import linear_children
from perf.dora.hooks import remove_hooks, undone_later
from perf.dora.ops import modes
from perf.dora.ops.handles import Handles
from perf.dora.ops.spare import Budget, Size, SpareMemory
from perf.dora.passes import recompute, row_wise
from perf.dora.passes.padding import Padding
from perf.dora.passes.watch import Watch

STACK, MASK = "fused_stack", "attention_mask"
# A pass lives as long as its output's graph. So many that have had no backward pass are held beyond that,
# for a loss that uses only inner layers.
HELD_PASSES = 8
FOLLOWED = "other forward passes come before its backward pass, and their size is not known"

_stacks: Handles["Stack"] = Handles()
_called = threading.local()  # its `batch` is what the whole model is being called with


class Pass:
    latest_number = 0

    def __init__(self) -> None:
        self.values: dict[Hashable, object] = {}  # the fingerprint of each reuse window's weights
        self.padding: Padding | None = None
        self.budget: Budget | None = None
        self.keeps_casts = False
        self.hooked: dict[Hashable, bool] = {}
        self.calls: dict[Hashable, Any] = {}  # what units have prepared, for their recomputation
        self.context = _context()
        # Autograd numbers its nodes as they are made. A backward pass tells which one it is at.
        self.first_node, self.last_node = torch.autograd._get_sequence_nr(), math.inf
        self.number = 0  # among all that have had gradients, through any stack

    def is_hooked(self, site: Hashable, now: bool) -> bool:
        """A recomputation must save what its forward pass saved, even if hooks have come or gone since."""
        if modes.in_backward_pass():
            return self.hooked.get(site, now)
        self.hooked[site] = now
        return now


def _context() -> tuple[int, int]:
    return threading.get_ident(), torch._C._current_graph_task_id()


class Stack:
    """It refers to its owner only weakly. A copy starts afresh, and finds its own layers at its first call."""

    def __init__(self, options: Any, trained_bytes: int) -> None:
        self.options, self.spare = options, SpareMemory(trained_bytes)
        self.watch: Watch | None = None
        self.checkpoints: Counter[bool] = Counter()  # by whether they were left out
        self.why_recomputed = ""
        self.handle = _stacks.new(self)
        # Compiled code opens its pass through an operator, whose result its norms then depend on.
        self.ticket: Tensor | None = None
        self.compiled_pass = Pass()

        self._owner: Callable[[], nn.Module | None] | None = None
        self._states: WeakSet[Any] = WeakSet()
        self._open: Pass | None = None
        self._passes: WeakValueDictionary[int, Pass] = WeakValueDictionary()
        self._held: deque[Pass] = deque(maxlen=HELD_PASSES)
        self._keeps_casts, self._hooked = False, dict[Hashable, bool]()  # of the latest pass with gradients
        self._in_backward: Pass | None = None
        self._row_wise: WeakSet[nn.Module] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.options, self.spare.trained_bytes)

    def current(self) -> Pass | None:
        if (opened := self._open) and opened.context == _context():
            return opened
        if (node := torch._C._current_autograd_node()) is None:
            return None if self.ticket is None else self.compiled_pass
        number = node._sequence_nr()
        if (running := self._in_backward) and running.first_node <= number < running.last_node:
            return running
        for each in reversed(list(self._passes.values())):
            if each.first_node <= number < each.last_node:
                return each
        return self._in_backward  # a checkpoint inside a reentrant one has its nodes from the recomputation

    def adopt(self, owner: nn.Module) -> None:
        if self._owner:
            return
        self._owner, modules = ref(owner), [inner for each in layers_of(owner) for inner in each.modules()]
        for state in filter(None, (vars(module).get("fused_state") for module in modules)):
            state.stack = self
            self._states.add(state)
            finalize(state, _detach_if_unused, ref(self)).atexit = False
        self._checkpointed = WeakSet(m for m in (owner, *modules) if hasattr(m, "gradient_checkpointing"))
        names = list(inspect.signature(type(owner).forward).parameters)[1:]
        self._mask_place = names.index(MASK) if MASK in names else math.inf
        if self.options.skip_padding:
            weights = sum(map(math.prod, itertools.chain(*map(_linear_shapes, layers_of(owner)))))
            self.watch = Watch(weights / max(1, len(layers_of(owner))))

    def open(self, owner: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.adopt(owner)
        self.close(None)  # an interrupt calls no hook
        self._open = opened = Pass()
        opened.keeps_casts = (
            self._keeps_casts
        )  # for one that has no budget of its own, such as DPO's reference
        if not torch.is_grad_enabled() or modes.transforms_active():
            return
        if modes.in_backward_pass():  # a checkpoint around the owner runs it again
            opened.hooked = self._hooked
            return
        opened.number = Pass.latest_number = Pass.latest_number + 1
        self._passes[opened.number] = opened
        self._held.append(opened)
        self._hooked = opened.hooked
        x = next(filter(modes.is_plain, (*args, *kwargs.values())), None)
        if not owner.training or x is None or not (x.ndim and x.numel()):
            return

        is_outermost = not (modes.in_checkpoint() or modes.is_capturing())
        if self.watch and is_outermost and (mask := self._mask(args, kwargs)) is not None:
            opened.padding, x = self.watch.padding_of(mask, getattr(_called, "batch", {})), mask
        computed = x.numel()
        if padding := opened.padding:
            self._install_row_wise(owner)
            computed = int(padding.live.sum()) if padding.sites else computed
        if self.why_recomputed != FOLLOWED:
            opened.budget = Budget(self.spare, Size(x.numel(), computed, x.numel() // len(x)), x.device)
        opened.keeps_casts = self._keeps_casts = bool(opened.budget and opened.budget.kept.casts)
        if self.options.recompute == "auto":
            for module in self._checkpointed:
                recompute.install(module, self)

    def _mask(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """A vision-language model gives its decoder masks that it has already made from the batch's."""
        given = args[int(self._mask_place)] if self._mask_place < len(args) else kwargs.get(MASK)
        masks: Any = () if given is None else (given, getattr(_called, "batch", {}).get(MASK))
        return next(
            (mask for mask in masks if modes.is_plain(mask) and mask.ndim == 2 and mask.numel()), None
        )

    def _install_row_wise(self, owner: nn.Module) -> None:
        if self._row_wise is None:
            self._row_wise = WeakSet(found for layer in layers_of(owner) for found in row_wise.find(layer))
        for module in self._row_wise:
            row_wise.install(module, self)

    def close(self, output: Any) -> None:
        closed, self._open = self._open, None
        if closed is None or not closed.number:
            return
        closed.values.clear()
        closed.last_node = torch.autograd._get_sequence_nr()
        if last := next(
            (y.grad_fn for y in tree_leaves(output) if isinstance(y, Tensor) and y.grad_fn), None
        ):
            last.register_prehook(lambda _: self._begin_backward(closed))

    def _begin_backward(self, own: Pass) -> None:
        def end() -> None:
            self._in_backward = None
            own.calls.clear()
            if budget:
                budget.learn()

        if own in self._held:
            self._held.remove(own)
        self._in_backward, budget = own, own.budget
        if budget and own.number != Pass.latest_number:
            self.why_recomputed, budget = FOLLOWED, None
        modes.after_backward_pass(end)
        if own.padding:  # from here, since a reentrant checkpoint's backward pass ends with its own layer
            own.padding.await_end()


def _linear_shapes(module: nn.Module) -> list[tuple[int, int]]:
    shapes = linear_children(module)
    inner = (child for name, child in module.named_children() if name not in shapes)
    return [*shapes.values(), *itertools.chain(*map(_linear_shapes, inner))]


def layers_of(owner: nn.Module) -> list[nn.Module]:
    """A `Sequential` calls its layers itself. A list is called by the module that holds it."""
    if isinstance(owner, nn.Sequential):
        return list(owner)
    return [
        layer for child in owner.children() if isinstance(child, nn.ModuleList) for layer in child.children()
    ]


def _owners(module: nn.Module) -> Iterator[nn.Module]:
    """Of the outermost lists that hold something fused."""
    layers = set(layers_of(module))
    if any("fused_state" in vars(inner) for layer in layers for inner in layer.modules()):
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
        vars(owner)[STACK] = stack = Stack(options, trained_bytes)
        stack.adopt(owner)
        owner.register_forward_pre_hook(_open, with_kwargs=True)
        owner.register_forward_hook(_close, always_call=True, prepend=True)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(STACK, None)
        remove_hooks(module, (_open, _close, _note_batch, _forget_batch))
        row_wise.remove(module)
        recompute.remove(module)
        if state := vars(module).get("fused_state"):
            state.stack = None


def _detach_if_unused(known: ref[Stack]) -> None:
    """PEFT's `merge_and_unload` drops the layers, and must leave a model that needs nothing of ours."""
    stack = known()
    owner = stack and stack._owner and stack._owner()
    if stack and owner is not None and vars(owner).get(STACK) is stack and not any(stack._states):
        detach(owner)


def stacks_in(model: nn.Module) -> list[Stack]:
    return [vars(module)[STACK] for module in model.modules() if STACK in vars(module)]


def _open(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler._is_exporting_flag or getattr(owner, "_is_replica", False):
        return
    stack = owner.fused_stack
    if torch.compiler.is_compiling():
        undone_later(_set_ticket, stack, _open_compiled(stack.handle))
    else:
        stack.open(owner, args, kwargs)


def _close(owner: Any, _args: Any, output: Any) -> None:
    if torch.compiler._is_exporting_flag or (stack := getattr(owner, STACK, None)) is None:
        return
    if stack.ticket is not None:
        undone_later(_set_ticket, stack, None)
    if not torch.compiler.is_compiling():
        stack.close(output)


def _set_ticket(stack: Stack, ticket: Tensor | None) -> None:
    stack.ticket = ticket


@torch.library.custom_op("dorabench::open_pass", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _open_compiled(handle: Tensor) -> Tensor:
    if stack := _stacks.find(handle):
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
