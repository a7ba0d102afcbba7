"""What every fused layer does: decide on each call whether the fast path applies, and get its norms.

The whole forward is replaced, because PEFT's variant hook runs after the base product, too late to
accumulate into it. Merging, saving and every other method remain PEFT's.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from peft.tuners.lora import dora
from torch import Tensor, nn

from perf.dora.layers.adapter import FLOAT_DTYPES, PLAIN_TENSORS, Adapter, Unsupported, parameter
from perf.dora.ops import compiled
from perf.dora.ops.backends import backend_for
from perf.dora.ops.linear import Frozen, transforms_active
from perf.dora.ops.norm import Prepared, prepare
from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.state import LayerState, Options

# PEFT gets the inputs that are wrong, so that it raises its usual errors.
UNUSUAL_INPUT = "the input's type, dtype, shape or device is not the usual one"


class Dtypes(NamedTuple):
    """What PEFT would use for the base's products, the adapter's, the dropout's input and the output."""

    base: torch.dtype
    adapter: torch.dtype
    dropout: torch.dtype
    output: torch.dtype


class Fused(nn.Module):
    """Goes in front of a PEFT layer class, `stock`. Subclasses know one kind of base layer."""

    stock: ClassVar[type[nn.Module]]
    fused_state: LayerState

    def fast_adapter(self) -> Adapter:
        """The adapter that the fast path would apply now. Raises `Unsupported`."""
        raise NotImplementedError

    def fast_forward(self, x: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        raise NotImplementedError

    def dtypes(self, x: Tensor, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        """Raises `Unsupported` for an input that PEFT would reject."""
        stored, given = adapter.dtype, x.dtype
        if autocast is None and given == parameter(self.base(), "weight").dtype:
            return Dtypes(given, stored, stored, given)
        if autocast is None or given not in FLOAT_DTYPES or torch.float64 in (given, stored):
            raise Unsupported(UNUSUAL_INPUT)  # autocast leaves float64 alone
        return Dtypes(autocast, autocast, stored if self.cast_input_dtype_enabled else given, autocast)

    def base(self) -> Any:
        return self._modules["base_layer"]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            adapter = self.fast_adapter()
            if args or kwargs:
                raise Unsupported("the call has further arguments, as a mixed-adapter batch does")
            if self._is_left_to_pefts_cache():
                raise Unsupported("PEFT's DoraCaching is on, outside reuse_norms")
            dtypes = self.dtypes(x, _autocast_dtype(x, adapter), adapter)
        except Unsupported as obstacle:
            if not torch.compiler.is_compiling():
                self.fused_state.record_obstacle(str(obstacle))
        else:
            return self.fast_forward(x, adapter, dtypes)
        return super().forward(x, *args, **kwargs)

    def _is_left_to_pefts_cache(self) -> bool:
        """A cached norm beats a fast one. Older releases of PEFT have no cache."""
        if torch.compiler.is_compiling():
            return False
        state = self.fused_state
        if not self.training and getattr(dora, "ENABLE_DORA_CACHING", False) and not state.open_window():
            state.filled_pefts_cache = True
        elif state.filled_pefts_cache:  # PEFT empties it on any other call, which now will not reach it
            state.filled_pefts_cache = False
            magnitudes: Any = self.lora_magnitude_vector
            for magnitude in magnitudes.values():
                magnitude._cache_clear()
        return state.filled_pefts_cache

    def chosen_backend(self, device: torch.device, dtypes: Dtypes) -> TorchBackend:
        state = self.fused_state
        backend = backend_for(state.options.backend == "torch", device, dtypes.base, dtypes.adapter)
        state.record(backend.name)
        return backend

    def prepared(
        self, backend: TorchBackend, weight: Tensor | None, frozen: Frozen, adapter: Adapter, dtypes: Dtypes
    ) -> Prepared:
        """`weight` is the dense form of `frozen`, if the caller needs that anyway."""
        a, b, magnitude, scaling = adapter.a, adapter.b, adapter.magnitude, adapter.scaling

        def compute() -> Prepared:
            dense = frozen.dense(dtypes.base) if weight is None else weight
            return prepare(backend, dense, a, b, magnitude, scaling, dtypes.adapter)

        sources = (frozen.stored, a, b, magnitude)
        return self.fused_state.reused(sources, scaling, dtypes.base, dtypes.adapter, compute)

    def compiled_norms(self, weight: Tensor, frozen: Frozen, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        state, scaling = self.fused_state, adapter.scaling
        sources = [frozen.stored, adapter.a, adapter.b, adapter.magnitude]
        torch_only = state.options.backend == "torch"
        with torch.no_grad():
            return compiled.row_norms(weight, sources, scaling, dtypes.adapter, torch_only, state.handle)

    def gain(self, frozen: Frozen, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        """In the magnitude's shape and under autograd, for layers whose other operations are PyTorch's."""
        if torch.compiler.is_compiling():
            norms = self.compiled_norms(frozen.dense(dtypes.base), frozen, adapter, dtypes)
        else:
            backend = self.chosen_backend(adapter.device, dtypes)
            norms = self.prepared(backend, None, frozen, adapter, dtypes).norms
        return adapter.magnitude / norms.view_as(adapter.magnitude)

    @property
    def last_backend(self) -> str | None:
        """A back end's name, or "peft": what the latest call ran on."""
        return self.fused_state.last_backend

    @last_backend.setter
    def last_backend(self, name: str | None) -> None:
        self.fused_state.last_backend = name

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "torch_only" in attributes:  # pickled by release 0.1.0
            del attributes["last_backend"]
            attributes["fused_state"] = LayerState(
                Options("torch" if attributes.pop("torch_only") else "auto")
            )
        super().__setstate__(attributes)


def _autocast_dtype(x: Tensor, adapter: Adapter) -> torch.dtype | None:
    """Also refuses calls that no kind of layer can take."""
    if torch.compiler.is_exporting():
        raise Unsupported("an exported model must run without this library")
    if not torch.compiler.is_compiling() and transforms_active():
        raise Unsupported("a torch.func transform or forward-mode differentiation is at work")
    if type(x) not in PLAIN_TENSORS or x.is_nested or x.layout != torch.strided:
        raise Unsupported(UNUSUAL_INPUT)
    if (device := x.device) != adapter.device:
        raise Unsupported(UNUSUAL_INPUT)
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else device.type  # the last takes microseconds
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
