-- Each implementation beside the baseline of its own run, failed rows included: the newest run of each kind.
SELECT
    own.*,
    base.status AS baseline_status,
    base.time_ms AS baseline_time_ms,
    base.peak_mib AS baseline_peak_mib,
    base.message AS baseline_message,
    pair.speedup,
    pair.speedup_low,
    pair.speedup_high
FROM results AS own
LEFT JOIN results AS base
    ON (base.run_id, base.workload_id) = (own.run_id, own.workload_id) AND base.implementation = $baseline
LEFT JOIN speedups AS pair
    ON (pair.run_id, pair.workload_id, pair.implementation) = (own.run_id, own.workload_id, own.implementation)
    AND pair.baseline = $baseline
WHERE own.source = $source
    AND own.phase = $phase
    AND own.implementation IN $implementations
    AND own.implementation != $baseline
    AND (len($model) = 0 OR own.model IN $model)
    AND (len($gpu) = 0 OR own.gpu IN $gpu)
    AND (len($precision) = 0 OR own.precision IN $precision)
    AND ($rank IS NULL OR own.rank = $rank)
    AND ($run_id IS NULL OR own.run_id = $run_id)
WINDOW
    on_any_backend AS (
        PARTITION BY own.workload_id, own.gpu, own.machine_id, own.implementation
        ORDER BY base.status IS NULL, own.created_at DESC, own.run_id
    ),
    on_this_backend AS (
        PARTITION BY own.workload_id, own.gpu, own.machine_id, own.implementation, own.backend
        ORDER BY base.status IS NULL, own.created_at DESC, own.run_id
    )
-- A row that failed early has no back end, so a later run on any back end replaces it.
QUALIFY row_number() OVER on_this_backend = 1 AND (own.status = 'ok' OR row_number() OVER on_any_backend = 1)
ORDER BY pair.speedup DESC NULLS LAST, own.model, own.gpu, own.workload_id, own.implementation
