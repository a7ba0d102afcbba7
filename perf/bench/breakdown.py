"""Where an implementation's time goes, from torch.profiler in an untimed pass.

An operator belongs to the innermost named span around it. A backward node takes the span of the forward
operator that made it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerActivity, profile, record_function

from perf.bench.contenders import Contender
from perf.bench.subject import Subject, overridden
from perf.bench.trace import Trace
from perf.dora.blocks.fused import FusedBlock, is_candidate
from perf.dora.layers.linear import FusedProduct
from perf.dora.profiling import LAYER_SPAN, NORM_SPAN, PREFIX, PRODUCT_SPAN, UNPACK_SPAN, span
from perf.dora.report import adapted_layers
from perf.workload.implementations import ADAPTER_PRODUCTS, BASE_PRODUCTS, ELEMENTWISE, NORM, PARTS, REST

# The position of the first of the two factors among each product's inputs.
PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1}
TIMED, REPEATED = "timed region", "later micro-batch"
# The host's calls into CUDA's runtime or driver, or ROCm's: cudaLaunchKernel, cuLaunchKernelEx and the like.
LAUNCH = re.compile(r"(cuda|cu|hip)[A-Z]")
FOUR_BIT_OPERATOR = "bitsandbytes::"
OPERATORS = ("aten::", FOUR_BIT_OPERATOR)
BLOCK_SPAN = "block"
BACKWARD_NODE = "autograd::engine::evaluate_function"
OPERATORS_KEPT = 20  # the costliest, which is all that a page lists


class _Operator(NamedTuple):
    name: str
    part: str


class Profile(NamedTuple):
    """The columns of a result that a profile fills."""

    profile_ms: dict[str, float]
    operators: list[dict[str, Any]]


@dataclass(frozen=True)
class _Context:
    part: str = REST
    layer: tuple[int, ...] = ()  # inside adapted layers, the inputs and outputs of each


def profiled(subject: Subject, contender: Contender, title: str, trace: Trace | None) -> Profile:
    """Time inside operators for a whole iteration; the gaps between them are mostly the profiler's own.

    The second micro-batch stands for all later ones, which only repeat it.
    """
    on_gpu = subject.device.type == "cuda"

    def waited_for(name: str, work: Callable[[], object]) -> float:
        with record_function(name):
            work()
            if on_gpu:
                torch.cuda.synchronize()
        return 0.0

    def accumulate() -> None:
        waited_for("first micro-batch", lambda: subject.micro_batch(contender.forward))
        if subject.workload.grad_accum > 1:
            waited_for(REPEATED, lambda: subject.micro_batch(contender.forward, 1))

    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with (
        marked(subject),
        profile(activities=activities, record_shapes=True) as profiler,
        record_function(title),
    ):
        contender.iterate(subject, accumulate, lambda work: waited_for(TIMED, work))
    if trace:
        trace.add(profiler)
    return _attribute(profiler.profiler.kineto_results.events(), subject)


@contextmanager
def marked(subject: Subject) -> Iterator[None]:
    """Spans around the model's parts, for this pass alone: timed code carries no hooks."""
    layers = adapted_layers(subject.model)
    mlps = {name: module for name, module in subject.model.named_modules() if _runs_whole(module)}
    inside = tuple(f"{name}." for name in (*layers, *mlps))
    spans: dict[torch.nn.Module, tuple[Any, ...]] = {}
    for name, module in subject.model.named_modules():
        if name.startswith(inside) or isinstance(module, FusedProduct):  # the library marks its own
            continue
        # Checkpointing reruns a whole block inside one layer's backward node.
        spans[module] = (LAYER_SPAN, *_sizes(module)) if name in layers or name in mlps else (BLOCK_SPAN,)
    with ExitStack() as marks:
        _mark_modules(marks, spans)
        _mark_pefts_norm(marks, subject.magnitudes())
        yield


def _runs_whole(module: Any) -> bool:
    """Whether it is an MLP whose forward does not call its layers: one of ours, or of axolotl's."""
    if isinstance(module, FusedBlock):
        return bool(module.fused_state.layout and module.fused_state.layout.gate)
    return is_candidate(module) and isinstance(vars(module).get("forward"), partial)


def _sizes(module: Any) -> list[int]:
    return [
        size for layer in adapted_layers(module).values() for size in (layer.in_features, layer.out_features)
    ]


def is_base_product(sides: Sequence[int], tokens: Iterable[int], sizes: Sequence[int]) -> bool:
    """`sizes` are the inputs and outputs of each layer that is at work."""
    return any(
        sorted(sides) == sorted([rows, *sizes[at : at + 2]])
        for rows in tokens
        for at in range(0, len(sizes), 2)
    )


def _mark_modules(marks: ExitStack, spans: dict[torch.nn.Module, tuple[Any, ...]]) -> None:
    """With global hooks. For a module's own, the library would take a slower path than the one timed."""
    opened = {module: marks.enter_context(ExitStack()) for module in spans}

    def enter(module: torch.nn.Module, *_: object) -> None:
        if module in spans:
            opened[module].enter_context(span(*spans[module]))

    def leave(module: torch.nn.Module, *_: object) -> None:
        if module in spans:
            opened[module].close()

    marks.enter_context(register_module_forward_pre_hook(enter))
    # Checkpointing ends its rerun with an exception.
    marks.enter_context(register_module_forward_hook(leave, always_call=True))


def _mark_pefts_norm(marks: ExitStack, magnitudes: list[Any]) -> None:
    """It spans two methods and the weight-sized casts between them."""
    opened = marks.enter_context(ExitStack())

    def begin(method: Callable[..., Any], **kwargs: Any) -> Any:
        opened.enter_context(span(NORM_SPAN))
        return method(**kwargs)

    def end(method: Callable[..., Any], **kwargs: Any) -> Any:
        with opened:
            return method(**kwargs)

    marks.enter_context(
        overridden(magnitudes, "get_lora_weight", lambda m: partial(begin, m.get_lora_weight))
    )
    marks.enter_context(overridden(magnitudes, "get_weight_norm", lambda m: partial(end, m.get_weight_norm)))


def _attribute(events: list[Any], subject: Subject) -> Profile:
    host = [event for event in events if event.device_type() == DeviceType.CPU]
    timed = next(event for event in host if event.name() == TIMED)
    second = next((event for event in host if event.name() == REPEATED), None)
    extra = subject.workload.grad_accum - 2 if second else 0
    kernels = _kernels(events)

    nanoseconds: Counter[_Operator] = Counter()
    calls: Counter[_Operator] = Counter()
    for event, part, outer in _classified(host, subject.row_counts()):
        if not _within(event, timed):
            continue
        weight = 1 + extra * _within(event, second)
        if subject.device.type == "cuda":
            launcher = event.name() if event.name().startswith(OPERATORS) else outer and outer.name
            spans = [(launcher or kernel.name(), kernel) for kernel in kernels.pop(_launcher_id(event), ())]
        elif event.name().startswith(OPERATORS):
            spans = [(event.name(), event)]
            if outer:  # its time is no longer the enclosing operator's
                nanoseconds[outer] -= weight * event.duration_ns()
        else:
            continue
        for name, timed_span in spans:
            nanoseconds[_Operator(name, part)] += weight * timed_span.duration_ns()
            calls[_Operator(name, part)] += weight

    by_part = {part: sum(ns for key, ns in nanoseconds.items() if key.part == part) for part in PARTS}
    return Profile(
        {part: max(0, ns) / 1e6 for part, ns in by_part.items()},
        [
            {"operator": key.name, "part": key.part, "calls": calls[key], "time_ms": ns / 1e6}
            for key, ns in (+nanoseconds).most_common(OPERATORS_KEPT)
        ],
    )


def _kernels(events: list[Any]) -> dict[tuple[bool, int], list[Any]]:
    """By the call that launched each, since a Triton kernel outside autograd belongs to no operator.

    Where that call was not recorded, by the operator.
    """
    launches = {_launcher_id(event) for event in events if event.device_type() == DeviceType.CPU}
    kernels = defaultdict(list)
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            launch = (True, event.correlation_id())
            kernels[launch if launch in launches else (False, event.linked_correlation_id())].append(event)
    return kernels


def _launcher_id(event: Any) -> tuple[bool, int]:
    """CUDA numbers its calls, and PyTorch its operators, each from the start."""
    return bool(LAUNCH.match(event.name())), event.correlation_id()


def _within(event: Any, outer: Any) -> bool:
    return outer is not None and outer.start_ns() <= event.start_ns() <= outer.end_ns()


def _classified(events: list[Any], tokens: set[int]) -> Iterator[tuple[Any, str, _Operator | None]]:
    """Each event with its part, and the operator that it runs inside, if any."""
    # One stack serves all threads: the forward one waits while a GPU's backward one runs, and a launch
    # outside any operator does not know its thread.
    stack: list[tuple[int, _Context, _Operator | None]] = []
    made_in: dict[tuple[int, int], _Context] = {}
    for event in sorted(events, key=lambda e: (e.start_ns(), -e.end_ns())):
        name = event.name()
        while stack and stack[-1][0] <= event.start_ns():
            stack.pop()
        _, context, outer = stack[-1] if stack else (0, _Context(), None)

        if name.startswith(BACKWARD_NODE):
            context = made_in.get((event.fwd_thread_id(), event.sequence_nr()), _Context())
        elif name.startswith(PREFIX):
            context = _entered(context, tokens, *name.removeprefix(PREFIX).split())
        elif event.sequence_nr() >= 0 and not event.fwd_thread_id():
            # Of the operators that show one number, the last made the node.
            made_in[event.start_thread_id(), event.sequence_nr()] = replace(
                context, part=ELEMENTWISE if context.layer else REST
            )
        if name in PRODUCTS and context.part == ELEMENTWISE:
            left, right = event.shapes()[PRODUCTS[name] :][:2]
            context = _in_product(context, tokens, [*left[-2:], right[-1]])
        elif name.startswith(FOUR_BIT_OPERATOR) and context.part != NORM:
            context = replace(context, part=BASE_PRODUCTS)

        yield event, context.part, outer
        if not LAUNCH.match(name):  # CUDA's clock may put its end a little after the next operator's start
            inside = _Operator(name, context.part) if name.startswith(OPERATORS) else outer
            stack.append((event.end_ns(), context, inside))


def _entered(context: _Context, tokens: set[int], name: str, *sizes: str) -> _Context:
    if name == BLOCK_SPAN:
        return _Context()
    if name == LAYER_SPAN:
        return _Context(ELEMENTWISE, tuple(map(int, sizes)))
    if name == UNPACK_SPAN:
        return replace(context, part=BASE_PRODUCTS)
    if name == PRODUCT_SPAN and context.part != NORM:
        return _in_product(context, tokens, list(map(int, sizes)))
    return replace(context, part=NORM)


def _in_product(context: _Context, tokens: set[int], sides: list[int]) -> _Context:
    is_base = is_base_product(sides, tokens, context.layer)
    return replace(context, part=BASE_PRODUCTS if is_base else ADAPTER_PRODUCTS)
