"""Small blocks of each kind, and what they must compute."""

import copy
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from perf.dora import fuse, what_ran
from perf.dora.ops import backends, dropout, reference, self_check
from perf.dora.report import adapted_layers
from tests.dora.helpers import F32, assert_within_twice_pefts_error, perturb

HIDDEN, WIDTH = 40, 88


class Mlp(nn.Module):
    def __init__(self, act=None, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(HIDDEN, WIDTH, bias), nn.Linear(HIDDEN, WIDTH, bias)
        self.down_proj, self.act = nn.Linear(WIDTH, HIDDEN, bias), act or nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class UpFirst(Mlp):
    def forward(self, x):
        return self.down_proj(self.up_proj(x) * functional.gelu(self.gate_proj(x)))


class Joined(nn.Module):
    def __init__(self, gate_place=0):
        super().__init__()
        self.both, self.out = nn.Linear(HIDDEN, 2 * WIDTH, False), nn.Linear(WIDTH, HIDDEN, False)
        self.gate_place = gate_place

    def forward(self, x):
        halves = self.both(x).chunk(2, dim=-1)
        return self.out(halves[1 - self.gate_place] * functional.silu(halves[self.gate_place]))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.o = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN, False)
        self.k, self.v = nn.Linear(HIDDEN, HIDDEN // 2), nn.Linear(HIDDEN, HIDDEN // 2)

    def forward(self, x, scale=1.0):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return self.o(q * torch.cat([k.tanh(), scale * v], -1))


KINDS = {
    "silu": Mlp,
    "tanh gelu": lambda: Mlp(nn.GELU("tanh")),
    "gelu, up first": UpFirst,
    "biases": partial(Mlp, bias=True),
    "joined": Joined,
    "joined, gate last": partial(Joined, 1),
    "attention": Attention,
}


def adapted_block(make=Mlp, base=F32, adapter=F32, device="cpu", targets=None, **config):
    torch.manual_seed(0)
    inner = nn.Sequential(make())
    targets = targets or [name for name, child in inner[0].named_children() if isinstance(child, nn.Linear)]
    config = LoraConfig(**{"r": 6, "lora_alpha": 12, "use_dora": True, "target_modules": targets} | config)
    model = perturb(get_peft_model(inner, config)).train()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(device, adapter if "lora_" in name else base)
    return model


def block_of(model):
    return model.base_model.model[0]


def results(model, x, autocast=None, reentrant=None):
    """The output and every gradient."""
    model.zero_grad()
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dtype=autocast, enabled=autocast is not None):
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    y.backward(torch.arange(y.numel()).view(y.shape).cos().sign().to(y))
    trained = {name: p.grad for name, p in [("x", x), *model.named_parameters()] if p.grad is not None}
    return {"y": y.detach(), **trained}


def by_definition(model, x, formula):
    """In float64, layer by layer. Under "adapter", layers that read one input share a mask."""
    stored = next(p.dtype for p in model.parameters() if p.requires_grad)
    backend, exact, latest = (
        backends.best_backend(x.device, x.dtype, stored),
        copy.deepcopy(model).double(),
        {},
    )

    def forward(layer, x):
        module, dropped = layer.lora_dropout["default"], None
        if p := module.training and getattr(module, "p", 0):
            drawn = dropout.dropout_for(p, formula, stored)
            if formula == "peft" or latest.get("x") is not x:
                (mask,), ones = dropout.draw(backend, drawn, x, 1), torch.ones_like(x, dtype=F32)
                latest.update(x=x, kept=backend.drop(mask, drawn.p, ones.flatten(0, -2)).view(x.shape))
            dropped = x * latest["kept"] * drawn.scale
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        magnitude = layer.lora_magnitude_vector["default"].weight if layer.lora_variant else None
        weights = layer.base_layer.weight, layer.base_layer.bias, a, b, magnitude
        return reference.dora_linear(x, *weights, layer.scaling["default"], dropped, formula)

    for layer in adapted_layers(exact).values():
        layer.forward = partial(forward, layer)
    return results(exact, x.double())


def compare_block(model, precision, formula="peft", reentrant=None, compiled=None):
    base, _, autocast = precision
    x = torch.randn(3, 13, HIDDEN).to(next(model.parameters()).device, base)
    exact = by_definition(model, x, formula)
    model.train(formula == "peft")  # the other formula has PEFT's products without dropout
    stock, pefts_exact = results(model, x, autocast, reentrant), by_definition(model, x, "peft")
    fuse(model.train(), dropout=formula)
    assert_within_twice_pefts_error(
        results(compiled(model) if compiled else model, x, autocast, reentrant), stock, exact, pefts_exact
    )
    ran = what_ran(model)
    if compiled:  # which takes only DoRA's norm from us
        assert not ran.blocks and bool(ran.skipped) == (ran.method == "LoRA"), ran
    else:
        assert ran.blocks == ["base_model.model.0"] and not (ran.skipped or ran.sometimes_skipped_blocks), ran


def backend_after_self_check(monkeypatch, kind, base, adapter, device="cpu"):
    """Of an MLP with dropout, on a back end that must check itself first."""
    monkeypatch.setattr(backends, "best_backend", lambda *_: backends.SelfChecking.of(kind))
    monkeypatch.setattr(self_check, "distrusted", set())
    self_check._passes.cache_clear()
    fuse(
        model := adapted_block(base=base, adapter=adapter, device=device, lora_dropout=0.25),
        dropout="adapter",
    )
    model(torch.ones(3, HIDDEN, device=device, dtype=base))
    self_check._passes.cache_clear()
    return "torch" if self_check.distrusted else what_ran(model).backends.popitem()[1]
