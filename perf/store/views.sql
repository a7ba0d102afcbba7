-- A run that was copied in twice counts once. `until` is a query's cut-off.
CREATE VIEW visible AS
SELECT rowid AS row_key, * EXCLUDE (file, duplicate)
FROM stored
WHERE NOT duplicate AND coalesce(coalesce(stored_at, created_at) <= getvariable('until'), true);

CREATE VIEW results AS SELECT * EXCLUDE (row_key, meeting_key, kind_key) FROM visible;

CREATE VIEW speedups AS
WITH timed AS NOT MATERIALIZED (FROM results WHERE valid_ms(status, time_ms) IS NOT NULL)
SELECT
    {identity},
    own.gpu,
    own.machine_id,
    own.implementation,
    own.backend,
    base.implementation AS baseline,
    own.time_ms,
    base.time_ms AS baseline_time_ms,
    base.time_ms / own.time_ms AS speedup,
    speedup / margin(own.relative_error, own.n, base.relative_error, base.n) AS speedup_low,
    speedup ** 2 / speedup_low AS speedup_high
FROM timed AS own
JOIN timed AS base USING (run_id, workload_id)
WHERE own.implementation != base.implementation;

-- Where a source gives only TFLOP/s, its own count of FLOPs leads back to tokens.
CREATE VIEW throughput AS
WITH rates AS (
    SELECT
        results.* REPLACE (coalesce(
            tokens_per_s_per_gpu,
            1e12 * reported_tflops_per_gpu
                / CASE flops_convention WHEN 'megatron' THEN model_flops WHEN 'deepspeed' THEN deepspeed_flops END
        ) AS tokens_per_s_per_gpu),
        model_flops,
        CASE WHEN phase = 'inference' THEN 0 ELSE checkpointing::INT * recomputed_flops END AS recomputed_flops,
        unknown,
        peak_tflops
    FROM results
    LEFT JOIN costs ON costs.workload_id = results.workload_id AND costs.shape = coalesce(results.shape, '')
    LEFT JOIN peaks USING (gpu, precision)
)
SELECT
    * EXCLUDE (model_flops, recomputed_flops, unknown),
    tokens_per_s_per_gpu * model_flops / 1e12 AS tflops_per_gpu,
    tflops_per_gpu / peak_tflops AS mfu,
    mfu * (1 + recomputed_flops / model_flops) AS hfu,
    CASE
        WHEN status != 'ok' THEN 'the run failed'
        WHEN unknown IS NOT NULL THEN unknown
        WHEN tflops_per_gpu IS NULL AND reported_tflops_per_gpu IS NULL THEN
            'no token rate: it takes tokens_per_s_per_gpu, or a time with global_batch and num_gpus'
        WHEN tflops_per_gpu IS NULL AND flops_convention IS NULL THEN
            'how the reported figure counts FLOPs (flops_convention) is unknown'
        WHEN tflops_per_gpu IS NULL THEN 'the reported figure depends on checkpointing, which is unknown'
        WHEN precision IS NULL THEN 'the precision, and so the peak, is unknown'
        WHEN mfu IS NULL THEN concat('no dense ', precision, ' peak is known for ', coalesce(gpu, 'this device'))
        WHEN hfu IS NULL THEN 'no HFU: checkpointing is unknown or selective'
    END AS why_blank
FROM rates;
