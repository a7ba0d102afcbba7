"""Model code that does more than its operations show gives stock PEFT's result."""

import copy
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import fx, nn
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint
from transformers import TrainerCallback, default_data_collator

from perf.dora import FuseCallback, fuse, measure, reuse_norms, unfuse
from tests.dora.helpers import dora_linear, dora_llama, gradients, layer_of, perturb
from tests.dora.test_trainer import trainer_of

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
        self.noted = []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.c(silu(self.a(x)) * self.b(x))


class WithoutGradient(Mlp):
    def forward(self, x):
        with torch.no_grad():
            gate = silu(self.a(x))
        return self.c(gate * self.b(x))


class WithoutAutocast(Mlp):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return super().forward(x)


class Storing(Mlp):
    def forward(self, x):
        self.noted.append(y := super().forward(x))
        return y


class Counting(Mlp):
    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("kind", [Mlp, WithoutGradient, WithoutAutocast, Storing, Counting])
def test_a_block_runs_whole_only_if_the_trace_accounts_for_its_forward(kind):
    def results(model):
        with torch.autocast("cpu", enabled=kind is WithoutAutocast):
            y = model(X)
        y.square().sum().backward()
        block = layer_of(model)
        return y, [each.grad for each in model.parameters()], block.noted, block.calls

    torch.manual_seed(0)
    model = perturb(get_peft_model(nn.Sequential(kind()), LoraConfig(r=4, target_modules=list("abc"))))
    stock = copy.deepcopy(model)
    assert bool(fuse(model).blocks) == (kind is Mlp)
    torch.testing.assert_close(results(model), results(stock))


def test_tracing_calls_no_real_layer():
    class Attention(Mlp):
        def forward(self, x, mask=None):
            return self.out[0](self.a(x) + self.b(x) + self.c(x))

    (block := Attention()).out = nn.ModuleList([nn.Linear(16, 16)])
    seen = []
    block.out[0].register_forward_pre_hook(lambda _, inputs: seen.append(type(inputs[0])))
    assert fuse(get_peft_model(nn.Sequential(block), LoraConfig(target_modules=list("abc")))).blocks
    assert not any(issubclass(each, fx.Proxy) for each in seen)


class Rounded(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.mul(8).round() / 8)


CHANGES = {
    "class": lambda layer: setattr(layer.base_layer, "__class__", Rounded),
    "weight_norm": lambda layer: nn.utils.parametrizations.weight_norm(layer.base_layer),
    "scale in place": lambda layer: layer.scaling["default"].fill_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_followed(change):
    model, stock, x = dora_linear(), dora_linear(), torch.randn(4, 72)
    fuse(model)
    with reuse_norms(model):
        for each in (model, stock):
            layer_of(each).scaling["default"] = torch.tensor(2.0)
            each(x)
            CHANGES[change](layer_of(each))
        torch.testing.assert_close(model(x), stock(x))


def test_rows_that_are_written_after_an_interrupt_are_seen(tmp_path):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    model, tokens = dora_llama(["lm_head", "q_proj"]), torch.randint(64, (1, 5))
    trainer = trainer_of(model, tmp_path, FuseCallback(), Interrupt())
    with pytest.raises(KeyboardInterrupt) as _interrupt:  # a notebook keeps its traceback too
        trainer.train()
    for name, weight in model.named_parameters():
        if "base_layer" in name:
            weight.data[-4:] *= 3
    actual = model(tokens).logits
    unfuse(model)
    torch.testing.assert_close(actual, model(tokens).logits)


def test_evaluation_keeps_its_autocast_after_measure(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which transformers 4 sets, and would leave set

    def loss(measures):
        trainer = trainer_of(dora_llama(task_type="CAUSAL_LM"), tmp_path, bf16=True)
        if measures:
            measure(trainer, seconds=0)
        return trainer.evaluate(trainer.train_dataset)["eval_loss"]

    assert loss(measures=True) == loss(measures=False)


class Collator:
    seen = []  # noqa: RUF012

    def __init__(self, held):
        self.held = held

    def __call__(self, rows):
        self.seen.append(self.held)
        return default_data_collator(rows)


def test_measure_copies_no_model_with_a_collator_and_names_what_it_cannot_measure(tmp_path):
    trainer = trainer_of(model := dora_llama(), tmp_path, gradient_checkpointing=False)
    trainer.data_collator = Collator(model)
    measure(trainer, seconds=0)
    assert Collator.seen and all(each is model for each in Collator.seen)
    trainer.data_collator = Collator(threading.Lock())
    with pytest.raises(ValueError, match="collator cannot be copied"):
        measure(trainer)
    with pytest.raises(ValueError, match="no layer can be fused"):
        measure(trainer_of(dora_llama(use_dora=False, lora_bias=True), tmp_path))


class AddsInPlace(Mlp):
    def forward(self, x):
        h = self.a(x).clone()
        h += self.b(h)
        return self.c(h)


class ChangesItsInputLast(Mlp):
    def forward(self, x):
        h = self.a(x).clone()
        return h.add_(self.b(h))


def with_dropout(kind):
    torch.manual_seed(0)
    config = LoraConfig(r=4, use_dora=True, lora_dropout=0.2, target_modules=list("abc"))
    return perturb(get_peft_model(nn.Sequential(kind()), config)).train()


def checkpointed_gradients(model, **options):
    model.zero_grad()
    torch.manual_seed(1)
    checkpoint(model, X, use_reentrant=False, **options).square().sum().backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def test_a_change_to_a_layers_input_is_refused_under_any_hook():
    fuse(model := with_dropout(AddsInPlace))
    with pytest.raises(RuntimeError, match=r"Write `h = h \+ layer"):
        checkpointed_gradients(model)
    with pytest.raises(RuntimeError, match=r"Write `h = h \+ layer"), torch.autograd.graph.save_on_cpu():
        model(X).sum().backward()


def test_a_change_that_the_recomputation_never_reaches_does_no_harm():
    expected = checkpointed_gradients(model := with_dropout(ChangesItsInputLast))
    fuse(model)
    torch.testing.assert_close(checkpointed_gradients(model), expected)


@pytest.mark.parametrize("free", [0, 2**50])
def test_checkpoints_that_draw_other_masks_warn_and_give_pefts_gradients_whatever_is_spare(free, monkeypatch):
    monkeypatch.setattr("perf.dora.ops.spare.capacity", lambda _: free)
    expected = checkpointed_gradients(model := with_dropout(Mlp), preserve_rng_state=False)
    fuse(model)
    for _ in range(3):
        with pytest.warns(UserWarning, match="do not restore the random state"):
            torch.testing.assert_close(checkpointed_gradients(model, preserve_rng_state=False), expected)


def test_no_layer_goes_without_a_checkpoint_that_draws_other_masks():
    model, tokens = dora_llama(lora_dropout=0.2).train(), torch.randint(64, (2, 9))
    model.gradient_checkpointing_enable({"use_reentrant": True, "preserve_rng_state": False})
    model.enable_input_require_grads()
    expected = gradients(model, tokens)
    fuse(model, recompute="auto")
    for _ in range(3):
        torch.testing.assert_close(gradients(model, tokens), expected)
