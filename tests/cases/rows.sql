-- case: every column
SELECT * FROM events;

-- case: projection and filter
SELECT id, n * 2 + 1 AS odd, price * 1.5 AS gross, upper(kind) AS loud,
       CASE WHEN ok THEN 'yes' WHEN NOT ok THEN 'no' END AS answer
FROM events WHERE n % 3 = 1 OR kind IS NULL;

-- case: no column at all
SELECT 1 AS one FROM events;

-- case: views, CTEs and UNION ALL
CREATE VIEW cheap (id, cost) AS SELECT id, price FROM events WHERE price < 100;
WITH dear AS (SELECT id, price FROM events WHERE price > 900)
SELECT id, cost FROM cheap UNION ALL SELECT * FROM dear UNION ALL SELECT id, n FROM events WHERE n = 7;

-- case: constants and table functions
SELECT value AS id FROM generate_series(1, 20000) WHERE value % 1000 = 0
UNION ALL SELECT * FROM (VALUES (-1), (-2)) UNION ALL SELECT -3 UNION ALL SELECT id FROM events WHERE id < 3;
-- duckdb:
SELECT unnest(range(1000, 20001, 1000) || [-1, -2, -3, 0, 1, 2]) AS id;

-- case: struct fields
SELECT id, events."user".name AS name, "user"['age'] AS age FROM events WHERE "user"['age'] > 40;

-- case: UNNEST in the select list
SELECT id, unnest(tags) AS tag FROM events;

-- case: UNNEST of two lists side by side
SELECT id, unnest(tags) AS tag, unnest([n, 1]) AS number FROM events;

-- case: UNNEST of lists of lists
SELECT id, unnest(unnest(grid)) AS cell FROM events;
-- duckdb:
SELECT id, unnest(grid, recursive := true) AS cell FROM events;

-- case: lateral UNNEST
SELECT e.id, t.tag FROM events e, UNNEST(e.tags) AS t(tag) WHERE t.tag <> 'x';

-- case: two lateral UNNESTs
SELECT id, tag, cells FROM events CROSS JOIN UNNEST(tags) AS t(tag) CROSS JOIN UNNEST(grid) AS g(cells);

-- case: an UNNEST larger than a batch
SELECT id, unnest(range(0, 9000)) AS k FROM events WHERE id IN (5, 700);

-- case: JSON functions
SELECT id, json_get_int(doc, 'a', 'b') AS b, doc ->> 'c' AS c FROM events WHERE (doc -> 'a' -> 'b')::int > 1;
-- duckdb:
SELECT id, (doc ->> '$.a.b')::int AS b, doc ->> 'c' AS c FROM events WHERE (doc ->> '$.a.b')::int > 1;

-- case: times past 2262
SELECT id, date_bin(INTERVAL '1 day', ts + INTERVAL '400 years') AS day
FROM events WHERE ts + INTERVAL '400 years' BETWEEN '2370-01-01' AND '9999-12-31';
-- duckdb:
SELECT id, date_trunc('day', ts + INTERVAL '400 years')::timestamp AS day FROM events WHERE ts >= '1970-01-01';

-- case: a guard before a division
SELECT id, CASE WHEN n <> 3 THEN 100 % (n - 3) > 1 END AS odd FROM events WHERE n <> 0 AND 100 % n > 1;

-- case: rounding decimals
SELECT id, round(price * 1.19, 1) AS gross, round(price, -1) AS tens FROM events WHERE round(price, 1) <> price;

-- case: JSON arrows bind tightly
SELECT id, doc ->> 'c' || '!' AS loud FROM events WHERE 'u' = doc ->> 'c' AND doc ->> 'c' <> 'v';
-- duckdb:
SELECT id, 'u!' AS loud FROM events WHERE (doc ->> 'c') = 'u';

-- case: a map of constant keys
SELECT MAP {'id': id, 'twice': id * 2} AS numbers FROM events;
