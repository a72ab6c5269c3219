-- case: tumble by a key with NULLs
SELECT kind, window_start, window_end, count(*) AS rows, count(n) AS ns, sum(n) AS total,
       sum(price) AS spent, avg(ratio) AS mean, min(ts) AS first, max(kind) AS top
FROM tumble(events, ts, INTERVAL '10 seconds') GROUP BY kind, window_start, window_end;
-- duckdb:
SELECT kind, window_start, window_end, count(*) AS rows, count(n) AS ns, sum(n) AS total,
       sum(price) AS spent, avg(ratio) AS mean, min(ts) AS first, max(kind) AS top
FROM windows(10, 10) GROUP BY ALL;

-- case: tumble without a key, by its end, with HAVING
SELECT window_end, count(*) AS rows FROM tumble(events, ts, INTERVAL '7 seconds')
WHERE ok GROUP BY window_end HAVING count(*) > 7;
-- duckdb:
SELECT window_end, count(*) AS rows FROM windows(7, 7) WHERE ok GROUP BY ALL HAVING count(*) > 7;

-- case: hop by two keys
SELECT n % 2 AS parity, ok, window_start, count(*) AS rows, max(price) AS top
FROM hop(events, ts, INTERVAL '2 seconds', INTERVAL '10 seconds') GROUP BY 1, 2, 3;
-- duckdb:
SELECT n % 2 AS parity, ok, window_start, count(*) AS rows, max(price) AS top FROM windows(2, 10) GROUP BY ALL;

-- case: hop whose slide doesn't divide its size
SELECT n, window_end, sum(id) AS ids
FROM hop(events, ts, INTERVAL '6 seconds', INTERVAL '15 seconds') GROUP BY n, window_end;
-- duckdb:
SELECT n, window_end, sum(id) AS ids FROM windows(6, 15) GROUP BY ALL;

-- case: hop whose edges are computed on
SELECT window_start, count(*) FILTER (WHERE ts < window_start + INTERVAL '3 seconds') AS early, max(window_end) AS until
FROM hop(events, ts, INTERVAL '4 seconds', INTERVAL '10 seconds')
WHERE window_start >= '1969-12-31 23:59:00' GROUP BY window_start;
-- duckdb:
SELECT window_start, count(*) FILTER (WHERE ts < window_start + INTERVAL '3 seconds') AS early, max(window_end) AS until
FROM windows(4, 10) WHERE window_start >= '1969-12-31 23:59:00' GROUP BY ALL;

-- case: DISTINCT and FILTER in aggregates
SELECT window_start, count(DISTINCT kind) AS kinds, sum(DISTINCT n) AS total, avg(n) FILTER (WHERE ok) AS mean,
       count(DISTINCT n) FILTER (WHERE price > 500) AS dear
FROM hop(events, ts, INTERVAL '20 seconds', INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT window_start, count(DISTINCT kind) AS kinds, sum(DISTINCT n) AS total, avg(n) FILTER (WHERE ok) AS mean,
       count(DISTINCT n) FILTER (WHERE price > 500) AS dear
FROM windows(20, 60) GROUP BY ALL;

-- case: ordered aggregates
SELECT ok, window_start, array_agg(id ORDER BY ts) AS ids, string_agg(kind, '|' ORDER BY ts) AS kinds,
       first_value(n ORDER BY ts) AS first, last_value(kind ORDER BY ts) AS last, nth_value(id, 2 ORDER BY ts) AS second
FROM hop(events, ts, INTERVAL '30 seconds', INTERVAL '1 minute') GROUP BY ok, window_start;
-- duckdb:
SELECT ok, window_start, list(id ORDER BY ts) AS ids, string_agg(kind, '|' ORDER BY ts) AS kinds,
       first(n ORDER BY ts) AS first, last(kind ORDER BY ts) AS last, list(id ORDER BY ts)[2] AS second
FROM windows(30, 60) GROUP BY ALL;

-- case: statistics
SELECT window_start, median(ratio) AS median, stddev(ratio) AS spread, corr(ratio, n) AS corr, regr_slope(ratio, n) AS slope,
       percentile_cont(0.25) WITHIN GROUP (ORDER BY ratio) AS quartile, bool_or(ok) AS some, bit_xor(id) AS bits,
       approx_distinct(kind) AS kinds
FROM tumble(events, ts, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT window_start, median(ratio) AS median, stddev(ratio) AS spread, corr(ratio, n) AS corr, regr_slope(ratio, n) AS slope,
       quantile_cont(ratio, 0.25) AS quartile, bool_or(ok) AS "some", bit_xor(id) AS bits, count(DISTINCT kind) AS kinds
FROM windows(60, 60) GROUP BY ALL;

-- case: SELECT DISTINCT by window, on a struct
SELECT DISTINCT window_start, "user" FROM tumble(events, ts, INTERVAL '1 minute');
-- duckdb:
SELECT DISTINCT window_start, "user" FROM windows(60, 60);

-- case: a window over a CTE with UNNEST and UNION ALL
WITH words AS (SELECT ts AS at, unnest(tags) AS word FROM events UNION ALL SELECT ts, kind FROM events)
SELECT word, window_start, count(*) AS rows FROM tumble(words, at, INTERVAL '30 seconds') GROUP BY word, window_start;
-- duckdb:
SELECT word, window_start, count(*) AS rows
FROM (SELECT window_start, unnest(tags) AS word FROM windows(30, 30) UNION ALL SELECT window_start, kind FROM windows(30, 30))
GROUP BY ALL;

-- case: a window on a time without a watermark
SELECT window_start, count(*) AS rows
FROM tumble((SELECT date_trunc('second', ts) AS t FROM events), t, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT window_start, count(*) AS rows FROM windows(60, 60) GROUP BY ALL;

-- case: a window over a window
WITH seconds AS (
  SELECT kind, window_start AS t, count(*) AS rows FROM tumble(events, ts, INTERVAL '5 seconds') GROUP BY kind, window_start)
SELECT window_start, max(rows) AS busiest FROM tumble(seconds, t, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT date_trunc('minute', window_start) AS window_start, max(rows) AS busiest
FROM (SELECT kind, window_start, count(*) AS rows FROM windows(5, 5) GROUP BY ALL) GROUP BY 1;

-- case: windows without an aggregate, beside an aggregate
SELECT id, window_start FROM hop(events, ts, INTERVAL '5 seconds', INTERVAL '10 seconds')
UNION ALL SELECT count(*), window_start FROM tumble(events, ts, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT id, window_start FROM windows(5, 10) UNION ALL SELECT count(*), window_start FROM windows(60, 60) GROUP BY ALL;

-- case: aggregates whose partials are merged from several panes
SELECT window_start, percentile_cont(0.75) WITHIN GROUP (ORDER BY ratio) AS high, median(ratio) AS median,
       var_pop(n) AS spread, covar_pop(n, ratio) AS together, max(n ORDER BY id) AS top, avg(n ORDER BY id) AS mean
FROM hop(events, ts, INTERVAL '10 seconds', INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT window_start, quantile_cont(ratio, 0.75) AS high, median(ratio) AS median,
       var_pop(n) AS spread, covar_pop(n, ratio) AS together, max(n) AS top, avg(n) AS mean
FROM windows(10, 60) GROUP BY ALL;

-- case: bit_xor of distinct values
SELECT window_start, bit_xor(DISTINCT n) AS bits FROM tumble(events, ts, INTERVAL '10 seconds') GROUP BY window_start;
-- duckdb:
SELECT window_start, bit_xor(DISTINCT n) AS bits FROM windows(10, 10) GROUP BY ALL;

-- case: FILTER guards its aggregate's argument
SELECT window_start, count(*) AS rows, sum(100 % n) FILTER (WHERE n <> 0) AS rest, round(sum(price), 1) AS spent
FROM tumble(events, ts, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT window_start, count(*) AS rows, sum(100 % nullif(n, 0)) AS rest, round(sum(price), 1) AS spent
FROM windows(60, 60) GROUP BY ALL;
