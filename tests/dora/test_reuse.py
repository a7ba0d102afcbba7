import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model, helpers
from torch import nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves

from perf.dora import fuse, reuse_norms, unfuse, window
from perf.dora.report import adapted_layers
from tests.dora.helpers import (
    BF16,
    count_norms,
    counted,
    dora_linear,
    dora_llama,
    gradients,
    layer_of,
    llama,
    outputs,
    perturb,
    weights_of,
)


@pytest.fixture
def model():
    model = dora_linear()
    fuse(model)
    return model


@pytest.fixture
def norms_computed(monkeypatch):
    return count_norms(monkeypatch)


def assert_fresh(model):
    stock, x = copy.deepcopy(model), torch.randn(4, 72)
    unfuse(stock)
    torch.testing.assert_close(model(x), stock(x))


def test_a_window_computes_one_norm_and_the_same_gradients(model, norms_computed):
    x, dy = torch.randn(4, 72), torch.randn(4, 104)
    expected = outputs(model, x, dy, BF16, reentrant=False)
    assert len(norms_computed) == 2
    with reuse_norms(model):
        with reuse_norms(model):
            outputs(model, x, dy, BF16, reentrant=False)
        actual = outputs(model, x, dy, BF16, reentrant=False)
    assert len(norms_computed) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weight", "a", "b", "magnitude"])
def test_nothing_is_stale_after_a_window_even_one_that_raised(model, name):
    with pytest.raises(KeyError), reuse_norms(model):
        model(torch.randn(4, 72))
        raise KeyError
    weights_of(model)[name].data.mul_(1.5)
    assert_fresh(model)


def test_generation_inside_a_window_keeps_nothing_weight_sized(norms_computed):
    model, prompt = dora_llama().eval(), torch.randint(64, (1, 5))
    expected = model.generate(input_ids=prompt, max_new_tokens=6, min_new_tokens=6)
    fuse(model)
    with reuse_norms(model):
        assert torch.equal(model.generate(input_ids=prompt, max_new_tokens=6, min_new_tokens=6), expected)
        layers = adapted_layers(model).values()
        kept = [vars(each.prepared) for each in next(iter(layers)).fused_state.window.kept.values()]
        tensors = tree_leaves([[each["casts"], [*map(vars, each["gains"])]] for each in kept])
        held = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t is not None
        }
        assert 0 < sum(held.values()) < 0.5 * sum(layer.weight.nbytes for layer in layers)
    assert len(norms_computed) == 14


def test_an_optimizer_step_inside_a_window_is_noticed(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1, fused=True)
    with reuse_norms(model):
        model(torch.randn(4, 72)).sum().backward()
        optimizer.step()
        assert_fresh(model)


def test_scale_autocast_and_inference_mode_may_change_inside_a_window(model):
    x = torch.randn(4, 72)
    with reuse_norms(model):
        with torch.autocast("cpu", dtype=BF16):
            assert model(x).dtype == BF16
        with torch.inference_mode():
            model(x)
        assert_fresh(model)
        layer_of(model).set_scale("default", 0.5)
        assert_fresh(model)


def test_lbfgs_moves_the_weights_between_calls_of_its_closure(model):
    def trained(model, window):
        optimizer = torch.optim.LBFGS([p for p in model.parameters() if p.requires_grad], 0.1, max_iter=4)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        with window:
            model(x)
            optimizer.step(closure)
            return model(x)

    x = torch.randn(4, 72).double()
    expected = trained(dora_linear().double(), nullcontext())
    torch.testing.assert_close(trained(model.double(), reuse_norms(model)), expected)


def load_over_it(model, folder):
    dora_linear(seed=5).save_pretrained(folder)
    model.load_adapter(folder, "default")


def replace_it(model, _):
    model.delete_adapter("default")
    model.add_adapter("default", LoraConfig(r=12, lora_alpha=24, target_modules=["0"], use_dora=True))
    perturb(model).set_adapter("default")


def assign_parameters(model, _):
    model.load_state_dict(dora_linear(seed=5).state_dict(), assign=True)


@pytest.mark.parametrize("change", [load_over_it, replace_it, assign_parameters])
def test_weights_that_are_loaded_inside_a_window_are_noticed(model, change, tmp_path):
    with reuse_norms(model):
        model(torch.randn(4, 72))
        change(model, tmp_path)
        assert_fresh(model)
    assert layer_of(model).last_backend == "torch"


def test_functional_call_inside_a_window_uses_the_parameters_that_it_is_given(model):
    x, stock = torch.randn(4, 72), dora_linear()
    with reuse_norms(model):
        for factor in (1.0, 1.5, 0.5):  # each set may well take the address of the last
            own = {name: factor * p for name, p in model.named_parameters() if p.requires_grad}
            torch.testing.assert_close(functional_call(model, own, x), functional_call(stock, own, x))
            assert layer_of(model).last_backend == "torch"
        assert_fresh(model)


def test_reusing_norms_where_no_layer_is_fused_warns():
    with pytest.warns(UserWarning, match="No layer of this model is fused"), reuse_norms(dora_linear()):
        pass


@pytest.mark.skipif(not hasattr(helpers, "DoraCaching"), reason="this PEFT has no cache")
def test_pefts_own_cache_is_used_where_it_is_on_and_ours_is_not(model):
    with helpers.DoraCaching():
        model.eval()(x := torch.randn(4, 72))
        assert layer_of(model).last_backend == "peft"
        with reuse_norms(model):
            model(x)
        assert layer_of(model).last_backend == "torch"
    weights_of(model)["b"].data.mul_(2)
    expected = model(x)
    with helpers.DoraCaching():
        torch.testing.assert_close(model(x), expected)


def flip_two_signs(weight):
    weight.data.view(-1)[[1, 3]] *= -1


WRITES = {
    "scaled": lambda weight: weight.data.mul_(1.5),
    "replaced": lambda weight: setattr(weight, "data", 2 * weight.data),
    "rows swapped": lambda weight: weight.data.copy_(weight.data.roll(1, 0)),
    "signs flipped": flip_two_signs,
    "through numpy": lambda weight: weight.detach().numpy().fill(0.1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["lora_A", "lora_B", "magnitude", "lora_embedding_A"])
@pytest.mark.parametrize("trains", [False, True])
def test_any_write_to_an_adapter_is_seen_by_the_next_pass(name, write, trains, monkeypatch):
    monkeypatch.setattr(window, "CHUNK_ELEMENTS", 1000)
    model, tokens = dora_llama(["embed_tokens", "q_proj", "v_proj", "down_proj"]), torch.randint(64, (2, 40))
    fuse(model)

    def logits():
        with torch.autocast("cpu", BF16), torch.set_grad_enabled(trains):
            found = model(tokens).logits
        if trains:
            found.sum().backward()
        return found

    with reuse_norms(model):
        _, _, before = logits(), logits(), logits()
        WRITES[write]([weight for key, weight in model.named_parameters() if name in key][-1])
        after = logits()
    assert torch.equal(after, logits()) and not torch.equal(after, before)


def test_plain_lora_sees_a_write_to_data():
    model, x = dora_linear(use_dora=False).eval(), torch.randn(4, 72)
    fuse(model)
    with torch.autocast("cpu", BF16):
        with reuse_norms(model):
            before = model(x)
            layer_of(model).lora_B["default"].weight.data.mul_(-1)
            after = model(x)
        assert torch.equal(after, model(x)) and not torch.equal(after, before)


def test_a_base_weight_that_is_overwritten_is_noticed(model):
    with reuse_norms(model):
        model(torch.randn(4, 72))
        weights_of(model)["weight"].data.mul_(1.5)
        assert_fresh(model)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = (nn.ModuleList(nn.Linear(8, 8) for _ in range(3)) for _ in range(2))
        self.projector = nn.Linear(8, 8)

    def forward(self, x, names):
        for name in names:
            x = self.get_submodule(name)(x)
        return x


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 1), st.booleans()), min_size=2, max_size=6))
def test_passes_may_leave_out_towers_and_layers(passes):
    torch.manual_seed(0)
    config = LoraConfig(r=2, use_dora=True, target_modules=r"(vision|text)\.\d|projector")
    model, x = perturb(get_peft_model(Towers(), config)), torch.randn(3, 8)
    stock = copy.deepcopy(model)
    fuse(model)
    with reuse_norms(model), torch.no_grad():
        for has_image, first, is_written in passes:
            names = [*(["vision.0", "vision.2", "projector"] if has_image else []), f"text.{first}", "text.2"]
            torch.testing.assert_close(model(x, names), stock(x, names))
            for weight in (*model.parameters(), *stock.parameters()) if is_written else ():
                weight.data.mul_(1.1 if weight.requires_grad else 1)


class InADictionary(nn.Module):
    """As nanoGPT keeps its layers. It runs them last to first, as a VAE's decoder does."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(3))})

    def forward(self, x):
        for layer in reversed(self.parts["layers"]):
            x = layer(x).tanh()
        return x


def test_a_pass_is_a_call_of_the_layers_owner_in_whatever_order_it_runs_them(norms_computed):
    config, x = LoraConfig(r=2, use_dora=True, target_modules=r".*layers\.\d"), torch.randn(3, 8)
    stock = copy.deepcopy(model := perturb(get_peft_model(InADictionary(), config)))
    fuse(model)
    with reuse_norms(model):
        for factor in (1, 1, 1.5):
            for weight in (*model.parameters(), *stock.parameters()):
                weight.data.mul_(factor if weight.requires_grad else 1)
            torch.testing.assert_close(model(x), stock(x))
        assert len(norms_computed) == 2 * 3
        layer, stocks = (each.parts["layers"][0] for each in (model, stock))
        for each in (layer, stocks):  # called without a pass
            each.lora_B["default"].weight.data.mul_(2)
        torch.testing.assert_close(layer(x), stocks(x))


def test_an_owner_that_peft_calls_past_its_hooks_has_passes_too(norms_computed):
    config = LoraConfig(r=2, use_dora=True, target_modules="all-linear", task_type="FEATURE_EXTRACTION")
    fuse(model := get_peft_model(llama().model, config))
    with reuse_norms(model):
        for _ in range(2):
            model(input_ids=torch.ones(1, 3, dtype=torch.long))
    assert len(norms_computed) == 14


def test_a_decoder_waits_once_a_pass_and_not_in_its_first(monkeypatch):
    model, tokens = dora_llama(), torch.randint(64, (2, 5))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fuse(model.train())
    waits = counted(monkeypatch, torch, "equal")
    with reuse_norms(model):
        for _ in range(4):
            gradients(model, tokens)
    assert len(waits) == 3
