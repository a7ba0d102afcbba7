"""Ordinary ways to load and run a model take the fast path, and the reports say what happened."""

from types import MethodType

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import attach_align_device_hook, remove_hook_from_submodules
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.parallel import replicate
from transformers import AutoModelForCausalLM

from perf.dora import fuse, reuse_norms, unfuse, what_ran
from perf.dora.report import adapted_layers
from tests.dora.helpers import ALL_RAN, dora_linear, dora_llama, gradients, layer_of, llama, perturb

TOKENS = torch.arange(10).view(2, 5)


@pytest.mark.parametrize("adapted_first", [False, True])
def test_a_device_map_that_splits_the_model(adapted_first, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    if adapted_first:  # which hooks the DoRA layers themselves
        model = dora_llama()
        dispatch_model(model.base_model.model, places, main_device="cpu", offload_dir=tmp_path)
    else:
        llama().save_pretrained(tmp_path)
        base = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
        model = perturb(get_peft_model(base, LoraConfig(use_dora=True, target_modules="all-linear")))
    expected = gradients(model, TOKENS)

    assert len(fuse(model).fused) == 14
    torch.testing.assert_close(gradients(model, TOKENS), expected)
    assert len(what_ran(model).fused) == 14
    unfuse(model)
    torch.testing.assert_close(gradients(model, TOKENS), expected, rtol=0, atol=0)


def test_layers_whose_device_hooks_have_been_removed():
    model, x = dora_linear(), torch.randn(4, 72)
    attach_align_device_hook(model, torch.device("cpu"))
    remove_hook_from_submodules(model)
    fuse(model)
    model(x)
    assert what_ran(model).fused


def test_ms_swifts_wrappers_around_a_and_b():
    def keep_device_forward(module, x):
        return module.forward_origin(x)

    keep_device_forward.__module__ = "swift.tuners.peft"
    model = dora_linear()
    for part in (layer_of(model).lora_A["default"], layer_of(model).lora_B["default"]):
        part.forward_origin, part.forward = part.forward, MethodType(keep_device_forward, part)
    assert fuse(model).fused


def test_data_parallel_replicas(monkeypatch):
    def on_the_cpu(tensors, devices, detach=False):
        return [[tensor.detach() if detach else tensor.clone() for tensor in tensors] for _ in devices]

    def parallel_gradients():
        model.zero_grad()
        for replica, tokens in zip(replicate(model, [0, 1]), TOKENS[:, None], strict=True):
            replica(input_ids=tokens, labels=tokens).loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", on_the_cpu)
    model = dora_llama()
    expected = parallel_gradients()
    fuse(model)
    with reuse_norms(model):
        torch.testing.assert_close(parallel_gradients(), expected)
    assert str(what_ran(model)) == ALL_RAN


@pytest.mark.parametrize("unfused", [False, True])
def test_layers_that_a_later_adapter_brings_in(unfused):
    def extended(model):
        torch.manual_seed(2)
        model.add_adapter("later", LoraConfig(use_dora=True, target_modules=["q_proj", "up_proj"]))
        perturb(model).set_adapter("later")
        return model

    model = dora_llama(["q_proj"])
    fuse(model)
    if unfused:
        unfuse(model)
    expected = gradients(extended(dora_llama(["q_proj"])), TOKENS)
    torch.testing.assert_close(gradients(extended(model), TOKENS), expected)
    report = what_ran(model)
    assert (len(report.fused), len(report.skipped)) == ((0, 4) if unfused else (4, 0))
    assert set(report.skipped.values()) <= {"fuse has not been called on it"}


def test_what_ran_tells_of_calls_that_went_to_peft_and_of_layers_never_called():
    model = dora_llama(["q_proj", "up_proj"])
    fuse(model)
    query, up, *_ = adapted_layers(model).values()
    query(x := torch.randn(2, 32))
    for layer in (query, up):
        layer.base_layer.register_forward_hook(lambda *_: None)
        layer(x)
    first, never_fused, never_called, sometimes = str(what_ran(model)).splitlines()
    assert first == "1 of 4 DoRA layers ran fused: 1 on torch."
    assert "hook" in never_fused and never_fused.endswith("0.mlp.up_proj.")
    assert "no call has reached it" in never_called and never_called.endswith("1.mlp.up_proj.")
    assert "in some calls, because" in sometimes and sometimes.endswith("q_proj.")


def test_a_forward_that_another_library_has_replaced_is_reported():
    model = dora_linear()
    layer_of(model).forward = nn.Identity().forward
    with pytest.warns(UserWarning, match="another library has replaced"):
        assert not fuse(model).fused
