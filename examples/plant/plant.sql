SET checkpoint_interval = '500ms';

CREATE CONNECTION plc TYPE opcua WITH (endpoint = 'opc.tcp://127.0.0.1:4840');
CREATE CONNECTION broker TYPE mqtt WITH (host = '127.0.0.1', port = 1883, username = 'app', password = '${PASSWORD}');
CREATE CONNECTION warehouse TYPE clickhouse WITH (url = 'http://127.0.0.1:8123', password = '${PASSWORD}');
CREATE CONNECTION pager TYPE http WITH (url = 'http://127.0.0.1:8099');

CREATE TABLE machines (
  name VARCHAR, number DOUBLE, status VARCHAR, source_timestamp TIMESTAMPTZ,
  WATERMARK FOR source_timestamp AS source_timestamp - INTERVAL '1 second'
) WITH (connection = 'plc', browse = 'ns=2;s=Plant', spool = true, idle_timeout = '2s', idle_advance = true);

CREATE TABLE rooms (
  degrees DOUBLE, topic VARCHAR METADATA FROM 'topic', at TIMESTAMPTZ METADATA FROM 'timestamp',
  WATERMARK FOR at AS at - INTERVAL '1 second'
) WITH (connection = 'broker', topic = 'rooms/+', format = 'raw', idle_timeout = '2s', idle_advance = true);

CREATE VIEW readings AS
SELECT name AS sensor, number AS degrees, source_timestamp AS at FROM machines WHERE status = 'Good'
UNION ALL
SELECT topic, degrees, at FROM rooms;

CREATE VIEW averages AS
SELECT sensor, window_start, avg(degrees) AS degrees
FROM tumble(readings, at, INTERVAL '1 second')
GROUP BY sensor, window_start, window_end;

CREATE TABLE lake.plant.averages AS SELECT * FROM averages;

CREATE TABLE dashboard WITH (
  connection = 'warehouse', table = 'averages', order_by = 'sensor, window_start', when_down = 'spool'
) AS SELECT * FROM averages;

-- How hot each sensor may get. A later line of the file replaces an earlier one, also while this runs.
CREATE TABLE limits (sensor VARCHAR PRIMARY KEY, max_degrees DOUBLE) WITH (path = 'limits.csv', follow = true);

-- A row for each thing that is wrong now.
CREATE VIEW problems AS
SELECT sensor, 'too hot' AS problem
FROM (SELECT *, row_number() OVER (PARTITION BY sensor ORDER BY window_start DESC) AS age FROM averages)
JOIN limits USING (sensor)
WHERE age = 1 AND degrees > max_degrees
UNION ALL
SELECT sensor, 'silent'
FROM (SELECT sensor, max(at) AS last_seen FROM readings GROUP BY sensor)
WHERE last_seen < now() - INTERVAL '5 seconds';

CREATE TABLE alerts WITH (connection = 'pager', body_column = 'text', content_type = 'text/plain') AS
SELECT sensor || CASE _op WHEN 'insert' THEN ' is ' ELSE ' is no longer ' END || problem AS text
FROM changes(problems);
