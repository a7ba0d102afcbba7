"""A whole decoder layer on one row of all live tokens: padding is taken out once, and not at each site.

Examples would meet in a convolution or a recurrence, and no gradient shows that. So only known code runs
flat: a layer that mixes positions in its attention alone, which attention.py then keeps to each example.
Two hooks do it, and between layers the batch has its own shape.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from perf.dora.blocks.fused import FusedBlock
from perf.dora.hooks import bound_forward_name, hook_tables, is_forward_replaced
from perf.dora.layers.base import Fused
from perf.dora.passes.attention import is_causal
from perf.dora.passes.padding import Padding
from perf.dora.passes.stack import MASK, Pass
from perf.keeping import FLAT_FAMILIES

ANGLES = "position_embeddings"
KNOWN_LAYERS = {f"transformers.models.{family}.modeling_{family}" for family in FLAT_FAMILIES}
# Inside a known layer, modules from here treat each position alone.
KNOWN_PARTS = (
    "torch.nn.modules.linear",
    "torch.nn.modules.activation",
    "transformers.activations",
    "bitsandbytes.nn.",
    "liger_kernel.",
    "kernels.",
)


def install(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if type(layer).__module__ in KNOWN_LAYERS:
            layer.register_forward_pre_hook(flatten, with_kwargs=True)
            layer.register_forward_hook(unflatten)


def flatten(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    current = _pass_of(layer)
    if not (current and (padding := current.padding) and _suits(padding, layer, args, kwargs)):
        return None
    # Another's hook must see the batch's own shape.
    is_known = sum(map(len, hook_tables(layer))) == 2 and _runs_known_code(layer, type(layer).__module__)
    # Autograd keeps the embeddings that it starts from, and a checkpoint would keep their rows as well.
    is_kept = (x := args[0]).is_leaf and x.requires_grad and layer.gradient_checkpointing
    if current.is_hooked(id(layer), is_kept or not is_known):
        return None

    if (key := id(angles := kwargs[ANGLES])) not in padding.at_hand:
        rows = tuple(padding.rows(each.expand(len(x), -1, -1))[None] for each in angles)
        padding.at_hand[key] = angles, rows
    return (padding.flat(x),), kwargs | {ANGLES: padding.at_hand[key][1]}


def unflatten(layer: nn.Module, args: tuple[Any, ...], y: Tensor) -> Tensor | None:
    current = _pass_of(layer)
    if current and current.padding and args and current.padding.is_flat(args[0]):
        # Zeros would stay zeros in the logits, where a loss such as their square has no gradient to notice.
        return current.padding.spread(y.squeeze(0), is_taken_next=True, filler=1.0)
    return None


def _pass_of(layer: nn.Module) -> Pass | None:
    if torch.compiler.is_compiling():
        return None
    state = getattr(layer._modules.get("self_attn"), "fused_state", None)
    return state.current_pass() if state else None


def _suits(padding: Padding, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) == 1
        and padding.fits(args[0])
        # The watched pass has shown that this attention goes through attention.py.
        and padding.skips((id(layer.self_attn.fused_state), MASK))
        and is_causal(padding, kwargs.get(MASK))
        and bool(kwargs.get(ANGLES))
        and not any(isinstance(each, Cache) for each in kwargs.values())
    )


def _runs_known_code(module: Any, family: str) -> bool:
    if isinstance(module, Fused):  # where PEFT's forward must run, it gets its padding back
        return not is_forward_replaced(module)
    own = vars(module).get(bound_forward_name(module))
    if isinstance(module, FusedBlock):
        own = own or module.fused_state.own_forward
    source = getattr(own or type(module).forward, "__module__", "")
    return (source == family or source.startswith(KNOWN_PARTS)) and all(
        not any(hook_tables(child)) and _runs_known_code(child, family)
        for child in module._modules.values()
        if child is not None
    )
