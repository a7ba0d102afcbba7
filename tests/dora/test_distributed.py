"""Two gloo ranks on loopback give the gradients of one process that sees both batches."""

import os
from contextlib import nullcontext
from datetime import timedelta

import psutil
import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from perf import keeping
from perf.dora import fuse, reuse_norms, what_ran
from perf.dora.passes import recompute
from perf.dora.report import adapted_layers
from tests.dora.helpers import ALL_RAN, count_norms, dora_llama, padded_batch

RANKS = 2


def train(model, batches, window):
    """The gradients of the second of two steps, each of two micro-batches."""
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.5)
    for step in batches:
        optimizer.zero_grad()
        with window(model):
            for tokens in step:
                model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in trained]


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    for module in (*model.base_model.model.model.layers, model):
        # Asked for an average, torch 2.8's gloo returns the sum.
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    return model


def padded_ranks(rank):
    """Each rank skips and keeps as its own batch allows, unless its layers talk to the others."""

    def gradients(wrap, talks, **options):
        model = dora_llama().train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if talks:
            mlp = model.base_model.model.model.layers[0].mlp
            mlp.register_forward_pre_hook(lambda *_: distributed.all_reduce(torch.ones(1)))
        if options:
            fuse(model, **options)
        model = wrap(model)
        for lengths in [((9, 3), (6, 6)), ((4, 8), (7, 2)), ((5, 5), (3, 9))]:
            model(**padded_batch(lengths[rank])).loss.backward()
        trained = [p.grad for p in model.parameters() if p.requires_grad]
        return [getattr(each, "full_tensor", each.clone)() for each in trained], what_ran(model)

    keeping.MIN_SECONDS_SAVED = 0
    for wrap, talks in ((DistributedDataParallel, False), (sharded, False), (DistributedDataParallel, True)):
        ours, report = gradients(wrap, talks, skip_padding=True, recompute="auto")
        torch.testing.assert_close(ours, gradients(wrap, talks)[0])
        # transformers 4 has FSDP2's hooks, which gather the weights, inside its checkpoints.
        talks |= wrap is sharded and transformers.__version__ < "5"
        assert report.padding_skipped and (report.why_recomputed == recompute.COMMUNICATES) == talks
        assert (report.recomputed == 1) == talks


def rank_main(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), RANKS, rank)
    batches = torch.randint(64, (2, 2, RANKS, 7), generator=torch.Generator().manual_seed(0))
    expected, norms = train(dora_llama(), batches, nullcontext), count_norms(pytest.MonkeyPatch())

    for wrap in (DistributedDataParallel, sharded):
        for fused_first, checkpointing, window in [(True, False, nullcontext), (False, True, reuse_norms)]:
            model = dora_llama().train()
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            if fused_first:
                fuse(model)
            model = wrap(model)
            if not fused_first:
                report = fuse(model)
                assert (len(report.fused), len(report.blocks)) == (14, 4)
            norms.clear()
            torch.testing.assert_close(train(model, batches[:, :, rank : rank + 1], window), expected)
            assert {layer.last_backend for layer in adapted_layers(model).values()} == {"torch"}
            assert str(what_ran(model)) == ALL_RAN
            assert len(norms) == 14 * (2 if window is reuse_norms else 4)
    padded_ranks(rank)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_take_the_fast_path_and_give_the_single_process_gradients(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "rendezvous",), nprocs=RANKS)
