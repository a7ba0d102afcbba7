"""Named spans in a torch.profiler trace. While no profiler runs, one costs a look at a flag."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

PREFIX = "dorabench: "
LAYER_SPAN, NORM_SPAN, PRODUCT_SPAN, UNPACK_SPAN = "layer", "norm", "product", "unpack"
# A dry run has no profiler, and hears of the spans here.
listener: Callable[[str, tuple[int, ...]], AbstractContextManager[Any]] | None = None


def span(name: str, *sizes: int) -> AbstractContextManager[Any]:
    if not torch.autograd._profiler_enabled():
        return listener(name, sizes) if listener else nullcontext()
    return torch.profiler.record_function(" ".join([PREFIX + name, *map(str, sizes)]))
