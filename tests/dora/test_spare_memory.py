"""A checkpointed MLP's last product, and the casts: kept where memory is spare, with the same results."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from perf.dora import fuse, reuse_norms
from perf.dora.ops import spare
from perf.stopwatch import peak_mib
from tests.dora.blocks import HIDDEN, WIDTH, adapted_block, results
from tests.dora.helpers import BF16, dora_llama

PLENTY = 2**40


class BaseProducts(TorchDispatchMode):
    """Counts those with a weight of the MLP."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "mm" in operator.name() and set(args[-1].shape) == {HIDDEN, WIDTH}
        return operator(*args, **kwargs or {})


@pytest.fixture
def free(monkeypatch):
    def set_to(count):
        monkeypatch.setattr(spare, "capacity", lambda _: count)
        monkeypatch.setattr(spare, "usage", lambda _: spare.Usage(0, 0))

    return set_to


def micro_batch(model, tokens=9):
    x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(0))
    with BaseProducts() as products:
        return results(model, x, BF16, reentrant=False), products.count


def fused_mlp(formula="adapter", **options):
    fuse(model := adapted_block(base=BF16, lora_dropout=0.1, **options), backend="torch", dropout=formula)
    return model


def test_plain_lora_never_repeats_the_last_product(free):
    free(0)
    assert (micro_batch(adapted_block(use_dora=False))[1], micro_batch(fused_mlp(use_dora=False))[1]) == (
        9,
        8,
    )


@pytest.mark.parametrize(("formula", "counts"), [("adapter", [9, 8, 8, 8]), ("peft", [17, 16, 16, 16])])
def test_dora_keeps_it_once_a_pass_has_left_room(formula, counts, free):
    free(PLENTY)
    with reuse_norms(model := fused_mlp(formula)):
        runs = [micro_batch(model, tokens) for tokens in (9, 9, 5, 11)]
    assert [count for _, count in runs] == counts
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)


def test_each_pass_decides_by_the_room_that_there_is(free):
    model, counts = fused_mlp(), []
    for count in (PLENTY, PLENTY, 0, PLENTY):
        free(count)
        counts.append(micro_batch(model)[1])
    assert counts == [9, 8, 9, 8]


def test_a_recomputation_that_goes_on_repeats_nothing_twice_and_keeps_nothing(free):
    free(PLENTY)
    model = fused_mlp()
    model.base_model.model.append(nn.Tanh())
    assert [micro_batch(model)[1] for _ in range(2)] == [9, 9]


@pytest.mark.parametrize("use_dora", [True, False])
def test_without_room_no_more_is_held_at_the_loss_than_under_stock_peft(use_dora, free):
    def held(model):
        """What the second micro-batch has allocated and not freed when its forward pass ends."""

        def forward():
            with torch.autocast("cpu", BF16):
                losses.append(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
            torch.empty(2**22, dtype=torch.uint8)  # sets the peak, as the loss's gradient would

        def two():
            forward()
            losses.pop().backward()
            forward()

        losses, tokens = [], torch.randint(64, (4, 64))
        model.zero_grad()
        return peak_mib(two, torch.device("cpu"), []) * 2**20

    model = dora_llama(use_dora=use_dora, lora_dropout=0.1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, norms_and_gains = held(model), 2 * 4 * 2 * (5 * 32 + 2 * 48)
    for count in (0, PLENTY):
        free(count)
        fuse(model := dora_llama(use_dora=use_dora, lora_dropout=0.1).train(), backend="torch")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with reuse_norms(model):
            assert (held(model) <= stock + 2 * norms_and_gains * use_dora) == (count == 0)


def test_this_machine_tells_its_room_and_another_kind_of_device_has_none():
    cpu = torch.device("cpu")
    assert 0 < spare.usage(cpu).peak < spare.capacity(cpu) <= 0.9 * spare.host_bytes()
    assert spare.usage(torch.device("meta")).peak == torch.inf


@pytest.mark.gpu
def test_a_gpus_peak_counts_after_it_has_been_freed():
    device = torch.device("cuda", 0)
    torch.empty(2**30, dtype=torch.uint8, device=device)
    used, peak = spare.usage(device)
    assert used + 2**30 <= peak and used < spare.capacity(device)
