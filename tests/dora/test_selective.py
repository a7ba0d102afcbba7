"""Selective checkpointing, whose policy saves the results of some operations."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from perf.dora import fuse, reuse_norms, what_ran
from tests.dora.helpers import BF16, dora_llama, gradients

aten = torch.ops.aten
TOKENS = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))
POLICIES = {
    "products": [aten.mm.default, aten.addmm.default],
    "by name": lambda _, operator, *__, **___: "mm" in operator.__name__,
}


def checkpointed(model, policy):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return model.train()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=str)
@pytest.mark.parametrize("use_dora", [True, False])
def test_the_gradients_are_stock_pefts(policy, targets, use_dora):
    model = checkpointed(dora_llama(targets, lora_dropout=0.1, use_dora=use_dora), POLICIES[policy])
    expected = gradients(model, TOKENS)
    fuse(model)
    with reuse_norms(model):
        for _ in range(3):
            torch.testing.assert_close(gradients(model, TOKENS), expected)
    assert not what_ran(model).skipped


def test_a_reused_norm_and_kept_casts_are_hidden_from_the_policy():
    model = checkpointed(dora_llama(), POLICIES["products"])
    fuse(model)
    with reuse_norms(model), torch.autocast("cpu", BF16, cache_enabled=False):
        first, *later = [gradients(model, TOKENS) for _ in range(3)]
    torch.testing.assert_close(later, [first, first], rtol=0, atol=0)


def test_saved_products_are_not_computed_again():
    def flops(model):
        model.enable_input_require_grads()  # as checkpointing does
        fuse(model)
        in_place = {aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
        with reuse_norms(model), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            gradients(model, TOKENS)
        return sum(counter.get_flop_counts()["Global"][operator] for operator in (aten.mm, aten.addmm_))

    assert flops(checkpointed(dora_llama(), POLICIES["products"])) == flops(dora_llama())
