"""A rate that no GPU of its kind can reach was misread, or is of several GPUs."""

import polars as pl

from perf import catalog
from perf.estimate.flops import flops_per_token
from perf.importers.names import TFLOPS, TOKENS
from perf.workload.implementations import FULL_TRAINING
from perf.workload.shape import known_shape


def doubts(rows: pl.DataFrame) -> list[str]:
    """For the preview. FLOPs are counted without attention, and with the smallest adapter."""
    known = rows.filter(pl.col("gpu").is_in(list(catalog.gpus())), source="imported")
    kinds = known.group_by("gpu", "precision", "model", "shape", "layers", "implementation", "phase")
    for row in kinds.agg(pl.col(TOKENS, TFLOPS).max()).sort("model", "gpu").to_dicts():
        peaks, tflops = catalog.gpus()[row["gpu"]].peak_tflops, row[TFLOPS] or 0
        peak = peaks.get(row["precision"]) if row["precision"] else max(peaks.values(), default=None)
        if row[TOKENS] and (shape := known_shape(row["model"], row["shape"])):
            rank = None if row["implementation"] == FULL_TRAINING else 1
            flops = flops_per_token(shape, row["phase"] or "step", 1, rank, layers=row["layers"]).model
            tflops = max(tflops, row[TOKENS] * flops / 1e12)
        if peak and tflops > peak:
            return [
                f"Is this right? A rate is above the GPU's peak: {row['model']} would need {tflops:,.0f} "
                f"TFLOP/s of one {row['gpu']}, whose peak is {peak:,.0f}. The rate may be the whole job's, "
                "or the time in another unit, or the GPU or precision another. No MFU is shown."
            ]
    return []
