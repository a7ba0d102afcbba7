"""A job as a short list of terms, each with its operations and its memory: the source of every figure."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from perf.estimate.job import DPO, Job
from perf.estimate.pricing import STREAMING, Call
from perf.estimate.sketch.model import Model, dtype_of, stored_dtype
from perf.estimate.sketch.tensors import Slot, Tape, Tensor, pointwise
from perf.workload.implementations import NORM, REST
from perf.workload.settings import ADAMW_8BIT, CHUNKED_LOSS, LOSS_CHUNK_TOKENS, MUON, PLAIN_LOSS
from perf.workload.shape import Block

BLOCK, HEAD, LOGITS, REFERENCE, STEP = "block", "last norm", "logits", "reference pass", "step"
# Fused AdamW reads a weight, its gradient and two moments, and writes them back.
OPTIMIZER_PASSES = 8
LAUNCHES_BEFORE_THE_BLOCKS = 15
LAUNCHES_PER_TENSOR = {ADAMW_8BIT: 1, MUON: 25}
Piece = Callable[[Model, Tensor], Tensor]


@dataclass(frozen=True)
class Term:
    """Something that a micro-batch runs `count` times, one after the other. The rest is of one of those."""

    name: str
    count: float
    calls: Counter[Call]  # in a whole iteration
    kept: float = 0  # bytes, from its forward pass to its backward pass
    saved: float = 0  # bytes, when its backward pass begins. A checkpoint recomputes all that it did not keep
    peak: float = 0  # bytes
    cached: float = 0  # bytes, for the whole iteration
    trained: float = 0  # weights
    trained_tensors: int = 0
    # Beside `calls`, those that its checkpoint repeats, and those that it repeats unless `down` is kept.
    repeated: Counter[Call] = field(default_factory=Counter)
    down: Counter[Call] = field(default_factory=Counter)
    down_bytes: float = 0


def terms_of(job: Job, flash_attention: bool) -> list[Term]:
    """On one GPU, in the order of the forward pass."""
    if not job.shape.blocks:
        return []
    sketcher = _Sketcher(job, flash_attention)
    terms = sketcher.model() if job.shape.hidden else [sketcher.single_layer()]
    if job.objective == DPO:
        # It runs while all of the policy's tensors are alive, and keeps nothing.
        reference = _Sketcher(job, flash_attention, reference=True).model()
        terms += [Term(REFERENCE, term.count, term.calls, peak=term.peak + term.cached) for term in reference]
    return [*terms, _step(job, terms)]


class _Sketcher:
    def __init__(self, job: Job, flash_attention: bool, reference: bool = False) -> None:
        self.job, self.flash_attention, self.reference = job, flash_attention, reference
        self.training = job.workload.phase != "inference" and not reference
        self.tokens = job.tokens / (job.workload.grad_accum * job.layout.tp * job.layout.cp)
        self.dtype: float = stored_dtype(job.workload)  # of the hidden state, which a block may widen

    def single_layer(self) -> Term:
        (matrix,) = self.job.shape.blocks[0].linears

        def layer(model: Model, x: Tensor) -> Tensor:
            return model.project(x, model.layers([matrix]))[0]

        work = self.job.workload
        term = self.term(BLOCK, 1, layer, self.tokens, work.checkpointing, columns=matrix.inputs)
        # The benchmark holds the output's gradient throughout.
        gradient = self.tokens * matrix.outputs * self.dtype if self.training else 0
        return replace(term, peak=term.peak + gradient)

    def model(self) -> list[Term]:
        shape, work = self.job.shape, self.job.workload
        first, dtype = shape.blocks[0], self.dtype
        blocks = shape.block_counts(work.layers)
        # The first block's input needs a gradient only for checkpointing's sake, and is not yet widened.
        needs_dx = work.checkpointing or not work.rank
        terms = [self.block(first, 1, needs_dx)]
        for block, count in (blocks - Counter([first])).items():
            is_alike = block == first and needs_dx and self.dtype == dtype
            terms.append(replace(terms[0], count=count) if is_alike else self.block(block, count))
        terms.append(self.term(HEAD, 1, Model.norm, self.tokens))
        return [*terms, self.logits(self.tokens * (work.loss_tokens or work.seq_len) / work.seq_len)]

    def block(self, block: Block, count: int, needs_dx: bool = True) -> Term:
        piece = partial(Model.block, block=block)
        return self.term(BLOCK, count, piece, self.tokens, self.job.workload.checkpointing, needs_dx)

    def logits(self, tokens: float) -> Term:
        work = self.job.workload
        if work.phase == "inference":
            return self.term(LOGITS, 1, Model.logits, tokens)
        if work.loss == PLAIN_LOSS:
            return self.term(LOGITS, 1, _plain_loss, tokens)
        chunk = min(tokens, LOSS_CHUNK_TOKENS)
        piece: Piece = _chunk_of_loss if work.loss == CHUNKED_LOSS else _fused_loss
        if work.liger:  # so many tokens that their logits are about as large as all tokens' hidden states
            chunks = math.ceil(self.job.shape.vocab / self.job.shape.hidden)
            chunk = min(tokens, 2 ** math.ceil(math.log2(math.ceil(tokens / chunks))))
            piece = Model.ligers_loss
        return self.term(LOGITS, tokens / chunk, piece, chunk, checkpointed=work.loss == CHUNKED_LOSS)

    def term(
        self,
        name: str,
        count: float,
        piece: Piece,
        tokens: float,
        checkpointed: bool = False,
        needs_dx: bool = True,
        columns: int = 0,
    ) -> Term:
        work = self.job.workload
        tape = Tape(work.grad_accum, work.autocast and work.precision != "fp32", self.training)
        model = Model(self.job, tape, self.flash_attention, adapted=not self.reference)
        x = Tensor(tape, tokens, columns or self.job.shape.hidden, self.dtype)
        x.slot = Slot(x.numel, x.dtype) if needs_dx and self.training else None
        y = piece(model, x)
        if name == BLOCK:
            self.dtype = y.dtype
        input_bytes, repeated = x.nbytes, tape.calls[: tape.recomputed] if checkpointed else []
        last, down_bytes = tape.down if checkpointed and tape.recomputed <= tape.down[0].start else ((), 0)
        down = [tape.calls[index] for index in last]
        if not checkpointed:
            del x
        saved, output = tape.live - y.held, y.slot
        if output:
            size = y.rows, y.columns, y.dtype
            del y
            if checkpointed:  # the output's gradient waits during the second pass
                tape.peak += output.numel * output.dtype
            output.gradient = Tensor(tape, *size)
            tape.backward()
        calls, again, downs = (
            Counter({call: work.grad_accum * n for call, n in Counter(each).items()})
            for each in (tape.calls, repeated, down)
        )
        calls.update(tape.rarer_calls)
        kept = (input_bytes + tape.beside_checkpoint if checkpointed else saved) if self.training else 0
        trained = sum(tensor.numel for tensor in model.trained)
        memory = kept, saved, tape.peak, tape.cached
        return Term(name, count, calls, *memory, trained, len(model.trained), again, downs, down_bytes)


def _plain_loss(model: Model, hidden: Tensor) -> Tensor:
    """Its logits are counted apart, since they outlast the backward pass."""
    logits = model.logits(hidden)
    logits.keep_for_the_iteration()
    return model.cross_entropy(logits)


def _chunk_of_loss(model: Model, hidden: Tensor) -> Tensor:
    return model.cross_entropy(model.logits(hidden))


def _fused_loss(model: Model, hidden: Tensor) -> Tensor:
    """It takes the gradient at once, and keeps only that."""
    if slot := (loss := _chunk_of_loss(model, hidden)).slot:
        slot.gradient = pointwise("aten::ones_like", loss)
        model.tape.backward()
    return loss.view()


def _step(job: Job, terms: list[Term]) -> Term:
    """What is not a layer's: the embedding and the positions, the look at the adapters, and the optimizer."""
    work, method, calls = job.workload, job.contender, Counter[Call]()
    size = dtype_of(work.adapter_precision) if work.rank else stored_dtype(work)
    trained = size * sum(term.count * term.trained for term in terms)
    if job.shape.hidden:
        calls[Call(REST, "aten::embedding", STREAMING, 0, 0)] = LAUNCHES_BEFORE_THE_BLOCKS * work.grad_accum
    if method.own_backend and method.reuses_norms and method.is_dora:
        calls[Call(NORM, "fingerprint", STREAMING, 0, 3 * trained)] = work.grad_accum
    if work.optimizer:
        tensors = round(sum(term.count * term.trained_tensors for term in terms))
        launches = LAUNCHES_PER_TENSOR.get(work.optimizer, 0) * tensors or 2
        operator = "bitsandbytes::update" if work.optimizer == ADAMW_8BIT else "aten::_fused_adamw_"
        passes = OPTIMIZER_PASSES / 2 if work.optimizer == ADAMW_8BIT else OPTIMIZER_PASSES
        calls[Call(REST, operator, STREAMING, 0, passes * trained / launches)] = launches
    return Term(STEP, 1, calls)
