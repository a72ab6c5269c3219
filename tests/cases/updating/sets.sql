-- case: UNION
SELECT kind, n FROM events WHERE ok UNION SELECT kind, n + 1 FROM events WHERE NOT ok;

-- case: EXCEPT
SELECT kind, n FROM events WHERE ok EXCEPT SELECT kind, n FROM events WHERE NOT ok;

-- case: INTERSECT
SELECT kind, n FROM events WHERE ok INTERSECT SELECT kind, n FROM events WHERE NOT ok;

-- case: EXCEPT ALL
SELECT kind, n FROM events WHERE ok EXCEPT ALL SELECT kind, n FROM events WHERE NOT ok;

-- case: INTERSECT ALL
SELECT kind, n FROM events WHERE ok INTERSECT ALL SELECT kind, n FROM events WHERE NOT ok;

-- case: EXCEPT ALL from distinct rows
SELECT DISTINCT kind, n FROM events EXCEPT ALL SELECT kind, n FROM events WHERE ok;

-- case: a chain with ALL, on different types
SELECT n FROM events EXCEPT ALL SELECT id / 2 * 0.5 FROM events WHERE id % 2 = 0 EXCEPT ALL
(SELECT n FROM events WHERE ok INTERSECT ALL SELECT n FROM events WHERE kind = 'a');

-- case: a part of the columns of EXCEPT ALL
SELECT kind, count(*) AS rows
FROM (SELECT kind, tags FROM events WHERE ok EXCEPT ALL SELECT kind, tags FROM events WHERE n > 9) GROUP BY kind;
