-- case: scalar, in a filter
SELECT id FROM events WHERE ratio > (SELECT max(ratio) - 0.05 FROM events);

-- case: scalar, in the select list, and without a row
SELECT id, (SELECT count(*) FROM events) AS rows, (SELECT n FROM events WHERE id = 700) AS late FROM events WHERE id % 40 = 0;

-- case: scalar, in HAVING
SELECT n, count(*) AS rows FROM events GROUP BY n HAVING count(*) * 30 > (SELECT count(*) FROM events);

-- case: correlated scalar
SELECT id FROM events a WHERE price = (SELECT min(price) FROM events b WHERE b.n = a.n);

-- case: a correlated count is 0, not NULL
SELECT id, (SELECT count(*) FROM events b WHERE b.n = a.id) AS rows FROM events a WHERE id < 40;

-- case: IN
SELECT id FROM events WHERE n IN (SELECT n FROM events WHERE price > 970);

-- case: NOT IN, without a NULL
SELECT id FROM events WHERE n NOT IN (SELECT n FROM events WHERE price > 970 AND n IS NOT NULL);

-- case: NOT IN, over a NULL that comes later
SELECT id FROM events WHERE n NOT IN (SELECT CASE WHEN id < 650 THEN n END FROM events WHERE n < 5)
UNION ALL SELECT -1;

-- case: NOT IN, over nothing at first
SELECT id FROM events WHERE n NOT IN (SELECT id % 10 FROM events WHERE id > 650);

-- case: EXISTS
SELECT id FROM events a WHERE EXISTS (SELECT 1 FROM events b WHERE b.n = a.n AND b.kind = a.kind AND b.id > a.id + 200);

-- case: NOT EXISTS
SELECT id FROM events a WHERE NOT EXISTS (SELECT 1 FROM events b WHERE b.n = a.n AND b.id > a.id);

-- case: EXISTS, not correlated
SELECT id FROM events WHERE id < 20 AND EXISTS (SELECT 1 FROM events WHERE id > 650);

-- case: EXISTS under OR
SELECT id FROM events a WHERE n = 3 OR EXISTS (SELECT 1 FROM events b WHERE b.id = a.id + 300 AND b.ok);

-- case: one in another
SELECT id FROM events WHERE kind IN (SELECT kind FROM events WHERE price = (SELECT max(price) FROM events WHERE kind IS NOT NULL));

-- case: NOT IN, correlated by another column
SELECT id FROM events a WHERE n NOT IN (SELECT n FROM events b WHERE b.kind = a.kind AND id % 90 = 0);

-- case: EXISTS of an aggregate, which always has a row
SELECT id FROM events a WHERE EXISTS (SELECT count(*) FROM events b WHERE b.id = a.n * 50);

-- case: EXISTS of an aggregate, with HAVING
SELECT id FROM events a WHERE EXISTS (SELECT 1 FROM events b WHERE b.id = a.n * 50 HAVING count(*) = 0);

-- case: IN a count of no rows
SELECT id FROM events a WHERE id % 2 IN (SELECT count(*) FROM events b WHERE b.id = a.n * 50);

-- case: NOT IN a NULL, with a further filter on the value
SELECT id FROM events WHERE n NOT IN (SELECT CASE WHEN id < 650 THEN 0 END FROM events) AND n > 3
UNION ALL SELECT -1;

-- case: EXISTS among the columns
SELECT id, EXISTS (SELECT 1 FROM events b WHERE b.id = a.id * 3 AND b.ok) AS has, NOT EXISTS (SELECT * FROM events WHERE n = 20 AND id < 60) AS lacks
FROM events a WHERE id % 5 = 0;

-- case: IN among the columns
SELECT id, n IN (SELECT n FROM events WHERE id % 70 = 0) AS is_in, n NOT IN (SELECT n FROM events WHERE n > 9) AS is_out
FROM events WHERE id % 5 = 0;

-- case: IN beside an aggregate
SELECT n, count(*) AS rows, n IN (SELECT n FROM events WHERE id % 70 = 1) AS is_in FROM events GROUP BY n;

-- case: scalar subqueries that differ only in a filter
SELECT (SELECT count(*) FROM events WHERE n > 9) AS few, (SELECT count(*) FROM events WHERE n > 1) AS many;
