"""A `Pass` is one call of the module that owns a stack of layers, such as a decoder.

A recomputation gets the pass of its own forward, so that both decide alike. Without a pass, nothing in a
stack is reused, skipped or kept.
"""

import inspect
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from perf.dora.blocks.tracing import linear_children
from perf.dora.ops import modes
from perf.dora.ops.handles import Handles
from perf.dora.ops.spare import Budget, Size, SpareMemory
from perf.dora.passes import recompute, row_wise
from perf.dora.passes.padding import Padding
from perf.dora.passes.watch import Watch

MASK = "attention_mask"
# A pass lives as long as its output's graph. So many that have had no backward pass are held beyond that,
# for a loss that uses only inner layers.
HELD_PASSES = 8
FOLLOWED = "other forward passes come before its backward pass, and their size is not known"

stacks: Handles["Stack"] = Handles()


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
    """It holds no layer alive. A copy starts afresh, and finds its own layers at its first call."""

    def __init__(self, options: Any, trained_bytes: int) -> None:
        self.options, self.spare = options, SpareMemory(trained_bytes)
        self.states: WeakSet[Any] | None = None  # of its fused layers and blocks
        self.watch: Watch | None = None
        self.checkpoints: Counter[bool] = Counter()  # by whether they were left out
        self.why_recomputed = ""
        self.handle = stacks.new(self)
        # Compiled code opens its pass through an operator, whose result its norms then depend on.
        self.ticket: Tensor | None = None
        self.compiled_pass = Pass()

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

    def adopt(self, owner: nn.Module) -> Iterable[Any]:
        """Returns its `states`."""
        modules = [inner for each in layers_of(owner) for inner in each.modules()]
        self.states = WeakSet(filter(None, (vars(module).get("fused_state") for module in modules)))
        for state in self.states:
            state.stack = self
        self._checkpointed = WeakSet(m for m in (owner, *modules) if hasattr(m, "gradient_checkpointing"))
        names = list(inspect.signature(type(owner).forward).parameters)[1:]
        self._mask_place = names.index(MASK) if MASK in names else math.inf
        if self.options.skip_padding:
            weights = sum(map(math.prod, itertools.chain(*map(_linear_shapes, layers_of(owner)))))
            self.watch = Watch(weights / max(1, len(layers_of(owner))))
        return self.states

    def open(
        self, owner: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], batch: Mapping[str, Any]
    ) -> None:
        """`batch` is what the whole model was called with."""
        self.close(None)  # an interrupt calls no hook
        self._open = opened = Pass()
        # For a pass that has no budget of its own, such as DPO's reference.
        opened.keeps_casts = self._keeps_casts
        if not torch.is_grad_enabled() or modes.transforms_active():
            return
        if modes.in_backward_pass():  # a checkpoint around the owner runs it again
            opened.hooked = self._hooked
            return
        opened.number = Pass.latest_number = Pass.latest_number + 1
        self._passes[opened.number] = opened
        self._held.append(opened)
        self._hooked, self._in_backward = opened.hooked, None  # a backward pass that failed has had no end
        x = next(filter(modes.is_plain, (*args, *kwargs.values())), None)
        if not owner.training or x is None or not (x.ndim and x.numel()):
            return

        is_outermost = not (modes.in_checkpoint() or modes.is_capturing())
        if self.watch and is_outermost and (mask := self._mask(args, kwargs, batch)) is not None:
            opened.padding, x = self.watch.padding_of(mask, batch), mask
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

    def _mask(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], batch: Mapping[str, Any]
    ) -> Tensor | None:
        """A vision-language model gives its decoder masks that it has already made from the batch's."""
        given = args[int(self._mask_place)] if self._mask_place < len(args) else kwargs.get(MASK)
        masks: Any = () if given is None else (given, batch.get(MASK))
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
        if closed.padding:
            closed.padding.at_hand.clear()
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
    """A `Sequential` runs its layers itself. A list is run by the nearest module that has a forward."""
    if isinstance(owner, nn.Sequential):
        return list(owner)
    layers: list[nn.Module] = []
    for child in owner.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            layers += child.children() if isinstance(child, nn.ModuleList) else layers_of(child)
    return layers
