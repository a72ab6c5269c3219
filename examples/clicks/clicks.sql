-- The site posts its events here. One may come up to five minutes behind the newest, and still count
-- in its session. NOT NULL makes a reject of an event that lacks the field.
CREATE STREAM clicks (
  visitor VARCHAR NOT NULL,
  action VARCHAR NOT NULL,
  page VARCHAR,
  amount DECIMAL(10, 2),
  at TIMESTAMPTZ NOT NULL,
  WATERMARK FOR at AS at - INTERVAL '5 minutes'
);

-- A session ends after half an hour of silence. It is then written, once, and its state is freed.
CREATE TABLE lake.web.sessions PARTITIONED BY (day(started_at)) AS
SELECT
  visitor,
  window_start AS started_at,
  max(at) AS ended_at,
  first_value(page ORDER BY at) AS landing_page,
  count(*) AS events,
  coalesce(sum(amount) FILTER (WHERE action = 'paid'), 0) AS spent
FROM session(clicks, at, INTERVAL '30 minutes', visitor)
GROUP BY visitor, window_start, window_end;

-- What each visitor did on each day, in the order in which it happened: 'view view cart view'.
CREATE VIEW journeys AS
SELECT CAST(at AS DATE) AS day, visitor, string_agg(action, ' ' ORDER BY at) AS path
FROM clicks
WHERE action IN ('view', 'cart', 'checkout', 'paid')
GROUP BY day, visitor;

-- A step counts only after all those before it, whatever comes between them. The funnel waits for no
-- watermark, so a late event mends it. A journey is forgotten two days after its last event.
CREATE MATERIALIZED VIEW funnel WITH (state_ttl = '2 days') AS
SELECT
  day,
  count(*) FILTER (WHERE path LIKE '%view%') AS viewed,
  count(*) FILTER (WHERE path LIKE '%view%cart%') AS carted,
  count(*) FILTER (WHERE path LIKE '%view%cart%checkout%') AS checked_out,
  count(*) FILTER (WHERE path LIKE '%view%cart%checkout%paid%') AS paid
FROM journeys
GROUP BY day;
