"""Skipping padding gives stock PEFT's loss and gradients, or else computes every position."""

import copy
import gc
import io
import pickle
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from perf import keeping
from perf.dora import fuse, reuse_norms, unfuse, what_ran
from perf.dora.passes import attention, row_wise, watch
from tests.dora.helpers import BF16, dora_llama, llama, padded_batch, perturb

pytestmark = pytest.mark.usefixtures("skipping_always_pays")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "vocab_size": 64, "pad_token_id": 0}
FAMILIES = {
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 4},
    "phi3": {},
    "gpt2": {"n_inner": 48},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def own_loss(model, batch):
    return model(**batch).loss


def results(model, batch, loss_of=own_loss):
    """The loss, every gradient, and where the random stream is afterwards."""
    model.zero_grad()
    torch.manual_seed(1)
    (loss := loss_of(model, batch)).backward()
    return loss.detach(), [p.grad for p in model.parameters() if p.grad is not None], torch.rand(1)


def same_as_stock(model, batches, loss_of=own_loss, **options):
    stock = copy.deepcopy(model.train())
    fuse(model, skip_padding=True, **options)
    with reuse_norms(model):
        for batch in batches:
            torch.testing.assert_close(results(model, batch, loss_of), results(stock, batch, loss_of))
    return what_ran(model)


def three(side="right"):
    return [padded_batch(lengths, side) for lengths in ((9, 3, 5), (4, 12), (7, 1, 11, 6))]


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    return model


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("use_dora", [True, False])
def test_the_loss_the_gradients_and_the_random_stream_are_stocks(use_dora, side, reentrant):
    model = checkpointed(dora_llama(use_dora=use_dora, lora_dropout=0.1), reentrant)
    report = same_as_stock(model, three(side))
    assert report.padding_skipped == (27 if side == "right" else 23) / 95
    assert report.computed_in_full == {watch.WATCHED: 1} and "Padding was skipped: 2" in str(report)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_need_no_list(family, side):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | FAMILIES[family]))
    config = LoraConfig(
        r=4, use_dora=True, lora_dropout=0.1, target_modules="all-linear", fan_in_fan_out=family == "gpt2"
    )
    assert same_as_stock(perturb(get_peft_model(base, config)), three(side)).padding_skipped


def test_to_a_model_that_ignores_its_mask_only_padding_before_the_text_matters():
    model = dora_llama()
    for layer in model.base_model.model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, x, more: (x, more | {"attention_mask": None}), with_kwargs=True
        )
    report = same_as_stock(model, three() + three("left"))
    assert report.padding_skipped and report.computed_in_full == {watch.WATCHED: 1, watch.MATTERS: 3}


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], ["q_proj", "up_proj"]], ids=str)
@pytest.mark.parametrize("blocks", [True, False])
def test_the_layers_products_are_those_of_the_real_tokens_whatever_is_adapted(targets, blocks):
    def flops(lengths):
        with FlopCounterMode(display=False) as counter:
            model.base_model.model.model(**padded_batch(lengths))
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    (model := dora_llama(targets, use_dora=False)).enable_input_require_grads()
    same_as_stock(model, three(), blocks=blocks)
    if targets != "all-linear":  # the counter does not know the fused layers' product in place
        assert flops((12, 1, 2)) == flops((5, 5, 5))
    linears = [m for name, m in model.named_modules() if name.endswith("o_proj")]
    assert all(isinstance(each, row_wise.RowWise) == (targets != "all-linear") for each in linears)


@pytest.mark.parametrize("by_example", [True, False])
def test_attention_takes_no_mask_under_right_padding(by_example, monkeypatch):
    monkeypatch.setattr(attention, "BY_EXAMPLE_ON", ("cpu",) if by_example else ())
    calls, attend = [], attention._attend

    def noting(*args, **options):
        with torch.profiler.profile(record_shapes=True) as profile:
            output = attend(*args, **options)
        calls.append(
            [e.input_shapes for e in profile.events() if e.name == "aten::scaled_dot_product_attention"]
        )
        return output

    monkeypatch.setattr(attention, "_attend", noting)
    same_as_stock(dora_llama(), three()[:2])
    if calls:  # older releases of transformers slice the mask first, and so keep it
        assert [(shapes[0][2], shapes[3]) for shapes in calls[-1]] == (
            [(4, []), (12, [])] if by_example else [(12, [])]
        )
    assert calls or not hasattr(llama(), "activation_checkpointing_enable")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    st.lists(
        st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=3, max_size=3),
        min_size=3,
        max_size=3,
    ),
    st.sampled_from(["sdpa", "eager"]),
)
def test_any_mask(masks, implementation):
    model, batches = dora_llama(lora_dropout=0.1), []
    model.set_attn_implementation(implementation)
    for rows in masks:
        batch, mask = padded_batch((6,) * 4), torch.tensor([[True] * 6, *rows])
        batches.append(batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(~mask, -100)})
    same_as_stock(model, batches)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_adapter_dropout_draws_the_same_masks_in_a_recomputation(reentrant):
    def gradients(model):
        fuse(model.train(), dropout="adapter", skip_padding=True)
        return [results(model, batch)[:2] for batch in three()]

    make = partial(dora_llama, lora_dropout=0.3)
    torch.testing.assert_close(gradients(checkpointed(make(), reentrant)), gradients(make()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputation_gets_the_pass_of_its_own_forward(reentrant):
    def of_three(model, batch):
        others = padded_batch((3, 5, 9)), padded_batch((9, 9, 9))  # of one shape
        return sum(model(**each).loss for each in (batch, *others))

    model = checkpointed(dora_llama(lora_dropout=0.1), reentrant)
    assert same_as_stock(model, [padded_batch()] * 2, of_three).padding_skipped


class Wrapped(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x, **more):
        return checkpoint(partial(self.inner, **more), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    ("outer", "inner"), [(False, None), (True, None), (True, False), (True, True), (False, False)]
)
def test_checkpoints_of_others_making_and_nested_ones(outer, inner):
    model = checkpointed(dora_llama(lora_dropout=0.1), inner)
    model.enable_input_require_grads()
    layers = model.base_model.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = Wrapped(layer, outer)
    assert same_as_stock(model, three()).padding_skipped


def test_a_checkpoint_around_the_whole_model_computes_every_position():
    def loss_of(model, batch):
        return checkpoint(own_loss, model, batch, use_reentrant=False)

    assert not same_as_stock(dora_llama(lora_dropout=0.1), three(), loss_of).padding_skipped


def test_positions_that_a_label_needs_are_kept():
    batches = three()
    for batch in batches:  # the end of the text, and some more, as a collator may leave them
        batch["labels"][:, 2:] = torch.where(batch["attention_mask"][:, :-2] == 1, 5, -100)
    assert same_as_stock(dora_llama(), batches).padding_skipped
    everywhere = [batch | {"labels": batch["input_ids"]} for batch in batches]
    assert same_as_stock(dora_llama(), everywhere).computed_in_full == {watch.LABELLED: 3}


def pooled(model, batch):
    return model(**batch).logits.square().mean()


def test_a_loss_of_ones_own_on_the_padding_is_seen():
    report = same_as_stock(dora_llama(), three(), pooled)
    assert "Every position was computed in 3 micro-batches, because a gradient reaches the padding" in str(
        report
    )


def of_one_feature_inside(model, batch):
    outputs = model(**batch, output_hidden_states=True)
    return outputs.loss + 1e-6 * outputs.hidden_states[1][0, -1, 5]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("later_loss", [pooled, of_one_feature_inside])
def test_a_gradient_that_reaches_skipped_padding_stops_the_step(later_loss, reentrant):
    model, batch = checkpointed(dora_llama(), reentrant).train(), padded_batch((3, 9))
    stock = copy.deepcopy(model)
    fuse(model, skip_padding=True)
    results(model, batch)
    with pytest.raises(RuntimeError, match="Give skip_padding=False"):
        results(model, batch, later_loss)
    torch.testing.assert_close(results(model, batch, later_loss), results(stock, batch, later_loss))


@pytest.mark.parametrize("scale", [0.0, torch.inf])
def test_an_overflow_or_a_loss_of_zero_neither_vouches_nor_stops(scale):
    fuse(model := dora_llama().train(), skip_padding=True)

    def scaled(model, batch):
        return scale * own_loss(model, batch)

    results(model, padded_batch(), scaled)
    assert not what_ran(model).will_skip_padding
    for loss_of in (own_loss, scaled, own_loss):
        results(model, padded_batch(), loss_of)
    assert what_ran(model).computed_in_full == {watch.WATCHED: 2}


def test_passes_without_a_gradient_or_in_eval_mode_give_every_position():
    model, batch = dora_llama(), padded_batch()
    expected = model(**batch).logits
    same_as_stock(model, three())
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, expected)
    torch.testing.assert_close(model.eval()(**batch).logits, expected)


def test_it_is_off_by_default_and_where_it_would_not_pay(monkeypatch):
    monkeypatch.undo()
    assert same_as_stock(dora_llama(), three()).computed_in_full == {watch.TOO_SMALL: 3}
    monkeypatch.setattr(keeping, "MIN_SECONDS_SAVED", 0)
    assert same_as_stock(dora_llama(), [padded_batch((20, 19))]).computed_in_full == {watch.TOO_SMALL: 1}
    fuse(model := dora_llama().train())
    assert [results(model, batch) for batch in three()] and not what_ran(model).work_left_out()


def test_a_norm_across_positions_is_not_taken_for_one_of_rows():
    class TimeNorm(nn.LayerNorm):
        def forward(self, x):
            return self.weight * x / (1 + x.square().cumsum(-2))

    model = dora_llama()
    model.base_model.model.model.layers[0].input_layernorm = TimeNorm(32)
    assert same_as_stock(model, three()).padding_skipped


def test_half_precision_on_four_bits(bitsandbytes, tmp_path):
    from transformers import BitsAndBytesConfig

    llama().save_pretrained(tmp_path)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16)

    def gradients(**options):
        base = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=four_bits, device_map="cpu", dtype="float32"
        )
        torch.manual_seed(0)
        config = LoraConfig(
            r=4, use_dora=True, lora_dropout=0.1, target_modules=["q_proj", "v_proj", "o_proj"]
        )
        fuse(model := perturb(get_peft_model(base, config)).train(), **options)
        with torch.autocast("cpu", BF16):
            found = [results(model, batch)[1] for batch in three()][-1]
        return torch.cat([each.flatten() for each in found]), what_ran(model)

    (ours, report), (in_full, _) = gradients(skip_padding=True), gradients()
    assert report.padding_skipped and (ours - in_full).norm() < torch.finfo(BF16).eps * in_full.norm()


def test_hooks_on_inner_modules_see_the_batchs_shape():
    model, shapes = dora_llama(["q_proj", "v_proj"]), set()
    for name, module in model.named_modules():
        if name.endswith(("layernorm", "q_proj", "o_proj", "down_proj", "layers.0")):
            module.register_forward_hook(lambda _, x, y: shapes.add((x[0].shape[:2], y.shape[:2])))
    assert same_as_stock(model, [padded_batch()] * 2).padding_skipped and shapes == {((3, 9), (3, 9))}


def test_a_copy_watches_for_itself():
    same_as_stock(model := checkpointed(dora_llama(), None), three(), recompute="auto")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for batch in three():
            torch.testing.assert_close(results(twin, batch), results(model, batch))
        assert what_ran(twin).padding_skipped == 27 / 95


@pytest.mark.parametrize(
    "undo", [lambda model: unfuse(model) or model, lambda model: model.merge_and_unload()]
)
def test_nothing_of_ours_is_left_afterwards(undo):
    model = dora_llama(["q_proj", "v_proj"])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.get_input_embeddings()._forward_hooks.clear()  # transformers' own cannot be pickled
    vars(model.get_base_model()).pop("_require_grads_hooks", None)
    vars(model.get_base_model()).pop("_require_grads_hook", None)
    same_as_stock(model, three(), recompute="auto")
    model = undo(model)
    gc.collect()
    torch.save(model, file := io.BytesIO())
    assert b"perf." not in file.getvalue() and not any(
        isinstance(m, row_wise.RowWise) for m in model.modules()
    )


def test_an_adapter_on_a_layer_that_had_skipped_without_one_runs_fused():
    same_as_stock(model := dora_llama(["q_proj", "v_proj"]), three())
    model.add_adapter("other", LoraConfig(r=2, target_modules=["o_proj"]))
    model.set_adapter("other")
    assert [results(model, batch) for batch in three()]
    assert model.base_model.model.model.layers[0].self_attn.o_proj.last_backend == "torch"
