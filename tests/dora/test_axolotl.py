"""The plug-in's own decisions. axolotl pins another PEFT than ours, so its parts are stand-ins here."""

import importlib
import sys
from types import MethodType, SimpleNamespace

import pytest
from torch import nn

from perf.dora.report import adapted_layers
from tests.dora.helpers import dora_llama
from tests.dora.test_trainer import train

MODULE = "perf.dora.integrations.axolotl"


def original_apply_qkv_optional_v(attention, x):
    return attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)


@pytest.fixture
def plugin(monkeypatch):
    pytest.importorskip("pydantic")
    plain = SimpleNamespace(original_apply_qkv_optional_v=original_apply_qkv_optional_v)
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object))
    monkeypatch.setitem(sys.modules, "axolotl.monkeypatch", SimpleNamespace(lora_kernels=plain))
    yield importlib.import_module(MODULE).FusePlugin()
    del sys.modules[MODULE]


def callback_of(plugin, model, **keys):
    module, _, name = plugin.get_input_args().rpartition(".")
    (callback,) = plugin.add_callbacks_pre_trainer(getattr(sys.modules[module], name)(**keys), model)
    return callback


def with_axolotls_kernels(model):
    """Patched where axolotl patches. The list grows with each call of its MLP."""
    calls = []

    def kernel(mlp, x):
        calls.append(1)
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))

    kernel.__module__ = "axolotl.kernels.lora"
    for block in model.base_model.model.model.layers:
        block.mlp.forward = MethodType(kernel, block.mlp)
        block.self_attn.apply_qkv = MethodType(kernel, block.self_attn)
    return calls


@pytest.mark.parametrize(
    ("keys", "formula", "use_dora"), [({}, "adapter", True), ({"dorabench_dropout": "peft"}, "peft", False)]
)
def test_it_replaces_axolotls_kernels_with_the_configs_formula(plugin, keys, formula, use_dora, tmp_path):
    calls = with_axolotls_kernels(model := dora_llama(lora_dropout=0.1, use_dora=use_dora))
    train(model, tmp_path, callback := callback_of(plugin, model, **keys), max_steps=1)
    report, attention = callback.report, model.base_model.model.model.layers[0].self_attn
    assert (len(report.fused), len(report.blocks), report.dropout, calls) == (14, 4, formula, [])
    assert attention.apply_qkv.__func__ is original_apply_qkv_optional_v


def sharded_one_by_one(model):
    """As axolotl's FSDP2 leaves them."""
    for layer in adapted_layers(model).values():
        layer.lora_A["default"].__class__ = type("FSDPLinear", (nn.Linear,), {})


def hooked_throughout(model):
    """As ZeRO-3 leaves them."""
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: None)


def one_mlp_hooked(model):
    model.base_model.model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("change", [sharded_one_by_one, hooked_throughout, one_mlp_hooked])
def test_a_job_that_it_cannot_cover_stays_as_it_was(plugin, change, tmp_path, caplog):
    calls = with_axolotls_kernels(model := dora_llama())
    change(model)
    before = [(type(m), vars(m).get("forward"), vars(m).get("apply_qkv")) for m in model.modules()]
    train(model, tmp_path, callback := callback_of(plugin, model), max_steps=1)
    after = [(type(m), vars(m).get("forward"), vars(m).get("apply_qkv")) for m in model.modules()]
    assert calls and callback.report is None and "stays as axolotl set it up, because" in caplog.text
    assert after[1:] == before[1:]
