-- Fills PostgreSQL's shared buffers with :rows orders of an imaginary shop. The indexes are made
-- first, so that their pages pass through the buffers too.
CREATE UNLOGGED TABLE orders (
    id bigint PRIMARY KEY,
    reference uuid,
    customer integer,
    placed timestamptz,
    state text,
    total numeric(10, 2),
    email text,
    details jsonb
);
CREATE INDEX ON orders (customer);
INSERT INTO orders
SELECT id, gen_random_uuid(), random() * 100000, now() - random() * interval '1 year',
    (ARRAY['placed', 'paid', 'shipped', 'delivered', 'returned'])[1 + floor(random() * 5)],
    random() * 500, 'customer' || floor(random() * 100000) || '@example.com',
    jsonb_build_object('product', floor(random() * 50000), 'quantity', 1 + floor(random() * 4),
        'gift', random() < 0.1)
FROM generate_series(1, :rows) AS id;
