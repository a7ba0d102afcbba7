"""The plug-in's own decisions. axolotl pins another PEFT than ours, so its base class is a stand-in here."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from tests.dora.helpers import dora_llama
from tests.dora.test_trainer import train

MODULE = "perf.dora.integrations.axolotl"


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object))
    yield importlib.import_module(MODULE).FusePlugin()
    del sys.modules[MODULE]


def test_axolotls_kernels_are_turned_off_for_dora_only(plugin):
    plugin.register(lora := {"adapter": "lora"})
    plugin.register(dora := {"peft_use_dora": True})
    assert lora == {"adapter": "lora"}
    assert [dora[f"lora_{part}_kernel"] for part in ("mlp", "qkv", "o")] == [False] * 3


def test_a_config_that_asks_for_them_is_refused(plugin):
    with pytest.raises(ValueError, match="lora_qkv_kernel would bypass"):
        plugin.register({"peft_use_dora": True, "lora_qkv_kernel": True})


@pytest.mark.parametrize(("keys", "formula"), [({}, "adapter"), ({"dorabench_dropout": "peft"}, "peft")])
def test_its_callback_fuses_with_the_configs_formula(plugin, keys, formula, tmp_path):
    module, _, name = plugin.get_input_args().rpartition(".")
    config, model = getattr(sys.modules[module], name)(**keys), dora_llama(lora_dropout=0.1)
    (callback,) = plugin.add_callbacks_pre_trainer(config, model)
    train(model, tmp_path, callback, max_steps=1)
    assert (len(callback.report.fused), callback.report.dropout) == (14, formula)
