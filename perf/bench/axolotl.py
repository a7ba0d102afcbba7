"""axolotl's own functions on the benchmark's model: for each layer, or for whole blocks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from perf.bench.subject import Subject, overridden
from perf.errors import InputError

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")


def layers(subject: Subject) -> AbstractContextManager[None]:
    from axolotl.kernels.lora import apply_lora_linear

    return overridden(subject.layers, "forward", lambda layer: partial(apply_lora_linear, layer))


@contextmanager
def blocks(subject: Subject) -> Iterator[None]:
    """The other layers, such as o_proj, keep its function for one layer."""
    from axolotl.kernels import lora

    def having(names: tuple[str, ...]) -> list[Any]:
        modules = subject.model.modules()
        return [m for m in modules if all(m._modules.get(name) in subject.layers for name in names)]

    attentions, mlps, forwards = having(ATTENTION), having(MLP), dict[Any, Callable[..., Tensor]]()
    if not (attentions and mlps):
        raise InputError(f"axolotl fuses blocks whose {', '.join(ATTENTION + MLP)} are all adapted.")
    for mlp in mlps:
        is_gelu = "gelu" in type(mlp.act_fn).__name__.lower()
        forwards[mlp] = partial(lora.apply_lora_mlp_geglu if is_gelu else lora.apply_lora_mlp_swiglu, mlp)
    ready: list[Tensor] = []

    def query(attention: Any, x: Tensor) -> Tensor:
        """axolotl rewrites the source of the attention's forward to this effect."""
        ready[:] = lora.apply_lora_qkv(attention, x)
        return ready.pop(0)

    for attention in attentions:
        forwards[attention.q_proj] = partial(query, attention)
        forwards[attention.k_proj] = forwards[attention.v_proj] = lambda _: ready.pop(0)
    with layers(subject), overridden(forwards, "forward", forwards.get):
        yield


@contextmanager
def one_norm_a_window(subject: Subject) -> Iterator[None]:
    """It keeps a norm until the weights change, as they do after each window of real training."""
    try:
        yield
    finally:
        for holder in subject.magnitudes():
            vars(holder.weight).pop("_dora_cache", None)
