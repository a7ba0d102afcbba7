"""A plan that draws on the stored results of its model, which are found by its shape."""

from perf import catalog
from perf.estimate import search
from perf.estimate.answer import Answer, answer
from perf.estimate.job import Job, job_of
from perf.estimate.question import Question
from perf.estimate.search import Measurement, Timer, Way
from perf.store import runs
from perf.store.database import Snapshot
from perf.workload.shape import known_shape

NAMES = "SELECT DISTINCT model, coalesce(shape, '') AS shape FROM results"
# A fused run on another back end than Triton is not what a GPU would take.
RESULTS = """
    SELECT * EXCLUDE (operators, samples_ms) FROM results
    WHERE list_contains($names, model || coalesce(shape, '')) AND status = 'ok' AND tokens_per_s_per_gpu > 0
        AND (starts_with(gpu, 'CPU') OR NOT starts_with(implementation, 'fused')
            OR coalesce(backend, 'triton') = 'triton')
    ORDER BY source = 'measured' DESC, created_at DESC, run_id, workload_id, implementation LIMIT 2000"""


def planned(store: Snapshot, question: Question) -> Answer:
    return answer(question, _of_model(store, question.job), runs.has_fused_on_a_gpu(store))


def ways(store: Snapshot, question: Question) -> list[Way]:
    """Those of `planned`, without the rest of its answer."""
    return search.ways(question, Timer(question, _of_model(store, question.job)))


def _of_model(store: Snapshot, job: Job) -> list[Measurement]:
    """Our own measurements first, and the newest first."""
    names = [
        row["model"] + row["shape"] for row in store.rows(NAMES) if known_shape(*row.values()) == job.shape
    ]
    return [
        Measurement(measured, catalog.gpu_name(row["gpu"] or ""), row)
        for row in store.rows(RESULTS, names=sorted(names))
        if (measured := job_of(row))
    ]
