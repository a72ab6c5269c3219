CREATE TABLE t (ts TIMESTAMP, k VARCHAR, n INT, WATERMARK FOR ts AS ts - INTERVAL '1 hour')
WITH (path = 'in', format = 'json');

CREATE TABLE lake.n.copy PARTITIONED BY (k) AS SELECT * FROM t;

CREATE TABLE lake.n.windows AS
SELECT k, window_end, count(*) AS rows, count(DISTINCT n % 2) AS kinds, sum(n) AS total,
       avg(n) AS mean, min(n) AS least, array_agg(n ORDER BY ts) AS ns
FROM hop(t, ts, INTERVAL '1 minute', INTERVAL '2 minutes')
GROUP BY k, window_end;
