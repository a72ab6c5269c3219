-- case: a scalar that is no aggregate
SELECT id, (SELECT kind FROM events b WHERE b.id = a.n) AS other FROM events a WHERE id % 5 = 0;

-- case: the latest row before each
SELECT id, (SELECT price FROM events b WHERE b.kind = a.kind AND b.id < a.id AND b.id % 7 = 0 ORDER BY id DESC LIMIT 1) AS last
FROM events a WHERE id % 30 = 0;

-- case: aggregates by an inequality, and of the outer row
SELECT id, (SELECT count(*) + a.n FROM events b WHERE b.n > a.n OR b.id = a.n) AS above,
  (SELECT count(*) FROM events b WHERE b.n IS NOT DISTINCT FROM a.n HAVING count(*) > 30) AS alike
FROM events a WHERE id % 30 = 0;

-- case: LATERAL, with a limit and an offset
SELECT a.n, best.* FROM (SELECT DISTINCT n FROM events) a
LEFT JOIN LATERAL (SELECT id FROM events b WHERE b.n = a.n ORDER BY ratio DESC NULLS LAST, id LIMIT 2 OFFSET 1) best ON best.id % 2 = 0;

-- case: LATERAL, with a window
SELECT a.id, x.* FROM events a, LATERAL (SELECT b.id AS other, row_number() OVER (ORDER BY b.id) AS nth FROM events b WHERE b.n = a.n AND b.id % 11 = 0) x
WHERE a.id % 40 = 0;

-- case: LATERAL, with DISTINCT, and of the outer row alone
SELECT a.id, x.kind, y.twice FROM (SELECT id, n FROM events WHERE id % 40 = 0) a,
LATERAL (SELECT DISTINCT kind FROM events b WHERE b.n > a.n + 10 AND b.id % 5 = 0) x, LATERAL (SELECT a.n * 2 AS twice) y;

-- case: EXISTS past an OFFSET, and of a UNION
SELECT id FROM events a WHERE id % 9 = 0 AND (EXISTS (SELECT 1 FROM events b WHERE b.n = a.n LIMIT 1 OFFSET 30)
  OR EXISTS (SELECT 1 FROM events b WHERE b.id = a.n * 50 UNION ALL SELECT 2 FROM events b WHERE b.n = a.id));

-- case: in the condition of an outer join
SELECT id FROM events a WHERE id % 20 = 0 AND EXISTS (
  SELECT 1 FROM events b LEFT JOIN events c ON c.id = b.id + 1 AND c.kind = a.kind WHERE c.id IS NULL AND b.id = a.n);

-- case: on both sides of a full join
SELECT id, (SELECT count(*) FROM (SELECT DISTINCT kind FROM events WHERE n = a.n AND id < 200) b
  FULL JOIN (SELECT DISTINCT kind FROM events WHERE n = a.n + 1 AND id < 200) c ON b.kind = c.kind) AS kinds
FROM events a WHERE id % 30 = 0;

-- case: two levels up
SELECT id FROM events a WHERE id % 15 = 0 AND EXISTS (
  SELECT 1 FROM events b WHERE b.id = a.n AND NOT EXISTS (SELECT 1 FROM events c WHERE c.id = b.n AND c.kind = a.kind));

-- case: in an aggregate, an order and a join's condition
SELECT a.n, sum(CASE WHEN EXISTS (SELECT 1 FROM events c WHERE c.id = a.id * 2 AND c.ok) THEN 1 ELSE 0 END) AS doubled
FROM (SELECT * FROM events WHERE id % 12 = 0) a
LEFT JOIN events b ON b.id = a.id + 1 AND b.n > (SELECT avg(n) FROM events WHERE id % 50 = 0) WHERE b.id IS NULL
GROUP BY a.n ORDER BY (SELECT count(*) FROM events d WHERE d.n = a.n), a.n NULLS FIRST LIMIT 6;

-- case: ANY and ALL among the columns
SELECT id, n > ALL (SELECT n FROM events b WHERE b.id % 150 = 1 AND b.kind = a.kind) AS is_top,
  n < ANY (SELECT n FROM events WHERE id % 200 = 3) AS is_below
FROM events a WHERE id % 50 = 0;

-- case: in the conditions of joins
SELECT a.id, b.id AS other, c.id AS third
FROM (SELECT * FROM events WHERE id % 20 = 0) a
JOIN events b ON b.n = a.n AND b.id = (SELECT max(id) FROM events x WHERE x.n = b.n AND x.kind = a.kind)
LEFT JOIN events c ON c.id = a.id + 1 AND EXISTS (SELECT 1 FROM events x WHERE x.id = c.n AND x.ok);

-- case: a subquery as the value of IN
SELECT id FROM events a WHERE id % 30 = 0
AND (SELECT min(id) FROM events b WHERE b.n = a.n) IN (SELECT n FROM events c WHERE c.kind = a.kind AND c.id % 9 = 0);
