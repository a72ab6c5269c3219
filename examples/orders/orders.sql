CREATE CONNECTION cluster TYPE kafka WITH (brokers = '${BROKER}', schema_registry_url = '${REGISTRY_URL}');
CREATE CONNECTION shop TYPE postgres WITH (url = '${SHOP_URL}');
CREATE CONNECTION cache TYPE redis WITH (url = 'redis://127.0.0.1:6379', password = '${PASSWORD}');

CREATE TABLE orders (customer BIGINT, total DECIMAL(10, 2))
WITH (connection = 'cluster', topic = 'orders', format = 'avro');

CREATE TABLE spend WITH (connection = 'cache', key_prefix = 'spend:') AS
SELECT c.name, count(*) AS orders, sum(o.total) AS total
FROM orders o JOIN shop.public.customers c ON c.id = o.customer
GROUP BY c.name;
