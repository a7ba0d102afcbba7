-- Each implementation beside the baseline of its own run, failed rows included, from the newest run of each
-- kind. Rows are narrow until the end, since there may be a million.
WITH matching AS MATERIALIZED (
    SELECT
        row_key, pair_key, kind_key, hash(backend) AS backend_key, source, implementation, status, time_ms,
        coalesce(epoch_us(created_at), 0) AS created_us
    FROM visible
    WHERE (implementation IN $implementations OR implementation IN $baselines) AND {conditions}
),
-- Fused LoRA goes against LoRA, whatever else its run has, and so those two pair under a key of their own.
own_rows AS (
    SELECT * REPLACE (xor(pair_key, list_contains($against_lora, implementation)::UBIGINT) AS pair_key)
    FROM matching WHERE implementation IN $implementations
),
base_rows AS (
    (FROM matching WHERE implementation IN $baselines {first_of_each_run}) UNION ALL
    SELECT * REPLACE (xor(pair_key, 1) AS pair_key) FROM matching WHERE implementation = 'lora'
),
ranked AS (
    -- Any run with the baseline outranks those without.
    SELECT *, created_us + if(base_key IS NULL, 0, 1::BIGINT << 60) AS recency FROM paired('own_rows', 'base_rows')
),
newest AS MATERIALIZED (
    SELECT source, kind_key, max(recency) AS latest, arg_max(row_key, recency) AS own_key,
        arg_max_null(base_key, recency) AS base_key, arg_max(status = 'ok', recency) AS ok,
        arg_max_null(speedup, recency) AS speedup
    FROM ranked GROUP BY source, kind_key, backend_key
),
-- A row that failed early has no back end, so a later run on any back end replaces it.
pairs AS (
    SELECT source AS origin, own_key, base_key, speedup FROM newest WHERE ok
    UNION ALL
    SELECT source, own_key, base_key, speedup FROM (FROM newest WHERE NOT ok) AS failed
    ANTI JOIN newest AS later ON later.kind_key = failed.kind_key AND later.latest > failed.latest
),
-- With too many, the slowest stay as well as the fastest, so that no loss is hidden.
kept AS MATERIALIZED (
    SELECT count(*) AS matches, unnest(list_distinct(list_concat(
        max_by(pairs, speedup, $most - $most // 2),
        min_by(pairs, speedup, $most // 2),
        min_by(pairs, own_key, $most // 2) FILTER (speedup IS NULL)
    )), recursive := true)
    FROM pairs GROUP BY origin
)
SELECT
    own.* EXCLUDE (row_key, pair_key, kind_key, profile_ms, operators),
    coalesce(base.implementation, CASE
        WHEN list_contains($against_lora, own.implementation) THEN 'lora'
        WHEN 'peft' IN $baselines THEN 'peft' ELSE $baselines[1] END) AS baseline,
    base.status AS baseline_status,
    base.time_ms AS baseline_time_ms,
    base.peak_mib AS baseline_peak_mib,
    base.message AS baseline_message,
    valid_ms(lora.status, lora.time_ms) AS lora_time_ms,
    valid_ms(tuned.status, tuned.time_ms) AS tuned_time_ms,
    speedup,
    speedup_ends(speedup, own, base)[1] AS speedup_low,
    speedup_ends(speedup, own, base)[2] AS speedup_high,
    matches
FROM visible AS own JOIN kept ON own.row_key = own_key
LEFT JOIN visible AS base ON base.row_key = base_key
LEFT JOIN (FROM visible WHERE implementation = 'lora') AS lora ON lora.pair_key = own.pair_key
LEFT JOIN (FROM visible WHERE implementation = 'lora_tuned') AS tuned ON tuned.pair_key = own.pair_key
ORDER BY speedup IS NULL, own.backend IS NOT DISTINCT FROM 'torch_widened', speedup DESC,
    own.model, own.gpu, own.workload_id, own.implementation
