-- case: inner, on keys with NULLs
SELECT a.id, b.id AS other FROM events a JOIN events b ON a.n = b.n AND a.kind = b.kind WHERE a.id % 9 = 0;

-- case: NULL equal to NULL
SELECT a.id, b.id AS other FROM events a JOIN events b ON a.n IS NOT DISTINCT FROM b.n
WHERE a.id % 20 = 0 AND b.id % 7 = 0;

-- case: rows that are there many times
SELECT a.kind, b.ok FROM (SELECT kind, n FROM events WHERE id % 9 = 0) a JOIN (SELECT ok, n FROM events WHERE id % 8 = 0) b USING (n);

-- case: LEFT, with a further condition
SELECT a.id, b.id AS other, b."user" FROM events a LEFT JOIN events b ON a.id = b.n * 40 AND a.price < b.price AND a.ok;

-- case: RIGHT
SELECT a.id, b.id AS other FROM (SELECT * FROM events WHERE ok) a RIGHT JOIN events b ON a.id = b.id + 400;

-- case: FULL, with a further condition
SELECT a.id, b.id AS other FROM (SELECT * FROM events WHERE id % 11 = 0) a
FULL JOIN (SELECT * FROM events WHERE id % 13 = 0) b ON a.n = b.n AND a.ratio < b.ratio;

-- case: FULL, of two aggregates
SELECT a.rows AS good, b.rows AS bad FROM (SELECT n, kind, count(*) AS rows FROM events WHERE ok GROUP BY n, kind) a
FULL JOIN (SELECT n, kind, count(*) AS rows FROM events WHERE NOT ok GROUP BY n, kind) b ON a.n = b.n AND a.kind = b.kind;

-- case: LEFT, without an equality
SELECT a.id, b.id AS other FROM (SELECT * FROM events WHERE id % 30 = 0) a
LEFT JOIN (SELECT * FROM events WHERE id % 40 = 1) b ON a.n > b.n + 8;

-- case: CROSS
SELECT a.id, b.kind FROM (SELECT id FROM events WHERE id % 50 = 0) a CROSS JOIN (SELECT DISTINCT kind FROM events) b;

-- case: SEMI
SELECT a.id FROM events a LEFT SEMI JOIN events b ON a.n = b.n AND b.price > a.price + 700;
-- duckdb:
SELECT a.id FROM events a SEMI JOIN events b ON a.n = b.n AND b.price > a.price + 700;

-- case: ANTI
SELECT a.id FROM events a LEFT ANTI JOIN events b ON a.n = b.n AND b.price > a.price;
-- duckdb:
SELECT a.id FROM events a ANTI JOIN events b ON a.n = b.n AND b.price > a.price;

-- case: three tables, under an aggregate
SELECT a.kind, count(*) AS rows, count(c.id) AS matched, max(c.price) AS top
FROM events a JOIN events b ON a.n = b.id LEFT JOIN events c ON c.id = a.id + b.n GROUP BY a.kind;

-- case: with its own aggregate
SELECT id, e.n FROM events e JOIN (SELECT n, max(price) AS top FROM events GROUP BY n) m ON e.n = m.n AND e.price = m.top;

-- case: with constants
SELECT name, count(id) AS rows FROM (VALUES ('a', 'first'), ('q', 'never'), (NULL, 'none')) AS v(kind, name)
LEFT JOIN events USING (kind) GROUP BY name;

-- case: NULL matches NULL in one key of three tables, and not in the other
WITH few AS (SELECT * FROM events WHERE id % 20 = 0)
SELECT a.id, b.id AS b, c.id AS c
FROM few a JOIN few b ON (a.n IS NOT DISTINCT FROM b.n) JOIN few c ON c.kind = a.kind
UNION ALL SELECT a.id, b.id, c.id
FROM few a JOIN few b ON a.n = b.n JOIN few c ON (c.kind IS NOT DISTINCT FROM a.kind);

-- case: a filter above an outer join, on names that both sides have
SELECT b.id, coalesce(a.n, b.n) AS n FROM events a RIGHT JOIN events b ON a.id = b.id + 400
WHERE coalesce(a.n, b.n) >= a.id % 10;

-- case: IS DISTINCT FROM binds more tightly than AND
SELECT a.id, b.id AS other FROM events a JOIN events b ON a.n IS NOT DISTINCT FROM b.n AND a.ok IS DISTINCT FROM b.ok AND a.id < b.id
WHERE a.id % 20 = 0 AND b.id % 7 = 0;

-- case: the key of LEFT JOIN USING, whose right side sorts first
SELECT * FROM (SELECT id, n FROM events WHERE id % 30 = 0) z LEFT JOIN (SELECT n, id AS other FROM events WHERE id % 90 = 1) a USING (n);

-- case: the key of RIGHT JOIN USING
SELECT n, a.n AS own, count(*) AS rows FROM (SELECT n FROM events WHERE n < 5 AND id % 9 = 0) a
RIGHT JOIN (SELECT n FROM events WHERE id % 8 = 0) b USING (n) WHERE n <> 7 GROUP BY n, a.n;

-- case: the keys of NATURAL FULL JOIN
SELECT * FROM (SELECT n, kind, id FROM events WHERE id % 30 = 0) a NATURAL FULL JOIN (SELECT kind, n, ok FROM events WHERE id % 31 = 1) b;

-- case: one key through several joins
SELECT *, b.n AS second FROM (SELECT DISTINCT n, 1 AS x FROM events WHERE n < 5) c
FULL JOIN (SELECT DISTINCT n, 2 AS y FROM events WHERE n % 2 = 0) b USING (n)
FULL JOIN (SELECT DISTINCT n, 3 AS z FROM events WHERE n > 15) a USING (n)
LEFT JOIN (SELECT DISTINCT n, 4 AS w FROM events WHERE n % 3 = 0) d USING (N);

-- case: the key of USING is the left side's column
SELECT z.n, count(*) AS rows FROM (SELECT n FROM events WHERE id % 9 = 0) z LEFT JOIN (SELECT DISTINCT n FROM events) a USING (n)
JOIN (SELECT DISTINCT n FROM events WHERE ok) b USING (n) WHERE n > 0 GROUP BY n, z.n;

-- case: a join by USING with a name of its own
SELECT j.* FROM ((SELECT DISTINCT n, 1 AS x FROM events WHERE n < 5) a FULL JOIN (SELECT DISTINCT n, 2 AS y FROM events WHERE n > 2) b USING (n)) j;
