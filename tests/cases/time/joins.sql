-- case: interval
SELECT a.id, b.id AS other FROM events a JOIN events b
ON a.kind = b.kind AND b.ts BETWEEN a.ts - INTERVAL '1 second' AND a.ts + INTERVAL '2 seconds';

-- case: interval, LEFT, with a further condition
SELECT a.id, b.id AS other FROM events a LEFT JOIN events b
ON a.n = b.n AND b.ts > a.ts AND b.ts <= a.ts + INTERVAL '20 seconds' AND b.price > a.price;

-- case: interval, FULL, wholly in the past
SELECT a.id, b.id AS other FROM (SELECT * FROM events WHERE ok) a FULL JOIN (SELECT * FROM events WHERE NOT ok) b
ON a.n = b.n AND b.ts >= a.ts - INTERVAL '30 seconds' AND b.ts < a.ts - INTERVAL '10 seconds';

-- case: interval, without a key
SELECT a.id, b.id AS other FROM events a JOIN events b ON b.ts > a.ts AND b.ts < a.ts + INTERVAL '1 second' WHERE a.n = 3;

-- case: nothing follows within an interval
SELECT id FROM events a WHERE NOT EXISTS (
  SELECT 1 FROM events b WHERE b.n = a.n AND b.ts > a.ts AND b.ts < a.ts + INTERVAL '10 seconds');

-- case: a window over an interval join
WITH pairs AS (SELECT a.ts, a.kind FROM events a JOIN events b ON a.n = b.n AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '8 seconds')
SELECT kind, window_start, count(*) AS rows FROM tumble(pairs, ts, INTERVAL '10 seconds') GROUP BY kind, window_start;
-- duckdb:
SELECT a.kind, window_start, count(*) AS rows
FROM windows(10, 10) a JOIN events b ON a.n = b.n AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '8 seconds' GROUP BY ALL;

-- case: the rows of one window
SELECT a.id, b.id AS other FROM tumble(events, ts, INTERVAL '10 seconds') a
LEFT JOIN tumble(events, ts, INTERVAL '10 seconds') b
ON a.window_start = b.window_start AND a.window_end = b.window_end AND a.n = b.n + 1;
-- duckdb:
SELECT a.id, b.id AS other FROM windows(10, 10) a LEFT JOIN windows(10, 10) b ON a.window_start = b.window_start AND a.n = b.n + 1;

-- case: the busiest keys of each hop
WITH counts AS (
  SELECT n, window_start, window_end, count(*) AS rows
  FROM hop(events, ts, INTERVAL '10 seconds', INTERVAL '30 seconds') WHERE n IS NOT NULL GROUP BY n, window_start, window_end)
SELECT n, a.window_start, rows FROM counts a
JOIN (SELECT window_start, window_end, max(rows) AS most FROM counts GROUP BY window_start, window_end) b
ON a.window_start = b.window_start AND a.window_end = b.window_end AND rows >= most;
-- duckdb:
SELECT n, window_start, count(*) AS rows FROM windows(10, 30) WHERE n IS NOT NULL GROUP BY n, window_start
QUALIFY rank() OVER (PARTITION BY window_start ORDER BY count(*) DESC) = 1;

-- case: rows with the aggregate of their window
SELECT id FROM events JOIN (
  SELECT window_end, max(price) AS top FROM tumble(events, ts, INTERVAL '10 seconds') GROUP BY window_start, window_end) w
ON price = top AND ts >= window_end - INTERVAL '10 seconds' AND ts < window_end;
-- duckdb:
SELECT id FROM windows(10, 10) QUALIFY price = max(price) OVER (PARTITION BY window_end);

-- case: each window with the one before
WITH counts AS (
  SELECT kind, window_start, window_end, count(*) AS rows FROM tumble(events, ts, INTERVAL '20 seconds') GROUP BY 1, 2, 3)
SELECT a.kind, a.window_start, a.rows - b.rows AS growth FROM counts a LEFT JOIN counts b ON a.kind = b.kind AND a.window_start = b.window_end;
-- duckdb:
WITH counts AS (SELECT kind, window_start, window_end, count(*) AS rows FROM windows(20, 20) GROUP BY ALL)
SELECT a.kind, a.window_start, a.rows - b.rows AS growth FROM counts a LEFT JOIN counts b ON a.kind = b.kind AND a.window_start = b.window_end;
