"""Peak memory on the fullest GPU, counted tensor by tensor from shapes. No constant here is fitted."""

import math
from collections import Counter
from dataclasses import dataclass, field

from perf.estimate.layout import Layout
from perf.spec.implementations import FULL_TRAINING, IMPLEMENTATIONS
from perf.spec.shape import Block, Linear, Shape
from perf.spec.workload import NF4, Workload

PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "logits", "temporaries")
# Above this share of a device's memory, what is not counted here may decide whether a workload fits.
TIGHT_SHARE = 0.9
FP32 = 4
NF4_BYTES = 1 / 2 + FP32 / 64  # with a scale for every 64 weights


@dataclass(frozen=True)
class Scenario:
    shape: Shape
    workload: Workload
    implementation: str
    layout: Layout = field(default_factory=Layout)


def peak_parts(scenario: Scenario) -> dict[str, float]:
    """MiB at the fuller of two moments: the loss, and the widest layer."""
    tally = _Tally(scenario)
    moments = [tally.at_loss(), tally.at_widest_layer()] if scenario.shape.blocks else [{}]
    parts = Counter(tally.resident())
    parts.update(max(moments, key=lambda moment: sum(moment.values())))
    return {part: parts[part] / 2**20 for part in PARTS}


def peak_mib(scenario: Scenario) -> float:
    return sum(peak_parts(scenario).values())


class _Tally:
    """In bytes, on one GPU."""

    def __init__(self, scenario: Scenario) -> None:
        self.shape, self.work, self.layout = shape, work, layout = (
            scenario.shape,
            scenario.workload,
            scenario.layout,
        )
        self.method = IMPLEMENTATIONS[scenario.implementation]
        self.full, self.training = self.method.name == FULL_TRAINING, work.phase != "inference"
        # fp8 changes the products; weights and activations are still kept in 16 bits.
        self.size, self.adapter_size = (
            FP32 if p == "fp32" else 2 for p in (work.precision, work.adapter_precision)
        )
        self.casts = self.adapter_size != self.size and not self.full
        self.copies_input = self.casts and not self.method.own_backend  # PEFT's forward casts it

        self.blocks = Counter(shape.blocks[: work.layers])
        layers = self.blocks.total() or layout.pp
        self.stage_share = math.ceil(layers / layout.pp) / layers
        self.tokens = work.batch * work.seq_len / (layout.tp * layout.cp)
        self.logits = shape.vocab * self.tokens * min(1, (work.loss_tokens or work.seq_len) / work.seq_len)

    def resident(self) -> dict[str, float]:
        layout, stepping = self.layout, self.work.phase == "step"
        parts = {"weights": self.size * self._base_params(zero=3), "temporaries": 0.0}
        if self.work.quantization == NF4:
            parts["weights"] -= (self.size - NF4_BYTES) * self._quantized_params()
        if self.full:
            parts["gradients"] = self.training * self.size * self._base_params(zero=2)
            states = 2 + (self.size < FP32)  # Adam's two moments, and an fp32 master copy
            parts["optimizer"] = stepping * states * FP32 * self._base_params(zero=1)
        else:
            count = (
                self.stage_share
                * sum(n * self._adapter_params(b) for b, n in self.blocks.items())
                / layout.tp
            )
            held = {
                z: self.adapter_size * count / (layout.replicas if layout.zero >= z else 1) for z in (1, 2, 3)
            }
            states = 1 if self.work.optimizer == "muon+adamw" else 2
            parts |= {"adapters": held[3], "gradients": self.training * held[2]}
            parts["optimizer"] = stepping * states * held[1]
            # Autocast, or reuse_norms, keeps a half-precision copy of every adapter.
            casts_each_time = self.method.own_backend and self.method.fused and not self.method.reuses_norms
            if self.casts and (not casts_each_time or (self.training and not self.work.checkpointing)):
                parts["temporaries"] += self.size * count
        if self.method.reuses_norms and self.method.norm == "identity":  # PEFT keeps B·A of every layer
            cached = sum(
                n * m.inputs * m.outputs
                for b, n in self.blocks.items()
                for m in b.adapted(self.work.target_modules)
            )
            parts["temporaries"] += self.size * self.stage_share * cached / layout.tp
        if "ZeRO-3" in layout.kinds() and self.blocks:  # one block gathered, and the next on its way
            widest = max(
                dense / layout.tp + routed / layout.expert_ways for dense, routed in map(_params, self.blocks)
            )
            parts["temporaries"] += 2 * self.size * widest
        return parts

    def at_loss(self) -> dict[str, float]:
        # The log-softmax and two gradients are fp32.
        logits = self.logits * (self.size + 3 * FP32 * self.training)
        return {"activations": self._kept_activations(), "logits": logits}

    def at_widest_layer(self) -> dict[str, float]:
        # A pipeline's first stage waits for the gradients of several micro-batches.
        in_flight = min(self.layout.pp, self.work.grad_accum) if self.training else 1
        activations = in_flight * self._kept_activations()
        if not self.training:
            activations += self.tokens * self.size * max(3 * block.ffn_width for block in self.blocks)
        elif self.work.checkpointing:
            activations += max(map(self._saved, self.blocks))
        adapted = [matrix for block in self.blocks for matrix in block.adapted(self.work.target_modules)]
        temporaries = max(map(self._temporaries, adapted), default=0)
        if self.work.quantization == NF4:  # one weight at a time is dequantized
            temporaries += self.size * max(m.inputs * m.outputs for b in self.blocks for m in b.adapted())
        logits = self.logits * self.size * (self.training and self.work.checkpointing and self.layout.pp == 1)
        return {"activations": activations, "logits": logits, "temporaries": temporaries}

    def _base_params(self, zero: int) -> float:
        shape, layout = self.shape, self.layout
        dense, routed = shape.stated_params, 0.0
        for block, count in self.blocks.items():
            dense, routed = dense + count * _params(block)[0], routed + count * _params(block)[1]
        tables = shape.hidden * shape.vocab * (1 if shape.tied or layout.pp > 1 else 2)
        if layout.zero >= zero:
            return (self.stage_share * (dense + routed) + tables) * layout.pp / layout.num_gpus
        return (
            self.stage_share * dense + tables
        ) / layout.tp + self.stage_share * routed / layout.expert_ways

    def _quantized_params(self) -> float:
        """The blocks' linear layers. bitsandbytes leaves the tables and stacked experts as they are."""
        layout = self.layout
        dense = self.shape.stated_params + sum(n * _params(block)[0] for block, n in self.blocks.items())
        return self.stage_share * dense / (layout.tp * (layout.replicas if layout.zero == 3 else 1))

    def _adapter_params(self, block: Block) -> int:
        return sum(
            self.work.rank * (m.inputs + m.outputs) + m.outputs
            for m in block.adapted(self.work.target_modules)
        )

    def _kept_activations(self) -> float:
        """What one micro-batch holds between its forward and backward pass; in inference, the KV cache."""
        hidden, per_token = self.shape.hidden, self.tokens * self.size
        if not hidden:  # a single layer's input and output gradient
            ((block, _),) = self.blocks.items()
            (matrix,) = block.linears
            ends = per_token * (matrix.inputs + self.training * matrix.outputs)
            return ends + (self._saved(block) if self.training and not self.work.checkpointing else 0)

        def kept(block: Block) -> float:
            if not self.training:
                return per_token * block.kv_width
            return per_token * hidden if self.work.checkpointing else self._saved(block)

        return (
            self.stage_share * sum(n * kept(block) for block, n in self.blocks.items()) + per_token * hidden
        )

    def _saved(self, block: Block) -> float:
        """For one block's backward pass. Attention is flash attention, which keeps no square."""
        hidden, size, per_token = self.shape.hidden, self.size, 0.0
        if hidden:
            # Two norms keep fp32 inputs. Rotary positions, attention and the activation keep what feeds them.
            fed = sum(m.outputs * m.used for m in block.linears) - 2 * hidden
            per_token = 2 * FP32 * hidden + size * (
                fed + block.attention_width + self.shape.gated * block.ffn_width
            )
            if not self.copies_input:  # the linear layers' inputs, shared between those that read the same
                per_token += size * (2 * hidden + block.ffn_width)
        for matrix in () if self.full else block.adapted(self.work.target_modules):
            per_token += size * (self.work.rank + (self.method.saved_outputs or 0) * matrix.outputs)
            # Ours drops the shared input again in the backward pass, where others keep the dropped copy.
            keeps_dropped = self.work.dropout > 0 and not self.method.own_backend
            per_token += size * matrix.inputs * (self.copies_input or keeps_dropped)
            per_token += matrix.inputs * (self.work.dropout > 0)  # the mask
        return self.tokens * per_token

    def _temporaries(self, matrix: Linear) -> float:
        size, wide = self.size, self.adapter_size
        inputs, outputs = self.tokens * matrix.inputs, self.tokens * matrix.outputs
        widened_input = wide * inputs * self.copies_input
        if self.method.fused or not self.method.is_dora:
            in_place = self.full or self.method.fused or self.method.own_backend
            forward = widened_input + (1 if in_place else 3) * size * outputs
            # The gradients of the output, of z and of the input, and of A and B before they are accumulated.
            adapter = self.work.rank * (matrix.inputs + matrix.outputs) * (size + wide * self.casts)
            return max(forward, self.training * (size * (2 * outputs + inputs) + adapter))

        composing = widened_input + 3 * wide * outputs  # two products and their sum, in the gain's dtype
        weight = wide * matrix.inputs * matrix.outputs / self.layout.tp
        if self.method.norm == "factored":
            return composing
        # B·A, its scaled copy and the sum with W, which first gets a copy in the adapter's dtype.
        norm = widened_input + (3 + self.casts) * weight
        if self.method.norm == "dense":
            return max(composing, norm)
        identity = matrix.inputs**2
        held = size * identity * self.training  # by autograd, until the layer returns
        forming = widened_input + (wide + size * self.casts) * identity + weight * size / wide
        return max(forming, held + norm, held + (1 + self.casts) * weight + composing)


def _params(block: Block) -> tuple[int, int]:
    """Of dense layers, and of routed experts."""
    dense = sum(m.inputs * m.outputs for m in block.adapted())
    return dense, sum(m.inputs * m.outputs * m.copies for m in block.linears) - dense
