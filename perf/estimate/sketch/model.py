"""A language model's pieces, as transformers and the benchmark run them."""

from collections.abc import Sequence
from itertools import groupby

from perf.estimate.job import Job
from perf.estimate.pricing import ATTENTION, FP32_PRODUCTS, STRIDED
from perf.estimate.sketch import fused, stock
from perf.estimate.sketch.tensors import FP32, HALF, NF4, Slot, Tape, Tensor, linear, pointwise, product
from perf.workload import families, settings
from perf.workload.implementations import FULL_TRAINING
from perf.workload.shape import Block, Linear, target_names


def dtype_of(precision: str) -> int:
    """fp8 changes the products; weights and activations are still kept in 16 bits."""
    return FP32 if precision == "fp32" else HALF


def stored_dtype(work: settings.Workload) -> int:
    """Of all that is not quantized."""
    return FP32 if work.upcast else dtype_of(work.precision)


class Model:
    """Each method runs one piece on `tape`. Without `adapted` it is the base model, as DPO's reference is."""

    def __init__(self, job: Job, tape: Tape, flash_attention: bool, adapted: bool = True) -> None:
        self.shape, self.work, self.layout, self.method = job.shape, job.workload, job.layout, job.contender
        self.tape, self.flash_attention, self.adapted = tape, flash_attention, adapted
        self.full = job.implementation == FULL_TRAINING
        self.live, self.is_padded = job.live, job.is_padded
        self.compute = dtype_of(self.work.precision)
        self.stored = stored_dtype(self.work)
        self.trained: list[Tensor] = []

    def parameter(
        self, rows: float, columns: float, dtype: float, trained: bool, copies: float = 1
    ) -> Tensor:
        tensor = Tensor(self.tape, rows, columns, dtype, copies, counted=False)
        if trained:
            tensor.slot = Slot(tensor.numel, dtype, is_parameter=True)
            self.trained.append(tensor)
        return tensor

    def layer(self, matrix: Linear) -> stock.Layer:
        work, routed, targets = self.work, matrix.copies > 1, target_names(self.work.target_modules)
        dtype = NF4 if work.quantization == settings.NF4 and not routed else self.stored
        share = matrix.copies / (self.layout.expert_ways if routed else self.layout.tp)
        weight = self.parameter(matrix.outputs, matrix.inputs, dtype, self.full, share)
        is_target = matrix.is_module and not routed and (not targets or matrix.name in targets)
        if self.full or not (self.adapted and is_target):
            return stock.Layer(weight, self.compute, None)
        dtype = dtype_of(work.adapter_precision)
        a = self.parameter(work.rank, matrix.inputs, dtype, True)
        b = self.parameter(matrix.outputs, work.rank, dtype, True)
        magnitude = self.parameter(1, matrix.outputs, dtype, True) if self.method.is_dora else None
        return stock.Layer(weight, self.compute, stock.Adapter(a, b, magnitude))

    def layers(self, matrices: Sequence[Linear]) -> list[tuple[stock.Layer, list[int]]]:
        """Neighbours of one name are one layer, as Phi's qkv_proj is. Each comes with its parts' widths."""
        found = []
        for (name, inputs, copies), parts in groupby(matrices, lambda m: (m.name, m.inputs, m.copies)):
            widths = [part.outputs for part in parts]
            found.append((self.layer(Linear(name, inputs, sum(widths), copies)), widths))
        return found

    def project(self, x: Tensor, layers: Sequence[tuple[stock.Layer, list[int]]]) -> list[Tensor]:
        """Layers that read one input."""
        method, drops = self.method, bool(self.work.dropout)
        ours = [layer for layer, _ in layers if layer.adapter and method.runs_as_units]
        together = list(fused.shared_input(x, ours, method, drops)) if ours and method.options.blocks else []
        outputs = []
        for layer, widths in layers:
            if layer not in ours:
                outputs += stock.forward(x, layer, method, drops).split(widths)
            elif together:
                outputs += together.pop(0).split(widths)
            else:
                outputs += fused.shared_input(x, [layer], method, drops)[0].split(widths)
        return outputs

    def block(self, x: Tensor, block: Block) -> Tensor:
        normed_outputs = self.shape.family in families.NORMED_OUTPUTS
        for half in (self.attention, self.feed_forward):
            y = self.spread(half(self.norm(self.taken(x)), block))
            x = x + (self.norm(y) if normed_outputs else y)
            del y
        if block.after_ffn:
            gate, projection = ([layer] for layer in self.layers(block.linears[-block.after_ffn :]))
            return x + self.norm(self.project(_activation(self.project(x, gate)[0]).scaled(), projection)[0])
        return x

    def taken(self, x: Tensor) -> Tensor:
        """The rows that are not padding, where that is skipped."""
        return x if self.live == 1 else _gathered(x, x.rows * self.live)

    def spread(self, x: Tensor) -> Tensor:
        return x if self.live == 1 else _gathered(x, x.rows / self.live)

    def norm(self, x: Tensor) -> Tensor:
        tape, weight = self.tape, self.parameter(1, x.columns, self.stored, self.full)
        if self.work.liger:
            return _ligers("triton::rms_norm", [x], saved=[x])[0]
        wide = x.to(FP32)
        scale = pointwise("aten::pow", wide).pass_to("aten::mean", x.rows, 1)
        scale = pointwise("aten::rsqrt", pointwise("aten::add", scale))

        def backward(dscale: Tensor) -> Sequence[Tensor]:
            pointwise("aten::mul", pointwise("aten::mul", pointwise("aten::pow", dscale)), dscale)
            spread = wide.like()
            tape.launch("aten::div", spread, unit=STRIDED, work=spread.numel)
            power = pointwise("aten::pow", wide)
            return [pointwise("aten::mul", spread, pointwise("aten::mul", power))]

        tape.record([scale], [wide], backward)
        if self.shape.family.startswith("gemma"):  # its weight is one less than its gain
            return (wide * scale * weight.to(FP32).scaled()).to(x.dtype)
        return weight * (wide * scale).to(x.dtype)

    def attention(self, x: Tensor, block: Block) -> Tensor:
        *inward, outward = block.linears[: block.before_attention + 1]
        if len(inward) != 3 or inward[0].outputs != outward.inputs or inward[2].inputs != x.columns:
            return self.project(self._other_mixer(x, block), self.layers([outward]))[0]
        query, key, value = map(self.spread, self.project(x, self.layers(inward)))
        if self.work.upcast and self.shape.family.startswith(families.BIASED_ATTENTION):
            for _ in () if self.method.runs_as_units else inward:  # autocast narrows each bias
                self.tape.launch("aten::_to_copy")
        if self.shape.family.startswith(families.NORMED_QUERIES):
            if self.work.liger and self.shape.family.startswith("gemma"):  # they come transposed
                query, key = _copied(query, 1), _copied(key, 1)
            query, key = self.norm(query), self.norm(key)
        if self.work.liger:
            query, key = _ligers("triton::rope", [query, key])
        else:
            query, key = self._rotated(query), self._rotated(key)
        if (
            self.shape.family in families.PARTLY_ROTATED
        ):  # the rest of each head is sliced off and joined again
            output = _copied(self._attend(_copied(query, 4), _copied(key, 4), value, block), 0)
        else:
            output = self._attend(query, key, value, block)
        return self.project(self.taken(output), self.layers([outward]))[0]

    def _other_mixer(self, x: Tensor, block: Block) -> Tensor:
        """Gated, latent or linear attention, roughly: its layers, and a few passes over each one's output."""
        outputs: list[Tensor] = []
        for matrix in block.linears[: block.before_attention]:
            given = x if matrix.inputs == x.columns else _reshaped(outputs[-1], x.rows, matrix.inputs)
            outputs.append(self.norm(self.project(given, self.layers([matrix]))[0]))
        width = block.linears[block.before_attention].inputs
        mixed = _reshaped(outputs[0], x.rows, width, outputs[1:])
        if not block.attention_width:
            return _activation(mixed) * mixed
        key, value = (_reshaped(mixed, x.rows, block.kv_width / 2) for _ in "kv")
        return self._attend(self._rotated(mixed), self._rotated(key), value, block)

    def _rotated(self, x: Tensor) -> Tensor:
        tape = self.tape
        angles = Tensor(tape, x.rows, self.shape.hidden / self.shape.heads, self.stored, counted=False)
        straight, turned = x * angles, x.like()
        tape.launch(
            "aten::cat",
            pointwise("aten::neg", x.view(x.columns / 2)),
            x.view(x.columns / 2),
            turned,
        )

        def backward(dy: Tensor) -> Sequence[Tensor]:
            half = pointwise("aten::neg", dy.view(dy.columns / 2))
            halves = [half.pass_to("aten::slice_backward", dy.rows, dy.columns) for _ in range(2)]
            return [pointwise("aten::clone", pointwise("aten::add", halves[0], halves[1]), strided=True)]

        tape.record([turned], [x], backward)
        turned = turned * angles
        result = pointwise("aten::add", straight, turned, strided=True)
        tape.record([result], [straight, turned], lambda dy: (dy, dy))
        return result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, block: Block) -> Tensor:
        """A window or padding takes a mask, and keys and values for every head. Without, half is skipped."""
        tape, seq_len = self.tape, self.work.seq_len
        masked, grouped = 0 < block.window <= seq_len or self.is_padded, key.columns < query.columns
        if masked and grouped:
            key, value = (_reshaped(each, query.rows, query.columns) for each in (key, value))
        query, key, value = query.autocast(), key.autocast(), value.autocast()
        if grouped and not masked and not self.flash_attention:
            return self._attend_in_fp32(query, key, value)
        masks = [Tensor(tape, seq_len, seq_len, query.dtype)] if masked else []
        for mask in masks:
            tape.launch("aten::new_zeros")
            tape.launch("aten::new_zeros")
            tape.launch("aten::where", mask)
        output, unit = query.like(), ATTENTION if query.dtype == HALF else FP32_PRODUCTS
        saved = [query.view(), key.view(), value.view(), output.view(), *masks]
        square = query.numel * seq_len * (2 if masked else 1)
        tape.launch("aten::_scaled_dot_product_flash_attention", *saved, unit=unit, work=2 * square)

        def backward(dy: Tensor) -> Sequence[Tensor]:
            gradients = [each.like() for each in saved[:3]]
            operator = "aten::_scaled_dot_product_flash_attention_backward"
            tape.launch(operator, dy, *saved, *gradients, unit=unit, work=5 * square)
            return gradients

        tape.record([output], [query, key, value], backward)
        return output

    def _attend_in_fp32(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """PyTorch has grouped keys only in flash attention, and in a fallback that stores every score."""
        heads, seq_len, dtype = self.shape.heads, self.work.seq_len, query.dtype
        by_head = _reshaped(query.to(FP32), query.rows * heads, query.columns / heads)
        key, value = (_reshaped(each.to(FP32), each.rows, query.columns) for each in (key, value))
        autocasts, self.tape.autocasts = self.tape.autocasts, False
        weights = _softmax(linear(by_head, _reshaped(key, seq_len, by_head.columns)).scaled())
        output = linear(weights.scaled(), _reshaped(value, by_head.columns, seq_len))
        self.tape.autocasts = autocasts
        return _reshaped(output, query.rows, query.columns).to(dtype)

    def feed_forward(self, x: Tensor, block: Block) -> Tensor:
        matrices = block.linears[block.before_attention + 1 : len(block.linears) - block.after_ffn]
        routed = [matrix for matrix in matrices if matrix.copies > 1]
        if not routed:
            return self._mlp(x, matrices)
        router, *shared = [matrix for matrix in matrices if matrix.copies == 1]
        choices = _softmax(self.project(x, self.layers([router]))[0])
        y = self._mlp(_reshaped(x, x.rows * routed[0].used, x.columns, [choices]), routed)
        y = _reshaped(y, x.rows, x.columns, [y])
        return y + self._mlp(x, shared) if shared else y

    def _mlp(self, x: Tensor, matrices: Sequence[Linear]) -> Tensor:
        *inward, down = layers = self.layers(matrices)
        method, gated = self.method, self.shape.gated
        if gated and method.options.blocks and all(layer.adapter for layer, _ in layers):
            return fused.gated_mlp(x, [layer for layer, _ in layers], method, bool(self.work.dropout))
        hidden = self.project(x, inward)
        for _ in range(families.ACTIVATIONS_IN_PYTHON.get(self.shape.family, 0)):
            hidden = [_activation(hidden.pop().to(FP32)).scaled()]
        hidden = [_activation(hidden.pop(0)) * hidden.pop() if gated else _activation(hidden.pop())]
        return self.project(hidden[0], [down])[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.parameter(self.shape.vocab, hidden.columns, self.stored, self.full))

    def cross_entropy(self, logits: Tensor) -> Tensor:
        tape, log_probabilities = self.tape, _softmax(logits.to(FP32))
        loss, (rows, columns) = Tensor(tape, 1, 1, FP32), (logits.rows, logits.columns)
        tape.launch("aten::nll_loss_forward")
        tape.saves()

        def backward(dloss: Tensor) -> Sequence[Tensor]:
            gradient = Tensor(tape, rows, columns, FP32)
            tape.launch("aten::nll_loss_backward", gradient, gradient)
            return [gradient]

        tape.record([loss], [log_probabilities], backward)
        return loss

    def ligers_loss(self, hidden: Tensor) -> Tensor:
        """Its kernel turns a chunk's logits into their gradient in place."""
        weight = self.parameter(self.shape.vocab, hidden.columns, self.stored, self.full)
        logits = product(hidden.view().autocast(), weight.autocast(), hidden.columns)
        self.tape.launch("triton::liger_cross_entropy_kernel", logits)
        self.tape.launch("aten::copy_")
        return pointwise("aten::copy_", product(logits, weight.autocast(), logits.columns))


def _ligers(operator: str, inputs: Sequence[Tensor], saved: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """One kernel each way. The backward one works in place."""
    tape, outputs = inputs[0].tape, [each.like() for each in inputs]
    tape.launch(operator, *inputs, *outputs)
    tape.saves()

    def backward(*dys: Tensor) -> Sequence[Tensor]:
        tape.launch(operator, *dys, *dys, *saved)
        return dys

    tape.record(outputs, inputs, backward)
    return outputs


def _activation(x: Tensor) -> Tensor:
    y = pointwise("aten::silu", x)
    x.tape.record([y], [x], lambda dy: [pointwise("aten::silu_backward", dy, x)])
    return y


def _softmax(x: Tensor) -> Tensor:
    y = pointwise("aten::_log_softmax", x)
    x.tape.record([y], [x], lambda dy: [pointwise("aten::_log_softmax_backward_data", dy, y)])
    return y


def _copied(x: Tensor, passes_back: int) -> Tensor:
    def backward(dy: Tensor) -> Sequence[Tensor]:
        for _ in range(passes_back):
            dy = pointwise("aten::clone", dy)
        return [dy]

    y = pointwise("aten::clone", x)
    x.tape.record([y], [x], backward)
    return y


def _gathered(x: Tensor, rows: float) -> Tensor:
    """Fewer rows take one pass. More take zeros and a copy, and their gradient is looked at as it returns."""

    def moved(given: Tensor, count: float) -> Tensor:
        if count > given.rows:
            given.tape.launch("aten::new_zeros", Tensor(given.tape, count, given.columns, given.dtype))
        return given.pass_to("aten::index_select", count, given.columns)

    def backward(dy: Tensor) -> Sequence[Tensor]:
        if rows > own_rows:
            dy.tape.launch("aten::linalg_vector_norm", dy)
        return [moved(dy, own_rows)]

    y, own_rows = moved(x, rows), x.rows
    x.tape.record([y], [x], backward)
    return y


def _reshaped(x: Tensor, rows: float, columns: float, saved: Sequence[Tensor] = ()) -> Tensor:
    """A gather, a repetition or a sum, in one pass each way. Whatever it also reads is `saved`."""
    y, (own_rows, own_columns) = x.pass_to("aten::clone", rows, columns), (x.rows, x.columns)
    x.tape.record(
        [y],
        [x, *saved],
        lambda dy: [dy.pass_to("aten::sum", own_rows, own_columns), *(s.like() for s in saved)],
    )
    return y
