CREATE TABLE flights (
  year INT, month INT, day INT,
  dep_time INT, sched_dep_time INT, dep_delay INT,
  arr_time INT, sched_arr_time INT, arr_delay INT,
  carrier VARCHAR, flight INT, tailnum VARCHAR, origin VARCHAR, dest VARCHAR,
  air_time INT, distance INT, hour INT, minute INT,
  time_hour TIMESTAMP
) WITH (connection = 'local', path = 'flights.csv', null_values = 'NA');

CREATE TABLE lake.nyc.flights PARTITIONED BY (month(time_hour), origin) AS
SELECT * FROM flights;

CREATE TABLE lake.nyc.delays AS
SELECT origin, window_start AS hour,
       count(*) AS flights,
       count(*) FILTER (WHERE dep_delay IS NULL) AS cancelled,
       avg(dep_delay) AS mean_delay,
       max(dep_delay) AS worst_delay
FROM tumble(flights, time_hour, INTERVAL '1 hour')
GROUP BY origin, window_start, window_end;
