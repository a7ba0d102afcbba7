"""Where a person's own SQL can start: some queries, and the views with their columns."""

from perf.store.database import Store

EXAMPLES = {
    "Mean speedup by hardware": """SELECT source, gpu, implementation, backend,
       round(geomean(speedup), 2) AS speedup, count(*) AS pairs
FROM speedups WHERE baseline = 'peft' AND phase = 'gradient' AND implementation LIKE '%fused%'
GROUP BY ALL ORDER BY ALL""",
    "Where fused loses for certain": """SELECT model, gpu, rank, seq_len, implementation, baseline,
       speedup, speedup_high
FROM speedups WHERE implementation LIKE 'fused%' AND speedup_high < 1
ORDER BY speedup""",
    "What ran out of memory": """SELECT source, model, gpu, rank, seq_len, implementation
FROM results WHERE status = 'oom' ORDER BY ALL""",
    "The best MFU": """SELECT source, model, gpu, precision, implementation, mfu, tflops_per_gpu
FROM throughput WHERE mfu IS NOT NULL ORDER BY mfu DESC LIMIT 20""",
    "Estimates for one GPU": """SELECT model, implementation, time_ms, peak_mib, fits
FROM estimates WHERE gpu = 'RTX 4090' AND preset = 'qlora' AND model LIKE 'Llama%' ORDER BY ALL""",
}
VIEWS = ("results", "speedups", "throughput", "estimates")


def columns(store: Store, view: str) -> list[str]:
    view = "stored_estimates" if view == "estimates" else view  # the same columns, without the wait
    return list(store.remembered(f"FROM {view} LIMIT 0", None, None).column_names)
