import json
import math
import random
import time

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from perf import stopwatch
from perf.dora import Comparison, FuseCallback, fuse, measure, what_ran
from perf.dora.layers.base import Fused
from perf.dora.measuring.comparison import Timing
from tests.dora.helpers import ALL_RAN, dora_llama, llama, padded_batch
from tests.dora.test_trainer import SECRET, trainer_of

ADAPTER, AUTO = 'dropout="adapter"', 'recompute="auto"'


def runs_in(folder):
    return json.loads((folder / "dorabench.json").read_text())["runs"]


def after_training(trainer):
    trainer.train()
    history = [{k: v for k, v in entry.items() if "train_" not in k} for entry in trainer.state.log_history]
    draws = random.random(), np.random.rand(), torch.rand(1).item()
    return history, draws, [weight.tolist() for weight in trainer.model.parameters()]


@pytest.mark.parametrize(
    ("callbacks", "options"),
    [([], {}), ([FuseCallback], {"bf16": True, "neftune_noise_alpha": 5})],
    ids=["stock", "fused"],
)
def test_the_training_that_follows_is_the_same_bit_for_bit(callbacks, options, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which transformers 4 sets, and would leave set

    def trained(measures):
        model = dora_llama(lora_dropout=0.1)
        trainer = trainer_of(model, tmp_path, *(callback() for callback in callbacks), **options)
        if measures:
            measure(trainer, seconds=0)
            assert not any(isinstance(module, Fused) for module in model.modules())
        return after_training(trainer)

    assert trained(measures=True) == trained(measures=False)


def test_fusing_gradients_and_mode_are_as_they_were_and_no_callback_hears_of_it(tmp_path):
    class Logger(TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise AssertionError

    fuse(model := dora_llama(lora_dropout=0.1).eval(), dropout="adapter", blocks=False)
    weight = next(weight for weight in model.parameters() if weight.requires_grad)
    weight.grad = gradient = torch.ones_like(weight)
    measure(trainer_of(model, tmp_path, Logger()), seconds=0)
    assert weight.grad is gradient and (gradient == 1).all() and not model.training
    assert not what_ran(model).fused
    model(torch.ones(1, 3, dtype=torch.long))
    assert (report := what_ran(model)).dropout == "adapter" and len(report.fused) == 14 and not report.blocks


@pytest.mark.parametrize(
    ("dropout", "lines"), [(0.1, ["", ADAPTER, f"{ADAPTER}, {AUTO}"]), (0.0, ["", AUTO])]
)
@pytest.mark.parametrize("use_dora", [True, False])
def test_it_times_each_formula_compares_and_records(dropout, lines, use_dora, tmp_path):
    found = measure(trainer_of(dora_llama(lora_dropout=dropout, use_dora=use_dora), tmp_path), seconds=0)
    assert [timing.line for timing in found.fused] == [
        f"FuseCallback({each})" for each in lines
    ] and found.steps == 4
    assert all(len(each.samples_ms) == 5 and each.peak_mib > 0 for each in (found.stock, *found.fused))
    assert found.loss_difference < 1e-6 and 0 < found.gradient_difference < 1e-5
    assert ALL_RAN.replace("DoRA", "DoRA" if use_dora else "LoRA") in str(found)
    assert "micro-batches of 2 × 9 tokens" in str(found) and "scaled up from 1 of 3" in str(found)
    (run,) = runs_in(tmp_path)
    assert (
        run["job"].items() >= {"rank": 4, "dropout": dropout, "checkpointing": True, "grad_accum": 1}.items()
    )
    assert SECRET not in found.path.read_text() and str(tmp_path) not in found.path.read_text()


def test_on_padded_batches_it_says_where_the_gain_comes_from(tmp_path, skipping_always_pays, capsys):
    batch = padded_batch((9, 3) * 4)
    data = [
        {name: batch[name][row] for name in ("input_ids", "attention_mask", "labels")} for row in range(8)
    ]
    trainer = trainer_of(dora_llama(lora_dropout=0.1), tmp_path, data=data, per_device_train_batch_size=8)
    found = measure(trainer, seconds=0)
    assert list(gains := found.gains()) == ["fusing", "skipping padding", "recomputing less"]
    assert math.prod(gains.values()) == pytest.approx(found.speedup(found.fused[-1])[0])
    assert all(
        part in str(found) for part in ("33% padding", "× from skipping padding", "Padding was skipped")
    )
    assert 0 < found.gradient_difference < 1e-5 and "Measuring" in capsys.readouterr().err
    assert runs_in(tmp_path)[0]["job"]["padding"] == pytest.approx(1 / 3)


def test_with_time_to_spare_it_takes_whole_steps_and_more_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr("perf.dora.measuring.measure.MAX_ROUNDS", 6)
    found = measure(trainer_of(dora_llama(), tmp_path), seconds=1e6)
    assert found.micro_batches == 3 and len(found.stock.samples_ms) == 6 and "scaled" not in str(found)


def test_a_step_of_many_micro_batches_is_counted_whole(tmp_path):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (100, 9))]
    found = measure(trainer_of(dora_llama(), tmp_path, data=data, gradient_accumulation_steps=40), seconds=0)
    assert found.step_seconds(found.stock) == pytest.approx(40 * found.stock.time_ms / 1000)


def test_stock_running_out_of_memory_is_a_result(tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError

    trainer = trainer_of(dora_llama(), tmp_path)
    monkeypatch.setattr("peft.tuners.lora.dora.DoraLinearLayer.forward", too_large)
    found = measure(trainer, seconds=0)
    assert found.stock.status == "oom" and found.loss_difference is None
    assert "Stock PEFT runs out of memory, and fused does not. Add callbacks=[FuseCallback(" in str(found)


@pytest.mark.parametrize(
    ("fused_ms", "verdict"),
    [
        (
            1000,
            '2.0 hours over this run\'s 3,600 steps. Add callbacks=[FuseCallback(dropout="adapter"',
        ),
        (2500, "is slower here, and would cost about 1.0 hours"),
        (2000, "within the noise"),
    ],
)
def test_a_loss_of_speed_is_said_as_plainly_as_a_gain(fused_ms, verdict):
    def timing(dropout, time_ms):
        return Timing(dropout, samples_ms=[time_ms + noise for noise in (-20, -10, 0, 10, 20)], peak_mib=1)

    assert verdict in str(Comparison("", timing(None, 2000), [timing("adapter", fused_ms)], 2, 4, 3600))


def test_an_error_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    trainer, state = trainer_of(model := dora_llama(lora_dropout=0.1), tmp_path), torch.get_rng_state()
    monkeypatch.setattr(stopwatch, "in_turn", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        measure(trainer)
    assert not any(isinstance(module, Fused) or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state) and all(w.grad is None for w in model.parameters())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        raise AssertionError


def test_what_is_unsafe_is_refused_by_name(tmp_path):
    sharded = trainer_of(dora_llama(), tmp_path)
    sharded.is_fsdp_enabled = True
    for trainer, cause in (
        (sharded, "sharded by FSDP"),
        (trainer_of(llama(), tmp_path), "no DoRA or LoRA layer"),
        (trainer_of(dora_llama(), tmp_path, data=Stream()), "each example only once"),
    ):
        with pytest.raises(ValueError, match=cause):
            measure(trainer)


def test_the_callback_adds_its_run_and_an_interrupt_keeps_what_it_had(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 2:
                time.sleep(1)  # until the record is due again
            if state.global_step == 3:
                raise KeyboardInterrupt

    model = dora_llama(lora_dropout=0.1)
    trainer_of(model, tmp_path, FuseCallback(dropout="adapter")).train()
    with pytest.raises(KeyboardInterrupt):
        trainer_of(model, tmp_path, FuseCallback(), Interrupt()).train()
    whole, cut = ((run["job"], *run["results"]) for run in runs_in(tmp_path))
    assert whole[0].items() >= {"batch": 2, "seq_len": 9, "grad_accum": 3, "is_dora": True}.items()
    assert whole[1]["steps"] == 4 and len(whole[1]["samples_ms"]) == 3 and whole[1]["tokens"] == 10 * 2 * 9
    assert whole[1]["dropout"] == "adapter" and whole[1]["ran"].startswith(ALL_RAN)
    assert cut[1]["steps"] == 3 and cut[1]["dropout"] == "peft"


@pytest.mark.parametrize("content", ["{", '{"dorabench_record": 2}', "[]"])
def test_a_record_that_is_not_understood_is_kept_and_training_goes_on(content, tmp_path):
    (path := tmp_path / "dorabench.json").write_text(content)
    with pytest.warns(UserWarning, match="left as it is"):
        trainer_of(dora_llama(), tmp_path, FuseCallback(), max_steps=2).train()
    assert path.read_text() == content
