"""Attention without its padding, where the mask says no more than "causal" of the live positions.

That is so under right padding. PyTorch then needs no mask, computes half of the scores, and on a GPU can take
its flash kernel. The model's own code stays as it is: only the mask that it is given knows of this.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from perf.dora.ops import modes
from perf.dora.ops.selective import is_selective
from perf.dora.ops.torch_backend import cast
from perf.dora.passes.padding import Padding

# Elsewhere a launch for each example would cost more than the padding's scores do.
BY_EXAMPLE_ON = ("cpu",)


def is_causal(padding: Padding, mask: Any) -> bool:
    """It waits for the device once for each mask of a pass."""
    batch, length = padding.live.shape
    is_usual = modes.is_plain(mask) and mask.dtype is torch.bool and mask.shape == (batch, 1, length, length)
    if not is_usual or is_selective():
        return False
    if (key := (id(mask), mask._version)) not in padding.derived:
        padding.derived[key] = mask, _is_causal(mask, padding.live)
    return padding.derived[key][1]


def knowing_mask(padding: Padding, site: Hashable, mask: Any) -> Any:
    if not is_causal(padding, mask):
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
    if padding.is_flat(query.transpose(1, 2)):
        return _attend_flat(padding, (query, key, value), options | {"is_causal": True})
    # Dropout of the scores would draw other random numbers.
    if options.get("dropout_p") or any(each.shape[::2] != padding.live.shape for each in (query, key, value)):
        return scaled_dot_product_attention(query, key, value, mask, **options)
    if not padding.skips(site):
        return padding.watch(site, scaled_dot_product_attention(query, key, value, mask, **options), 2)

    options["is_causal"] = True
    if query.device.type not in BY_EXAMPLE_ON:
        return padding.watch(site, scaled_dot_product_attention(query, key, value, **options), 2)
    flat = [_by_head(padding.take(each.transpose(1, 2))) for each in (query, key, value)]
    return padding.spread(_by_position(_attend_flat(padding, flat, options))).transpose(1, 2)


def _attend_flat(padding: Padding, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    """Within each example of a flat row."""
    attend, device = partial(scaled_dot_product_attention, **options), tensors[0].device
    if device.type in BY_EXAMPLE_ON:
        outputs = map(attend, *(each.split(padding.lengths, 2) for each in tensors))
        return _by_head(torch.cat(list(map(_by_position, outputs))))
    if torch.is_autocast_enabled(device.type):  # which does not know the operator below
        tensors = [cast(each, torch.get_autocast_dtype(device.type)) for each in tensors]
    rows = list(map(_by_position, tensors))
    if options.get("dropout_p") or not _has_flash_kernel(*tensors):
        output = attend(*(padding.spread(each).transpose(1, 2) for each in rows))
        return _by_head(padding.take(output.transpose(1, 2)))

    if device not in padding.derived:
        starts = torch.tensor([0, *accumulate(padding.lengths)], dtype=torch.int32, device="cpu")
        padding.derived[device] = starts.to(device, non_blocking=True)
    starts, longest = padding.derived[device], max(padding.lengths)
    output, *_ = torch.ops.aten._flash_attention_forward.default(
        *rows, starts, starts, longest, longest, 0.0, True, False, scale=options.get("scale")
    )
    return _by_head(output)


def _by_position(row: Tensor) -> Tensor:
    """From [1, heads, positions, width] to [positions, heads, width]."""
    return row.squeeze(0).transpose(0, 1)


def _by_head(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).unsqueeze(0)


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """PyTorch's own, which takes examples of several lengths. It needs Ampere, and half precision."""
    is_aligned = query.is_cuda and query.shape[-1] % 8 == 0
    return is_aligned and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True))
