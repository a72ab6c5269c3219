-- Tables and views, with their columns and partitions. It takes no lock on any of them.
SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relkind AS kind,
    ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) AS ancestors,
    c.relfilenode::int8 AS filenode,
    c.relpersistence = 'p' AS is_logged,
    pg_get_userbyid(c.relowner) AS owner, pg_has_role(c.relowner, 'USAGE') AS is_owned,
    coalesce(has_table_privilege(c.oid, 'SELECT'), false) AS can_select,
    has_schema_privilege(n.oid, 'USAGE') AS can_use_schema,
    coalesce(row_security_active(c.oid), false) AS hides_rows,
    c.relreplident AS identity,
    coalesce(own.key, '{}') AS key,
    coalesce((
        SELECT json_agg(it ORDER BY number) FROM (
            SELECT a.attnum AS number, a.attname AS name, a.atttypid::int8 AS type_oid,
                a.atttypmod AS modifier, a.attndims AS dimensions, a.attgenerated::text AS generated,
                a.xmin::text::int8 AS version,
                a.atthasmissing OR c.relkind = 'p' AND EXISTS (
                    SELECT FROM pg_attribute part
                    WHERE part.attrelid = ANY (tree.oids) AND part.attname = a.attname
                        AND part.atthasmissing
                ) AS fills_old_rows
            FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        ) AS it
    ), '[]') AS columns,
    coalesce((
        SELECT json_agg(it ORDER BY oid) FROM (
            SELECT part.oid::int8, format('%s.%I', part.relnamespace::regnamespace, part.relname) AS name,
                part.relfilenode::int8 AS filenode,
                ARRAY(
                    SELECT link.xmin::text::int8
                    FROM pg_partition_ancestors(part.oid) WITH ORDINALITY AS up (oid, nth)
                    JOIN pg_inherits link ON link.inhrelid = up.oid ORDER BY nth
                ) AS links,
                -- Attaching a table updates each of its columns.
                EXISTS (
                    SELECT FROM pg_attribute a JOIN pg_type t ON t.oid = part.reltype
                    WHERE a.attrelid = part.oid AND a.attinhcount > 0 AND a.xmin = t.xmin AND a.cmin = t.cmin
                ) AS is_born_attached,
                part.relkind = 'r' AND part.relpersistence = 'p' AS is_logged,
                part.relreplident = 'f' AS is_full,
                EXISTS (
                    SELECT FROM pg_index i WHERE i.indrelid = part.oid AND i.indisvalid AND i.indimmediate
                        AND CASE part.relreplident WHEN 'i' THEN i.indisreplident
                            WHEN 'd' THEN i.indisprimary END
                        AND ARRAY(
                            SELECT attname FROM pg_attribute
                            WHERE attrelid = part.oid AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
                        ) @> ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (own.key))
                ) AS has_key
            FROM pg_class part WHERE part.oid = ANY (tree.oids) AND part.relkind <> 'p'
        ) AS it
    ), '[]') AS partitions
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN LATERAL (
        SELECT (i.indkey::int2[])[0:i.indnkeyatts - 1] AS key FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
            AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END
    ) AS own ON true,
    LATERAL (
        WITH RECURSIVE below (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p'
            UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = below.oid
        ) SELECT array_agg(oid) AS oids FROM below
    ) AS tree
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')
