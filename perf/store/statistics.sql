-- The standard error of log(time_ms). For a median it is read off two order statistics (Price and Bonett,
-- 2001), which assumes no shape of the noise and, from nine samples on, is blind to a stalled one.
CREATE MACRO outer_rank(n) AS greatest(1, round((n + 1) / 2 - sqrt(n)))::BIGINT;
CREATE MACRO median_error(sorted, n) AS CASE WHEN n > 1 AND sorted[1] > 0 AND isfinite(sorted[n]) THEN
    ln(sorted[n + 1 - outer_rank(n)] / sorted[outer_rank(n)]) * sqrt(n) / (2 * (n + 1 - 2 * outer_rank(n)))
END;
CREATE MACRO standard_error(time_ms, std_ms, n, samples_ms) AS CASE
    WHEN len(samples_ms) > 0 THEN median_error(list_sort(samples_ms), len(samples_ms))
    WHEN n > 1 AND time_ms > 0 THEN std_ms / sqrt(n) / time_ms
END;

-- Student's t at 97.5%: tabulated, then a series that is within 0.1% beyond the table.
CREATE MACRO t_975(df) AS CASE
    WHEN df > 8 THEN 1.96 + 2.372 / df + 2.823 / df ** 2 + 2.556 / df ** 3
    WHEN df > 0 THEN [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306][df]
END;

-- The factor between a ratio of two times and either end of its 95% interval, with Welch's degrees of freedom.
CREATE MACRO margin(error_a, n_a, error_b, n_b) AS exp(least(
    t_975(coalesce(try_cast(floor(
        1e-9 + (error_a ** 2 + error_b ** 2) ** 2 / (error_a ** 4 / (n_a - 1) + error_b ** 4 / (n_b - 1))
    ) AS BIGINT), 1)) * sqrt(error_a ** 2 + error_b ** 2),
    CASE WHEN error_a + error_b IS NOT NULL THEN 100 END
));
CREATE MACRO valid_ms(status, time_ms) AS CASE WHEN status = 'ok' AND time_ms > 0 AND isfinite(time_ms) THEN time_ms END;
