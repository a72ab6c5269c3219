//! What the server's catalog says of tables, and of their columns' types.

mod types;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use freshet_core::database::TableId;
use freshet_core::{Error, Result, did_you_mean};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::types::Types;
pub(crate) use self::types::hash;
use crate::client::Client;
use crate::options::ReadOptions;
use crate::sql::{self, literal};
use crate::values::Kind;

/// How the names start of the tables that sinks keep for themselves.
pub(crate) const OWN_PREFIX: &str = "_freshet_";

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Relation {
    pub oid: u32,
    #[serde(flatten)]
    pub id: TableId,
    pub kind: char,
    /// The tables that it is a partition of.
    pub ancestors: Vec<u32>,
    pub filenode: u32,
    pub is_logged: bool,
    pub owner: String,
    pub is_owned: bool,
    pub can_select: bool,
    pub can_use_schema: bool,
    /// Row-level security applies to this role.
    pub hides_rows: bool,
    /// `relreplident`.
    pub identity: char,
    /// The numbers of the columns in its identity's index, or else in its primary key.
    pub key: Vec<i16>,
    pub columns: Vec<Attribute>,
    /// Those that hold rows, at any depth.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Attribute {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    dimensions: i32,
    /// Empty, `s` for stored or `v` for virtual.
    pub generated: String,
    /// Changes with every `ALTER` of the column.
    pub version: u32,
    /// It was added with a default, which the rows of that time show.
    pub fills_old_rows: bool,
    #[serde(skip, default = "printed")]
    kind: Kind,
    /// The labels and fields on which its values' text depends.
    #[serde(skip)]
    pub spelling: Vec<u64>,
    /// If it is an enum, a hash of each label, in order.
    #[serde(skip)]
    pub labels: Vec<u64>,
}

fn printed() -> Kind {
    Kind::Printed
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub oid: u32,
    /// As SQL writes it.
    pub name: String,
    pub filenode: u32,
    /// The ids of the transactions that attached it, its parent, and so on up.
    pub links: Vec<u32>,
    /// It has been its parent's partition since it was created.
    pub is_born_attached: bool,
    pub is_logged: bool,
    pub is_full: bool,
    pub has_key: bool,
}

/// The relations for which `condition` holds, on `c`, its `pg_class`, and `n`, its `pg_namespace`.
pub(crate) fn relations(client: &mut Client, condition: &str) -> Result<Vec<Relation>> {
    let query = format!("{} AND ({condition}) ORDER BY 2, 3", include_str!("relations.sql"));
    let mut relations: Vec<Relation> = client.records(&query)?;
    let used = relations.iter().flat_map(|it| &it.columns).map(|it| it.type_oid);
    let types = Types::read(client, used.unique())?;
    for column in relations.iter_mut().flat_map(|it| &mut it.columns) {
        column.kind = types.kind(column.type_oid, column.modifier, column.dimensions);
        (column.spelling, column.labels) =
            (types.spelling(column.type_oid), types.labels(column.type_oid));
    }
    Ok(relations)
}

pub(crate) fn tables(client: &mut Client) -> Result<Vec<TableId>> {
    client.records(&format!(
        "SELECT nspname AS schema, relname AS name FROM pg_class c
         JOIN pg_namespace n ON n.oid = relnamespace
         WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
             AND nspname !~ '^pg_|^information_schema$' AND NOT starts_with(relname, {})
         ORDER BY 1, 2",
        literal(OWN_PREFIX)
    ))
}

/// The one of `all` that has this name, or else the only one that has it in another case.
pub(crate) fn named<T>(
    all: impl Iterator<Item = T> + Clone,
    name: &str,
    name_of: impl Fn(&T) -> &str,
) -> Option<T> {
    let loosely = all.clone().filter(|it| name_of(it).eq_ignore_ascii_case(name));
    { all }.find(|it| name_of(it) == name).or_else(|| loosely.exactly_one().ok())
}

/// A condition for [`relations`] that holds for all that `schema` and `name` may mean.
pub(crate) fn alike(schema: &str, name: Option<&str>) -> String {
    let is = |column, name| format!("lower({column}::text) = lower({})", literal(name));
    [is("n.nspname", schema)].into_iter().chain(name.map(|it| is("c.relname", it))).join(" AND ")
}

/// Those of `all` that are in the schema that `schema` means.
pub(crate) fn within<'a>(
    all: &'a [Relation],
    schema: &str,
) -> impl Iterator<Item = &'a Relation> + Clone + use<'a> {
    let schemas = all.iter().map(|it| it.id.schema.as_str()).dedup().collect_vec();
    let schema = named(schemas.into_iter(), schema, |it| it);
    all.iter().filter(move |it| Some(it.id.schema.as_str()) == schema)
}

pub(crate) fn find(client: &mut Client, table: &TableId) -> Result<Option<Relation>> {
    let all = relations(client, &alike(&table.schema, Some(&table.name)))?;
    Ok(named(within(&all, &table.schema), &table.name, |it| &it.id.name).cloned())
}

/// As [`find`], with an error that suggests what was meant.
pub(crate) fn get(client: &mut Client, table: &TableId) -> Result<Relation> {
    find(client, table)?.map_or_else(|| Err(missing(client, table)?), Ok)
}

pub(crate) fn missing(client: &mut Client, table: &TableId) -> Result<Error> {
    let all = tables(client)?;
    let elsewhere = all.iter().find(|it| it.name == table.name);
    let here = all.iter().filter(|it| it.schema == table.schema).map(|it| &it.name);
    let help =
        did_you_mean(&table.name, here).or(elsewhere.map(|it| format!("did you mean `{it}`?")));
    Ok(Error::invalid(format!("Postgres has no table {table}")).or_help(help))
}

impl Relation {
    /// What follows `FROM`. Tables that inherit from it are tables of their own.
    pub fn scanned(id: &TableId, is_partitioned: bool) -> String {
        format!("{}{}", if is_partitioned { "" } else { "ONLY " }, sql::table(id))
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    pub fn column(&self, name: &str) -> Result<&Attribute> {
        named(self.columns.iter(), name, |it| &it.name).ok_or_else(|| {
            Error::invalid(format!("{} has no column `{name}`", self.id))
                .or_help(did_you_mean(name, self.columns.iter().map(|it| &it.name)))
        })
    }

    /// The columns that `options` take, in the table's order.
    pub fn taken(&self, options: &ReadOptions) -> Result<Vec<&Attribute>> {
        let Some(names) = &options.columns else { return Ok(self.columns.iter().collect()) };
        let named: Vec<_> = names.0.iter().map(|it| self.column(it)).try_collect()?;
        Ok(named.into_iter().sorted_by_key(|it| it.number).unique_by(|it| it.number).collect())
    }

    pub fn kind_of(&self, column: &Attribute, options: &ReadOptions) -> Kind {
        match &column.kind {
            _ if !options.is_text(&self.id.name, &column.name) => {
                column.kind.bounded(options.computes)
            }
            text @ (Kind::Text | Kind::Uuid | Kind::Jsonb) => text.clone(),
            _ => Kind::Printed,
        }
    }
}

/// Refuses a name in `as_text` that means no column.
pub(crate) fn check_as_text(options: &ReadOptions, tables: &[&Relation]) -> Result<()> {
    let all = || tables.iter().flat_map(|table| table.columns.iter().map(move |it| (table, it)));
    for name in options.as_text.iter().flat_map(|it| &it.0) {
        if !all().any(|(table, it)| {
            *name == it.name || *name == format!("{}.{}", table.id.name, it.name)
        }) {
            return Err(Error::invalid(format!("option `as_text`: there is no column `{name}`"))
                .or_help(did_you_mean(name, all().map(|it| &it.1.name))));
        }
    }
    Ok(())
}

/// Every column may be NULL, since a value may be unfit.
pub(crate) fn schema<'a>(columns: impl Iterator<Item = (&'a str, &'a Kind)>) -> SchemaRef {
    let fields = columns.map(|(name, kind)| Field::new(name, kind.data_type(), true));
    Arc::new(Schema::new(fields.collect_vec()))
}
