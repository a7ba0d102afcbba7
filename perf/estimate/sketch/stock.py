"""A linear layer as transformers, bitsandbytes and PEFT run it."""

from typing import NamedTuple

from perf.estimate.sketch.tensors import FP32, NF4, Tensor, dropout, linear, pointwise, product
from perf.workload.implementations import ELEMENTWISE, NORM, REST, Implementation


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    magnitude: Tensor | None  # None in plain LoRA


class Layer(NamedTuple):
    weight: Tensor
    compute: float  # the base's dtype, or the one that a 4-bit weight is dequantized to
    adapter: Adapter | None


def forward(x: Tensor, layer: Layer, method: Implementation, drops: bool) -> Tensor:
    if layer.adapter is None:
        return _base(x, layer)
    tape, adapter, quantized = x.tape, layer.adapter, layer.weight.dtype == NF4
    tape.part = ELEMENTWISE
    result = _base(x, layer)
    if quantized:
        unshared = pointwise("aten::clone", result)
        tape.record([unshared], [result], lambda dy: [dy])
        result = unshared
    # Under autocast a 4-bit layer casts neither its input nor its output, which DoRA's magnitude then widens.
    casts, dtype = not (quantized and tape.autocasts), result.dtype
    x = x.to(adapter.a.dtype) if casts else x
    if method.is_dora:
        result = result + _dora(dropout(x) if drops else x, layer, method, None if drops else result)
    else:
        low_rank = linear(linear(dropout(x) if drops else x, adapter.a, True), adapter.b, True).scaled()
        result = result + (low_rank.to(dtype) if quantized and casts else low_rank)
    result = result.to(dtype) if casts else result
    tape.part = REST
    return result


def _base(x: Tensor, layer: Layer) -> Tensor:
    if layer.weight.dtype == NF4:
        return linear(x.to(layer.compute), layer.weight).to(x.dtype)
    return linear(x, layer.weight)


def _dora(x: Tensor, layer: Layer, method: Implementation, base_result: Tensor | None) -> Tensor:
    """Under dropout it multiplies by the base weight a second time."""
    assert layer.adapter
    tape, (a, b, magnitude) = x.tape, layer.adapter
    assert magnitude
    tape.part = NORM
    weight = layer.weight.to(layer.compute) if layer.weight.dtype == NF4 else layer.weight
    if method.norm == "factored":
        norm = product(weight.to(layer.compute), a.view().to(layer.compute), a.columns).pass_to(
            "aten::sum", 1, b.rows, FP32
        )
    else:
        since = len(tape.calls)
        low_rank = _low_rank_weight(layer.adapter, method)
        identity, low_rank = low_rank.base, low_rank.to(x.dtype)
        low_rank.base = identity
        weight = weight.to(x.dtype)
        summed = pointwise("aten::add", weight, pointwise("aten::mul", low_rank), strided=True)
        norm = summed.pass_to("aten::linalg_vector_norm", 1, b.rows, FP32 if tape.autocasts else 0).to(
            x.dtype
        )
        del summed
        if method.reuses_norms:  # PEFT's cache
            tape.not_recomputed(since)
            low_rank.keep_for_the_iteration()
    tape.part = ELEMENTWISE
    gain, adapted = magnitude * norm, linear(linear(x, a, True), b, True)
    base_result = base_result or linear(x, weight)
    return gain.scaled() * base_result + (gain * adapted).scaled()


def _low_rank_weight(adapter: Adapter, method: Implementation) -> Tensor:
    """B·A. PEFT gets it by passing an identity matrix through both, which autograd then holds."""
    a, b, tape = adapter.a, adapter.b, adapter.a.tape
    if method.norm == "dense":
        return product(b, a, a.rows)
    identity = Tensor(tape, a.columns, a.columns, a.dtype)
    tape.launch("aten::eye", identity)
    if method.norm == "wide identity":  # outside autocast and autograd
        return product(product(identity, a, a.columns), b, a.rows)
    cast = identity.autocast()
    low_rank = product(product(cast, a.autocast(), a.columns), b.autocast(), a.rows)
    low_rank.base = cast if tape.training else None
    return low_rank
