"""Named spans in a torch.profiler trace. While no profiler runs, one costs a look at a flag."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

PREFIX = "dorabench: "
NORM_SPAN, PRODUCT_SPAN = "norm", "product"


def span(name: str, *sizes: int) -> AbstractContextManager[Any]:
    if not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(" ".join([PREFIX + name, *map(str, sizes)]))
