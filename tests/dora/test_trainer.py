import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from perf.dora import FuseCallback, ReuseNormsCallback, fuse, unfuse
from tests.dora.helpers import ALL_RAN, count_norms, dora_llama, llama

STEPS, MICRO_BATCHES, LAYERS = 4, 3, 14
SECRET = "hf_neverInTheRecord"


def trainer_of(model, folder, *callbacks, data=None, **options):
    tokens = torch.randint(64, (14, 9), generator=torch.Generator().manual_seed(0))
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": "none",
        "hub_token": SECRET,
    }
    arguments = TrainingArguments(str(folder), **defaults | options)
    examples = data or [{"input_ids": row, "labels": row} for row in tokens]
    return Trainer(model, arguments, train_dataset=examples, callbacks=list(callbacks))


def train(model, folder, *callbacks, **options):
    trainer = trainer_of(model, folder, *callbacks, **options)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_same_losses_from_one_norm_a_step(tmp_path, monkeypatch):
    stock = train(dora_llama(lora_dropout=0.1), tmp_path)
    calls = count_norms(monkeypatch)
    fuse(model := dora_llama(lora_dropout=0.1))
    assert train(model, tmp_path, ReuseNormsCallback()) == pytest.approx(stock, abs=1e-5)
    assert len(stock) == STEPS and len(calls) == STEPS * LAYERS


def test_nothing_is_stale_after_an_interrupt(tmp_path):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    fuse(model := dora_llama())
    callback, tokens = ReuseNormsCallback(), torch.randint(64, (1, 5))
    # Like a notebook, this keeps the traceback and the callback alive.
    with pytest.raises(KeyboardInterrupt) as _interrupt:
        train(model, tmp_path, callback, Interrupt())
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    actual = model(tokens).logits
    unfuse(model)
    torch.testing.assert_close(actual, model(tokens).logits)


def test_the_fuse_callback_fuses_reuses_and_reports(tmp_path, monkeypatch, caplog):
    stock, calls = train(dora_llama(lora_dropout=0.1), tmp_path), count_norms(monkeypatch)
    assert train(dora_llama(lora_dropout=0.1), tmp_path, FuseCallback()) == pytest.approx(stock, abs=1e-5)
    assert len(calls) == STEPS * LAYERS
    before, after = (record.getMessage() for record in caplog.records if record.name == "perf.dora")
    assert (
        before.startswith("dorabench: Fused 14 of 14 DoRA layers.")
        and 'dropout="adapter" is faster' in before
    )
    assert after == f"dorabench: {ALL_RAN}"


def test_the_reuse_callback_alone_warns_that_nothing_is_fused(tmp_path):
    with pytest.warns(UserWarning, match="give the Trainer a FuseCallback"):
        train(dora_llama(), tmp_path, ReuseNormsCallback())


def test_the_same_line_fuses_plain_lora(tmp_path):
    stock, fused = (dora_llama(use_dora=False, lora_dropout=0.1) for _ in range(2))
    assert train(fused, tmp_path, callback := FuseCallback()) == pytest.approx(
        train(stock, tmp_path), abs=1e-5
    )
    assert str(callback.report).startswith(ALL_RAN.replace("DoRA", "LoRA"))


def test_the_callback_takes_blocks_false(tmp_path):
    train(dora_llama(), tmp_path, callback := FuseCallback(blocks=False), max_steps=1)
    assert str(callback.report) == ALL_RAN.splitlines()[0]


def test_the_fuse_callback_lets_a_model_without_adapters_train_and_warns(tmp_path):
    with pytest.warns(UserWarning, match="no DoRA or LoRA layer"):
        assert len(train(llama(), tmp_path, FuseCallback())) == STEPS


def test_a_misspelt_option_is_refused_before_training():
    with pytest.raises(ValueError, match="dropout must be 'peft' or 'adapter', not 'adapters'"):
        FuseCallback(dropout="adapters")
