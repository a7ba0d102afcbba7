"""Stock PEFT as an expert would run it: every way without padding is tried, and the fastest is kept."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from perf import stopwatch
from perf.bench import batches
from perf.bench.batches import Batch, Example
from perf.bench.subject import Subject

# Each needs a GPU, and the first a package too. transformers raises an error where one cannot run.
KERNELS_FOR_FLAT_ROWS = ("flash_attention_2", "flex_attention")
# A way that is quicker than this is timed twice, since its first time includes warming up.
TIMED_AGAIN_BELOW_MS = 3000
PROBED_TOKENS = 8
# Of the output. Examples that meet are off by far more, and a deep model's rounding by less.
MAX_ERROR = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.1}


class Way(NamedTuple):
    arrange: Callable[[Sequence[Example]], list[Batch]] = batches.padded
    attention: str | None = None
    checkpointing: bool = True  # as the workload has it

    def __str__(self) -> str:
        arrangement = (
            "as it is" if self.arrange is batches.padded else self.arrange.__name__.replace("_", " ")
        )
        words = arrangement, self.attention, not self.checkpointing and "no checkpointing"
        return ", ".join(word for word in words if word)


@contextmanager
def applied(subject: Subject, way: Way) -> Iterator[None]:
    with ExitStack() as changes:
        if subject.examples and way.arrange is not batches.padded:
            changes.enter_context(patch.object(subject, "batches", list(map(way.arrange, subject.examples))))
        for module in () if way.checkpointing else subject.model.modules():
            for switch in {"gradient_checkpointing", "checkpointing"} & vars(module).keys():
                changes.enter_context(patch.object(module, switch, False))
        if way.attention:
            body: Any = subject.model.get_submodule("base_model.model.body")
            changes.callback(body.set_attn_implementation, body.config._attn_implementation)
            body.set_attn_implementation(way.attention)
        yield


def fastest(subject: Subject, time_ms: Callable[[Way], float]) -> Way:
    """A way keeps its checkpointing only if it runs out of memory without."""
    ways = [Way()]
    if subject.examples and subject.workload.examples.padding:
        kernels = KERNELS_FOR_FLAT_ROWS if subject.device.type == "cuda" else ()
        flat = [Way(batches.flattened, attention) for attention in (None, *kernels)]
        ways = [Way(batches.one_at_a_time), *(way for way in flat if _keeps_examples_apart(subject, way))]

    times: dict[Way, float] = {}
    for way in ways:
        for each in (way._replace(checkpointing=False), way):
            try:
                first = time_ms(each)
                is_warm = first > TIMED_AGAIN_BELOW_MS and subject.device.type == "cpu"
                times[each] = first if is_warm else min(first, time_ms(each))
                break
            except Exception as error:
                if not (stopwatch.is_out_of_memory(error) or way.attention):
                    raise
            gc.collect()  # the traceback held the tensors
            torch.cuda.empty_cache()
    return min(times, key=times.__getitem__, default=ways[0])


@torch.no_grad()
def _keeps_examples_apart(subject: Subject, way: Way) -> bool:
    """In one row they would meet in a convolution or a recurrence, and that is another training."""
    tokens = [each.tokens[:PROBED_TOKENS] for each in subject.examples[0]]
    outputs = []
    subject.model.eval()
    try:
        for each in (Way(batches.one_at_a_time), way):
            with applied(subject, each), subject.autocast():
                parts = each.arrange([Example(own, own) for own in tokens])
                outputs.append(
                    torch.cat([subject.model(part.inputs, **part.arguments) for part in parts]).float()
                )
        error = ((outputs[1] - outputs[0]).norm() / outputs[0].norm()).item()
    except Exception:  # the model or the device cannot do it
        return False
    finally:
        subject.model.train(subject.training)
    return error < MAX_ERROR[subject.workload.precision]
