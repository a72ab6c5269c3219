//! What a statement asks a table to be: its columns, partitions, order and options.
//!
//! A [`Shape`] speaks of columns by name. Laid over a table, it becomes a [`Layout`], which has
//! the field ids that files are written with.

use std::fmt::Write;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use freshet_core::options::{self, Options};
use freshet_core::{Error, ErrorKind, Result, did_you_mean};
use iceberg::spec::{PartitionSpec, SortOrder, TableMetadata, Transform, UnboundPartitionField};
use itertools::{EitherOrBoth, Itertools};

use crate::io::explain;
use crate::types::{Form, Numbering, arrow_field, arrow_schema, check_names};
use crate::{SortBy, TableOptions};

/// One term of `PARTITIONED BY`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionBy {
    /// `identity`, `year`, `month`, `day`, `hour`, `bucket` or `truncate`; also in the plural.
    pub transform: String,
    pub column: String,
    /// The number of buckets, or the width to truncate to.
    pub width: Option<u32>,
}

impl PartitionBy {
    fn transform(&self) -> Result<Transform> {
        const NAMES: [&str; 7] = ["identity", "year", "month", "day", "hour", "bucket", "truncate"];
        let (name, column) = (self.transform.to_lowercase(), &self.column);
        let name = name.strip_suffix('s').unwrap_or(&name);
        match (name, self.width) {
            ("identity", None) => Ok(Transform::Identity),
            ("year", None) => Ok(Transform::Year),
            ("month", None) => Ok(Transform::Month),
            ("day", None) => Ok(Transform::Day),
            ("hour", None) => Ok(Transform::Hour),
            ("bucket", Some(count @ 1..=0x7fff_ffff)) => Ok(Transform::Bucket(count)),
            ("truncate", Some(width @ 1..=0x7fff_ffff)) => Ok(Transform::Truncate(width)),
            ("bucket" | "truncate", _) => {
                Err(Error::invalid(format!("`{name}` needs a number from 1 to {}", i32::MAX))
                    .with_help(format!("write {name}(16, {column})")))
            }
            _ if NAMES.contains(&name) => Err(Error::invalid(format!("`{name}` takes no number"))
                .with_help(format!("write {name}({column})"))),
            _ => Err(Error::invalid(format!("unknown partition transform `{}`", self.transform))
                .or_help(did_you_mean(name, NAMES))
                .or_help(Some(format!("the transforms are {}", NAMES.join(", "))))),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Shape {
    columns: SchemaRef,
    partitions: Vec<(String, Transform)>,
    order: Vec<SortBy>,
    options: TableOptions,
}

impl Shape {
    pub fn new(
        columns: &Schema,
        partitioned_by: &[PartitionBy],
        options: &Options,
    ) -> Result<Self> {
        Self::with_options(columns, partitioned_by, options::parse(options)?)
    }

    pub(crate) fn with_options(
        columns: &Schema,
        partitioned_by: &[PartitionBy],
        options: TableOptions,
    ) -> Result<Self> {
        options.check()?;
        if columns.fields().is_empty() {
            return Err(Error::invalid("a table needs at least one column"));
        }
        check_names(columns.fields(), "column")?;
        let mut numbering = Numbering { last_id: 0 };
        let storable = |it: &Arc<Field>| arrow_field(&*numbering.column(it)?, Form::Plain);
        let columns: Vec<_> = columns.fields().iter().map(storable).try_collect()?;
        let partitions = partitioned_by.iter().map(|it| Ok((it.column.clone(), it.transform()?)));
        let partitions = partitions.collect::<Result<_>>()?;
        let shape = Self {
            columns: Arc::new(Schema::new(columns)),
            partitions,
            order: Vec::new(),
            options,
        };
        shape.layout(None).map_err(|error| error.with_kind(ErrorKind::Invalid))?;
        Ok(shape)
    }

    pub fn sorted_by(self, order: Vec<SortBy>) -> Result<Self> {
        let shape = Self { order, ..self };
        shape.sort_order(&shape.layout(None)?.schema).map(|_| shape)
    }

    pub(crate) fn sort_order(&self, schema: &iceberg::spec::Schema) -> Result<SortOrder> {
        crate::order::bind(&self.order, schema)
    }

    /// The columns, in the form in which they are stored.
    pub fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    /// Each partition term, as SQL writes it.
    pub fn describe_partitioning(&self) -> Vec<String> {
        self.partitions.iter().map(|(column, transform)| describe(column, *transform)).collect()
    }

    /// Refuses a table that can't be brought to these columns, as `schema_evolution` has it.
    pub fn check_evolution(&self, table: &crate::Table) -> Result<()> {
        self.evolved(table.metadata()).map(drop)
    }

    pub(crate) fn options(&self) -> &TableOptions {
        &self.options
    }

    /// Columns that `table` already has keep their ids, and the others get ids it never used.
    pub(crate) fn layout(&self, table: Option<&TableMetadata>) -> Result<Layout> {
        let mut numbering = Numbering { last_id: table.map_or(0, TableMetadata::last_column_id) };
        let columns = self.columns.fields().iter().map(|column| {
            let old =
                table.and_then(|it| it.current_schema().as_struct().field_by_name(column.name()));
            match old.filter(|old| arrow_field(old, Form::Plain).is_ok_and(|it| it == **column)) {
                Some(old) => Ok(old.clone()),
                None => numbering.column(column),
            }
        });
        let schema =
            iceberg::spec::Schema::builder().with_fields(columns.collect::<Result<Vec<_>>>()?);
        let schema = Arc::new(schema.build().map_err(explain)?);
        let mut fields: Vec<UnboundPartitionField> = Vec::new();
        for (column, transform) in &self.partitions {
            let field = partition_field(&schema, &fields, column, *transform).map_err(|error| {
                error.context(format_args!("can't partition by {}", describe(column, *transform)))
            })?;
            fields.push(field);
        }
        let spec = PartitionSpec::builder(schema.clone()).add_unbound_fields(fields);
        Ok(Layout { spec: spec.and_then(|it| it.build()).map_err(explain)?, schema })
    }

    /// The first way in which `table` isn't of this shape.
    pub(crate) fn difference(&self, table: &TableMetadata) -> Result<Option<String>> {
        let columns = column_difference(&Layout::of(table).columns()?, &self.columns);
        Ok(columns.or_else(|| self.other_difference(table)))
    }

    /// The same, but for its columns.
    pub(crate) fn other_difference(&self, table: &TableMetadata) -> Option<String> {
        let (has, wants) =
            (Layout::of(table).describe_partitioning(), self.describe_partitioning());
        let by = |terms: &[String]| match terms {
            [] => "not partitioned".to_owned(),
            terms => format!("partitioned by ({})", terms.join(", ")),
        };
        let version = table.format_version() as u8;
        if has != wants {
            return Some(format!("it is {}, rather than {}", by(&has), by(&wants)));
        }
        let differs = self.options.format_version.is_some_and(|wanted| wanted != version);
        differs.then(|| format!("its format_version is {version}"))
    }
}

pub(crate) fn column_difference(has: &Schema, wants: &Schema) -> Option<String> {
    let show = |column: &Field| {
        let constraint = if column.is_nullable() { "" } else { " NOT NULL" };
        format!("`{}` {}{constraint}", column.name(), column.data_type())
    };
    has.fields().iter().zip_longest(wants.fields()).find_map(|pair| match pair {
        EitherOrBoth::Both(has, wants) if has == wants => None,
        EitherOrBoth::Both(has, wants) => {
            Some(format!("it has the column {} in place of {}", show(has), show(wants)))
        }
        EitherOrBoth::Left(has) => Some(format!("it also has the column {}", show(has))),
        EitherOrBoth::Right(wants) => Some(format!("it lacks the column {}", show(wants))),
    })
}

fn partition_field(
    schema: &iceberg::spec::Schema,
    earlier: &[UnboundPartitionField],
    column: &str,
    transform: Transform,
) -> Result<UnboundPartitionField> {
    let source = schema.as_struct().field_by_name(column).ok_or_else(|| {
        let known = schema.as_struct().fields().iter().map(|it| &it.name);
        Error::invalid(format!("there is no column `{column}`"))
            .or_help(did_you_mean(column, known))
    })?;
    if transform.result_type(&source.field_type).is_err() || source.field_type.is_floating_type() {
        let data_type = arrow_field(source, Form::Plain)?.data_type().clone();
        return Err(Error::invalid(format!("that doesn't apply to a column of type {data_type}")));
    }
    let repeats = |it: &UnboundPartitionField| {
        it.source_id == source.id && it.transform.dedup_name() == transform.dedup_name()
    };
    if earlier.iter().any(repeats) {
        return Err(Error::invalid("the column is already partitioned in that way")
            .with_help("keep only the finer of the two"));
    }
    let mut name = avro_name(column);
    match transform {
        Transform::Identity => {}
        Transform::Bucket(_) => name += "_bucket",
        Transform::Truncate(_) => name += "_trunc",
        by_time => name += &format!("_{by_time}"),
    }
    while (name != column && schema.field_by_name(&name).is_some())
        || earlier.iter().any(|it| it.name == name)
    {
        name.push('_');
    }
    Ok(UnboundPartitionField { source_id: source.id, field_id: None, name, transform })
}

/// Manifests are Avro, whose field names have only ASCII letters, digits and `_`.
fn avro_name(column: &str) -> String {
    column.chars().fold(String::new(), |mut name, character| {
        match character {
            '0'..='9' if name.is_empty() => name.extend(['_', character]),
            '0'..='9' | 'a'..='z' | 'A'..='Z' | '_' => name.push(character),
            other => _ = write!(name, "_x{:X}", u32::from(other)),
        }
        name
    })
}

pub(crate) fn describe(column: &str, transform: Transform) -> String {
    match transform {
        Transform::Identity => column.to_owned(),
        Transform::Bucket(count) => format!("bucket({count}, {column})"),
        Transform::Truncate(width) => format!("truncate({width}, {column})"),
        other => format!("{other}({column})"),
    }
}

/// The schema and the partitioning that files are written with.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub schema: iceberg::spec::SchemaRef,
    pub spec: PartitionSpec,
}

impl Layout {
    pub fn of(table: &TableMetadata) -> Self {
        let spec = table.default_partition_spec().as_ref().clone();
        Self { schema: table.current_schema().clone(), spec }
    }

    pub fn columns(&self) -> Result<Schema> {
        arrow_schema(&self.schema, Form::Plain)
    }

    pub fn describe_partitioning(&self) -> Vec<String> {
        let terms = self.spec.fields().iter().filter(|it| it.transform != Transform::Void);
        let column = |id| self.schema.name_by_field_id(id).unwrap_or_default();
        terms.map(|it| describe(column(it.source_id), it.transform)).collect()
    }

    /// How the name of each data file ends. It holds a hash of every field's id and name, so a
    /// scan knows without opening a file that its columns can be read by name.
    pub fn file_suffix(&self) -> String {
        let fields = self.schema.field_id_to_name_map().iter().sorted();
        let text = fields.map(|(id, name)| format!("{id}:{}:{name}", name.len())).join(",");
        format!("-{:016x}.parquet", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}
