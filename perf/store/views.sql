-- Release 0.3's dorabench.json took padding for tokens, and its imports stored that rate.
CREATE MACRO counts_padding(padding, tags) AS padding IS NULL AND tags['from'] IN ('measure', 'training');

-- A run that was copied in twice counts once. `until` is a query's cut-off.
CREATE VIEW visible AS
SELECT rowid AS row_key, * EXCLUDE (file, duplicate)
    REPLACE (if(counts_padding(padding, tags), NULL, tokens_per_s_per_gpu) AS tokens_per_s_per_gpu)
FROM stored
WHERE NOT duplicate AND coalesce(coalesce(stored_at, created_at) <= getvariable('until'), true);

CREATE VIEW results AS SELECT * EXCLUDE (row_key, pair_key, kind_key) FROM visible;

-- The one way that rows are paired: each of `own_rows` beside the `base_rows` of its run and workload, if any.
-- Both name a selection from `visible`, so that a caller can filter it before the join.
CREATE MACRO paired(own_rows, base_rows) AS TABLE
SELECT
    own.*,
    base.row_key AS base_key,
    base.implementation AS baseline,
    valid_ms(base.status, base.time_ms) AS baseline_time_ms,
    baseline_time_ms / valid_ms(own.status, own.time_ms) AS speedup
FROM query_table(own_rows) AS own
LEFT JOIN query_table(base_rows) AS base USING (pair_key);

CREATE VIEW speedups AS
SELECT
    {identity}, gpu, machine_id, implementation, backend, baseline, time_ms, baseline_time_ms, speedup,
    ends[1] AS speedup_low, ends[2] AS speedup_high, threads
FROM (
    SELECT own.*, speedup_ends(speedup, own, base) AS ends
    FROM paired('visible', 'visible') AS own JOIN visible AS base ON base.row_key = own.base_key
    WHERE speedup IS NOT NULL AND own.implementation != baseline
);

-- Where a source gives only TFLOP/s, its own count of FLOPs leads back to tokens.
CREATE VIEW throughput AS
WITH rates AS (
    SELECT
        results.* REPLACE (coalesce(
            tokens_per_s_per_gpu,
            1e12 * reported_tflops_per_gpu
                / CASE flops_convention WHEN 'megatron' THEN model_flops WHEN 'deepspeed' THEN deepspeed_flops END
        ) AS tokens_per_s_per_gpu),
        -- Without a rank, the count would be that of full training.
        if(rank IS NULL AND implementation != 'full', NULL, model_flops) AS model_flops,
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
    if(tflops_per_gpu > peak_tflops, NULL, tflops_per_gpu / peak_tflops) AS mfu,
    mfu * (1 + recomputed_flops / model_flops) AS hfu,
    CASE
        WHEN status != 'ok' THEN 'the run failed'
        WHEN counts_padding(padding, tags) THEN 'its record does not say how many positions were padding'
        WHEN unknown IS NOT NULL THEN unknown
        WHEN model_flops IS NULL THEN 'the adapter''s rank is unknown'
        WHEN tflops_per_gpu > peak_tflops THEN 'the rate is above the GPU''s peak, so it cannot be one GPU''s'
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
