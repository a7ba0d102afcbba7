"""Peak memory on the fullest GPU, counted tensor by tensor from shapes. No constant here is fitted."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from perf.estimate.layout import Layout
from perf.workload import families
from perf.workload.implementations import FULL_TRAINING, IMPLEMENTATIONS
from perf.workload.settings import ADAMW_8BIT, ADAMW_BF16, LOSS_CHUNK_TOKENS, MUON, NF4, PLAIN_LOSS, Workload
from perf.workload.shape import Block, Linear, Shape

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
    """MiB at the fullest moment of an iteration."""
    tally = _Tally(scenario)
    parts = Counter(tally.resident())
    moments = tally.moments(parts["gradients"]) if scenario.shape.blocks else [{}]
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
        self.blocks = Counter(shape.blocks[: work.layers]) if work.layers else shape.block_counts
        self.full, self.training = self.method.name == FULL_TRAINING, work.phase != "inference"
        # fp8 changes the products; weights and activations are still kept in 16 bits.
        self.size, self.adapter_size = (
            FP32 if p == "fp32" else 2 for p in (work.precision, work.adapter_precision)
        )
        self.quantized = work.quantization == NF4
        self.mixed = self.adapter_size != self.size and not self.full
        self.casts = self.mixed and work.autocast
        self.product_size = self.size if self.casts else self.adapter_size
        # Under autocast PEFT's 4-bit layers cast neither their input nor their output, which its DoRA's fp32
        # magnitude widens. Only attention narrows it again, so everything between the layers is then in fp32.
        uncast = self.quantized and self.casts
        widened = any(_adapted(b, work, b.linears[b.before_attention :]) for b in self.blocks)
        widens = self.method.is_dora and not self.method.own_backend
        self.stream_size = FP32 if uncast and widens and widened else self.size
        self.widens_input = self.mixed and not uncast and not self.method.own_backend

        layers = self.blocks.total() or layout.pp
        self.stage_share = math.ceil(layers / layout.pp) / layers
        self.tokens = work.batch * work.seq_len / (layout.tp * layout.cp)
        self.loss_tokens = self.tokens * min(1, (work.loss_tokens or work.seq_len) / work.seq_len)
        self.whole_logits = shape.vocab * self.loss_tokens * (work.loss == PLAIN_LOSS)

    def resident(self) -> dict[str, float]:
        layout, stepping = self.layout, self.work.phase == "step"
        parts = {"weights": self.size * self._base_params(zero=3), "temporaries": 0.0}
        if self.quantized:
            parts["weights"] -= (self.size - NF4_BYTES) * self._quantized_params()
        if self.full:
            parts["gradients"] = self.training * self.size * self._base_params(zero=2)
            master_copy = FP32 * (self.size < FP32 and self.work.optimizer != ADAMW_BF16)
            parts["optimizer"] = stepping * (self._state_size(FP32) + master_copy) * self._base_params(zero=1)
        else:
            count = (
                self.stage_share
                * sum(n * self._adapter_params(b) for b, n in self.blocks.items())
                / layout.tp
            )
            held = {
                z: self.adapter_size * count / (layout.replicas if layout.zero >= z else 1) for z in (1, 2, 3)
            }
            parts |= {"adapters": held[3], "gradients": self.training * held[2]}
            parts["optimizer"] = stepping * self._state_size(self.adapter_size) * held[1] / self.adapter_size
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

    def moments(self, gradients: float) -> list[dict[str, float]]:
        """What comes on top of the resident tensors, at each moment that may be the fullest."""
        if self.work.grad_accum > 1 or self.full or not self.training:
            return [self._at_loss(), self._at_widest_layer()]
        # With one micro-batch the gradients come into being as the activations go.
        not_yet = {"gradients": -gradients}
        last = self._at_widest_layer() | {"activations": max(map(self._saved, self.blocks))}
        return [self._at_loss() | not_yet, self._at_widest_layer() | not_yet, last]

    def _at_loss(self) -> dict[str, float]:
        if self.work.liger and self.training:  # its chunk of logits is about as large as its input's gradient
            return {"activations": self._kept_activations(), "logits": 3 * self._stream()}
        logits = self.whole_logits or self.shape.vocab * min(LOSS_CHUNK_TOKENS, self.loss_tokens)
        # The log-softmax and two gradients are fp32.
        each = self.size * bool(self.whole_logits) + 3 * FP32 * self.training
        return {"activations": self._kept_activations(), "logits": logits * each}

    def _at_widest_layer(self) -> dict[str, float]:
        # A pipeline's first stage waits for the gradients of several micro-batches.
        in_flight = min(self.layout.pp, self.work.grad_accum) if self.training else 1
        activations = in_flight * self._kept_activations()
        if not self.training:
            activations += self.tokens * self.stream_size * max(3 * block.ffn_width for block in self.blocks)
        elif self.work.checkpointing:
            # The block that runs again, and its output's gradient.
            activations += max(map(self._saved, self.blocks)) + self._stream()
        adapted = [matrix for block in self.blocks for matrix in block.adapted(self.work.target_modules)]
        temporaries = max(map(self._temporaries, adapted), default=0)
        if self.quantized:  # one weight at a time is dequantized
            temporaries += self.size * max(m.inputs * m.outputs for b in self.blocks for m in b.adapted())
        if self.training:  # the gradients of the activation's output and of its two factors
            widest = max(block.ffn_width for block in self.blocks)
            # A fused MLP also computes that output again, and under dropout has its gradient in two parts.
            count = 4 + (self.work.dropout > 0) if any(map(self._fuses_mlp, self.blocks)) else 3
            temporaries = max(temporaries, count * self.tokens * self.stream_size * widest)
        held = self.training and self.work.checkpointing and self.layout.pp == 1
        logits = self.whole_logits * self.size * held
        return {"activations": activations, "logits": logits, "temporaries": temporaries}

    def _state_size(self, unquantized: int) -> int:
        """An optimizer's bytes for one weight: Adam has two moments, and Muon one."""
        sizes = {ADAMW_8BIT: 2, ADAMW_BF16: 2 * self.size, MUON: unquantized * (1 + self.full)}
        return sizes.get(self.work.optimizer or "", 2 * unquantized)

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
                return per_token * block.kv_width * min(1, (block.window or math.inf) / self.work.seq_len)
            return self._stream() if self.work.checkpointing else self._saved(block)

        return (
            self.stage_share * sum(n * kept(block) for block, n in self.blocks.items()) + per_token * hidden
        )

    def _stream(self) -> float:
        return self.tokens * self.stream_size * self.shape.hidden

    def _saved(self, block: Block) -> float:
        """For one block's backward pass."""
        adapted = [] if self.full else block.adapted(self.work.target_modules)
        own = self._saved_by_block(block) if self.shape.hidden else 0
        if self._fuses_mlp(block):  # it keeps neither the activation, nor its product with up
            own -= self.size * block.ffn_width * (1 + (not self._copies_input()))
            if self.method.is_dora and (self.method.dropout == "adapter" or not self.work.dropout):
                own -= 2 * self.size * block.ffn_width  # it keeps z in place of the outputs of gate and up
        return self.tokens * own + sum(map(self._saved_by_adapter, adapted))

    def _fuses_mlp(self, block: Block) -> bool:
        layers = block.linears[block.before_attention + 1 :]
        whole = bool(layers) and all(layer in block.adapted(self.work.target_modules) for layer in layers)
        return self.method.blocks and self.shape.gated and whole

    def _saved_by_block(self, block: Block) -> float:
        """For each token. Attention is flash attention, which keeps no square of scores."""
        hidden, family, queries = self.shape.hidden, self.shape.family, block.attention_width
        normed: float = hidden * (4 if family in families.NORMED_OUTPUTS else 2)
        normed += (queries + block.kv_width / 2) * family.startswith(families.NORMED_QUERIES)
        feed_forward = (1 + 2 * self.shape.gated) * block.ffn_width
        # Attention keeps what feeds it, and its output.
        fed = sum(m.outputs * m.used for m in block.linears) - 2 * hidden
        attention = fed - (1 + self.shape.gated) * block.ffn_width + queries
        if 0 < block.window <= self.work.seq_len:  # it then takes a mask, and keys and values for every head
            attention += self.work.seq_len + 2 * queries - block.kv_width
        # Layers that read the same input share it, and attention's output is counted.
        inward, rest = block.linears[: block.before_attention], block.linears[block.before_attention + 1 :]
        readers = ((hidden, inward), (hidden, rest[:-1]), (block.ffn_width, rest[-1:]))
        shared = sum(width for width, layers in readers if _adapted(block, self.work, layers))
        shared *= self.full or not self._copies_input()
        norms_size = self.stream_size if self.work.liger else FP32
        return norms_size * normed + self.stream_size * feed_forward + self.size * (attention + shared)

    def _copies_input(self) -> bool:
        """Whether each adapter keeps an input of its own. Ours drops its input again in the backward pass."""
        keeps_dropped = self.work.dropout > 0 and not self.method.own_backend
        return self.widens_input or keeps_dropped or self.stream_size > self.size

    def _saved_by_adapter(self, matrix: Linear) -> float:
        method, size, drops = self.method, self.product_size, self.work.dropout > 0
        per_token = size * (self.work.rank + (method.saved_outputs or 0) * matrix.outputs)
        per_token += (self.size if method.own_backend else size) * matrix.inputs * self._copies_input()
        # Our adapter-only dropout draws its mask again from a seed.
        per_token += matrix.inputs * (drops and not (method.own_backend and method.dropout == "adapter"))
        pefts_dora = method.is_dora and not method.own_backend and method.dropout == "peft"
        if pefts_dora and not drops:  # it keeps the base layer's output as that comes
            per_token += (self.stream_size - size) * matrix.outputs
        # Under dropout it multiplies by the weight once more, and keeps the copy that it made for that.
        copied = pefts_dora and drops and (self.mixed or self.quantized)
        return self.tokens * per_token + copied * size * matrix.inputs * matrix.outputs / self.layout.tp

    def _temporaries(self, matrix: Linear) -> float:
        size, wide = self.size, self.adapter_size
        inputs, outputs = self.tokens * matrix.inputs, self.tokens * matrix.outputs
        # Beside the copy that is saved: the input as it came, PEFT's cast of it, and that after dropout.
        cast_size = wide if self.widens_input else self.stream_size
        drops = self.work.dropout > 0 and cast_size > self.product_size and not self.method.own_backend
        in_block = self.training and self.shape.hidden > 0
        as_it_came = self.stream_size * (in_block and self._copies_input())
        widened_input = inputs * (as_it_came + cast_size * (self.widens_input + drops))
        if self.method.fused or not self.method.is_dora:
            in_place = self.full or self.method.fused or self.method.own_backend
            forward = widened_input + (1 if in_place else 3) * size * outputs
            # The gradients of the output, of z and of the input, and of A and B before they are accumulated.
            adapter = self.work.rank * (matrix.inputs + matrix.outputs) * (size + wide * self.casts)
            return max(forward, self.training * (size * (2 * outputs + inputs) + adapter))

        # Two products and their sum, in the gain's dtype. A block counts the sum among what it saves.
        composing = widened_input + (3 * wide - self.stream_size * in_block) * outputs
        weight = wide * matrix.inputs * matrix.outputs / self.layout.tp
        if self.method.norm == "factored":
            return composing
        # B·A, its scaled copy and the sum with W, which first gets a copy in the adapter's dtype.
        norm = widened_input + (3 + self.mixed) * weight
        if self.method.norm == "dense":
            return max(composing, norm)
        identity = matrix.inputs**2
        held = size * identity * self.training  # by autograd, until the layer returns
        forming = widened_input + (wide + size * self.casts) * identity + weight * size / wide
        return max(forming, held + norm, held + (1 + self.mixed) * weight + composing)


def _adapted(block: Block, work: Workload, layers: Sequence[Linear]) -> bool:
    """Whether any of these layers of the block is."""
    return not {m.name for m in layers}.isdisjoint(m.name for m in block.adapted(work.target_modules))


def _params(block: Block) -> tuple[int, int]:
    """Of dense layers, and of routed experts."""
    dense = sum(m.inputs * m.outputs for m in block.adapted())
    return dense, sum(m.inputs * m.outputs * m.copies for m in block.linears) - dense
