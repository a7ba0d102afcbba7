-- An operation takes the longer of its work and its memory traffic.
CREATE VIEW priced_operations AS
SELECT
    dry_run_key, gpu, operator, part, calls,
    greatest(work / work_per_ms, bytes / bytes_per_ms) + calls * {kernel_ms} AS device_ms,
    calls * if(starts_with(operator, 'triton::') AND part = '{rest}', {triton_host_ms},
        {host_ms} * coalesce(factor, 1)) AS host_ms
FROM dry_operations JOIN cards USING (precision) JOIN rates USING (gpu, unit)
LEFT JOIN host_factors USING (implementation)
-- fp16 is shipped only as the stand-in on cards that lack bf16.
WHERE usual_precision OR preset IS NULL;

-- `priced` is this view's rows, kept as a table.
CREATE VIEW pricing AS
SELECT
    dry_run_key, gpu, sum(calls)::BIGINT AS operations, sum(device_ms) AS device_ms, sum(host_ms) AS host_ms,
    map_from_entries(list((part, device_ms) ORDER BY part)) AS profile_ms
FROM (
    SELECT dry_run_key, gpu, part, sum(calls) AS calls, sum(device_ms) AS device_ms, sum(host_ms) AS host_ms
    FROM priced_operations GROUP BY ALL
)
GROUP BY ALL;
CREATE TABLE priced AS FROM pricing;

-- The latest dry run of each job, on each GPU, by its data sheet alone.
CREATE VIEW data_sheet_estimates AS
FROM dry_runs JOIN priced USING (dry_run_key) SEMI JOIN (
    SELECT arg_max(dry_run_key, created_at) AS dry_run_key, gpu FROM dry_runs JOIN priced USING (dry_run_key)
    WHERE shipped OR coalesce(created_at <= getvariable('until'), true)
    GROUP BY workload_id, implementation, gpu
) USING (dry_run_key, gpu);

-- The results that a dry run describes. The paper's `peft` is its own baseline, not an installed PEFT.
CREATE VIEW describable AS
SELECT * REPLACE (if(implementation = 'peft' AND source != 'measured' AND contains(citation, '2603.22276'),
    'peft_paper', implementation) AS implementation)
FROM visible
WHERE gpu IN (SELECT gpu FROM cards) AND status = 'ok' AND time_ms > 0
    AND NOT (starts_with(implementation, 'fused') AND coalesce(backend, 'triton') != 'triton');

CREATE VIEW estimated_and_measured AS
SELECT
    gpu, workload_id, implementation, result.model, run_id, source, result.created_at,
    time_ms, result.peak_mib, estimate.peak_mib AS estimated_mib,
    host_ms > device_ms AS host_bound,
    time_ms / greatest(device_ms, host_ms) AS ratio
FROM describable AS result JOIN data_sheet_estimates AS estimate USING (gpu, workload_id, implementation)
-- Faster than the GPU's peaks allow, it is a mistake.
WHERE time_ms > {lowest_efficiency} * device_ms;

-- One factor for a GPU and one for its host, whatever the model and the implementation.
CREATE VIEW calibrations AS
SELECT
    gpu,
    coalesce(median(ratio) FILTER (NOT host_bound), 1) AS device_factor,
    coalesce(median(ratio) FILTER (host_bound), 1) AS host_factor,
    concat('calibrated on ', count(*), ' ', string_agg(DISTINCT source, ' and ' ORDER BY source),
        if(count(*) = 1, ' result', ' results'), ' from this GPU') AS calibration
FROM estimated_and_measured GROUP BY gpu;

CREATE VIEW estimates AS
WITH calibrated AS (
    SELECT
        * EXCLUDE (device_factor, host_factor) REPLACE (
            device_ms * coalesce(device_factor, 1) AS device_ms,
            host_ms * coalesce(host_factor, 1) AS host_ms,
            map(map_keys(profile_ms), [ms * coalesce(device_factor, 1) FOR ms IN map_values(profile_ms)]) AS profile_ms
        )
    FROM data_sheet_estimates LEFT JOIN calibrations USING (gpu)
), measured AS (
    SELECT gpu, workload_id, implementation, arg_max(run_id, (created_at, run_id)) AS measured_run_id
    FROM estimated_and_measured GROUP BY ALL
)
SELECT
    workload_id, {workload}, preset, shipped, created_at, gpu, implementation,
    greatest(device_ms, host_ms) AS time_ms, device_ms, host_ms, operations, profile_ms,
    peak_mib, peak_mib <= memory_mib AS fits,
    time_error_percent, worst_time_error_percent, memory_error_percent,
    concat('A dry run, priced by the data sheet', ' and ' || calibration, '.') AS basis,
    measured_run_id, versions
FROM calibrated
JOIN cards USING (gpu, precision)
LEFT JOIN measured USING (gpu, workload_id, implementation)
CROSS JOIN checked_errors;

CREATE VIEW estimate_operators AS
SELECT
    workload_id, gpu, implementation, operator, part, sum(calls)::BIGINT AS calls,
    sum(priced_operations.device_ms * coalesce(device_factor, 1)) AS time_ms
FROM data_sheet_estimates JOIN priced_operations USING (dry_run_key, gpu) LEFT JOIN calibrations USING (gpu)
GROUP BY ALL;
