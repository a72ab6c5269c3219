//! A stream's columns: the stored ones, then those that tell of the record, and then, if records replace
//! or delete earlier ones, the columns of the log.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Int32Array, Int64Array, MapBuilder, MapFieldNames,
    StringArray, StringBuilder, TimestampMicrosecondArray,
};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_core::source::LogColumns;
use freshet_core::time::{Micros, UTC};
use freshet_core::{Error, Result, did_you_mean};
use freshet_formats::payload;
use freshet_log::Record;

use crate::Origin;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metadata {
    Partition,
    Offset,
    Timestamp,
    Key,
    Headers,
    KeyBytes,
    ArrivedAt,
    Topic,
    /// The fact of this name, as text.
    Text(&'static str),
    /// Whether there is a fact of this name.
    Flag(&'static str),
    IsDeleted,
    /// Where an image comes within its partition.
    Turn,
}

/// What a broker says of a message, beside its own headers, is kept in *facts*: headers whose names begin with NUL.
pub mod fact {
    /// Its topic, subject or channel.
    pub const ADDRESS: &str = "\0address";
    /// What the broker knows it by.
    pub const ID: &str = "\0id";
    /// Why it is a reject, whatever the table.
    pub const FLAW: &str = "\0flaw";

    pub fn of<'a>(record: &freshet_log::Record<'a>, name: &str) -> Option<&'a [u8]> {
        record.headers().find(|it| it.0 == name)?.1
    }
}

/// The keys of `METADATA FROM`. Kafka has all but the last.
pub const METADATA: [(&str, Metadata); 8] = [
    ("partition", Metadata::Partition),
    ("offset", Metadata::Offset),
    ("timestamp", Metadata::Timestamp),
    ("key", Metadata::Key),
    ("headers", Metadata::Headers),
    ("key_bytes", Metadata::KeyBytes),
    ("topic", Metadata::Topic),
    ("arrived_at", Metadata::ArrivedAt),
];

/// The one column of a stream that declares none: each value as text.
pub fn raw_column() -> Field {
    Field::new("value", DataType::Utf8, true)
}

/// What is known of some rows, beside their values.
pub struct Origins<'a> {
    pub stream: &'a str,
    pub partition: u32,
    pub records: Vec<Record<'a>>,
    pub arrivals: &'a [Micros],
    pub is_deleted: Vec<bool>,
}

impl Metadata {
    pub fn column(self, of: &Origins) -> Result<ArrayRef> {
        let (records, rows) = (of.records.iter(), of.records.len());
        let times =
            |it: Vec<Micros>| Arc::new(TimestampMicrosecondArray::from(it).with_timezone(UTC));
        Ok(match self {
            Self::Partition => Arc::new(Int32Array::from_value(of.partition as i32, rows)),
            Self::Offset => Arc::new(Int64Array::from_iter_values(records.map(|it| it.offset))),
            Self::Timestamp => times(records.map(|it| it.timestamp.saturating_mul(1000)).collect()),
            Self::Key => Arc::new(StringArray::from_iter(records.map(|it| it.key.map(payload)))),
            Self::KeyBytes => Arc::new(BinaryArray::from_iter(records.map(|it| it.key))),
            Self::ArrivedAt => times(of.arrivals.into()),
            Self::Topic => Arc::new(StringArray::new_repeated(of.stream, rows)),
            Self::Text(name) => {
                Arc::new(StringArray::from_iter(records.map(|it| fact::of(it, name).map(payload))))
            }
            Self::Flag(name) => Arc::new(BooleanArray::from_iter(
                records.map(|it| Some(fact::of(it, name).is_some())),
            )),
            Self::IsDeleted => Arc::new(BooleanArray::from(of.is_deleted.clone())),
            // Of an update's two images, the one that goes is the earlier.
            Self::Turn => {
                let turns =
                    records.zip(&of.is_deleted).map(|(it, goes)| 2 * it.offset + i64::from(!goes));
                Arc::new(Int64Array::from_iter_values(turns))
            }
            Self::Headers => {
                let names = MapFieldNames {
                    entry: "entries".into(),
                    key: "key".into(),
                    value: "value".into(),
                };
                let mut map =
                    MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new());
                for record in records {
                    let headers = record.headers().filter(|it| !it.0.starts_with('\0'));
                    for (name, value) in indexmap::IndexMap::<_, _>::from_iter(headers) {
                        map.keys().append_value(name);
                        map.values().append_option(value.map(payload));
                    }
                    map.append(true)?;
                }
                Arc::new(map.finish())
            }
        })
    }

    fn field(self, name: &str) -> Result<Arc<Field>> {
        let none = Origins {
            stream: "",
            partition: 0,
            records: Vec::new(),
            arrivals: &[],
            is_deleted: Vec::new(),
        };
        let is_nullable = matches!(self, Self::Key | Self::KeyBytes | Self::Text(_));
        Ok(Arc::new(Field::new(name, self.column(&none)?.data_type().clone(), is_nullable)))
    }
}

pub struct Columns {
    pub stored: SchemaRef,
    pub all: SchemaRef,
    pub log: LogColumns,
    metadata: Vec<Metadata>,
}

impl Columns {
    pub fn new(
        stored: SchemaRef,
        keys: &[String],
        has_deletes: bool,
        is_keyed: bool,
        origin: &Origin,
    ) -> Result<Self> {
        let named = |key: &String| {
            let mut all = origin.metadata.iter().copied();
            let names = Vec::from_iter(all.clone().map(|it| it.0));
            all.find(|it| it.0 == key).ok_or_else(|| {
                Error::invalid(format!("its records have no metadata `{key}`")).with_help(
                    did_you_mean(key, &names)
                        .unwrap_or(format!("the keys are {}", names.join(", "))),
                )
            })
        };
        let mut own = keys.iter().map(named).collect::<Result<Vec<_>>>()?;
        own.extend(has_deletes.then_some(("is_deleted", Metadata::IsDeleted)));
        // A key may have been in several partitions: clients hash differently, and partitions can be added.
        let order = [
            ("arrived", Metadata::ArrivedAt),
            ("turn", Metadata::Turn),
            ("within", Metadata::Partition),
        ];
        let order = if is_keyed { &order[usize::from(!origin.has_arrivals)..] } else { &[] };
        own.extend(order);
        let fields = stored
            .fields()
            .iter()
            .cloned()
            .map(Ok)
            .chain(own.iter().map(|(name, it)| it.field(name)));
        let all = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
        Ok(Self {
            stored,
            all,
            log: LogColumns { has_deletes, order: order.len() },
            metadata: own.iter().map(|it| it.1).collect(),
        })
    }

    /// What a column of the source tells of, unless it is a stored one.
    pub fn metadata(&self, column: usize) -> Option<Metadata> {
        self.metadata.get(column.checked_sub(self.stored.fields().len())?).copied()
    }
}
