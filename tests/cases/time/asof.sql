-- case: the latest row of a key
SELECT a.id, b.id AS other, b.price FROM events a
ASOF JOIN (SELECT * FROM events WHERE ok) b ON a.kind = b.kind AND a.ts >= b.ts;

-- case: LEFT, strictly before, with nested values
SELECT a.id, a.tags, b."user", b.tags AS earlier FROM events a ASOF LEFT JOIN events b ON a.n = b.n AND a.ts > b.ts;

-- case: the next row, without a key
SELECT a.id, b.id AS other FROM events a ASOF LEFT OUTER JOIN (SELECT * FROM events WHERE n = 3) b ON b.ts >= a.ts;

-- case: strictly after, on keys of different types
SELECT a.id, b.id AS other FROM events a ASOF JOIN events b ON a.n = b.id % 7 AND a.ok = b.ok AND a.ts < b.ts;

-- case: a filter doesn't change the match
SELECT a.id, b.id AS other FROM events a ASOF JOIN events b ON a.kind = b.kind AND a.ts > b.ts WHERE b.ok AND a.n > 5;

-- case: two in a row
SELECT a.id, b.id AS by_kind, c.id AS by_n FROM events a
ASOF JOIN events b ON a.kind = b.kind AND a.ts > b.ts
ASOF LEFT JOIN events c ON b.n = c.n AND a.ts > c.ts;

-- case: MATCH_CONDITION keeps every left row
SELECT a.id, b.id AS other FROM events a ASOF JOIN events b MATCH_CONDITION (a.ts > b.ts) ON a.kind = b.kind;
-- duckdb:
SELECT a.id, b.id AS other FROM events a ASOF LEFT JOIN events b ON a.ts > b.ts AND a.kind = b.kind;

-- case: of equal times the greatest row wins, also by columns that aren't selected
WITH rates AS (SELECT kind, window_end, ok, n FROM tumble(events, ts, INTERVAL '10 seconds'))
SELECT a.id, b.n FROM events a ASOF JOIN rates b ON a.kind = b.kind AND a.ts >= b.window_end;
-- duckdb:
SELECT a.id, b.n FROM events a JOIN windows(10, 10) b ON a.kind = b.kind AND a.ts >= b.window_end
QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY b.window_end DESC, b.ok DESC NULLS LAST, b.n DESC NULLS LAST) = 1;

-- case: on a number with NULLs
SELECT a.id, b.ratio FROM events a ASOF LEFT JOIN events b ON a.ok = b.ok AND a.ratio > b.ratio;

-- case: under an aggregate that reads no column
SELECT count(*) AS rows FROM events a ASOF JOIN events b ON a.kind = b.kind AND a.ts > b.ts;
