"""`dorabench plan`."""

import json
from typing import Annotated

import typer
from typer import Option

from perf.commands import options
from perf.formats import Format, print_rows, warn_of_skipped


def plan(
    context: typer.Context,
    model: Annotated[
        str | None, Option(help="A catalog name, Hugging Face id, folder or config.json.")
    ] = None,
    gpu: Annotated[str | None, Option(help="A catalog name, such as H200, or the driver's name.")] = None,
    impl: Annotated[str | None, Option(help="One of run's, or full. By default fused_reuse.")] = None,
    recipe: Annotated[str | None, Option(help="A pretraining recipe to start from.")] = None,
    preset: options.Preset = None,
    phase: options.Phase = None,
    precision: Annotated[str | None, Option(help="bf16, fp16, fp32, fp8-cs or fp8-mx.")] = None,
    layers: options.Layers = None,
    rank: options.Rank = None,
    seq_len: options.SeqLen = None,
    batch: options.Batch = None,
    grad_accum: options.GradAccum = None,
    loss_tokens: options.LossTokens = None,
    adapter_precision: options.AdapterPrecision = None,
    dropout: options.Dropout = None,
    checkpointing: options.Checkpointing = None,
    optimizer: options.Optimizer = None,
    num_gpus: Annotated[int | None, Option(help="With no other sharding named, they use ZeRO-3.")] = None,
    tp: Annotated[int | None, Option(help="Tensor-parallel size.")] = None,
    pp: Annotated[int | None, Option(help="Pipeline stages.")] = None,
    cp: Annotated[int | None, Option(help="Context-parallel size.")] = None,
    ep: Annotated[int | None, Option(help="Expert-parallel size.")] = None,
    zero: Annotated[int | None, Option(help="ZeRO's stage, 0 to 3.")] = None,
    tokens: Annotated[float | None, Option(help="The token budget, such as 1e9.")] = None,
    price: Annotated[float | None, Option(help="Of one GPU for an hour, in any currency.")] = None,
    mfu: Annotated[float | None, Option(help="A fraction, in place of a stored measurement.")] = None,
    form: options.FormatOption = Format.table,
) -> None:
    """Estimate whether a workload fits, how long it takes and what it costs."""
    from perf.planning import answer, question
    from perf.store.database import Store

    asked = question.ask({name: value for name, value in context.params.items() if name != "form"})
    store = Store()
    warn_of_skipped(store.problems)
    result = answer.answer(asked, store.at(None))
    if form is Format.json:
        print(json.dumps(result, indent=2))
    elif form is Format.csv:
        print_rows(list(result), [result], form)
    else:
        print(answer.sentence(asked, result), end="\n\n")
        said_in_words = ("kind", "notes", "memory_error", "time_error", "time_basis")
        known = {
            name: value for name, value in result.items() if value is not None and name not in said_in_words
        }
        print_rows(["name", "value"], [{"name": name, "value": value} for name, value in known.items()], form)
        print("", *result["notes"], sep="\n")
