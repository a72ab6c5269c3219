CREATE CONNECTION shop TYPE postgres WITH (url = '${SHOP_URL}');

-- For analysts: every table in the lake, also those that are created later.
MIRROR shop.public INTO lake.shop;

-- For the dashboard: live views, which change with each commit.
--
-- Each view over Postgres takes a replication slot, so the orders are read once, here, and the next
-- two views read this one. It has a row for each day and product, however many orders there are.
CREATE MATERIALIZED VIEW daily_sales AS
SELECT
  CAST(o.placed_at AS DATE) AS day,
  p.name AS product,
  sum(l.quantity) AS units,
  sum(l.quantity * l.price) AS revenue
FROM shop.public.orders o
JOIN shop.public.order_lines l ON l.order_id = o.id
JOIN shop.public.products p ON p.id = l.product_id
WHERE o.status = 'paid'
GROUP BY day, product;

-- The last seven days that had sales.
CREATE MATERIALIZED VIEW revenue AS
SELECT day, sum(revenue) AS revenue
FROM daily_sales
GROUP BY day
ORDER BY day DESC
LIMIT 7;

-- The name breaks ties, so that it is never left to chance who makes the list.
CREATE MATERIALIZED VIEW best_sellers AS
SELECT product, sum(units) AS units
FROM daily_sales
GROUP BY product
ORDER BY units DESC, product
LIMIT 3;

-- A product comes when it runs low, and goes when it is restocked.
CREATE MATERIALIZED VIEW low_stock AS
SELECT name AS product, stock
FROM shop.public.products
WHERE stock <= reorder_at;
