"""Where an implementation's time goes, from torch.profiler in an untimed pass.

An operator belongs to the innermost marked scope around it. A backward node takes the scope of the forward
operator that made it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from perf.bench import scopes
from perf.bench.contenders import Contender
from perf.bench.subject import Subject
from perf.bench.workload import ADAPTER_PRODUCTS, BASE_PRODUCTS, ELEMENTWISE, NORM, PARTS, REST

# The position of the first of the two factors among each product's inputs.
PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1}
TIMED, REPEATED = "dorabench timed", "dorabench repeated"
BACKWARD_NODE = "autograd::engine::evaluate_function"


@dataclass(frozen=True)
class _Context:
    part: str = REST
    layer: tuple[int, ...] = ()  # (in, out), inside an adapted layer


def parts_ms(subject: Subject, contender: Contender) -> dict[str, float]:
    """Time inside operators for a whole iteration; the gaps between them are mostly the profiler's own.

    The second micro-batch stands for all later ones, which only repeat it.
    """
    on_gpu = subject.device.type == "cuda"

    def span(name: str, work: Callable[[], object]) -> float:
        with record_function(name):
            work()
            if on_gpu:
                torch.cuda.synchronize()
        return 0.0

    def accumulate() -> None:
        span("first", lambda: subject.micro_batch(contender.forward))
        if subject.workload.grad_accum > 1:
            span(REPEATED, lambda: subject.micro_batch(contender.forward))

    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with scopes.marked(subject), profile(activities=activities, record_shapes=True) as profiler:
        contender.iterate(subject, accumulate, lambda work: span(TIMED, work))
    return _attribute(profiler.profiler.kineto_results.events(), subject)


def _attribute(events: list[Any], subject: Subject) -> dict[str, float]:
    host = [e for e in events if e.device_type() == DeviceType.CPU and not e.linked_correlation_id()]
    timed = next(event for event in host if event.name() == TIMED)
    second = next((event for event in host if event.name() == REPEATED), None)
    extra = subject.workload.grad_accum - 2 if second else 0
    kernels: dict[int, int] = defaultdict(int)
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            kernels[event.linked_correlation_id()] += event.duration_ns()

    spent = dict.fromkeys(PARTS, 0)
    for event, part, outer in _classified(host, subject.workload.batch * subject.workload.seq_len):
        if not _within(event, timed):
            continue
        weight = 1 + extra * _within(event, second)
        if subject.device.type == "cuda":
            spent[part] += weight * kernels.pop(event.correlation_id(), 0)
        elif event.name().startswith("aten::"):
            spent[part] += weight * event.duration_ns()
            if outer:  # its time is no longer the enclosing operator's
                spent[outer] -= weight * event.duration_ns()
    return {part: max(0, nanoseconds) / 1e6 for part, nanoseconds in spent.items()}


def _within(event: Any, span: Any) -> bool:
    return span is not None and span.start_ns() <= event.start_ns() <= span.end_ns()


def _classified(events: list[Any], tokens: int) -> Iterator[tuple[Any, str, str | None]]:
    """Each event with its part, and the part of the operator that it runs inside, if any."""
    stacks: dict[int, list[tuple[int, _Context, str | None]]] = defaultdict(list)
    made_in: dict[tuple[int, int], _Context] = {}
    for event in sorted(events, key=lambda e: (e.start_ns(), -e.end_ns())):
        stack, name = stacks[event.start_thread_id()], event.name()
        while stack and stack[-1][0] <= event.start_ns():
            stack.pop()
        _, context, outer = stack[-1] if stack else (0, _Context(), None)

        if name.startswith(BACKWARD_NODE):
            context = made_in.get((event.fwd_thread_id(), event.sequence_nr()), _Context())
        elif name.startswith(scopes.PREFIX):
            context = _entered(context, name.removeprefix(scopes.PREFIX))
        elif event.sequence_nr() >= 0 and not event.fwd_thread_id():
            # Of the operators that show one number, the last made the node.
            made_in[event.start_thread_id(), event.sequence_nr()] = replace(
                context, part=ELEMENTWISE if context.layer else REST
            )
        if name in PRODUCTS and context.part == ELEMENTWISE:
            left, right = event.shapes()[PRODUCTS[name] :][:2]
            is_base = sorted([*left[-2:], right[-1]]) == sorted([tokens, *context.layer])
            context = replace(context, part=BASE_PRODUCTS if is_base else ADAPTER_PRODUCTS)

        yield event, context.part, outer
        stack.append((event.end_ns(), context, context.part if name.startswith("aten::") else outer))


def _entered(context: _Context, scope: str) -> _Context:
    if scope == REST:
        return _Context()
    if scope in PARTS:
        return context if context.part == NORM else replace(context, part=scope)
    return _Context(ELEMENTWISE, tuple(map(int, scope.split("x"))))
