-- case: without a key
SELECT count(*) AS rows, count(n) AS ns, sum(n) AS total, sum(price) AS spent, avg(ratio) AS mean,
       min(ts) AS first, max(kind) AS top FROM events;

-- case: without a key or a row
SELECT count(*) AS rows, sum(n) AS total, max(kind) AS top FROM events WHERE id < 0;

-- case: by keys with NULLs
SELECT kind, ok, count(*) AS rows, sum(n) AS total, avg(n) AS mean, min(price) AS least, max(ratio) AS most
FROM events GROUP BY kind, ok;

-- case: by a struct and a list, with HAVING
SELECT "user", tags, count(*) AS rows FROM events GROUP BY "user", tags HAVING count(*) > 1;

-- case: DISTINCT and FILTER
SELECT kind, count(DISTINCT n) AS ns, sum(DISTINCT n) AS total, count(*) FILTER (WHERE ok) AS good,
       max(price) FILTER (WHERE n = 3) AS top, count(DISTINCT ok) FILTER (WHERE n > 19) AS oks
FROM events GROUP BY kind;

-- case: functions that can't take a row back
SELECT n, median(ratio) AS median, stddev(ratio) AS spread, bool_and(ok) AS every, bit_or(id) AS bits,
       array_agg(id ORDER BY id DESC) AS ids, string_agg(kind, ',' ORDER BY id) AS kinds,
       first_value(price ORDER BY id) AS first
FROM events GROUP BY n;
-- duckdb:
SELECT n, median(ratio) AS median, stddev(ratio) AS spread, bool_and(ok) AS every, bit_or(id) AS bits,
       list(id ORDER BY id DESC) AS ids, string_agg(kind, ',' ORDER BY id) AS kinds, first(price ORDER BY id) AS first
FROM events GROUP BY n;

-- case: nested, so that groups come and go
SELECT rows, count(*) AS groups, max(n) AS top
FROM (SELECT n, kind, count(*) AS rows FROM events GROUP BY n, kind) GROUP BY rows;

-- case: a result that drops its key
SELECT count(*) % 3 AS rest FROM events GROUP BY n;

-- case: SELECT DISTINCT
SELECT DISTINCT kind, n FROM events;

-- case: ROLLUP
SELECT kind, ok, grouping(kind, ok) AS level, count(*) AS rows, max(n) AS top FROM events GROUP BY ROLLUP (kind, ok);

-- case: CUBE, in which a NULL key looks like a total
SELECT kind, ok, sum(n) AS total FROM events GROUP BY CUBE (kind, ok);

-- case: GROUPING SETS
SELECT kind, n, count(DISTINCT ok) AS oks FROM events GROUP BY GROUPING SETS ((kind), (n), ());

-- case: over UNNEST
SELECT tag, count(*) AS rows FROM events, UNNEST(tags) AS t(tag) GROUP BY tag;

-- case: UNNEST of a result
SELECT kind, unnest([min(n), max(n)]) AS bound FROM events GROUP BY kind;

-- case: beside rows that only come
SELECT kind, count(*) AS n FROM events GROUP BY kind UNION ALL SELECT kind, id FROM events WHERE n = 7;

-- case: DISTINCT of groups that a join has repeated
SELECT DISTINCT g.n FROM (SELECT n FROM events GROUP BY n) g JOIN events e ON e.n = g.n;

-- case: DISTINCT of groups that UNNEST has repeated
SELECT DISTINCT n FROM (SELECT n, unnest([1, 2]) AS copy FROM (SELECT n FROM events GROUP BY n));

-- case: a FILTER that is NULL, and an order that has a key twice
SELECT kind, first_value(id ORDER BY id, id DESC) FILTER (WHERE n <= id) AS first,
       last_value(id ORDER BY id) FILTER (WHERE n < 1) AS last
FROM events GROUP BY kind;
-- duckdb:
SELECT kind, min(id) FILTER (WHERE n <= id) AS first, max(id) FILTER (WHERE n < 1) AS last
FROM events GROUP BY kind;

-- case: a new group has only NULLs, while the old ones have values
SELECT id / 300 AS third, id % 2 AS odd, max(CASE WHEN id < 600 OR id % 2 = 0 THEN id END) AS last
FROM (SELECT CASE WHEN id % 5 = 0 THEN id % 300 ELSE id END AS id FROM events) GROUP BY 1, 2;
-- duckdb:
SELECT id // 300 AS third, id % 2 AS odd, max(CASE WHEN id < 600 OR id % 2 = 0 THEN id END) AS last
FROM (SELECT CASE WHEN id % 5 = 0 THEN id % 300 ELSE id END AS id FROM events) GROUP BY 1, 2;

-- case: grouping sets of keys that are sorted
SELECT kind, n, max(place) AS last
FROM (SELECT kind, n, row_number() OVER (PARTITION BY kind ORDER BY n NULLS LAST) AS place FROM events)
GROUP BY GROUPING SETS ((kind, n), (n), ());

-- case: grouping sets of a key that is constant
SELECT n, kind, count(*) AS events FROM events WHERE n = 3
GROUP BY CUBE (n, kind) ORDER BY n NULLS FIRST, kind NULLS LAST, events LIMIT 4;

-- case: keys that aren't selected, of which a computed one stands before the key below
SELECT count(*) AS events FROM (SELECT count(*) % 2 AS odd, n FROM events GROUP BY n) GROUP BY odd, n;

-- case: a false filter on a constant, above an aggregate of all rows
SELECT * FROM (SELECT DISTINCT rows, CAST(NULL AS INT) AS none FROM (SELECT count(*) AS rows FROM events))
WHERE none IS NOT NULL
UNION ALL SELECT * FROM (SELECT count(*), 1 AS one FROM events GROUP BY ROLLUP (kind)) WHERE one > 2
UNION ALL SELECT count(*), 2 FROM events HAVING now() < TIMESTAMPTZ '2000-01-01 00:00:00+00'
UNION ALL SELECT count(*), 3 FROM events HAVING now() > TIMESTAMPTZ '2000-01-01 00:00:00+00';
