"""Evaluation and generation reuse norms, and never past their own end."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

from perf.dora import FuseCallback, fuse, unfuse, what_ran
from tests.dora.helpers import ALL_RAN, count_norms, dora_llama
from tests.dora.test_trainer import LAYERS, trainer_of

PROMPT = torch.tensor([[5, 9, 3]])


def logits(model, **options):
    options |= {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True}
    return model.generate(input_ids=PROMPT, return_dict_in_generate=True, **options).logits


def test_one_call_of_generate_computes_each_norm_once_and_the_next_sees_any_write(monkeypatch):
    stock, norms = dora_llama(["q_proj", "lm_head"]).eval(), count_norms(monkeypatch)
    fuse(model := copy.deepcopy(stock))
    for calls in (1, 2):
        torch.testing.assert_close(logits(model), logits(stock))
        assert len(norms) == 3 * calls
        for each in (model, stock):
            each.lm_head.base_layer.weight.data[-4:] *= 3


def test_a_write_between_two_tokens_is_seen():
    def steered(model):
        def write(_, scores):
            model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data.mul_(2)
            return scores

        return logits(model.eval(), logits_processor=[write])

    fuse(model := dora_llama())
    torch.testing.assert_close(steered(model), steered(dora_llama()))


def test_copies_generate_from_their_own_weights_and_unfusing_leaves_nothing(monkeypatch):
    signature, norms = inspect.signature(dora_llama().generate), count_norms(monkeypatch)
    fuse(model := dora_llama().eval())
    assert inspect.signature(model.generate) == signature
    expected, copies, alive = logits(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], []
    alive.append(weakref.ref(model.get_base_model()))
    del model
    gc.collect()
    assert alive[0]() is None
    for each in copies:
        torch.testing.assert_close(logits(each), expected)
    assert len(norms) == 3 * LAYERS
    unfuse(copies[0])
    assert "generate" not in vars(copies[0].get_base_model())
    merged = copies[1].merge_and_unload()
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(copy.deepcopy(merged)), logits(merged))


@pytest.mark.parametrize("interrupted", [False, True])
def test_an_evaluation_reuses_norms_until_it_ends(interrupted, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = dora_llama(["q_proj", "lm_head"], task_type="CAUSAL_LM")
    trainer = trainer_of(model, tmp_path, FuseCallback(), max_steps=1, per_device_eval_batch_size=2)
    trainer.train()
    norms = count_norms(monkeypatch)
    if interrupted:
        trainer.compute_metrics = interrupt
        with pytest.raises(KeyboardInterrupt) as _kept_as_by_a_notebook:
            trainer.evaluate(trainer.train_dataset)
    else:
        trainer.evaluate(trainer.train_dataset)
    assert len(norms) == 2 * 3  # for the first of seven batches, and for the others
    model.lm_head.base_layer.weight.data[-4:] *= 3
    actual = model(PROMPT).logits
    unfuse(model)
    torch.testing.assert_close(actual, model(PROMPT).logits)


def test_a_reference_pass_without_the_adapters_is_no_fault():
    fuse(model := dora_llama())
    model(PROMPT)
    with model.disable_adapter():
        model(PROMPT)
    assert str(what_ran(model)) == ALL_RAN
