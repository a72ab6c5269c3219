-- case: ORDER BY and LIMIT
SELECT id, price FROM events ORDER BY price DESC NULLS LAST, id LIMIT 7;

-- case: LIMIT and OFFSET, NULLs first
SELECT id, n FROM events ORDER BY n NULLS FIRST, id DESC LIMIT 40 OFFSET 60;

-- case: OFFSET alone
SELECT id FROM events ORDER BY id DESC OFFSET 280;

-- case: LIMIT through equal rows
SELECT n FROM events ORDER BY n LIMIT 30;

-- case: the top of an aggregate
SELECT n, count(*) AS rows FROM events WHERE n IS NOT NULL GROUP BY n ORDER BY rows DESC, n LIMIT 3;

-- case: the top of each key, with its rank
SELECT * FROM (SELECT kind, id, row_number() OVER (PARTITION BY kind ORDER BY price DESC NULLS LAST, id) AS nth FROM events)
WHERE nth <= 3;

-- case: the top of each key, without its rank
SELECT n, id FROM events QUALIFY row_number() OVER (PARTITION BY n ORDER BY ratio, id) < 3;

-- case: the second of each key
SELECT n, id FROM events QUALIFY row_number() OVER (PARTITION BY n ORDER BY id DESC) = 2;

-- case: rank keeps ties
SELECT kind, id, rank() OVER (PARTITION BY kind ORDER BY n DESC NULLS LAST) AS place FROM events QUALIFY place <= 4;

-- case: dense_rank
SELECT ok, id FROM events QUALIFY dense_rank() OVER (PARTITION BY ok ORDER BY n) <= 2;

-- case: deduplication that keeps the last
SELECT n, kind, id, tags FROM events QUALIFY row_number() OVER (PARTITION BY n, kind ORDER BY id DESC) = 1;

-- case: an aggregate of what is kept
SELECT kind, count(*) AS rows, sum(price) AS spent
FROM (SELECT * FROM events QUALIFY row_number() OVER (PARTITION BY n ORDER BY id DESC) = 1) GROUP BY kind;

-- case: OVER a whole partition
SELECT id, count(*) OVER (PARTITION BY n) AS rows, price - min(price) OVER (PARTITION BY kind) AS above FROM events;

-- case: OVER a running frame, with peers
SELECT id, sum(price) OVER (PARTITION BY kind ORDER BY n) AS spent, sum(n) OVER (ORDER BY id) AS total FROM events;

-- case: OVER sliding frames
SELECT id, max(n) OVER (PARTITION BY kind ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING) AS near,
       count(*) OVER (PARTITION BY kind ORDER BY id RANGE BETWEEN 10 PRECEDING AND CURRENT ROW) AS recent
FROM events;

-- case: lag, lead and their kin
SELECT id, lag(id) OVER own AS before, lead(kind, 2, 'none') OVER own AS after, first_value(id) OVER own AS first,
       ntile(3) OVER own AS third, percent_rank() OVER own AS share
FROM events WINDOW own AS (PARTITION BY n ORDER BY id);

-- case: OVER an aggregate
SELECT n, rank() OVER (ORDER BY count(*) DESC) AS place, sum(count(*)) OVER () AS rows FROM events GROUP BY n;

-- case: DISTINCT ON
SELECT DISTINCT ON (kind) kind, id FROM events ORDER BY kind, id DESC;

-- case: DISTINCT ON, with a key twice and a LIMIT
SELECT DISTINCT ON (n) n, id FROM events ORDER BY n DESC NULLS LAST, n, id LIMIT 3;

-- case: OFFSET alone, above a LIMIT
SELECT id FROM (SELECT id FROM events ORDER BY id LIMIT 20) ORDER BY id DESC OFFSET 3;

-- case: a RANGE frame ahead, which is often empty
SELECT id, count(*) OVER (PARTITION BY n ORDER BY id RANGE BETWEEN 5 FOLLOWING AND 30 FOLLOWING) AS near FROM events;

-- case: an order whose first key is computed from groups
SELECT * FROM (SELECT count(*) % 2 AS odd, n FROM events GROUP BY n) ORDER BY odd, n DESC NULLS LAST LIMIT 4;

-- case: OFFSET alone, under another order
SELECT id, rank() OVER (ORDER BY id % 7) AS place FROM (SELECT id FROM events ORDER BY id DESC OFFSET 3);

-- case: OFFSET alone, by a column that the order above doesn't read
WITH later AS (SELECT * FROM events ORDER BY kind DESC NULLS LAST, id DESC OFFSET 3)
SELECT id, count(n) OVER (ORDER BY n NULLS FIRST) AS below FROM later;
