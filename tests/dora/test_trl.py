"""FuseCallback in TRL's own trainers, which build the PEFT model themselves."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from perf.dora import FuseCallback, measure, what_ran
from perf.dora.passes.padding import Padding
from tests.dora.helpers import count_norms, counted, llama, perturb

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

pytestmark = pytest.mark.usefixtures("skipping_always_pays")
STEPS, LAYERS = 3, 14
WORDS = ["<pad>", "<unk>", "<end>", *(f"w{number}" for number in range(61))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "eos_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    return PreTrainedTokenizerFast(tokenizer_object=words, **names)


def texts(start):
    return [
        "".join(f" w{(start + 7 * row + word**2) % 61}" for word in range(5 + 5 * row % 9))
        for row in range(12)
    ]


def sft(arguments, examples=None, **more):
    return trl.SFTTrainer(
        args=trl.SFTConfig(**arguments),
        train_dataset=Dataset.from_dict({"text": examples or texts(0)}),
        **more,
    )


def dpo(arguments, **more):
    pairs = Dataset.from_dict({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)})
    return trl.DPOTrainer(args=trl.DPOConfig(**arguments), train_dataset=pairs, **more)


def grpo(arguments, **more):
    def ones(completions, **_):
        return [text.count("1") + len(text) / 10 for text in completions]

    config = trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=4, beta=0.1)
    prompts = Dataset.from_dict({"prompt": texts(0)})
    return trl.GRPOTrainer(args=config, train_dataset=prompts, reward_funcs=ones, **more)


def trained(make_trainer, folder, *callbacks):
    """The model, and how far training moved each adapter weight."""
    arguments = {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",  # Adam would turn a gradient's rounding noise into a whole step
        "learning_rate": 0.5,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
    }
    llama().save_pretrained(folder)
    config = LoraConfig(
        r=4, lora_dropout=0.05, use_dora=True, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = make_trainer(
        arguments,
        model=str(folder),
        peft_config=config,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    )
    weights = [p for p in perturb(trainer.model).parameters() if p.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    trainer.train()
    return trainer.model, torch.nn.utils.parameters_to_vector(weights).detach() - before


@pytest.mark.parametrize("make_trainer", [sft, dpo])
def test_under_trls_defaults_a_llama_runs_flat(make_trainer, tmp_path, monkeypatch):
    calls = counted(monkeypatch, Padding, "flat")
    trained(make_trainer, tmp_path, FuseCallback())
    assert calls or not hasattr(llama().config, "rope_parameters")  # transformers 4 slices the mask


@pytest.mark.parametrize("make_trainer", [sft, dpo, grpo])
def test_trl_trains_fused_as_it_does_on_stock_peft(make_trainer, tmp_path, monkeypatch):
    (_, expected), norms = trained(make_trainer, tmp_path), count_norms(monkeypatch)
    model, moved = trained(make_trainer, tmp_path, FuseCallback(recompute="auto"))
    assert expected.norm() > 0.01 and (moved - expected).norm() < 1e-3 * expected.norm()
    assert len(what_ran(model).blocks) == 4 and (make_trainer is grpo or what_ran(model).padding_skipped)
    assert what_ran(model).recomputed < 0.5
    assert len(what_ran(model).fused) == LAYERS and len(norms) == STEPS * LAYERS


def test_adapter_dropout_trains_in_the_same_direction(tmp_path):
    _, expected = trained(sft, tmp_path)
    _, moved = trained(sft, tmp_path, callback := FuseCallback(dropout="adapter"))
    assert callback.report.dropout == "adapter" and len(callback.report.fused) == LAYERS
    assert 0.9 < torch.cosine_similarity(moved, expected, 0) < 0.9999


@pytest.mark.skipif(trl.__version__.startswith("0."), reason="it has no reference adapter")
@pytest.mark.parametrize("make_trainer", [dpo, grpo])
def test_a_reference_adapter_evicts_no_norm(make_trainer, tmp_path, monkeypatch):
    """TRL adds one to a model that comes with its adapter."""

    def with_adapter(arguments, model, peft_config, **more):
        return make_trainer(arguments, model=get_peft_model(llama(), peft_config), **more)

    norms = count_norms(monkeypatch)
    model, _ = trained(with_adapter, tmp_path, FuseCallback())
    assert "ref" in model.peft_config and len(norms) <= 2 * STEPS * LAYERS


@pytest.mark.parametrize("make_trainer", [sft, dpo])
def test_measure_leaves_trls_training_and_its_metrics_the_same(make_trainer, tmp_path):
    trainers = []

    def watched(arguments, measures, **more):
        trainers.append(trainer := make_trainer(arguments | {"logging_steps": 1}, **more))
        assert not measures or measure(trainer, seconds=0).gradient_difference < 1e-4
        return trainer

    plain, measured = (trained(partial(watched, measures=each), tmp_path)[1] for each in (False, True))
    assert torch.equal(plain, measured)
    assert trainers[0].state.log_history[:STEPS] == trainers[1].state.log_history[:STEPS]


def test_measure_refuses_a_trainer_that_generates(tmp_path):
    with pytest.raises(ValueError, match="generates its own batches"):
        trained(lambda *arguments, **more: measure(grpo(*arguments, **more)), tmp_path)
