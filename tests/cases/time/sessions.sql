-- case: by a key with NULLs
SELECT kind, window_start, window_end, count(*) AS rows, sum(n) AS total
FROM session(events, ts, INTERVAL '3 seconds', kind) GROUP BY kind, window_start, window_end;
-- duckdb:
SELECT kind, window_start, window_end, count(*) AS rows, sum(n) AS total FROM sessions(3, kind) GROUP BY ALL;

-- case: without a key
SELECT window_start, window_end, count(*) AS rows
FROM session(events, ts, INTERVAL '1 second') GROUP BY window_start, window_end;
-- duckdb:
SELECT window_start, window_end, count(*) AS rows FROM sessions(1, 0) GROUP BY ALL;

-- case: by two keys of which one is computed, without an aggregate
SELECT id, window_start, window_end FROM session(events, ts, INTERVAL '5 seconds', n % 2, ok);
-- duckdb:
SELECT id, window_start, window_end FROM sessions(5, (n % 2, ok));

-- case: a filter doesn't change the sessions
SELECT id, window_end FROM session(events, ts, INTERVAL '3 seconds', kind) WHERE ok AND kind <> 'a';
-- duckdb:
SELECT id, window_end FROM sessions(3, kind) WHERE ok AND kind <> 'a';

-- case: grouped by other columns than their keys
SELECT ok, window_start, count(DISTINCT kind) AS kinds, max(window_end) AS until
FROM session(events, ts, INTERVAL '2 seconds', kind) GROUP BY ok, window_start;
-- duckdb:
SELECT ok, window_start, count(DISTINCT kind) AS kinds, max(window_end) AS until FROM sessions(2, kind) GROUP BY ALL;

-- case: with a greatest length
SELECT kind, window_start, window_end, count(*) AS rows
FROM session(events, ts, INTERVAL '4 seconds', kind, max_length => INTERVAL '9 seconds')
GROUP BY kind, window_start, window_end;
-- duckdb:
WITH RECURSIVE numbered AS (SELECT kind, ts, row_number() OVER (PARTITION BY kind ORDER BY ts) AS nth FROM events),
walk AS (
  SELECT *, ts AS window_start FROM numbered WHERE nth = 1
  UNION ALL
  SELECT b.*, if(b.ts < least(a.ts + INTERVAL 4 SECOND, a.window_start + INTERVAL 9 SECOND), a.window_start, b.ts)
  FROM walk a JOIN numbered b ON a.kind IS NOT DISTINCT FROM b.kind AND b.nth = a.nth + 1)
SELECT kind, window_start, least(max(ts) + INTERVAL 4 SECOND, window_start + INTERVAL 9 SECOND) AS window_end, count(*) AS rows
FROM walk GROUP BY kind, window_start;

-- case: a window over sessions
WITH visits AS (SELECT window_end AS ended, count(*) AS rows FROM session(events, ts, INTERVAL '3 seconds', kind) GROUP BY kind, window_start, window_end)
SELECT window_start, max(rows) AS longest FROM tumble(visits, ended, INTERVAL '1 minute') GROUP BY window_start;
-- duckdb:
SELECT date_trunc('minute', window_end) AS window_start, max(rows) AS longest
FROM (SELECT window_end, count(*) AS rows FROM sessions(3, kind) GROUP BY kind, window_end) GROUP BY 1;
