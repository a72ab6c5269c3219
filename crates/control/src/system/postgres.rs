//! As much of `pg_catalog` as Postgres's clients read to browse tables, and each type's Postgres type.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use freshet_core::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{Entry, Origin, PG_CATALOG, Table, entries, namespaces, tables};
use crate::rows::rows;
use crate::scope::{LAKE, PUBLIC, Scope};

/// The oid of the one role, which owns everything.
const OWNER: u64 = 10;
const CATALOG_OID: u64 = 11;

/// Each scalar type: its oid, that of its arrays, its own name, its name in SQL, and its length.
const SCALARS: [(u32, u32, &str, &str, i16); 16] = [
    (16, 1000, "bool", "boolean", 1),
    (17, 1001, "bytea", "bytea", -1),
    (20, 1016, "int8", "bigint", 8),
    (21, 1005, "int2", "smallint", 2),
    (23, 1007, "int4", "integer", 4),
    (25, 1009, "text", "text", -1),
    (114, 199, "json", "json", -1),
    (700, 1021, "float4", "real", 4),
    (701, 1022, "float8", "double precision", 8),
    (1043, 1015, "varchar", "character varying", -1),
    (1082, 1182, "date", "date", 4),
    (1083, 1183, "time", "time without time zone", 8),
    (1114, 1115, "timestamp", "timestamp without time zone", 8),
    (1184, 1185, "timestamptz", "timestamp with time zone", 8),
    (1186, 1187, "interval", "interval", 16),
    (1700, 1231, "numeric", "numeric", -1),
];

/// A list of scalars is an array. Any other nested value is JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PgType {
    scalar: usize,
    pub is_array: bool,
    /// A decimal's precision and scale, as Postgres packs them; otherwise -1.
    pub modifier: i32,
}

impl PgType {
    /// A relation's oid is below this if its name needs no namespace.
    pub const HIDDEN_OIDS: u64 = 1 << 30;

    pub fn of(data_type: &DataType) -> Self {
        use DataType::*;
        let name = match data_type {
            Boolean => "bool",
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytea",
            Int8 | UInt8 | Int16 => "int2",
            UInt16 | Int32 => "int4",
            UInt32 | Int64 => "int8",
            Float16 | Float32 => "float4",
            Float64 => "float8",
            UInt64 | Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => "numeric",
            Date32 | Date64 => "date",
            Time32(_) | Time64(_) => "time",
            Timestamp(_, None) => "timestamp",
            Timestamp(_, Some(_)) => "timestamptz",
            Interval(_) | Duration(_) => "interval",
            Dictionary(_, values) => return Self::of(values),
            List(item) | LargeList(item) | FixedSizeList(item, _)
                if !item.data_type().is_nested() =>
            {
                return Self { is_array: true, ..Self::of(item.data_type()) };
            }
            nested if nested.is_nested() => "json",
            _ => "text",
        };
        let modifier = match *data_type {
            Decimal128(precision, scale @ 0..) => {
                (i32::from(precision) << 16 | i32::from(scale)) + 4
            }
            _ => -1,
        };
        Self {
            scalar: SCALARS.iter().position(|it| it.2 == name).unwrap_or(0),
            is_array: false,
            modifier,
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..SCALARS.len()).flat_map(|scalar| {
            [false, true].map(|is_array| Self { scalar, is_array, modifier: -1 })
        })
    }

    pub fn oid(self) -> u32 {
        if self.is_array { SCALARS[self.scalar].1 } else { SCALARS[self.scalar].0 }
    }

    /// Itself, or what an array holds.
    pub fn scalar(self) -> Self {
        Self { is_array: false, ..self }
    }

    pub fn name(self) -> String {
        format!("{}{}", if self.is_array { "_" } else { "" }, SCALARS[self.scalar].2)
    }

    /// Of its scalar.
    pub fn sql_name(self) -> &'static str {
        SCALARS[self.scalar].3
    }

    pub fn length(self) -> i16 {
        if self.is_array { -1 } else { SCALARS[self.scalar].4 }
    }
}

pub(super) const TABLES: &[Table] = tables! {
    "pg_namespace": Namespace = |it| {
        let row = |nspname: String| Namespace { oid: namespace_oid(&nspname), nspname, nspowner: OWNER };
        Ok(namespaces(it)?.into_iter().map(row).collect())
    },
    "pg_class": Class = |it| Ok(numbered(it)?.into_iter().map(class).collect()),
    "pg_attribute": Attribute = attributes,
    "pg_type": Type = |_| Ok(PgType::all().map(type_row).collect()),
    "pg_database": Database = |_| Ok(vec![database()]),
    "pg_tables": TableRow = |it| {
        let row = |it: Entry| TableRow { schemaname: it.namespace, tablename: it.name, tableowner: "freshet" };
        Ok(entries(it)?.into_iter().filter(|it| !it.is_view()).map(row).collect())
    },
    "pg_views": ViewRow = |it| {
        let row = |it: Entry| {
            let Origin::View(definition) = it.origin else { return None };
            Some(ViewRow { schemaname: it.namespace, viewname: it.name, viewowner: "freshet", definition })
        };
        Ok(entries(it)?.into_iter().filter_map(row).collect())
    },
};

// What Freshet has no counterpart of is false, zero, empty or NULL.
rows! {
    struct Namespace {
        oid: u64,
        nspname: String,
        nspowner: u64,
    }

    struct Class {
        oid: u64,
        relname: String,
        relnamespace: u64,
        relkind: &'static str,
        relowner: u64,
        relpersistence: &'static str,
        relreplident: &'static str,
        reltuples: f64,
        relam: u64,
        reltype: u64,
        reloftype: u64,
        reltablespace: u64,
        reltoastrelid: u64,
        relchecks: i32,
        relhasindex: bool,
        relhasrules: bool,
        relhastriggers: bool,
        relhassubclass: bool,
        relrowsecurity: bool,
        relforcerowsecurity: bool,
        relispartition: bool,
        reloptions: Option<String>,
        relpartbound: Option<String>,
        relacl: Option<String>,
    }

    struct Attribute {
        attrelid: u64,
        attname: String,
        atttypid: u64,
        atttypmod: i32,
        attlen: i32,
        attnum: i32,
        attndims: i32,
        attnotnull: bool,
        attstorage: &'static str,
        atthasdef: bool,
        attisdropped: bool,
        attidentity: &'static str,
        attgenerated: &'static str,
        attcompression: &'static str,
        attcollation: u64,
        attstattarget: Option<i32>,
    }

    struct Type {
        oid: u64,
        typname: String,
        typnamespace: u64,
        typowner: u64,
        typtype: &'static str,
        typlen: i32,
        typelem: u64,
        typarray: u64,
        typdelim: &'static str,
        typtypmod: i32,
        typndims: i32,
        typbasetype: u64,
        typrelid: u64,
        typcollation: u64,
        typnotnull: bool,
        typdefault: Option<String>,
    }

    struct Database {
        oid: u64,
        datname: &'static str,
        datdba: u64,
        encoding: i32,
        datcollate: &'static str,
        datctype: &'static str,
        datlocprovider: &'static str,
        datallowconn: bool,
        datistemplate: bool,
        daticulocale: Option<String>,
        daticurules: Option<String>,
        datlocale: Option<String>,
        datacl: Option<String>,
    }

    struct TableRow {
        schemaname: String,
        tablename: String,
        tableowner: &'static str,
    }

    struct ViewRow {
        schemaname: String,
        viewname: String,
        viewowner: &'static str,
        definition: String,
    }
}

/// A hash of the name, so that it is the same in a client's next query. Postgres keeps the first
/// 16,384 for itself.
fn hashed(name: &str) -> u64 {
    const FIRST: u64 = 1 << 14;
    FIRST + xxh3_64(name.as_bytes()) % (PgType::HIDDEN_OIDS - 2 * FIRST)
}

fn namespace_oid(name: &str) -> u64 {
    if name == PG_CATALOG { CATALOG_OID } else { hashed(name) }
}

/// Each with its oid.
fn numbered(scope: &Scope) -> Result<Vec<(u64, Entry)>> {
    let mut taken = HashSet::new();
    let number = |it: Entry| {
        let base = if [PUBLIC, PG_CATALOG].contains(&it.namespace.as_str()) {
            0
        } else {
            PgType::HIDDEN_OIDS
        };
        let mut oid = base + hashed(&format!("{}.{}", it.namespace, it.name));
        while !taken.insert(oid) {
            oid += 1;
        }
        (oid, it)
    };
    Ok(entries(scope)?.into_iter().map(number).collect())
}

fn class((oid, entry): (u64, Entry)) -> Class {
    Class {
        oid,
        relnamespace: namespace_oid(&entry.namespace),
        relkind: if entry.is_view() { "v" } else { "r" },
        relname: entry.name,
        relowner: OWNER,
        relpersistence: "p",
        relreplident: "d",
        reltuples: -1.0,
        ..Class::default()
    }
}

fn attributes(scope: &Scope) -> Result<Vec<Attribute>> {
    let mut all = Vec::new();
    for (attrelid, entry) in numbered(scope)? {
        all.extend(entry.columns(scope).fields().iter().zip(1..).map(|(field, attnum)| {
            let own = PgType::of(field.data_type());
            Attribute {
                attrelid,
                attname: field.name().clone(),
                atttypid: own.oid().into(),
                atttypmod: own.modifier,
                attlen: own.length().into(),
                attnum,
                attndims: own.is_array.into(),
                attnotnull: !field.is_nullable(),
                attstorage: "p",
                ..Attribute::default()
            }
        }));
    }
    Ok(all)
}

fn type_row(own: PgType) -> Type {
    let (scalar, array) =
        (own.scalar().oid().into(), PgType { is_array: true, ..own }.oid().into());
    Type {
        oid: own.oid().into(),
        typname: own.name(),
        typnamespace: CATALOG_OID,
        typowner: OWNER,
        typtype: "b",
        typlen: own.length().into(),
        typelem: if own.is_array { scalar } else { 0 },
        typarray: if own.is_array { 0 } else { array },
        typdelim: ",",
        typtypmod: -1,
        ..Type::default()
    }
}

fn database() -> Database {
    const UTF8: i32 = 6;
    let (datcollate, datctype, datlocprovider) = ("C", "C", "c");
    let (oid, datname, datdba, encoding) = (hashed(LAKE), LAKE, OWNER, UTF8);
    Database {
        oid,
        datname,
        datdba,
        encoding,
        datcollate,
        datctype,
        datlocprovider,
        datallowconn: true,
        ..Database::default()
    }
}
