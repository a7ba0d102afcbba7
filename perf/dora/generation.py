"""One call of a transformers model's `generate` is one block of `reuse_norms`."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import nn
from transformers import GenerationMixin

from perf.dora.reuse import is_fused, reuse_norms


class Generate:
    """Stands on the instance, in front of its class's method. It does not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = ref(model)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        model: Any = self._model()
        return type(model).generate.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (model := self._fused_model()) is None:
            return self.__wrapped__(*args, **kwargs)
        with reuse_norms(model):
            return self.__wrapped__(*args, **kwargs)

    def _fused_model(self) -> nn.Module | None:
        model = self._model()
        return model if model and is_fused(model) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """After PEFT's `merge_and_unload`, a pickle needs nothing of ours."""
        return (Generate, (self._model(),)) if self._fused_model() else (getattr, (self._model(), "generate"))


def attach(model: nn.Module) -> None:
    """A `generate` that someone else has put there stays."""
    for module in model.modules():
        if isinstance(module, GenerationMixin):
            vars(module).setdefault("generate", Generate(module))


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("generate"), Generate):
            del vars(module)["generate"]
