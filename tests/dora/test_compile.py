from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from perf.dora import fuse, reuse_norms
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F32,
    PRECISIONS,
    assert_within_twice_pefts_error,
    dora_linear,
    dora_llama,
    float64_outputs,
    gradients,
    outputs,
    precision_id,
    weights_of,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compare_compiled(precision, dropout, device, backend):
    base, adapter, autocast = precision
    model = dora_linear(base=base, adapter=adapter, lora_dropout=dropout, device=device)
    x, dy = torch.randn(3, 29, 72).to(device, base), torch.randn(3, 29, 104).to(device, autocast or base)
    stock = outputs(model, x, dy, autocast)
    fuse(model)
    fused = outputs(torch.compile(model, fullgraph=True, backend=backend), x, dy, autocast)
    assert_within_twice_pefts_error(fused, stock, float64_outputs(model, x, dy))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_the_traced_layer_has_at_most_twice_pefts_error(precision, dropout):
    compare_compiled(precision, dropout, "cpu", "aot_eager")


@pytest.mark.parametrize("device", DEVICES)
def test_inductor(device):
    compare_compiled((BF16, F32, BF16), 0.0, device, "inductor")


def test_checkpointing_inside_the_graph():
    model, x, dy = dora_linear(), torch.randn(4, 72), torch.randn(4, 104)
    expected = outputs(model, x, dy)
    fuse(model)
    model.forward = torch.compile(
        partial(checkpoint, model.base_model.model, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(outputs(model, x, dy), expected)


def test_a_transformer_is_one_graph_without_pefts_identity_matrix():
    model, tokens, graphs = dora_llama().train(), torch.randint(64, (2, 5)), []
    expected = gradients(model, tokens)
    fuse(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(gradients(compiled, tokens), expected)
    assert len(graphs) == 1 and "eye" not in graphs[0].print_readable(print_output=False)


def test_a_compiled_model_is_never_stale_and_never_recompiled_by_a_window():
    model, x = dora_linear(), torch.randn(4, 72)
    fuse(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with reuse_norms(model):
        compiled(x)
    weights_of(model)["b"].data.mul_(2)
    expected = model(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), expected)
