-- case: the top rows of each window
SELECT window_start, id, row_number() OVER (PARTITION BY window_start, window_end ORDER BY price DESC NULLS LAST, id) AS nth
FROM tumble(events, ts, INTERVAL '10 seconds') QUALIFY nth <= 2;
-- duckdb:
SELECT window_start, id, row_number() OVER (PARTITION BY window_start ORDER BY price DESC NULLS LAST, id) AS nth
FROM windows(10, 10) QUALIFY nth <= 2;

-- case: the top keys of each hop
SELECT window_end, kind FROM hop(events, ts, INTERVAL '10 seconds', INTERVAL '30 seconds') GROUP BY window_end, kind
QUALIFY rank() OVER (PARTITION BY window_end ORDER BY count(*) DESC) <= 2;
-- duckdb:
SELECT window_end, kind FROM windows(10, 30) GROUP BY window_end, kind
QUALIFY rank() OVER (PARTITION BY window_end ORDER BY count(*) DESC) <= 2;

-- case: the first row of each key
SELECT n, id FROM events QUALIFY row_number() OVER (PARTITION BY n ORDER BY ts) = 1;

-- case: the last row of each key
SELECT n, id FROM events QUALIFY row_number() OVER (PARTITION BY n ORDER BY ts DESC) = 1;

-- case: OVER a stretch of time
SELECT id, count(*) OVER recent AS rows, max(price) OVER recent AS top, avg(ratio) OVER recent AS mean FROM events
WINDOW recent AS (PARTITION BY kind ORDER BY ts RANGE BETWEEN INTERVAL '10 seconds' PRECEDING AND CURRENT ROW);

-- case: OVER the last rows
SELECT id, sum(n) OVER (PARTITION BY kind ORDER BY ts ROWS BETWEEN 3 PRECEDING AND CURRENT ROW) AS total FROM events;

-- case: OVER all rows so far
SELECT id, sum(price) OVER own AS spent, row_number() OVER own AS nth, lag(id, 2) OVER own AS before, first_value(id) OVER own AS first
FROM events WINDOW own AS (PARTITION BY ok ORDER BY ts);

-- case: OVER rows that are yet to come
SELECT id, lead(id) OVER (PARTITION BY n ORDER BY ts) AS after,
       count(*) OVER (ORDER BY ts RANGE BETWEEN CURRENT ROW AND INTERVAL '3 seconds' FOLLOWING) AS soon
FROM events;

-- case: OVER the windows of a key
SELECT kind, window_start, count(*) - lag(count(*)) OVER (PARTITION BY kind ORDER BY window_start) AS growth
FROM tumble(events, ts, INTERVAL '20 seconds') GROUP BY kind, window_start;
-- duckdb:
SELECT kind, window_start, count(*) - lag(count(*)) OVER (PARTITION BY kind ORDER BY window_start) AS growth
FROM windows(20, 20) GROUP BY kind, window_start;

-- case: a total over windows
SELECT kind, max(rows) AS busiest
FROM (SELECT kind, count(*) AS rows FROM tumble(events, ts, INTERVAL '10 seconds') GROUP BY kind, window_start) GROUP BY kind;
-- duckdb:
SELECT kind, max(rows) AS busiest FROM (SELECT kind, count(*) AS rows FROM windows(10, 10) GROUP BY kind, window_start) GROUP BY kind;

-- case: a RANGE frame that is often empty
SELECT id, count(n) OVER earlier AS before, sum(n) FILTER (WHERE ok) OVER earlier AS total FROM events
WINDOW earlier AS (PARTITION BY n ORDER BY ts RANGE BETWEEN INTERVAL '9 seconds' PRECEDING AND INTERVAL '1 second' PRECEDING);
