"""`recompute="auto"` on a simulated small card, which counts live tensors and runs out of memory."""

import copy
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

from perf.dora import fuse, reuse_norms, what_ran
from perf.dora.ops import spare
from perf.dora.passes import owners, stack
from perf.keeping import Sizes, what_to_keep
from tests.dora.helpers import padded_batch, perturb
from tests.dora.test_padding import checkpointed, results

pytestmark = pytest.mark.usefixtures("skipping_always_pays")
LAYERS = 8
SHORT, LONG = (20, 6, 11, 9), (90, 85, 88, 40)


class Card(TorchDispatchMode):
    def __init__(self, monkeypatch, size=math.inf):
        super().__init__()
        self.size, self.used, self.peak, self.known = size, 0, 0, weakref.WeakSet()
        monkeypatch.setattr(spare, "usage", lambda _: spare.Usage(self.used, self.peak))
        monkeypatch.setattr(spare, "capacity", lambda _: min(2**40, (1 - spare.UNTOUCHED_SHARE) * size))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in () if operator.is_view else filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.used += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.used)
        if self.used > self.size:
            raise torch.OutOfMemoryError
        return result

    def free(self, count):
        self.used -= count


def deep_llama(reentrant=False, vocabulary=64, use_dora=False, **config):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": vocabulary}
    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, **shape, **config))
    adapter = LoraConfig(r=1, use_dora=use_dora, lora_dropout=0.1, target_modules="all-linear")
    return checkpointed(perturb(get_peft_model(base, adapter)).train(), reentrant)


def layers_kept(model, batches):
    (own,), counts = owners.stacks_in(model), []
    for lengths in batches:
        before = own.checkpoints[True]
        model(**padded_batch(lengths)).loss.backward()
        counts.append(own.checkpoints[True] - before)
    return counts


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("formula", ["peft", "adapter"])
def test_with_room_nothing_is_recomputed_after_the_first_pass_and_no_result_changes(formula, reentrant):
    auto, always, calls = deep_llama(reentrant, use_dora=True), deep_llama(reentrant, use_dora=True), []
    fuse(auto, dropout=formula, skip_padding=True, recompute="auto")
    fuse(always, dropout=formula, skip_padding=True)
    auto.base_model.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    with reuse_norms(auto):
        for _ in range(3):
            torch.testing.assert_close(*(results(model, padded_batch(SHORT)) for model in (auto, always)))
    assert len(calls) == 2 + 1 + 1 and what_ran(auto).recomputed == pytest.approx(1 / 3)
    assert all(layer.gradient_checkpointing for layer in auto.base_model.model.model.layers)


@pytest.mark.parametrize(
    "model",
    [{}, {"reentrant": True}, {"use_dora": True}, {"vocabulary": 2000}, {"attn_implementation": "eager"}],
    ids=str,
)
def test_what_just_fits_with_stock_peft_still_fits_a_rare_long_batch_included(model, monkeypatch):
    stock, batches = deep_llama(**model), [SHORT, SHORT, SHORT, LONG, SHORT, (50, 45, 9, 30), LONG]
    fuse(ours := copy.deepcopy(stock), dropout="adapter", skip_padding=True, recompute="auto")
    with Card(monkeypatch) as roomy:
        for lengths in (SHORT, LONG):
            stock(**padded_batch(lengths)).loss.backward()
    indices = 9 * len(LONG) * max(LONG)  # of the live positions
    with Card(monkeypatch, roomy.peak + indices), reuse_norms(ours):
        kept = layers_kept(ours, batches)
    assert kept[0] == kept[3] == 0 and kept[2] > kept[6] and kept[4] > kept[6]


def test_more_memory_keeps_more_layers_and_kept_layers_are_not_taken_for_lost_room(monkeypatch):
    found = []
    for size in (0.7e6, 1.2e6, 4e6):
        fuse(model := deep_llama(), skip_padding=True, recompute="auto")
        with Card(monkeypatch, size):
            kept = layers_kept(model, [(40, 12, 22, 18)] * 5)
        assert kept == sorted(kept)
        found.append(kept[-1])
    assert found[0] < found[1] < found[2] == LAYERS


def test_a_step_of_several_forward_passes_keeps_nothing():
    fuse(model := deep_llama(), recompute="auto")
    for _ in range(2):
        (model(**padded_batch(SHORT)).loss + model(**padded_batch(LONG)).loss).backward()
    assert what_ran(model).recomputed == 1 and f"because {stack.FOLLOWED}" in str(what_ran(model))


def test_checkpointing_may_be_turned_off_and_on_again():
    fuse(model := deep_llama(), recompute="auto")
    assert layers_kept(model, [SHORT] * 2) == [0, LAYERS]
    model.gradient_checkpointing_disable()
    assert layers_kept(model, [SHORT]) == [0]
    checkpointed(model, False)
    assert layers_kept(model, [SHORT] * 2)[-1] == LAYERS


bytes_ = st.integers(0, 10**6)


@given(bytes_, bytes_, st.builds(Sizes, bytes_, bytes_, bytes_, st.integers(0, 80)))
def test_the_policy_stays_within_the_spare_bytes_and_never_keeps_less_of_more(spare_bytes, more, sizes):
    kept = what_to_keep(spare_bytes, sizes)
    assert kept.casts * sizes.casts + kept.downs * sizes.downs + kept.layers * sizes.layer <= spare_bytes
    assert kept.layers <= sizes.layers and what_to_keep(spare_bytes + more, sizes) >= kept
