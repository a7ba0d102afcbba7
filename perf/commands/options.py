"""The options that several commands take."""

from typing import Annotated

from typer import Option

from perf.formats import Format

FormatOption = Annotated[Format, Option("--format", help="How to print the rows.")]

Layers = Annotated[int | None, Option(help="Keep only the first N decoder layers.")]
Rank = Annotated[int | None, Option(help="The adapter's rank; alpha is twice that.")]
SeqLen = Annotated[int | None, Option(help="Tokens in a sequence.")]
Batch = Annotated[int | None, Option(help="Sequences in a micro-batch.")]
GradAccum = Annotated[int | None, Option(help="Micro-batches in an iteration.")]
LossTokens = Annotated[int | None, Option(help="Compute logits and loss for the last N tokens.")]
AdapterPrecision = Annotated[str | None, Option(help="fp32, or the base's precision.")]
Dropout = Annotated[float | None, Option(help="The adapter's dropout.")]
Checkpointing = Annotated[bool | None, Option(help="Recompute activations in the backward pass.")]
Phase = Annotated[str | None, Option(help="gradient (the default), inference or step.")]
Optimizer = Annotated[str | None, Option(help="For the step phase: adamw or muon+adamw.")]
Preset = Annotated[str | None, Option(help="paper: the protocol of arXiv:2603.22276.")]
