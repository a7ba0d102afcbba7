"""Whether weights still have the values from which a norm was computed.

No property of a tensor tells: fused optimizers, `.data` writes and PEFT's merge all leave `_version` and
`data_ptr()` alone. So the values themselves are looked at, once at the start of each forward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from operator import call, is_
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import Tensor

from perf.dora.ops import modes
from perf.dora.ops.torch_backend import CACHE_BLOCK_ELEMENTS, cast, joined, sum_dtype

Prepared = TypeVar("Prepared")
# Weights are copied together, about this many at a time, so that a few operations read them all.
CHUNK_ELEMENTS = 1 << 23
SUMMED_TOGETHER = 256


def fingerprint(weights: Sequence[Tensor]) -> list[Tensor]:
    """Short weighted sums, in one tensor for each device. Flipped signs and swapped rows change them too."""
    kinds, sums = defaultdict(list), defaultdict(list)
    for weight in weights:
        kinds[weight.device, weight.dtype].append(weight)
    for (device, dtype), alike in kinds.items():
        if device.type == "meta":  # offloaded
            continue
        factors = _factors(device, dtype)
        for chunk in _chunks(alike):
            flat = cast(torch._utils._flatten_dense_tensors(chunk), factors.dtype)
            sums[device].append(torch.mv(flat.view(-1, SUMMED_TOGETHER), factors))
    return list(map(joined, sums.values()))


@cache
def _factors(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.linspace(1, 2, SUMMED_TOGETHER, device=device, dtype=sum_dtype(dtype))


def _chunks(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Each is padded to whole sums."""
    chunk, size = list[Tensor](), 0
    most = min(CHUNK_ELEMENTS, CACHE_BLOCK_ELEMENTS) if weights[0].is_cpu else CHUNK_ELEMENTS
    for weight in weights:
        if size >= most:
            yield [*chunk, weight.new_zeros(-size % SUMMED_TOGETHER)]
            chunk, size = [], 0
        chunk.append(weight)
        size += weight.numel()
    yield [*chunk, weights[0].new_zeros(-size % SUMMED_TOGETHER)]


def _watched_weights(layers: Sequence[Any], names: Sequence[Sequence[str]]) -> list[Tensor]:
    """Also each base weight's first row, which is enough to show that it was merged into or overwritten.

    It reads the modules' own tables, because `nn.Module` takes a microsecond to find an attribute there.
    """
    weights: list[Any] = []
    for layer, active in zip(layers, names, strict=True):
        parts = layer._modules
        for name in active:
            if name not in (magnitudes := parts["lora_magnitude_vector"]._modules):
                continue  # plain LoRA keeps nothing
            if name in (all_a := parts["lora_A"]._modules):
                a = all_a[name]._parameters.get("weight")
                b = parts["lora_B"]._modules[name]._parameters.get("weight")
            else:
                a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
            weights += a, b, magnitudes[name]._parameters.get("weight")
        base = parts["base_layer"]._parameters.get("weight")
        # A quantised weight takes a byte or less, and a sharded one is flat.
        if type(base) in modes.PLAIN_TENSORS and base.ndim > 1 and base.element_size() > 1:
            weights.append(base[0])
    return [weight for weight in weights if type(weight) in modes.PLAIN_TENSORS]


class Kept(NamedTuple):
    prepared: Any
    values: object  # the fingerprint that held when it was computed
    sources: list[ref[Tensor]]  # weak, or an offloaded weight would stay on the device
    versions: list[int]


class Window:
    """What `reuse_norms` keeps for one stack of layers, such as a decoder's, or for a layer in none."""

    def __init__(self, is_open: Callable[[], bool]) -> None:
        self._is_open = is_open
        self.layers: list[Any] = []
        self.kept: dict[Hashable, Kept] = {}
        # One for each choice of adapters, since DPO and GRPO switch to a reference and back in every step.
        self._fingerprints: dict[Hashable, list[Tensor]] = {}

    def reused(
        self,
        looks: dict[Hashable, object] | None,
        key: Hashable,
        sources: Sequence[Tensor],
        compute: Callable[[], Prepared],
    ) -> Prepared:
        """`compute` reads the weights in `sources`. `looks` are the fingerprints that this pass has taken."""
        key = (key, sources[0].device, torch.is_inference_mode_enabled())
        if modes.in_backward_pass():
            values = None  # it takes what its forward pass had, and what it computes serves no other pass
        elif looks is None or not (self in looks or self._is_open()):
            self.kept.pop(key, None)
            return compute()
        elif (values := looks.get(self)) is None:
            values = looks[self] = self._look()
        # Tensors made in inference mode have no version, and cannot be saved for a backward pass.
        versions = [0 if source.is_inference() else source._version for source in sources]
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

    def _look(self) -> object:
        """The same object for as long as the values are the same. It waits for each device once."""
        if modes.is_capturing():
            return object()  # a CUDA graph cannot wait, and must compute its norms on every replay
        chosen = [layer._active_adapter for layer in self.layers]
        names = tuple((active,) if isinstance(active, str) else tuple(active) for active in chosen)
        # Without autograd's bookkeeping, a view of a parameter takes a third of the time.
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            now = fingerprint(_watched_weights(self.layers, names))
        before = self._fingerprints.get(names)
        if before is None or _kinds(before) != _kinds(now) or not all(map(torch.equal, before, now)):
            self._fingerprints[names] = now
        return self._fingerprints[names]


def _kinds(sums: Sequence[Tensor]) -> list[tuple[torch.device, torch.dtype]]:
    return [(each.device, each.dtype) for each in sums]
