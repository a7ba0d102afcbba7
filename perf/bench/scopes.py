"""Marks for the profiler, put on the model for one untimed pass: timed code carries none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from peft.tuners.lora.dora import DoraLinearLayer
from torch import Tensor, nn
from torch.profiler import record_function

from perf.bench import contenders
from perf.bench.subject import Subject
from perf.bench.workload import ADAPTER_PRODUCTS, BASE_PRODUCTS, NORM, REST
from perf.dora import layer as fused_layer
from perf.dora.hook import dora_layers
from perf.dora.support import base_weight
from perf.dora.torch_backend import TorchBackend
from perf.dora.widened_backend import WidenedBackend

PREFIX = "dorabench scope "


@contextmanager
def marked(subject: Subject) -> Iterator[None]:
    layers = dora_layers(subject.model)
    weights = {base_weight(layer).untyped_storage().data_ptr() for layer in layers.values()}

    def kind_of_product(_backend: object, _out: Tensor, _left: Tensor, right: Tensor, **_: float) -> str:
        return BASE_PRODUCTS if right.untyped_storage().data_ptr() in weights else ADAPTER_PRODUCTS

    with ExitStack() as marks:
        for name, module in subject.model.named_modules():
            if name in layers:
                _mark_module(marks, module, "x".join(map(str, base_weight(module).shape)))
            elif any(inner.startswith(f"{name}.") for inner in layers):
                # Checkpointing reruns a whole block inside one layer's backward node.
                _mark_module(marks, module, REST)
        _mark_function(marks, fused_layer, "prepare", lambda *_: NORM)
        _mark_function(marks, contenders, "factored_norms", lambda *_: NORM)
        for backend in (TorchBackend, WidenedBackend):
            _mark_function(marks, backend, "addmm_", kind_of_product)
        _mark_pefts_norm(marks)
        yield


def _mark_module(marks: ExitStack, module: nn.Module, scope: str) -> None:
    opened = marks.enter_context(ExitStack())

    def enter(*_: object) -> None:
        opened.enter_context(record_function(PREFIX + scope))

    marks.enter_context(module.register_forward_pre_hook(enter))
    # Checkpointing ends its rerun with an exception.
    marks.enter_context(module.register_forward_hook(lambda *_: opened.close(), always_call=True))


def _mark_function(marks: ExitStack, owner: object, name: str, scope: Callable[..., str]) -> None:
    original = getattr(owner, name)

    def marked_call(*args: Any, **kwargs: Any) -> Any:
        with record_function(PREFIX + scope(*args, **kwargs)):
            return original(*args, **kwargs)

    marks.enter_context(patch.object(owner, name, marked_call))


def _mark_pefts_norm(marks: ExitStack) -> None:
    """It spans two methods and the weight-sized casts between them."""
    opened = marks.enter_context(ExitStack())
    first, last = DoraLinearLayer.get_lora_weight, DoraLinearLayer.get_weight_norm

    def begin(*args: Any, **kwargs: Any) -> Any:
        opened.enter_context(record_function(PREFIX + NORM))
        return first(*args, **kwargs)

    def end(*args: Any, **kwargs: Any) -> Any:
        with opened:
            return last(*args, **kwargs)

    marks.enter_context(patch.multiple(DoraLinearLayer, get_lora_weight=begin, get_weight_norm=end))
