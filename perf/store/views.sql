-- A run that was copied in twice counts once.
CREATE VIEW results AS
SELECT * EXCLUDE (file)
FROM stored
QUALIFY row_number() OVER (PARTITION BY run_id, workload_id, implementation ORDER BY shipped DESC, file) = 1;

-- Student's t at 97.5%: tabulated, then a series that is within 0.1% beyond the table.
CREATE MACRO t_975(df) AS CASE
    WHEN df > 8 THEN 1.96 + 2.372 / df + 2.823 / df ** 2 + 2.556 / df ** 3
    WHEN df > 0 THEN [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306][df]
END;

-- time_ms is a median where there are samples, and a median's standard error is sqrt(pi / 2) times a mean's.
CREATE MACRO relative_error(time_ms, std_ms, n, samples_ms) AS
    CASE WHEN samples_ms IS NULL THEN 1 ELSE sqrt(pi() / 2) END * std_ms / sqrt(n) / time_ms;

-- The interval is symmetric in log(speedup), whose variance is the sum of the two squared relative errors.
CREATE VIEW speedups AS
WITH timed AS (
    SELECT *, relative_error(time_ms, std_ms, n, samples_ms) AS error
    FROM results
    WHERE status = 'ok' AND time_ms > 0
)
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
    speedup * exp(-t_975(least(own.n, base.n) - 1) * sqrt(own.error ** 2 + base.error ** 2)) AS speedup_low,
    speedup ** 2 / speedup_low AS speedup_high
FROM timed AS own
JOIN timed AS base USING (run_id, workload_id)
WHERE own.implementation != base.implementation;
