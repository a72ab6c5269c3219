//! Finds each row's partition. The transforms run on whole columns, and their results are looked up
//! as bytes; Iceberg's values and the folder's name are made once for each partition.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Int32Type;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use chrono::DateTime;
use freshet_core::{Error, Result};
use hashbrown::HashMap;
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{NestedFieldRef, Struct, Transform, Type};

use super::transform;
use crate::io::explain;
use crate::name::escape;
use crate::shape::Layout;
use crate::types::{Form, arrow_field};

/// How many partitions one writer may touch between two checkpoints.
const MAX_PARTITIONS: usize = 10_000;

/// Each manifest entry repeats its partition's values.
const MAX_KEY_BYTES: usize = 4096;

/// Further terms get no folder, so that a key stays within S3's 1,024 bytes.
const MAX_FOLDERS: usize = 5;

/// Counted from 0, anew after each checkpoint.
pub(super) type PartitionId = usize;

pub(super) enum Split {
    Whole(PartitionId),
    ByRow(Vec<PartitionId>),
}

pub(super) struct Partition {
    pub values: Struct,
    /// Empty, or ending in `/`.
    pub folder: String,
}

struct Term {
    /// The way down to the source column, through structs.
    source: Vec<usize>,
    transform: Transform,
    result: NestedFieldRef,
}

pub(super) struct Partitions {
    terms: Vec<Term>,
    keys: RowConverter,
    ids: HashMap<Box<[u8]>, PartitionId>,
    known: Vec<Partition>,
}

impl Partitions {
    pub fn new(Layout { schema, spec }: &Layout) -> Result<Self> {
        let results = spec.partition_type(schema).map_err(explain)?;
        let (mut terms, mut keys) = (Vec::new(), Vec::new());
        for (field, result) in spec.fields().iter().zip(results.fields()) {
            let source = find(schema.as_struct().fields(), field.source_id).ok_or_else(|| {
                Error::invalid(format!("the partition field `{}` has no column", field.name))
            })?;
            keys.push(SortField::new(arrow_field(result, Form::Plain)?.data_type().clone()));
            terms.push(Term { source, transform: field.transform, result: result.clone() });
        }
        Ok(Self { terms, keys: RowConverter::new(keys)?, ids: HashMap::new(), known: Vec::new() })
    }

    pub fn get(&self, id: PartitionId) -> &Partition {
        &self.known[id]
    }

    pub fn ids(&self) -> std::ops::Range<PartitionId> {
        0..self.known.len()
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.known.clear();
    }

    pub fn split(&mut self, rows: &RecordBatch) -> Result<Split> {
        if self.terms.is_empty() {
            return self.id(&[], &[], 0).map(Split::Whole);
        }
        let values = self.terms.iter().map(|it| transform::apply(it.transform, &it.column(rows)?));
        let values = values.collect::<Result<Vec<_>>>()?;
        let keys = self.keys.convert_columns(&values)?;
        let mut ids = Vec::with_capacity(rows.num_rows());
        let mut previous = None;
        for (row, key) in keys.iter().enumerate() {
            let id = match previous {
                Some((same, id)) if same == key => id,
                _ => self.id(key.data(), &values, row)?,
            };
            previous = Some((key, id));
            ids.push(id);
        }
        Ok(match ids.as_slice() {
            [first, rest @ ..] if rest.iter().all(|id| id == first) => Split::Whole(*first),
            _ => Split::ByRow(ids),
        })
    }

    #[inline]
    fn id(&mut self, key: &[u8], values: &[ArrayRef], row: usize) -> Result<PartitionId> {
        match self.ids.get(key) {
            Some(id) => Ok(*id),
            None => self.add(key, values, row),
        }
    }

    fn add(&mut self, key: &[u8], values: &[ArrayRef], row: usize) -> Result<PartitionId> {
        if self.known.len() == MAX_PARTITIONS {
            let limit =
                format!("one checkpoint's rows fall into more than {MAX_PARTITIONS} partitions");
            return Err(Error::failed(limit)
                .with_help("partition more coarsely, as by month(…) or bucket(64, …)"));
        }
        if key.len() > MAX_KEY_BYTES {
            return Err(Error::failed("a row's partition values take more than 4 KB")
                .with_help("partition by truncate(…) or bucket(…) of the column"));
        }
        let (mut literals, mut folder) = (Vec::new(), String::new());
        for (index, (term, values)) in self.terms.iter().zip(values).enumerate() {
            let value = values.slice(row, 1);
            let literal = arrow_primitive_to_literal(&value, &term.result.field_type);
            literals.extend(literal.map_err(explain)?);
            if index < MAX_FOLDERS {
                let (name, value) = (escape(&term.result.name, 40), escape(&term.show(&value), 60));
                folder += &format!("{name}={value}/");
            }
        }
        self.ids.insert(key.into(), self.known.len());
        self.known.push(Partition { values: Struct::from_iter(literals), folder });
        Ok(self.known.len() - 1)
    }
}

impl Term {
    fn column(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        let mut column = rows.column(self.source[0]).clone();
        for index in &self.source[1..] {
            let child = column.as_struct().column(*index);
            let nulls = NullBuffer::union(column.nulls(), child.nulls());
            column = make_array(child.to_data().into_builder().nulls(nulls).build()?);
        }
        Ok(column)
    }

    /// A value as people read it in a folder's name.
    fn show(&self, value: &ArrayRef) -> String {
        if value.is_null(0) {
            return "null".into();
        }
        let number = value.as_primitive_opt::<Int32Type>().map(|it| i64::from(it.value(0)));
        let shown = match (self.transform, number) {
            (Transform::Year, Some(years)) => Some((1970 + years).to_string()),
            (Transform::Month, Some(months)) => {
                Some(format!("{}-{:02}", 1970 + months.div_euclid(12), 1 + months.rem_euclid(12)))
            }
            (Transform::Hour, Some(hours)) => DateTime::from_timestamp(hours * 3600, 0)
                .map(|time| time.format("%Y-%m-%d-%H").to_string()),
            _ => array_value_to_string(value, 0).ok(),
        };
        shown.unwrap_or_default()
    }
}

fn find(fields: &[NestedFieldRef], id: i32) -> Option<Vec<usize>> {
    fields.iter().enumerate().find_map(|(index, field)| match &*field.field_type {
        Type::Struct(inner) => Some([vec![index], find(inner.fields(), id)?].concat()),
        _ => (field.id == id).then(|| vec![index]),
    })
}
