"""A plan that draws on the stored results of its model, which are found by its shape."""

from perf import catalog
from perf.estimate.answer import Answer, answer
from perf.estimate.job import job_of
from perf.estimate.question import Question
from perf.estimate.search import Measurement
from perf.store.database import Snapshot
from perf.workload.shape import known_shape

NAMES = "SELECT DISTINCT model, coalesce(shape, '') AS shape FROM results"
# A fused run on another back end than Triton is not what a GPU would take.
RESULTS = """
    SELECT * EXCLUDE (operators, samples_ms) FROM results
    WHERE list_contains($names, model || coalesce(shape, ''))
        AND (seq_len = $seq_len OR lengths != 'full')
        AND status = 'ok' AND tokens_per_s_per_gpu > 0
        AND (starts_with(gpu, 'CPU') OR NOT starts_with(implementation, 'fused')
            OR coalesce(backend, 'triton') = 'triton')
    ORDER BY source = 'measured' DESC, created_at DESC, run_id, workload_id, implementation LIMIT 2000"""


def planned(store: Snapshot, question: Question) -> Answer:
    return answer(question, _candidates(store, question))


def _candidates(store: Snapshot, question: Question) -> list[Measurement]:
    """Of the question's model, length and GPUs. Our own measurements first, and the newest first."""
    job, gpus = question.job, {gpu.name for gpu in question.gpus}
    names = [
        row["model"] + row["shape"] for row in store.rows(NAMES) if known_shape(*row.values()) == job.shape
    ]
    return [
        Measurement(measured, gpu, row)
        for row in store.rows(RESULTS, names=sorted(names), seq_len=job.mean_seq_len or job.workload.seq_len)
        if (gpu := catalog.gpu_name(row["gpu"] or "")) in gpus and (measured := job_of(row))
    ]
