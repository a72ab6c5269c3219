CREATE TABLE t (
  id BIGINT, k VARCHAR, n INT, x DOUBLE, ts TIMESTAMP,
  WATERMARK FOR ts AS ts - INTERVAL '20 seconds'
) WITH (path = 'in', format = 'json');

CREATE VIEW latest AS
SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY n ORDER BY id DESC) AS age FROM t) WHERE age = 1;

CREATE VIEW results (operator, result) AS
SELECT 'aggregate', concat_ws(' ', k, count(*), sum(n), avg(x), max(id), count(DISTINCT n), median(n))
FROM t GROUP BY k
UNION ALL
SELECT 'aggregate of changes', concat_ws(' ', k, sum(x), min(id), median(n)) FROM latest GROUP BY k
UNION ALL
SELECT DISTINCT 'distinct', concat_ws(' ', k, n % 2) FROM t
UNION ALL
SELECT 'join', concat_ws(' ', a.id, b.id) FROM t a FULL JOIN latest b ON a.id = b.n * 3 AND a.k <> b.k
UNION ALL
SELECT 'top', id::VARCHAR FROM (SELECT id FROM latest ORDER BY x DESC, id LIMIT 2 OFFSET 1)
UNION ALL
SELECT 'over', concat_ws(' ', id, lead(id) OVER (PARTITION BY k ORDER BY id)) FROM t
UNION ALL
SELECT 'over in time', concat_ws(' ', id, sum(n) OVER (PARTITION BY k ORDER BY ts)) FROM t
UNION ALL
SELECT 'session', concat_ws(' ', k, window_end, count(*))
FROM session(t, ts, INTERVAL '25 seconds', k) GROUP BY k, window_end
UNION ALL
SELECT 'interval join', concat_ws(' ', a.id, b.id)
FROM t a LEFT JOIN t b ON a.n = b.n AND b.ts BETWEEN a.ts + INTERVAL '1 second' AND a.ts + INTERVAL '1 minute'
UNION ALL
SELECT 'asof', concat_ws(' ', a.id, b.id) FROM t a ASOF JOIN t b ON a.k = b.k AND a.ts > b.ts
UNION ALL
SELECT 'clock', id::VARCHAR FROM t WHERE ts > now() - INTERVAL '1000 years' AND n = 1;

CREATE TABLE lake.n.results AS SELECT * FROM results;
CREATE TABLE lake.n.latest WITH (format_version = 3) AS SELECT n, id FROM latest;
