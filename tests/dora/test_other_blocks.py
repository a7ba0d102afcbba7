"""A block that computes anything else stays layer by layer, and the report says why."""

from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from perf.dora import fuse, unfuse, what_ran
from tests.dora.blocks import HIDDEN, WIDTH, Attention, Mlp, adapted_block, block_of, results

X = torch.randn(2, 5, HIDDEN, generator=torch.Generator().manual_seed(0))
NAME = "base_model.model.0"


def computing(forward, parent=Mlp):
    def build():
        block = type("Other", (parent,), {"forward": forward})()
        block.norm, block.factor, block.seen = nn.LayerNorm(WIDTH), 1.0, []
        return block

    return build


def h_of(m, x):
    return m.act(m.gate_proj(x)) * m.up_proj(x)


def changed_in_place(m, x):
    (h := h_of(m, x)).clamp_(-0.1, 0.1)
    return m.down_proj(h)


def recorded(m, x):
    m.seen.append((h := h_of(m, x)).detach())
    return m.down_proj(h)


def own_inputs(m, x):
    return m.o(m.q(x + 1) * torch.cat([m.k(x), m.v(2 * x)], -1))


def crossing(m, x, other=None):
    source = x if other is None else other
    return m.o(m.q(x) * torch.cat([m.k(source), m.v(x + source)], -1))


OTHERS = {
    "a norm": computing(lambda m, x: m.down_proj(m.norm(h_of(m, x)))),
    "a clamp": computing(lambda m, x: m.down_proj(m.act(m.gate_proj(x).clamp(max=0.1)) * m.up_proj(x))),
    "a clamp in place": computing(changed_in_place),
    "a multiplier": computing(lambda m, x: 0.5 * m.down_proj(h_of(m, x))),
    "a sum": computing(lambda m, x: m.down_proj(m.act(m.gate_proj(x)) + m.up_proj(x))),
    "a scaled input": computing(lambda m, x: m.down_proj(h_of(m, 2 * x))),
    "dropout": computing(lambda m, x: m.down_proj(functional.dropout(h_of(m, x), 0.5))),
    "only in eval mode": computing(lambda m, x: m.down_proj(h_of(m, x) if m.training else -h_of(m, x))),
    "by length": computing(lambda m, x: m.down_proj(h_of(m, x) if x.shape[1] > 9 else -h_of(m, x))),
    "one layer twice": computing(lambda m, x: m.down_proj(m.act(m.up_proj(x)) * m.up_proj(x))),
    "both activated": computing(lambda m, x: m.down_proj(m.act(m.gate_proj(x)) * m.act(m.up_proj(x)))),
    "a record": computing(recorded),
    "ReLU": lambda: Mlp(nn.ReLU()),
    "noise between q and k": computing(
        lambda m, x: m.o(m.q(x) * torch.rand_like(x) + m.k(x).sum()), Attention
    ),
    "other inputs": computing(own_inputs, Attention),
    "cross-attention": computing(crossing, Attention),
}


def assert_layer_by_layer(model, reason, expected):
    torch.testing.assert_close(results(model, X), expected)
    report = what_ran(model)
    assert report.fused and reason in (report.skipped_blocks | report.sometimes_skipped_blocks)[NAME]
    assert reason in str(report)


@pytest.mark.parametrize("kind", OTHERS)
def test_another_computation(kind):
    model = adapted_block(OTHERS[kind], lora_dropout=0.1)
    expected, records = results(model, X), len(getattr(block_of(model), "seen", ()))
    reason = "read one input" if isinstance(block_of(model), Attention) else "computes something other"
    assert reason in fuse(model).skipped_blocks[NAME]
    assert len(getattr(block_of(model), "seen", ())) == records
    assert_layer_by_layer(model, reason, expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"targets": ["up_proj", "down_proj"]}, "too few"), ({"rank_pattern": {"up_proj": 2}}, "differ in")],
)
def test_adapters_that_do_not_match(options, reason):
    model = adapted_block(**options)
    expected = results(model, X)
    assert reason in fuse(model).skipped_blocks[NAME]
    assert_layer_by_layer(model, reason, expected)


def double_it(_module, _inputs, y):
    return 2 * y


CHANGES = {
    "a hook on a layer": (lambda m: m.up_proj.register_forward_hook(double_it), "hooks"),
    "a hook before one": (lambda m: m.down_proj.register_forward_pre_hook(lambda _, x: -x[0]), "hooks"),
    "a hook on its gradient": (
        lambda m: m.up_proj.register_full_backward_hook(lambda _, d, __: (-d[0],)),
        "hooks",
    ),
    "a hook on the activation": (lambda m: m.act.register_forward_hook(double_it), "hooks"),
    "another activation": (lambda m: setattr(m, "act", nn.Tanh()), "something other"),
    "an attribute": (lambda m: setattr(m, "factor", 3.0), "something other"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_fuse(change):
    make = computing(lambda m, x: m.down_proj(h_of(m, x) if m.factor == 1 else m.factor * h_of(m, x)))
    (apply, reason), model, stock = CHANGES[change], adapted_block(make), adapted_block(make)
    fuse(model)
    model(X)
    assert what_ran(model).blocks
    apply(block_of(model)), apply(block_of(stock))
    assert_layer_by_layer(model, reason, results(stock, X))


def test_an_activations_setting_is_followed():
    model, stock = (adapted_block(lambda: Mlp(nn.GELU())) for _ in range(2))
    fuse(model)
    model(X)
    block_of(model).act.approximate = block_of(stock).act.approximate = "tanh"
    torch.testing.assert_close(results(model.double(), X.double()), results(stock.double(), X.double()))
    assert not what_ran(model).sometimes_skipped_blocks


def test_a_hook_on_k_runs_and_one_on_the_block_does_not_hinder_it():
    model = adapted_block(Attention, lora_dropout=0.1)
    block_of(model).register_forward_hook(double_it)
    assert fuse(model).blocks
    block_of(model).k.register_forward_pre_hook(lambda _, x: -x[0])
    actual = results(model, X)
    assert "hooks" in what_ran(model).skipped_blocks[NAME]
    unfuse(model)
    torch.testing.assert_close(actual, results(model, X))


@pytest.mark.parametrize("during_forward", [True, False])
def test_a_recomputation_follows_its_forward_pass_when_hooks_come_or_go(during_forward):
    model = adapted_block(lora_dropout=0.1)
    expected = results(model, X)
    fuse(model)
    model.zero_grad()
    torch.manual_seed(1)

    def watch():
        return block_of(model).up_proj.register_forward_hook(lambda *_: None)

    handle = during_forward and watch()
    y = checkpoint(model, x := X.clone().requires_grad_(), use_reentrant=False)
    handle.remove() if during_forward else watch()
    y.backward(torch.arange(y.numel()).view(y.shape).cos().sign())
    torch.testing.assert_close(x.grad, expected["x"])


@pytest.mark.parametrize("fused_first", [False, True])
def test_a_forward_on_the_instance_is_what_counts(fused_first):
    def with_gelu(m, x):
        return m.down_proj(functional.gelu(m.gate_proj(x)) * m.up_proj(x))

    model, stock = adapted_block(), adapted_block()
    if fused_first:
        fuse(model)
    for each in (model, stock):
        block_of(each).forward = MethodType(with_gelu, block_of(each))
    expected = results(stock, X)
    if fused_first:
        assert_layer_by_layer(model, "replaced its forward", expected)
    assert fuse(model).blocks
    torch.testing.assert_close(results(model, X), expected)
    unfuse(model)
    assert block_of(model).forward.__func__ is with_gelu
