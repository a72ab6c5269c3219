CREATE CONNECTION cluster TYPE kafka WITH (brokers = '${BROKER}', schema_registry_url = '${REGISTRY_URL}');

CREATE TABLE orders (customer BIGINT, total DECIMAL(10, 2))
WITH (connection = 'cluster', topic = 'orders', format = 'avro');

INSERT INTO orders VALUES (1, 9.50), (2, 20), (1, 3.25);
