"""A trainer, set up exactly as for training, whose steps leave no trace."""

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from transformers import TrainerCallback
from transformers.trainer_utils import TrainerMemoryTracker

from perf.dora.report import adapted_layers

# Running statistics are small. Some quantised weights are buffers too, and never change.
MAX_BUFFER_ELEMENTS = 1 << 20
# Training finds its scale for fp16 over its first steps. This one neither overflows nor loses much.
LOSS_SCALE = 2.0**8


def refuse_what_is_unsafe(trainer: Any) -> None:
    args, model, data = trainer.args, trainer.model, trainer.train_dataset
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    obstacles = {
        "the model has no DoRA or LoRA layer that is trained": not (adapted_layers(model) and trained),
        "training is sharded by FSDP": trainer.is_fsdp_enabled,
        "training runs under DeepSpeed": trainer.is_deepspeed_enabled,
        "training runs on several devices. Measure on one, as with CUDA_VISIBLE_DEVICES=0": (
            args.world_size > 1 or args.n_gpu > 1 or len({weight.device for weight in trained}) > 1
        ),
        f"it cannot time a device of type {args.device.type}": args.device.type not in ("cpu", "cuda"),
        "the trainer generates its own batches, as GRPO's does": any(
            hasattr(trainer, name) for name in ("num_generations", "generation_config")
        ),
        "torch_compile would compile the model anew for each contender": args.torch_compile,
        "model_init builds another model when training begins": trainer.model_init,
        "the optimizer changes weights during the backward pass": (
            "lomo" in str(args.optim).lower() or any(w._post_accumulate_grad_hooks for w in trained)
        ),
        # Those of the datasets library start afresh each time.
        "an IterableDataset may give each example only once": (
            isinstance(data, torch.utils.data.IterableDataset)
            and not type(data).__module__.startswith("datasets.")
        ),
    }
    if found := [reason for reason, holds in obstacles.items() if holds]:
        raise ValueError(f"measure cannot run, because {found[0]}.")


class Modules:
    """The classes, attributes and hooks of a model's modules, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = [(module, type(module)) for module in model.modules()]
        attributes = [vars(module) for module, _ in self._classes]
        tables = [value for own in attributes for value in own.values() if type(value) in (dict, OrderedDict)]
        self._contents = [(table, dict(table)) for table in (*attributes, *tables)]

    def restore(self) -> None:
        for module, kind in self._classes:
            object.__setattr__(module, "__class__", kind)
        for table, content in self._contents:
            table.clear()
            table.update(content)


class _Ready(BaseException):
    """Leaves `train` before its first step. No handler of errors is to catch it."""


class _StopWhenReady(TrainerCallback):
    def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
        raise _Ready(kwargs["train_dataloader"])


@contextmanager
def rehearsal(trainer: Any) -> Iterator[tuple[Any, Any]]:
    """A twin of the trainer, and its data loader.

    The twin's own `train` sets up precision, checkpointing and Liger, so nothing of that is imitated.
    """
    model, accelerator = trainer.model, trainer.accelerator
    with ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)
        stack.callback(Modules(model).restore)
        stack.enter_context(_random_state_kept(trainer.args.device))
        stack.enter_context(_gradients_and_buffers_kept(model))
        # accelerate would take the model for prepared, and `evaluate` would then run without autocast.
        for name in ("_models", "_optimizers", "_schedulers", "_dataloaders"):
            stack.enter_context(patch.object(accelerator, name, list(getattr(accelerator, name))))
        if accelerator.scaler:
            scaler = torch.amp.GradScaler(trainer.args.device.type, LOSS_SCALE)
            stack.enter_context(patch.object(accelerator, "scaler", scaler))
        twin = _twin_of(trainer)
        try:
            twin.train()
        except _Ready as ready:
            loader = ready.args[0]
        else:
            raise ValueError("measure cannot run, because this trainer's train() calls no callback.")
        yield twin, loader


def _twin_of(trainer: Any) -> Any:
    twin = copy.copy(trainer)
    vars(twin).update(_containers_copied(vars(trainer)))  # such as TRL's lists of metrics
    twin.args, twin.control = copy.copy(trainer.args), copy.copy(trainer.control)
    twin.args.auto_find_batch_size = False
    twin.data_collator = _own_collator(trainer)
    twin.callback_handler = copy.copy(trainer.callback_handler)
    twin.callback_handler.callbacks = [_StopWhenReady()]  # so no logger starts a run
    twin._memory_tracker = TrainerMemoryTracker(skip_memory_metrics=True)
    # It never steps. The real one would be created, or wrapped, before its time.
    twin.optimizer = torch.optim.SGD([w for w in trainer.model.parameters() if w.requires_grad], lr=0.0)
    twin.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(twin.optimizer)
    twin._created_lr_scheduler = False
    return twin


def _own_collator(trainer: Any) -> Any:
    """One that masks tokens has a random state. One for encoders and decoders holds the model."""
    shared = {id(each): each for each in (trainer, *trainer.model.modules())}
    try:
        return copy.deepcopy(trainer.data_collator, shared)
    except Exception as error:
        raise ValueError(
            f"measure cannot run, because the data collator cannot be copied: {error}"
        ) from error


def _containers_copied(value: Any) -> Any:
    if isinstance(value, dict):
        own = copy.copy(value)
        own.update({key: _containers_copied(each) for key, each in value.items()})
        return own
    return copy.copy(value) if isinstance(value, list | deque | set) else value


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def _gradients_and_buffers_kept(model: nn.Module) -> Iterator[None]:
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    buffers = [(each, each.clone()) for each in model.buffers() if each.numel() <= MAX_BUFFER_ELEMENTS]
    model.zero_grad()
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
        for buffer, values in buffers:
            buffer.data.copy_(values)
