"""Known decoder layers run on one row of live tokens, with stock PEFT's results. Others do not."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM

from perf.dora import fuse
from perf.dora.passes import attention
from perf.dora.passes.padding import Padding
from perf.keeping import FLAT_FAMILIES
from tests.dora.helpers import (
    BF16,
    DEVICES,
    F16,
    F32,
    counted,
    dora_llama,
    error,
    llama,
    padded_batch,
    perturb,
)
from tests.dora.test_padding import SIZES, checkpointed, results, same_as_stock, three

pytestmark = [
    pytest.mark.usefixtures("skipping_always_pays"),
    pytest.mark.skipif(
        not hasattr(llama().config, "rope_parameters"), reason="transformers 4 slices the mask"
    ),
]


@pytest.fixture
def flat_calls(monkeypatch):
    return counted(monkeypatch, Padding, "flat")


def of_family(family, layers=3, **config):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": layers, "head_dim": 8} | config
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    for name, weight in base.named_parameters():  # or attention would be a mean, whatever the positions
        weight.data *= 20 if "q_proj" in name or "k_proj" in name else 1
    adapter = LoraConfig(r=4, use_dora=True, lora_dropout=0.1, target_modules="all-linear")
    return perturb(get_peft_model(base, adapter))


def layers_of(model):
    return model.base_model.model.model.layers


@pytest.mark.parametrize("by_example", [True, False])
@pytest.mark.parametrize("family", FLAT_FAMILIES)
def test_every_listed_family_gives_stocks_gradients(family, by_example, flat_calls, monkeypatch):
    monkeypatch.setattr(attention, "BY_EXAMPLE_ON", ("cpu",) if by_example else ())
    same_as_stock(of_family(family), [*three(), padded_batch((5, 0, 9)), padded_batch((3, 6, 9, 2))])
    assert len(flat_calls) == 3 * 4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", ["always", "auto"])
def test_under_checkpointing(reentrant, recompute, flat_calls):
    same_as_stock(checkpointed(of_family("qwen2"), reentrant), three(), recompute=recompute)
    assert flat_calls


class Smear(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def smeared_mlp(layer):
    layer.mlp = nn.Sequential(layer.mlp, Smear())


def smeared_norm(layer):
    layer.post_attention_layernorm.forward = Smear().forward


def smeared_by_a_hook(layer):
    layer.self_attn.o_proj.register_forward_hook(lambda _, x, y: y.cumsum(1))


def smeared_before(layer):
    layer.register_forward_pre_hook(lambda _, x: x[0].cumsum(1))


def smeared_inside_an_adapter(layer):
    layer.mlp.up_proj.lora_A["default"].register_forward_hook(lambda _, x, y: y.cumsum(1))


@pytest.mark.parametrize(
    "change", [smeared_mlp, smeared_norm, smeared_by_a_hook, smeared_before, smeared_inside_an_adapter]
)
def test_examples_never_meet_in_code_that_is_added_later(change):
    stock = copy.deepcopy(model := of_family("llama").train())
    fuse(model, skip_padding=True)
    for batch in three():
        results(model, batch)
    for each in (model, stock):
        change(layers_of(each)[1])
    torch.testing.assert_close(results(model, padded_batch()), results(stock, padded_batch()))


@pytest.mark.parametrize(
    ("family", "config", "side"),
    [
        ("mistral", {"sliding_window": 4}, "right"),
        ("llama", {"attention_dropout": 0.1}, "right"),
        ("llama", {}, "left"),
        ("gemma", {}, "right"),
    ],
)
def test_windows_left_padding_and_other_families_keep_their_shape(family, config, side, flat_calls):
    assert same_as_stock(of_family(family, **config), three(side)).padding_skipped and not flat_calls


def test_a_cache_holds_each_example():
    same_as_stock(model := dora_llama(), three())
    outputs = model(**padded_batch() | {"use_cache": True})
    assert outputs.past_key_values.get_seq_length() == 9


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stored", "autocast"), [(F32, None), (F32, BF16), (BF16, BF16), (F32, F16)])
@pytest.mark.parametrize("reentrant", [None, False])
def test_in_every_precision_it_has_at_most_twice_pefts_error(stored, autocast, reentrant, device, flat_calls):
    def gradients(model, autocast):
        with torch.autocast(device, autocast, enabled=bool(autocast)):
            found = [results(model, batch, lambda m, b: 256 * m(**b).loss)[1] for batch in batches][-1]
        return torch.cat([each.flatten() for each in found]).double()

    batches = [padded_batch(lengths) for lengths in ((9, 3, 5), (150, 1, 70, 33))]
    batches = tree_map_only(torch.Tensor, lambda t: t.to(device), batches)
    stock = checkpointed(of_family("qwen3"), reentrant).to(device).train()
    for module in stock.modules():
        if isinstance(module, nn.Dropout):  # a GPU's masks depend on the dtype
            module.p = 0.0
    for weight in stock.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(stored)
    exact = gradients(copy.deepcopy(stock).double(), None)
    fuse(model := copy.deepcopy(stock), skip_padding=True)
    assert error(gradients(model, autocast), exact) <= 2 * error(gradients(stock, autocast), exact)
    assert flat_calls
