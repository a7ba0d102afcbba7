"""Inside `reuse_norms`, a decoded token takes the previous token's decision, unless something has changed.

Deciding anew costs a small layer a tenth of its time. So all that a decision reads is listed once, and then
compared by loops that run in C.
"""

from copy import copy
from operator import attrgetter, call, is_, itemgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from perf.dora.layers.hooks import hook_tables
from perf.dora.ops.linear import transforms_active
from perf.dora.ops.norm import Prepared

_settings_of = itemgetter(
    "training",
    "_disable_adapters",
    "_active_adapter",
    "merged_adapters",
    "scaling",
    "lora_variant",
    "cast_input_dtype_enabled",
)
_version_of = attrgetter("_version")


def _circumstances(x: Tensor, device_type: str) -> tuple[Any, ...]:
    return (
        (x.shape, x.dtype, x.device),
        (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)),
        (torch.is_inference_mode_enabled(), transforms_active()),
    )


class Decision:
    def __init__(
        self, layer: Any, name: str, x: Tensor, prepared: Prepared, dtypes: Any, backend: str
    ) -> None:
        self.prepared, self.dtypes, self.backend = prepared, dtypes, backend
        self.device_type = x.device.type
        self.circumstances = _circumstances(x, self.device_type)
        self.settings = tuple(map(copy, _settings_of(vars(layer))))

        self.parts = parts = layer._modules
        tables = ("lora_A", "lora_B", "lora_magnitude_vector")
        inner = [parts["base_layer"], *(parts[table][name] for table in tables)]
        self.hooks = [table for module in inner for table in hook_tables(module)]
        places = [
            *((parts, part) for part in ("base_layer", *tables)),
            *((parts[table]._modules, name) for table in tables),
            *((vars(module), "forward") for module in inner),
            (inner[2]._parameters, "bias"),
        ]
        self.places = tuple(zip(*places, strict=True))
        self.found = list(map(dict.get, *self.places))

        self.parameters = [module._parameters for module in inner]
        weights = self._weights()
        # A replica's weights are not parameters, and tensors made in inference mode have no version.
        self.can_be_checked = all(weight is not None and not weight.is_inference() for weight in weights)
        if self.can_be_checked:
            self.weights, self.versions = list(map(ref, weights)), list(map(_version_of, weights))

    def _weights(self) -> list[Any]:
        return [parameters.get("weight") for parameters in self.parameters]

    def holds_for(self, layer: Any, x: Tensor) -> bool:
        weights = self._weights()
        return (
            layer._modules is self.parts
            and type(x) is Tensor
            and not x.is_nested
            and _circumstances(x, self.device_type) == self.circumstances
            and _settings_of(vars(layer)) == self.settings
            and not any(self.hooks)
            and all(map(is_, map(dict.get, *self.places), self.found))
            and all(map(is_, weights, map(call, self.weights)))
            and list(map(_version_of, weights)) == self.versions
        )
