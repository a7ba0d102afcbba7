"""Liger's norms, RoPE and loss, under every implementation of a run. Its MLP is left out."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from perf.errors import InputError


def apply_to(body: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Patches this model's norms, and returns a context that patches RoPE, a global of transformers'."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    names = vars(sys.modules[type(body).__module__])
    before = dict(names)
    unwanted = dict.fromkeys(("swiglu", "geglu", "cross_entropy", "fused_linear_cross_entropy"), False)
    _apply_liger_kernel_to_instance(body, **unwanted)
    patched = {name: value for name, value in names.items() if value is not before.get(name)}
    names.update(before)
    if not any("forward" in vars(module) for module in body.modules()):
        raise InputError(f"Liger has no kernels for {body.config.model_type} models.")
    return partial(patch.dict, names, patched)


def loss(hidden: Tensor, head: Any, labels: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(head.weight, hidden, labels, head.bias)
