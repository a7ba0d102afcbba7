"""Whether a plan still holds.

Deciding anew would cost a small layer as much time as it runs for. So all that a decision reads is listed
once, and then compared by loops that run in C.
"""

from collections.abc import Sequence
from copy import copy
from operator import attrgetter, call, is_, itemgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from perf.dora.hooks import hook_tables
from perf.dora.layers.base import autocast_dtype, pefts_cache_is_on
from perf.dora.ops.modes import is_plain, transforms_active

_settings_of = itemgetter(
    "training",
    "_disable_adapters",
    "_active_adapter",
    "merged_adapters",
    "scaling",
    "lora_variant",
    "cast_input_dtype_enabled",
)
_parts_of = attrgetter("_modules")
_kind_of = attrgetter("dtype", "requires_grad")


def _circumstances(x: Tensor) -> tuple[Any, ...]:
    modes = autocast_dtype(x), torch.is_autocast_enabled("cuda"), transforms_active(), pefts_cache_is_on()
    return x.dtype, x.device, x.shape[-1:], modes


def _copied(setting: Any) -> Any:
    """PEFT's hot-swapping makes each scale a tensor, and changes it in place."""
    if not isinstance(setting, dict):
        return copy(setting)
    return {name: each.clone() if isinstance(each, Tensor) else each for name, each in setting.items()}


class Guard:
    """It refers neither to the layers, which own it, nor strongly to weights, which may be offloaded."""

    def __init__(self, layers: Sequence[Any], names: Sequence[str], x: Tensor) -> None:
        """`names` are those of each layer's active adapter."""
        self._circumstances, self._parts = _circumstances(x), list(map(_parts_of, layers))
        self._settings = [tuple(map(_copied, _settings_of(vars(layer)))) for layer in layers]

        self._hooks: list[dict[int, Any]] = []
        places: list[tuple[dict[str, Any], str]] = []
        weighted: list[Any] = []
        for layer, parts, name in zip(layers, self._parts, names, strict=True):
            tables = ["lora_dropout", "lora_A", "lora_B"]
            if name in layer.lora_variant:
                tables.append("lora_magnitude_vector")
            dropout, *inner = *(parts[table][name] for table in tables), parts["base_layer"]
            weighted += inner
            self._hooks += [table for module in (dropout, *inner) for table in hook_tables(module)]
            places += [
                *((parts, part) for part in ("base_layer", *tables)),
                *((parts[table]._modules, name) for table in tables),
                *((vars(module), "forward") for module in (dropout, *inner)),
                *((vars(dropout), setting) for setting in ("p", "training", "inplace")),
                (vars(inner[-1]), "compute_dtype"),
                *((module._parameters, "bias") for module in (inner[1], inner[-1])),
            ]
        self._places = tuple(zip(*places, strict=True))
        self._found = list(map(dict.get, *self._places))
        self._classes = list(map(type, self._found))

        self._parameters = [module._parameters for module in weighted]
        weights = self._weights()
        self._known_weights, self._kinds = list(map(ref, weights)), list(map(_kind_of, weights))

    def _weights(self) -> list[Any]:
        return [parameters.get("weight") for parameters in self._parameters]

    def weights_if_it_holds(self, layers: Sequence[Any], x: Tensor) -> list[Tensor] | None:
        """For each layer its A, its B, any magnitude, and its base weight."""
        weights = self._weights()
        holds = (
            len(layers) == len(self._parts)
            and all(map(is_, map(_parts_of, layers), self._parts))
            and is_plain(x)
            and _circumstances(x) == self._circumstances
            and list(map(_settings_of, map(vars, layers))) == self._settings
            and not any(self._hooks)
            and all(map(is_, map(dict.get, *self._places), self._found))
            and list(map(type, self._found)) == self._classes
            and all(map(is_, weights, map(call, self._known_weights)))
            and list(map(_kind_of, weights)) == self._kinds
        )
        return weights if holds else None
