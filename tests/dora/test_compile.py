from functools import partial

import pytest
import torch
from torch.library import opcheck
from torch.utils.checkpoint import checkpoint

from perf.dora import fuse, reuse_norms, what_ran
from perf.dora.ops import compiled as operators
from perf.dora.ops.torch_backend import TorchBackend
from tests.dora.blocks import HIDDEN, KINDS, Attention, adapted_block, block_of, compare_block
from tests.dora.helpers import (
    ALL_RAN,
    BF16,
    DEVICES,
    F32,
    PRECISIONS,
    Operations,
    assert_within_twice_pefts_error,
    count_norms,
    dora_linear,
    dora_llama,
    float64_outputs,
    gradients,
    layer_of,
    outputs,
    perturb,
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
    assert what_ran(model).fused


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("precision", PRECISIONS, ids=precision_id)
def test_the_traced_layer_has_at_most_twice_pefts_error(precision, dropout):
    compare_compiled(precision, dropout, "cpu", "aot_eager")


@pytest.mark.parametrize("device", DEVICES)
def test_inductor(device):
    model = adapted_block(base=BF16, device=device)
    compare_block(model, (BF16, F32, BF16), compiled=lambda model: model.compile(fullgraph=True) or model)


@pytest.mark.parametrize(
    ("kind", "use_dora"),
    [("silu", True), ("biases", True), ("joined", False), ("attention", True), ("attention", False)],
)
def test_a_block_is_one_graph_even_inside_a_checkpoint(kind, use_dora):
    def compiled(model):
        forward = partial(checkpoint, model.base_model.model, use_reentrant=False)
        model.forward = torch.compile(forward, fullgraph=True, backend="aot_eager")
        return model

    model = adapted_block(KINDS[kind], BF16, lora_dropout=0.1, use_dora=use_dora, bias="all")
    compare_block(model, (BF16, F32, BF16), compiled=compiled)


class Unusual(Attention):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        self.calls = self.calls + isinstance(self, Attention)
        return y


def test_attention_that_calls_super_breaks_the_graph_and_writes_to_itself():
    model, x = adapted_block(Unusual), torch.randn(4, HIDDEN)
    block_of(model).calls = 0
    expected = model(x)
    fuse(model)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), expected)
    assert block_of(model).calls == 2 and what_ran(model).fused


def test_a_block_that_changes_after_fuse_is_followed():
    model, stock, x = adapted_block(), adapted_block(), torch.randn(4, HIDDEN)
    fuse(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x)
    block_of(model).act = block_of(stock).act = torch.nn.Tanh()
    torch.testing.assert_close(compiled(x), stock(x))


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
    fuse(dora_linear())  # which is no reason to compile again
    gradients(compiled, tokens)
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


def test_a_compiled_model_reuses_norms_and_says_what_ran(monkeypatch):
    model, norms = dora_llama().train(), count_norms(monkeypatch)
    fuse(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with reuse_norms(compiled):
        for tokens in torch.randint(64, (3, 2, 5)):
            gradients(compiled, tokens)
    assert len(norms) == 14
    assert str(what_ran(model)).startswith(ALL_RAN.splitlines()[0])


@pytest.mark.parametrize("kind", ["silu", "attention"])
def test_equal_blocks_share_one_compilation_and_keep_their_own_norms(kind):
    models, x = [adapted_block(KINDS[kind]) for _ in range(2)], torch.randn(4, HIDDEN)
    perturb(models[1])
    for model, stance in zip(models, ["default", "fail_on_recompile"], strict=True):
        expected = model(x)
        fuse(model)
        block_of(model).compile(fullgraph=True, backend="aot_eager")
        with torch.compiler.set_stance(stance), reuse_norms(model):
            torch.testing.assert_close(model(x), expected)
        assert what_ran(model).fused


def test_compiled_adapter_dropout_follows_its_formula(monkeypatch):
    model, x, dy = dora_linear(lora_dropout=0.25).train(), torch.randn(9, 72), torch.randn(9, 104)
    fuse(model, dropout="adapter")
    actual = outputs(torch.compile(model, fullgraph=True, backend="aot_eager"), x, dy)
    monkeypatch.setattr(
        TorchBackend, "draw_mask", lambda _, shape, device, p: torch.dropout(torch.ones(shape), p, True) != 0
    )
    torch.testing.assert_close(actual, outputs(model, x, dy))


@pytest.mark.parametrize("device", DEVICES)
def test_the_norm_passes_opcheck(device):
    model = dora_linear(device=device)
    fuse(model)
    weight, _, a, b, magnitude = weights_of(model).values()
    sources = [tensor.detach() for tensor in (weight, a, b, magnitude)]
    opcheck(
        operators.row_norms,
        (weight, sources, "default", 2.0, F32, False, layer_of(model).fused_state.handle, None),
    )


def test_eager_calls_do_not_go_through_the_operator():
    model = dora_linear()
    fuse(model)
    with Operations() as seen:
        outputs(model, torch.randn(4, 72), torch.randn(4, 104))
    assert "addmm_" in seen.names and "row_norms" not in seen.names


@pytest.mark.parametrize("kind", ["silu", "attention"])
def test_an_exported_model_needs_nothing_of_ours(kind):
    model, x = adapted_block(KINDS[kind]).eval(), torch.randn(4, HIDDEN)
    fuse(model)
    exported = torch.export.export(model.base_model.model, (x,))
    assert "dorabench" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), model(x))
