"""Attention without its padding, where the mask says no more than "causal" of the live positions.

That is so under right padding. PyTorch then needs no mask, computes half of the scores, and on a GPU can take
its flash kernel. The model's own code stays as it is: only the mask that it is given knows of this.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from perf.dora.ops import modes
from perf.dora.ops.selective import is_selective
from perf.dora.passes.padding import Padding

# Elsewhere a launch for each example would cost more than the padding's scores do.
BY_EXAMPLE_ON = ("cpu",)


def knowing_mask(padding: Padding, site: Hashable, mask: Any) -> Any:
    """It waits for the device once for each mask of a pass."""
    batch, length = padding.live.shape
    is_usual = modes.is_plain(mask) and mask.dtype is torch.bool and mask.shape == (batch, 1, length, length)
    if not is_usual or is_selective():
        return mask
    if (key := (id(mask), mask._version)) not in padding.masks:
        padding.masks[key] = mask, _is_causal(mask, padding.live)  # held, so that its id stays its own
    if not padding.masks[key][1]:
        return mask
    knowing = mask.as_subclass(_CausalMask)
    knowing.origin = padding, site, mask
    return knowing


def _is_causal(mask: Tensor, live: Tensor) -> bool:
    if (live[:, 1:] > live[:, :-1]).any():
        return False
    causal = mask.new_ones(mask.shape[2:]).tril_()
    return not ((mask[:, 0] != causal).any(2) & live.to(mask.device)).any()


class _CausalMask(Tensor):
    """To every function but one, it is the plain mask."""

    origin: tuple[Padding, Hashable, Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is scaled_dot_product_attention and len(args) == 3:
                return _attend(*args, **kwargs)
            return function(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: _CausalMask, **options: Any) -> Tensor:
    """The tensors are [batch, heads, length, width]."""
    padding, site, mask = attn_mask.origin
    # Dropout of the scores would draw other random numbers.
    if options.get("dropout_p") or any(each.shape[::2] != padding.live.shape for each in (query, key, value)):
        return scaled_dot_product_attention(query, key, value, mask, **options)
    if not padding.skips(site):
        return padding.watch(site, scaled_dot_product_attention(query, key, value, mask, **options), 2)

    options["is_causal"] = True
    if query.device.type not in BY_EXAMPLE_ON:
        return padding.watch(site, scaled_dot_product_attention(query, key, value, **options), 2)
    examples = zip(padding.live.sum(1).tolist(), query.split(1), key.split(1), value.split(1), strict=True)
    outputs = [
        scaled_dot_product_attention(*(each[:, :, :length] for each in tensors), **options)[0].transpose(0, 1)
        for length, *tensors in examples
        if length
    ]
    return padding.spread(torch.cat(outputs)).transpose(1, 2)
