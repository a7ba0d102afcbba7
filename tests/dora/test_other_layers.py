"""Convolutions and embeddings."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

from perf.dora import fuse, reuse_norms, what_ran
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F32,
    adapted,
    assert_within_twice_pefts_error,
    count_norms,
    precision_id,
)

LAYERS = {
    "1d": (lambda: nn.Conv1d(12, 40, 3, bias=False), (4, 12, 19)),
    "2d": (lambda: nn.Conv2d(12, 40, 3, stride=2, padding=1), (4, 12, 9, 9)),
    "1x1": (lambda: nn.Conv2d(12, 40, 1), (4, 12, 5, 5)),
    "3d": (lambda: nn.Conv3d(12, 40, 2), (2, 12, 4, 4, 4)),
    "table": (lambda: nn.Embedding(50, 40, padding_idx=0), None),
    "scaled table": (lambda: Gemma3TextScaledWordEmbedding(50, 40, 0, embed_scale=3.0), None),
}


def built(kind, base=F32, device="cpu", **options):
    torch.manual_seed(0)
    layer, shape = LAYERS[kind]
    model = adapted(layer(), rank=6, base=base, device=device, **options).train()
    return model, torch.randn(shape).to(device, base) if shape else torch.randint(50, (4, 30)).to(device)


def outputs(model, x, autocast=None):
    model.zero_grad()
    torch.manual_seed(1)
    x = x.detach().requires_grad_(x.is_floating_point())
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = model(x)
    y.backward(torch.arange(y.numel()).view(y.shape).cos().sign().to(y))
    trained = {name: p.grad for name, p in [("x", x), *model.named_parameters()] if p.requires_grad}
    return {"y": y.detach(), **trained}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [(F32, None), (BF16, None), (BF16, BF16)], ids=precision_id)
@pytest.mark.parametrize("kind", LAYERS)
def test_error_is_at_most_twice_pefts(kind, precision, device):
    base, autocast = precision
    model, x = built(kind, base, device)
    exact = outputs(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    stock = outputs(model, x, autocast)
    fuse(model)
    assert_within_twice_pefts_error(outputs(model, x, autocast), stock, exact)
    assert what_ran(model).fused


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["2d", "table"])
def test_one_norm_a_window_and_pefts_dropout(kind, compiled, monkeypatch):
    model, x = built(kind, lora_dropout=0.2)
    model, x = model.double(), x.double() if x.is_floating_point() else x
    expected, norms = outputs(model, x), count_norms(monkeypatch)
    fuse(model)
    if compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    with reuse_norms(model):
        for _ in range(2):
            torch.testing.assert_close(outputs(model, x), expected)
    assert len(norms) == 1


@torch.no_grad()
def test_adapter_dropout_spares_a_convolutions_base():
    base, x = nn.Sequential(nn.Conv2d(3, 5, 2, bias=False)), torch.randn(2, 3, 4, 4)
    expected = base(x)
    model = get_peft_model(base, LoraConfig(target_modules=["0"], use_dora=True, lora_dropout=0.5)).train()
    model.base_model.model[0].lora_magnitude_vector["default"].weight.mul_(2)
    fuse(model, dropout="adapter")
    torch.testing.assert_close(model(x), 2 * expected)
