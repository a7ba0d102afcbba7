"""A rate that no GPU of its kind can reach was misread, or is of several GPUs."""

import polars as pl

from perf import catalog
from perf.estimate.flops import flops_per_token
from perf.importers import names
from perf.workload.implementations import FULL_TRAINING
from perf.workload.shape import known_shape

MESSAGE = "Its rate is above its GPU's peak."


def questioned(rows: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Such rows say so in their message. The text is for the preview."""
    peaks = [
        (gpu.name, precision, peak)
        for gpu in catalog.gpus().values()
        if gpu.peak_tflops
        # Where the precision is unknown, the card's best counts.
        for precision, peak in [*gpu.peak_tflops.items(), (None, max(gpu.peak_tflops.values()))]
    ]
    kinds = ["model", "shape", "layers", "is_full", "is_inference"]
    known = rows.select(
        *("gpu", "precision", "model", "shape", "layers", names.TOKENS, names.TFLOPS),
        is_full=pl.col("implementation") == FULL_TRAINING,
        is_inference=pl.col("phase").eq_missing("inference"),
    )
    models = known.drop_nulls(names.TOKENS).select(kinds).unique()
    models = models.with_columns(
        flops=pl.Series([_least_flops(*row) for row in models.rows()], dtype=pl.Float64)
    )
    limits = pl.DataFrame(peaks, ["gpu", "precision", "peak"], orient="row")
    known = known.join(models, on=kinds, how="left", nulls_equal=True, maintain_order="left")
    known = known.join(limits, on=["gpu", "precision"], how="left", nulls_equal=True, maintain_order="left")
    known = known.with_columns(
        tflops=pl.max_horizontal(names.TFLOPS, pl.col(names.TOKENS) * pl.col("flops") / 1e12)
    )

    above = (known["tflops"] > known["peak"]).fill_null(False) & (rows["source"] == "imported")
    if not above.any():
        return rows, []
    first, count = known.filter(above).row(0, named=True), above.sum()
    doubt = (
        f"Is this right? {count:,} result{' is' if count == 1 else 's are'} above the GPU's peak: "
        f"{first['model']} would need {first['tflops']:,.0f} TFLOP/s of one {first['gpu']}, whose peak is "
        f"{first['peak']:,.0f}. The rate may be the whole job's, or the time in another unit, or the GPU or "
        "precision another. No MFU is shown."
    )
    is_unsaid = ~pl.col("message").str.contains(MESSAGE, literal=True).fill_null(False)
    marked = pl.concat_str("message", pl.lit(MESSAGE), separator=" ", ignore_nulls=True)
    return rows.with_columns(message=pl.when(above, is_unsaid).then(marked).otherwise("message")), [doubt]


def _least_flops(
    model: str, stored: str | None, layers: int | None, is_full: bool, inference: bool
) -> float | None:
    """For a token, without attention and with the smallest adapter."""
    shape = known_shape(model, stored)
    phase, rank = "inference" if inference else "step", None if is_full else 1
    return flops_per_token(shape, phase, 1, rank, layers=layers).model if shape else None
