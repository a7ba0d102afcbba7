"""Whether weights still have the values from which a norm was computed.

No property of a tensor tells: fused optimizers, `.data` writes and PEFT's merge all leave `_version` and
`data_ptr()` alone. So the values themselves are looked at, once at the start of each forward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import call, is_, itemgetter
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import Tensor, nn

from perf.dora.ops.torch_backend import cast, joined, sum_dtype

Prepared = TypeVar("Prepared")
# DataParallel's replicas and `functional_call` put plain tensors where the parameters were.
PLAIN_TENSORS = (nn.Parameter, Tensor)
_adapter_tables = itemgetter(
    "lora_A", "lora_B", "lora_magnitude_vector", "lora_embedding_A", "lora_embedding_B"
)
# Weights are copied together, about this many at a time, so that a few operations read them all.
CHUNK_ELEMENTS = 1 << 23
SUMMED_TOGETHER = 256


@torch.no_grad()
def fingerprint(weights: Sequence[Tensor]) -> list[Tensor]:
    """Short weighted sums, in one tensor for each device. Flipped signs and swapped rows change them too."""
    kinds, sums = defaultdict(list), defaultdict(list)
    for weight in weights:
        kinds[weight.device, weight.dtype].append(weight)
    with torch._C._DisableAutocast():
        for (device, dtype), alike in kinds.items():
            factors = torch.linspace(1, 2, SUMMED_TOGETHER, device=device, dtype=sum_dtype(dtype))
            for chunk in _chunks(alike):
                flat = cast(torch._utils._flatten_dense_tensors(chunk), factors.dtype)
                sums[device].append(flat.view(-1, SUMMED_TOGETHER) @ factors)
        return list(map(joined, sums.values()))


def _chunks(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Each is padded to whole sums."""
    chunk, size = [], 0
    for count, weight in enumerate(weights, 1):
        chunk.append(weight)
        size += weight.numel()
        if size >= CHUNK_ELEMENTS or count == len(weights):
            yield [*chunk, weight.new_zeros(-size % SUMMED_TOGETHER)]
            chunk, size = [], 0


def _watched_weights(layers: Sequence[Any], names: Sequence[Sequence[str]]) -> list[Tensor]:
    """Also each base weight's first row, which is enough to show that it was merged into or overwritten."""
    weights: list[Any] = []
    for layer, active in zip(layers, names, strict=True):
        parts = layer._modules
        for name in active:
            for table in _adapter_tables(parts):
                if name in table._modules:
                    weights.append(table._modules[name]._parameters.get("weight"))
                elif name in table._parameters:
                    weights.append(table._parameters[name])
        base = parts["base_layer"]._parameters.get("weight")
        # A quantised weight takes a byte or less, and a sharded one is flat.
        if type(base) in PLAIN_TENSORS and base.ndim > 1 and base.element_size() > 1:
            weights.append(base[0])
    return [weight for weight in weights if type(weight) in PLAIN_TENSORS and not weight.is_meta]


class Kept(NamedTuple):
    prepared: Any
    values: object  # the fingerprint that held when it was computed
    sources: list[ref[Tensor]]  # weak, or an offloaded weight would stay on the device
    versions: list[int]


class Window:
    """What `reuse_norms` keeps for one stack of layers, such as a decoder's, which a pass runs in order."""

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []
        self.places: dict[Hashable, int] = {}  # in the stack, for the state of each layer and block
        self.kept: dict[Hashable, Kept] = {}
        # One for each choice of adapters, since DPO and GRPO switch to a reference and back in every step.
        self._fingerprints: dict[Hashable, list[Tensor]] = {}
        self._values: object = None
        self._called: set[Hashable] = set()  # in this pass
        self._place = 0

    def reused(
        self, owner: Hashable, key: Hashable, sources: Sequence[Tensor], compute: Callable[[], Prepared]
    ) -> Prepared:
        """`compute` reads the weights in `sources`, and the settings in `key`."""
        # A recomputation takes what its forward pass had, and what it computes itself serves no other pass.
        values = None if torch._C._current_graph_task_id() >= 0 else self._values_for(owner)
        # Tensors made in inference mode have no version, and cannot be saved for a backward pass.
        versions = [0 if source.is_inference() else source._version for source in sources]
        key = (owner, key, sources[0].device, torch.is_inference_mode_enabled())
        kept = self.kept.get(key)
        if (
            kept
            and (values is None or values is kept.values)
            and kept.versions == versions
            and all(map(is_, map(call, kept.sources), sources))
        ):
            return kept.prepared
        self.kept[key] = kept = Kept(compute(), values, list(map(ref, sources)), versions)
        return kept.prepared

    def _values_for(self, owner: Hashable) -> object:
        """A new pass has begun when a layer is called again, or one that stands before the last."""
        place = self.places[owner]
        if self._values is None or owner in self._called or place < self._place:
            self._values, self._called = self._look(), set()
        self._called.add(owner)
        self._place = place
        return self._values

    def _look(self) -> object:
        """The same object for as long as the values are the same. It waits for each device once."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return object()  # a CUDA graph cannot wait, and must compute its norms on every replay
        names = tuple(tuple(layer.active_adapters) for layer in self.layers)  # type: ignore[arg-type]
        now, before = fingerprint(_watched_weights(self.layers, names)), self._fingerprints.get(names)
        if before is None or _kinds(before) != _kinds(now) or not all(map(torch.equal, before, now)):
            self._fingerprints[names] = now
        return self._fingerprints[names]


def _kinds(sums: Sequence[Tensor]) -> list[tuple[torch.device, torch.dtype]]:
    return [(each.device, each.dtype) for each in sums]
