-- `pairs`: each implementation beside the baseline of its own run, failed rows included, from the newest run
-- of each kind. A query follows. Rows are narrow until the end, since there may be a million.
WITH matching AS MATERIALIZED (
    SELECT
        row_key, pair_key, kind_key, hash(backend) AS backend_key, source, implementation, status, time_ms,
        relative_error, n, coalesce(epoch_us(created_at), 0) AS created_us
    FROM visible
    WHERE ($source IS NULL OR source = $source)
        AND phase = $phase
        AND (implementation IN $implementations OR implementation = $baseline)
        AND (len($model) = 0 OR model IN $model)
        AND (len($gpu) = 0 OR gpu IN $gpu)
        AND (len($precision) = 0 OR precision IN $precision)
        AND ($rank IS NULL OR rank = $rank)
        AND ($published_rank IS NULL OR source != 'published' OR rank = $published_rank)
        AND ($run_id IS NULL OR run_id = $run_id)
        AND (len($run_ids) = 0 OR run_id IN $run_ids)
        AND ($dropout IS NULL OR dropout = $dropout)
        AND ($quantization IS NULL OR quantization = $quantization)
        AND ($extras OR NOT (shipped AND (model LIKE 'linear-%' OR backend = 'torch_widened')))
),
own_rows AS (
    FROM matching WHERE implementation != $baseline OR ($with_baseline AND implementation IN $implementations)
),
base_rows AS (FROM matching WHERE implementation = $baseline),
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
)
