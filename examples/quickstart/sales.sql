-- Orders arrive as JSON files. Keep each hour's sales, by product, in an Iceberg table.
CREATE TABLE orders (
  id BIGINT NOT NULL,
  product VARCHAR,
  quantity INT,
  price DECIMAL(10, 2),
  placed_at TIMESTAMP,
  WATERMARK FOR placed_at AS placed_at - INTERVAL '5 minutes'
) WITH (connection = 'local', path = 'orders/*.jsonl');

CREATE TABLE lake.shop.sales_by_hour PARTITIONED BY (day(hour)) AS
SELECT window_start AS hour, product, count(*) AS orders, sum(quantity * price) AS revenue
FROM tumble(orders, placed_at, INTERVAL '1 hour')
GROUP BY window_start, window_end, product;
