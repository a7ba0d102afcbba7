"""What every fused layer does: decide whether the fast path applies, and otherwise run PEFT's forward.

The whole forward is replaced, because PEFT's variant hook runs after the base product, too late to
accumulate into it. Merging, saving and every other method remain PEFT's.
"""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from peft.tuners.lora import dora
from torch import Tensor, nn

from perf.dora.layers.adapter import FLOAT_DTYPES, Adapter, Unsupported
from perf.dora.ops import compiled
from perf.dora.ops.backends import backend_for
from perf.dora.ops.modes import is_plain, transforms_active
from perf.dora.ops.norm import layer_gains
from perf.dora.ops.projections import Dtypes, Frozen
from perf.dora.ops.selective import hidden_from_policy, is_selective
from perf.dora.state import LayerState
from perf.options import Options

# PEFT gets the inputs that are wrong, so that it raises its usual errors.
UNUSUAL_INPUT = "the input's type, dtype, shape or device is not the usual one"


class Fused(nn.Module):
    """Goes in front of a PEFT layer class, `stock`. Subclasses know one kind of base layer."""

    stock: ClassVar[type[nn.Module]]
    fused_state: LayerState

    def fast_adapter(self) -> Adapter:
        """The adapter that the fast path would apply now. Raises `Unsupported`."""
        raise NotImplementedError

    def fast_output(self, x: Tensor) -> Tensor:
        """Raises `Unsupported`, before it has computed anything."""
        raise NotImplementedError

    def dtypes(self, given: torch.dtype, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        """Those that PEFT would use for an input in `given`. Raises `Unsupported` if it would reject that."""
        stored = adapter.dtype
        if autocast is None and given == self.base().weight.dtype:
            return Dtypes(given, stored, stored, given)
        if autocast is None or given not in FLOAT_DTYPES or torch.float64 in (given, stored):
            raise Unsupported(UNUSUAL_INPUT)  # autocast leaves float64 alone
        return Dtypes(autocast, autocast, stored if self.cast_input_dtype_enabled else given, autocast)

    def base(self) -> Any:
        return self._modules["base_layer"]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            if args or kwargs:
                raise Unsupported("the call has further arguments, as a mixed-adapter batch does")
            return self.fast_output(x)
        except Unsupported as obstacle:
            if not torch.compiler.is_compiling():
                self.fused_state.record_obstacle(str(obstacle))
                if (current := self.fused_state.current_pass()) and current.padding:
                    return current.padding.in_batch_shape(super().forward, x, *args, **kwargs)
        return super().forward(x, *args, **kwargs)

    def adapter_for(self, x: Tensor) -> Adapter:
        """`fast_adapter`, for a call that is about to run. Refuses those that no kind of layer can take."""
        adapter = self.fast_adapter()
        # Not `is_exporting()`, which torch 2.8 takes for true under torch.compile as well.
        if torch.compiler._is_exporting_flag:
            raise Unsupported("an exported model must run without this library")
        if not torch.compiler.is_compiling():
            if transforms_active():
                raise Unsupported("a torch.func transform or forward-mode differentiation is at work")
            if adapter.magnitude is not None and self._is_left_to_pefts_cache():
                raise Unsupported("PEFT's DoraCaching is on, outside reuse_norms")
        if not is_plain(x) or x.device != adapter.device:
            raise Unsupported(UNUSUAL_INPUT)
        return adapter

    def _is_left_to_pefts_cache(self) -> bool:
        """A cached norm beats a fast one."""
        state = self.fused_state
        if not self.training and pefts_cache_is_on() and not state.window:
            state.filled_pefts_cache = True
        elif state.filled_pefts_cache:  # PEFT empties it on any other call, which now will not reach it
            state.filled_pefts_cache = False
            magnitudes: Any = self.lora_magnitude_vector
            for magnitude in magnitudes.values():
                magnitude._cache_clear()
        return state.filled_pefts_cache

    def gain(self, frozen: Frozen, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        """In the magnitude's shape and under autograd."""
        state, (_, a, b, magnitude, scaling, *_) = self.fused_state, adapter
        assert magnitude is not None
        if torch.compiler.is_compiling():
            norms = self.compiled_norms(frozen.dense(dtypes.base), frozen.stored, adapter, dtypes)
        else:
            backend = backend_for(state.options.backend == "torch", a.device, dtypes.base, dtypes.adapter)
            state.record(backend.name)
            with hidden_from_policy() if is_selective() else nullcontext():
                norms = state.reused(
                    state.current_pass(),
                    (adapter.name, scaling, dtypes),
                    (frozen.stored, a, b, magnitude),
                    lambda: layer_gains(
                        backend, frozen.dense(dtypes.base), a, b, magnitude, scaling, dtypes.adapter
                    ),
                ).norms
        return magnitude / norms.view_as(magnitude)

    def compiled_norms(self, weight: Tensor, stored: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        state, scaling = self.fused_state, adapter.scaling
        sources = [stored, adapter.a, adapter.b, adapter.magnitude]
        torch_only = state.options.backend == "torch"
        with torch.no_grad():
            return compiled.row_norms(
                weight,
                sources,
                adapter.name,
                scaling,
                dtypes.adapter,
                torch_only,
                state.handle,
                state.stack and state.stack.ticket,
            )

    def set_adapter(self, *args: Any, **kwargs: Any) -> None:
        """PEFT calls this on every layer once it has added an adapter, which may have brought new layers."""
        super().set_adapter(*args, **kwargs)  # type: ignore[misc]
        if on_new_adapter := self.fused_state.on_new_adapter:
            on_new_adapter(self)

    @property
    def last_backend(self) -> str | None:
        """A back end's name, or "peft": what the latest call ran on."""
        return self.fused_state.last_backend

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "torch_only" in attributes:  # pickled by release 0.1.0
            del attributes["last_backend"]
            attributes["fused_state"] = LayerState(
                Options("torch" if attributes.pop("torch_only") else "auto")
            )
        super().__setstate__(attributes)


class Rescaled(Fused):
    """A layer that gets only the fast, reusable norm. Its other operations are PyTorch's."""

    def own_adapter(self) -> Adapter:
        raise NotImplementedError

    def fast_forward(self, x: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        raise NotImplementedError

    def fast_adapter(self) -> Adapter:
        if (adapter := self.own_adapter()).magnitude is None:
            raise Unsupported("plain LoRA gains only in linear layers")
        return adapter

    def fast_output(self, x: Tensor) -> Tensor:
        adapter = self.adapter_for(x)
        return self.fast_forward(x, adapter, self.dtypes(x.dtype, autocast_dtype(x), adapter))


def pefts_cache_is_on() -> bool:
    """Older releases of PEFT have no cache."""
    return getattr(dora, "ENABLE_DORA_CACHING", False)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last takes microseconds
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
