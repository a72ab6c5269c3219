//! A view's columns and key, and its rows as bytes: the key's cells first, and then the others.

use std::sync::{Arc, OnceLock};

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::batch::assemble;
use freshet_core::{Error, Result, did_you_mean};
use freshet_formats::{Format, TextDecoder, TextOptions};
use freshet_state::{ByteRows, decode};
use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::Delta;
use crate::filter::Filter;
use crate::order::{Kind, Order};

/// The column that tells of a change whether its row comes or goes.
pub const OP: &str = "_op";
/// What one batch has at most, but for its last row.
pub(crate) const BATCH_ROWS: usize = 4096;
pub(crate) const BATCH_BYTES: usize = 256 << 10;

pub struct Layout {
    pub schema: SchemaRef,
    /// No two rows are equal in these columns. Without any, there is one row at most.
    pub key: Option<Vec<usize>>,
    /// The column of each cell.
    pub(crate) columns: Vec<usize>,
    pub(crate) kinds: Vec<Kind>,
    with_op: SchemaRef,
    /// For each column.
    decoders: Vec<OnceLock<Result<Arc<TextDecoder>>>>,
}

/// The type of the same values in their plainest layout, whose bytes in a row are the same.
fn plain(data_type: &DataType) -> DataType {
    use DataType::*;
    let field =
        |it: &FieldRef| Arc::new(Field::new(it.name(), plain(it.data_type()), it.is_nullable()));
    match data_type {
        Null | LargeUtf8 | Utf8View => Utf8,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item) => List(field(item)),
        Struct(fields) => Struct(fields.iter().map(field).collect()),
        Map(entries, is_sorted) => Map(field(entries), *is_sorted),
        Dictionary(_, values) => plain(values),
        other => other.clone(),
    }
}

impl Layout {
    pub fn new(schema: &Schema, key: Option<Vec<usize>>) -> Result<Arc<Self>> {
        let (fields, names) = (schema.fields(), || schema.fields().iter().map(|it| it.name()));
        if let Some(name) = names().duplicates().chain(names().filter(|it| *it == OP)).next() {
            let why = if name == OP { "which tells subscribers what a change is" } else { "twice" };
            return Err(Error::invalid(format!("a view can't have the column `{name}`, {why}"))
                .with_help("give it another name, with AS"));
        } else if let Some(field) = fields.iter().find(|it| !ByteRows::supports(it.data_type())) {
            return Err(Error::invalid(format!(
                "a view can't hold the type of `{}`",
                field.name()
            ))
            .with_help("cast it; for JSON, write `->>`"));
        } else if fields.is_empty() || key.iter().flatten().any(|it| *it >= fields.len()) {
            return Err(Error::invalid("a view needs columns, and its key must be some of them"));
        }
        let fields = Vec::from_iter(
            fields.iter().map(|it| Field::new(it.name(), plain(it.data_type()), true)),
        );
        let key = key.map(|it| it.into_iter().unique().collect_vec());
        let columns = key.iter().flatten().copied().chain(0..fields.len()).unique().collect_vec();
        Ok(Arc::new(Self {
            kinds: columns.iter().map(|it| Kind::of(fields[*it].data_type())).collect(),
            decoders: fields.iter().map(|_| OnceLock::new()).collect(),
            with_op: Schema::new([&fields[..], &[Field::new(OP, DataType::Utf8, true)]].concat())
                .into(),
            schema: Schema::new(fields).into(),
            key,
            columns,
        }))
    }

    /// Its columns, and then [`OP`].
    pub fn change_schema(&self) -> &SchemaRef {
        &self.with_op
    }

    pub fn names<'a>(&'a self, columns: &'a [usize]) -> impl Iterator<Item = &'a str> {
        columns.iter().map(|it| self.schema.field(*it).name().as_str())
    }

    /// The column of exactly this name, or else of this one in any letter case.
    pub fn find(&self, name: &str) -> Option<usize> {
        let names = || self.schema.fields().iter().map(|it| it.name());
        names()
            .position(|it| it == name)
            .or_else(|| names().position(|it| it.eq_ignore_ascii_case(name)))
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| {
            let names = || self.schema.fields().iter().map(|it| it.name());
            let help = did_you_mean(name, names())
                .unwrap_or_else(|| format!("its columns are {}", names().join(", ")));
            Error::invalid(format!("the view has no column `{name:.200}`")).with_help(help)
        })
    }

    pub(crate) fn order(&self) -> Order<'_> {
        Order(&self.kinds)
    }

    /// Which cell of a row a column is.
    pub(crate) fn place(&self, column: usize) -> usize {
        self.columns.iter().position(|it| *it == column).unwrap_or_default()
    }

    /// The columns that tell one row from another.
    pub(crate) fn identity(&self) -> &[usize] {
        self.key.as_deref().unwrap_or(&self.columns)
    }

    /// Further columns of `rows` are left out.
    pub fn encode(&self, rows: &RecordBatch) -> Result<ByteRows> {
        ByteRows::encode(
            &Vec::from_iter(self.columns.iter().map(|it| rows.column(*it).clone())),
            rows.num_rows(),
        )
    }

    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        self.decode_some(rows, &Vec::from_iter(0..self.columns.len()))
    }

    pub fn decode_some<'a>(
        &self,
        rows: impl IntoIterator<Item = &'a [u8]>,
        wanted: &[usize],
    ) -> Result<RecordBatch> {
        let (mut rows, mut arrays) = (Vec::from_iter(rows), vec![None; wanted.len()]);
        for (column, kind) in self.columns.iter().zip(&self.kinds) {
            match wanted.iter().position(|it| it == column) {
                Some(at) => {
                    arrays[at] = decode(
                        std::slice::from_ref(self.schema.field(*column).data_type()),
                        &mut rows,
                    )?
                    .pop()
                }
                None => rows.iter_mut().for_each(|it| _ = kind.cell(it)),
            }
        }
        let is_all = wanted.iter().copied().eq(0..self.columns.len());
        let schema = if is_all { self.schema.clone() } else { self.schema.project(wanted)?.into() };
        assemble(&schema, arrays.into_iter().flatten().collect(), rows.len())
    }

    /// Adds [`OP`] to rows, of which each comes or goes.
    pub fn marked(
        &self,
        rows: RecordBatch,
        comes: impl IntoIterator<Item = bool>,
    ) -> Result<RecordBatch> {
        let ((_, mut columns, count), ops) = (
            rows.into_parts(),
            comes.into_iter().map(|it| Some(if it { "insert" } else { "delete" })),
        );
        columns.push(Arc::new(StringArray::from_iter(ops)));
        assemble(&self.with_op, columns, count)
    }

    /// In batches, with [`OP`]: first each copy of a row that goes, and then each that comes.
    pub fn changes<'a>(
        &'a self,
        delta: &'a Delta,
    ) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
        Self::copies(delta).map(|it| self.change_batch(&it))
    }

    /// Only those that `filter` admits. A batch may have no rows.
    pub(crate) fn changes_among<'a>(
        &'a self,
        delta: &'a Delta,
        filter: &'a Filter,
    ) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send + 'a> {
        Box::new(Self::copies(delta).map(|mut rows| {
            rows.retain(|it| filter.admits(self, it.0));
            self.change_batch(&rows)
        }))
    }

    fn change_batch(&self, rows: &[(&[u8], bool)]) -> Result<RecordBatch> {
        self.marked(self.decode(rows.iter().map(|it| it.0))?, rows.iter().map(|it| it.1))
    }

    /// The same as bytes, each with whether it comes.
    pub(crate) fn copies(delta: &Delta) -> impl Iterator<Item = Vec<(&[u8], bool)>> {
        let all = delta.iter().filter(|it| it.1 < 0).chain(delta.iter().filter(|it| it.1 > 0));
        let all = all.flat_map(|(row, weight)| {
            std::iter::repeat_n((row, weight > 0), weight.unsigned_abs() as usize)
        });
        all.batching(|all| {
            let mut bytes = 0;
            let batch = all.take(BATCH_ROWS).take_while_inclusive(|it| {
                bytes += it.0.len();
                bytes < BATCH_BYTES
            });
            Some(batch.collect_vec()).filter(|it| !it.is_empty())
        })
    }

    /// The sum of several changes, one after the other.
    pub fn net<'a>(&self, deltas: impl IntoIterator<Item = &'a Delta>) -> Delta {
        Delta::net(self.order(), deltas.into_iter().flat_map(Delta::iter))
    }

    /// The cell of a value that is written as in a file.
    pub(crate) fn parse(&self, column: usize, text: &str) -> Result<Vec<u8>> {
        let field = self.schema.field(column);
        match field.data_type() {
            DataType::Int32 if let Ok(it) = text.parse::<i32>() => {
                return Ok([&[1][..], &it.to_le_bytes()].concat());
            }
            DataType::Int64 if let Ok(it) = text.parse::<i64>() => {
                return Ok([&[1][..], &it.to_le_bytes()].concat());
            }
            DataType::Utf8 => {
                return Ok(ByteRows::encode(&[Arc::new(StringArray::from(vec![text]))], 1)?
                    .get(0)
                    .into());
            }
            _ => {}
        }
        let new = || {
            TextDecoder::new(
                Format::Json,
                &TextOptions::default(),
                Schema::new(vec![field.clone()]).into(),
                &[0],
                false,
            )
        };
        let decoder = self.decoders[column]
            .get_or_init(new)
            .as_ref()
            .ok()
            .filter(|_| !field.data_type().is_nested());
        let decoder = decoder.ok_or_else(|| {
            Error::invalid(format!("only SQL can compare the type of `{}`", field.name()))
        })?;
        let read = decoder
            .decode_lines(format!("{}\n", serde_json::json!({field.name(): text})).as_bytes(), 1)?;
        match read.bad.into_iter().next() {
            Some((_, why)) => Err(Error::invalid(why)),
            None if read.rows.column(0).is_null(0) => {
                Err(Error::invalid(format!("the value for `{}` is empty", field.name())))
            }
            None => Ok(ByteRows::encode(read.rows.columns(), 1)?.get(0).into()),
        }
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        (&self.schema, &self.key) == (&other.schema, &other.key)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// An Arrow stream without rows, in Base64.
    arrow: String,
    key: Option<Vec<usize>>,
}

impl Layout {
    /// For `#[serde(with = "Layout")]`.
    pub fn serialize<S: Serializer>(layout: &Arc<Self>, serializer: S) -> Result<S::Ok, S::Error> {
        let stream =
            StreamWriter::try_new(Vec::new(), &layout.schema).and_then(StreamWriter::into_inner);
        Stored {
            arrow: BASE64_STANDARD.encode(stream.map_err(ser::Error::custom)?),
            key: layout.key.clone(),
        }
        .serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Self>, D::Error> {
        let Stored { arrow, key } = Stored::deserialize(deserializer)?;
        let stream = BASE64_STANDARD.decode(arrow).map_err(de::Error::custom)?;
        // Arrow panics on some schemas that are wrong.
        let schema = std::panic::catch_unwind(|| {
            StreamReader::try_new(&stream[..], None).map(|it| it.schema()).ok()
        });
        Self::new(
            &*schema
                .ok()
                .flatten()
                .ok_or_else(|| de::Error::custom("its columns can't be read"))?,
            key,
        )
        .map_err(de::Error::custom)
    }
}
