"""One DoRA model with its inputs. Every implementation runs on these same tensors."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from perf.bench import batches, four_bit, liger, losses
from perf.bench.batches import Batch, Example
from perf.bench.models import DTYPES, Blueprint, adaptable
from perf.dora.measuring.rehearsal import Modules
from perf.dora.report import adapted_layers
from perf.errors import InputError
from perf.workload.lengths import FULL_LENGTH
from perf.workload.models import linear_features
from perf.workload.settings import ADAMW_8BIT, MUON, NF4, Workload
from perf.workload.shape import target_names

ADAPTER = "default"
HEAD = "base_model.model.head"
SCALING = 2
# ‖sBA‖ over ‖W‖, and the spread of the magnitudes. A fresh adapter would hide nearly any fault.
ADAPTER_STRENGTH = 0.3
MAGNITUDE_SPREAD = 0.1
# What a gradient scaler would do: unscaled, fp16 gradients underflow.
FP16_LOSS_SCALE = 256.0

Forward = Callable[..., Tensor]


class Subject:
    def __init__(self, blueprint: Blueprint, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.training = workload.phase != "inference"
        torch.manual_seed(0)
        base = blueprint.build(workload, device)
        self._patches = liger.apply_to(base.body) if workload.liger else nullcontext
        self._loss = liger.loss if workload.liger else losses.BY_NAME[workload.loss]
        self.model = _add_dora(base, workload).train(self.training)
        self.layers = list(adapted_layers(self.model).values())
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.draw_batch()
        self.optimizers = _idle_optimizers(list(self.trained.values()), workload.optimizer)
        self.fused: dict[tuple[str, str], Modules] = {}  # by implementation and back end
        self.ways: dict[str, Any] = {}  # by implementation, what tuning it has found fastest

    def draw_batch(self, seed: int | None = None, positions: int | None = None) -> None:
        """With `positions`, examples that differ in length are shortened alike, to pad to no more."""
        if seed is not None:
            torch.manual_seed(seed)
        self.examples = _random_examples(self.model, self.workload, self.device, positions)
        # A micro-batch is a list of parts. A tuned contender may split it.
        self.batches = list(map(batches.padded, self.examples)) or [
            [Batch(*_random_batch(self.model, self.workload, self.device))]
        ]

    @property
    def inputs(self) -> Tensor:
        return self.batches[0][0].inputs

    def row_counts(self) -> set[int]:
        """The numbers of tokens that a layer may be given."""
        inputs = [part.inputs for parts in self.batches for part in parts]
        real = {sum(len(each.tokens) for each in examples) for examples in self.examples}
        return real | {each.shape[0] * each.shape[1] for each in inputs}

    def autocast(self) -> torch.autocast:
        half = self.workload.precision != "fp32" and self.workload.autocast
        return torch.autocast(
            self.device.type, DTYPES[self.workload.precision] if half else None, enabled=half
        )

    def micro_batch(self, forward: Forward, index: int = 0) -> tuple[Tensor, Tensor | None]:
        """Forward and, when training, backward. Returns the output and a single layer's input gradient."""
        with self._patches():
            return [self._part(forward, part) for part in self.batches[index % len(self.batches)]][-1]

    def _part(self, forward: Forward, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if not self.training:
            with torch.no_grad():
                return forward(batch.inputs), None
        if batch.inputs.is_floating_point():
            x = batch.inputs.detach().requires_grad_()
            y = forward(x)
            y.backward(batch.targets)
            return y.detach(), x.grad
        output = forward(batch.inputs, **batch.arguments)
        loss = self._loss(output, self.model.get_submodule(HEAD), batch.targets.flatten())
        scale = batch.share * (FP16_LOSS_SCALE if self.workload.precision == "fp16" else 1)
        (loss if scale == 1 else loss * scale).backward()
        return output.detach(), None

    def magnitudes(self) -> list[Any]:
        """The modules in which PEFT computes its norm."""
        return [layer.lora_magnitude_vector[ADAPTER] for layer in self.layers]

    def clear_gradients(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None

    def resident_tensors(self) -> Iterator[Tensor]:
        yield from (*self.model.parameters(), *self.model.buffers(), *self.batches[0][0][:2])
        for module in filter(four_bit.is_quantized, self.model.modules()):
            yield module.get_parameter("weight").quant_state.absmax  # type: ignore[attr-defined]
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                yield from filter(torch.is_tensor, state.values())


def _add_dora(base: nn.Module, workload: Workload) -> nn.Module:
    wanted = target_names(workload.target_modules)
    targets = {n: m for n, m in adaptable(base).items() if not wanted or n.rpartition(".")[2] in wanted}
    if not targets:
        raise InputError("it has no such linear layer to adapt.")
    vars(base)["is_loaded_in_4bit"] = workload.quantization == NF4  # how PEFT picks its layer class
    config = LoraConfig(
        r=workload.rank,
        lora_alpha=SCALING * workload.rank,
        lora_dropout=workload.dropout,
        use_dora=True,
        target_modules=list(targets),
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
    )
    model = get_peft_model(base, config)
    for layer in adapted_layers(model).values():
        b, magnitude = (
            layer.get_parameter(f"{part}.{ADAPTER}.weight") for part in ("lora_B", "lora_magnitude_vector")
        )
        # PEFT draws A so that its rows have a squared norm of 1/3.
        spread = ADAPTER_STRENGTH * magnitude.data.mean() / (SCALING * (workload.rank / 3) ** 0.5)
        b.data.normal_().mul_(spread)
        magnitude.data *= torch.empty_like(magnitude).uniform_(1 - MAGNITUDE_SPREAD, 1 + MAGNITUDE_SPREAD)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(DTYPES[workload.adapter_precision])
    return model


def _random_examples(
    model: nn.Module, workload: Workload, device: torch.device, positions: int | None
) -> list[list[Example]]:
    """For each micro-batch. There are none where every sequence has the full length."""
    if workload.lengths == FULL_LENGTH:
        return []
    vocab, found = model.get_submodule(HEAD).get_parameter("weight").shape[0], []
    for lengths in workload.examples.micro_batches:
        scale = min(1, (positions or math.inf) / (len(lengths) * max(lengths)))
        tokens = [torch.randint(vocab, (math.ceil(scale * length),), device=device) for length in lengths]
        found.append([Example(each, each[: workload.loss_tokens].roll(1)) for each in tokens])
    return found


def _random_batch(model: nn.Module, workload: Workload, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens and labels, or for a single layer its input and its output's gradient."""
    size = (workload.batch, workload.seq_len)
    if features := linear_features(workload.model):
        dtype = DTYPES[workload.precision]
        dy_size = (0,) if workload.phase == "inference" else (*size, features[1])
        return torch.randn(*size, features[0], device=device, dtype=dtype), torch.randn(
            dy_size, device=device, dtype=dtype
        )
    vocab = model.get_submodule(HEAD).get_parameter("weight").shape[0]
    labels = torch.randint(vocab, (workload.batch, workload.loss_tokens or workload.seq_len), device=device)
    return torch.randint(vocab, size, device=device), labels


def _idle_optimizers(parameters: list[nn.Parameter], kind: str | None) -> list[torch.optim.Optimizer]:
    """At a learning rate of zero a step does all of its work, and every round sees the same weights."""
    if kind is None:
        return []
    optimizers: list[torch.optim.Optimizer] = []
    for_adamw = parameters
    if kind == MUON:
        optimizers.append(torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=0.0))
        for_adamw = [p for p in parameters if p.ndim != 2]
    if kind == ADAMW_8BIT:
        from bitsandbytes.optim import AdamW8bit

        optimizers.append(AdamW8bit(for_adamw, lr=0.0))
    else:
        optimizers.append(torch.optim.AdamW(for_adamw, lr=0.0, fused=True))

    # A first step allocates the state, which is then part of every implementation's peak.
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return optimizers


def dense_weight(layer: Any) -> Tensor:
    """A DoRA layer's frozen weight as [out, in], dequantized if need be."""
    weight = dequantize_module_weight(layer.base_layer)
    return weight.T if layer.fan_in_fan_out else weight


@contextmanager
def overridden(modules: Iterable[nn.Module], method: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """Gives each module `make(module)` in place of a method. Only these instances change, not their class."""
    earlier = {module: vars(module).get(method) for module in modules}
    try:
        for module in earlier:
            vars(module)[method] = make(module)
        yield
    finally:
        for module, own in earlier.items():
            vars(module).pop(method, None)
            if own:
                vars(module)[method] = own
