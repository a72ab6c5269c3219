-- case: days over two changes of the clocks
WITH spread AS (SELECT to_timestamp(1704067200 + id * 39600)::timestamp AS t FROM events)
SELECT window_start, window_end, count(*) AS rows
FROM tumble(spread, t, INTERVAL '1 day', zone => 'Europe/Berlin') GROUP BY window_start, window_end;
-- duckdb:
SELECT instant(day, 'Europe/Berlin') AS window_start, instant(day + 1, 'Europe/Berlin') AS window_end, count(*) AS rows
FROM (SELECT local(TIMESTAMP '2024-01-01' + to_hours(11 * id), 'Europe/Berlin')::date AS day FROM events) GROUP BY day;

-- case: a hop of months
WITH spread AS (SELECT to_timestamp(1704067200 + id * 39600)::timestamp AS t FROM events)
SELECT window_start, window_end, count(*) AS rows
FROM hop(spread, t, INTERVAL '1 month', INTERVAL '3 months', zone => 'America/New_York') GROUP BY window_start, window_end;
-- duckdb:
SELECT instant(month, 'America/New_York') AS window_start, instant(month + to_months(3), 'America/New_York') AS window_end, count(*) AS rows
FROM (SELECT date_trunc('month', local(TIMESTAMP '2024-01-01' + to_hours(11 * id), 'America/New_York')) - to_months(back::int) AS month
      FROM events, range(3) AS r(back)) GROUP BY month;

-- case: a hop of days around 1970
SELECT kind, window_start, window_end, count(*) AS rows
FROM hop(events, ts, INTERVAL '2 days', INTERVAL '3 days', zone => 'Africa/Abidjan') GROUP BY kind, window_start, window_end;
-- duckdb:
SELECT kind, s AS window_start, s + INTERVAL 3 DAY AS window_end, count(*) AS rows
FROM events JOIN range(TIMESTAMP '1969-12-28', TIMESTAMP '1970-01-05', INTERVAL 2 DAY) AS r(s) ON s <= ts AND ts < s + INTERVAL 3 DAY
GROUP BY ALL;
