//! `UNNEST`, as DataFusion plans it: lists side by side are zipped and padded with NULL, a list
//! unnested `depth` times starts that many levels before the last, and a struct becomes its fields.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::{cast, is_null, nullif, take, take_arrays};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr;
use freshet_core::{Error, Result};

use crate::{BATCH_ROWS, Pieces, Rows};
use freshet_core::batch::assemble;

#[derive(Debug)]
pub(crate) struct Unnest {
    /// Each list's input column and depth.
    lists: Vec<(usize, usize)>,
    structs: Vec<usize>,
    /// A NULL list gives one row, with NULL.
    keep_nulls: bool,
    schema: SchemaRef,
}

/// Where each row's items lie in `items`. A NULL list has no range.
struct Lists {
    ranges: Vec<Option<Range<u64>>>,
    items: ArrayRef,
}

impl Lists {
    fn new(column: &ArrayRef) -> Result<Self> {
        let (DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::ListView(item)
        | DataType::LargeListView(item)) = column.data_type()
        else {
            return Err(Error::internal(format!("UNNEST was given {}", column.data_type())));
        };
        let lists = cast(column, &DataType::LargeList(item.clone()))?;
        let lists = lists.as_list::<i64>();
        let ranges = lists.offsets().windows(2).enumerate();
        let ranges =
            ranges.map(|(row, ends)| lists.is_valid(row).then(|| ends[0] as u64..ends[1] as u64));
        Ok(Self { ranges: ranges.collect(), items: lists.values().clone() })
    }

    fn len(&self, row: usize) -> Option<usize> {
        self.ranges[row].as_ref().map(|range| (range.end - range.start) as usize)
    }

    fn item(&self, row: usize, nth: usize) -> Option<u64> {
        self.ranges[row].clone()?.nth(nth)
    }
}

/// Rows on their way through the levels.
struct Level {
    /// Levels still to go, this one included.
    depth: usize,
    /// Each row's place in the input.
    parents: UInt32Array,
    /// For each of [`Unnest::lists`]: its values so far, if it takes part in this level.
    lists: Vec<Option<Lists>>,
    /// The next row, and the next item in it.
    cursor: (usize, usize),
}

impl Unnest {
    pub fn new(plan: &logical_expr::Unnest, schema: SchemaRef) -> Self {
        Self {
            lists: plan.list_type_columns.iter().map(|(column, it)| (*column, it.depth)).collect(),
            structs: plan.struct_type_columns.clone(),
            keep_nulls: plan.options.preserve_nulls,
            schema,
        }
    }

    pub fn pieces(self: Arc<Self>, rows: Rows) -> Pieces {
        let depth = self.lists.iter().map(|(_, depth)| *depth).max().unwrap_or(0);
        let all = UInt32Array::from_iter_values(0..rows.len() as u32);
        let mut first = Some((depth, all, vec![None; self.lists.len()]));
        let mut stack: Vec<Level> = Vec::new();
        let mut next = move || {
            loop {
                let (depth, parents, values) = match (first.take(), stack.last_mut()) {
                    (Some(first), _) => first,
                    (None, None) => return Ok(None),
                    (None, Some(level)) => self.advance(level)?,
                };
                if parents.is_empty() {
                    stack.pop();
                } else if depth == 0 {
                    return self.output(&rows, &parents, values).map(Some);
                } else {
                    stack.push(self.enter(&rows.batch, depth, parents, values)?);
                }
            }
        };
        Box::new(std::iter::from_fn(move || next().transpose()))
    }

    fn enter(
        &self,
        input: &RecordBatch,
        depth: usize,
        parents: UInt32Array,
        values: Vec<Option<ArrayRef>>,
    ) -> Result<Level> {
        let lists = self.lists.iter().zip(values).map(|((column, own_depth), values)| {
            let values = match values {
                None if *own_depth == depth => Some(take(input.column(*column), &parents, None)?),
                values => values,
            };
            values.as_ref().map(Lists::new).transpose()
        });
        Ok(Level { depth, lists: lists.collect::<Result<_>>()?, parents, cursor: (0, 0) })
    }

    /// The level's next rows, none once it is spent.
    fn advance(&self, level: &mut Level) -> Result<(usize, UInt32Array, Vec<Option<ArrayRef>>)> {
        let mut picked = Vec::new();
        let (row, item) = &mut level.cursor;
        while *row < level.parents.len() && picked.len() < BATCH_ROWS {
            let lengths = level
                .lists
                .iter()
                .flatten()
                .map(|it| it.len(*row).unwrap_or(self.keep_nulls.into()));
            let length = lengths.max().unwrap_or(0);
            let end = length.min(*item + BATCH_ROWS - picked.len());
            picked.extend((*item..end).map(|item| (*row, item)));
            (*row, *item) = if end == length { (*row + 1, 0) } else { (*row, end) };
        }
        let items = |lists: &Lists| {
            let indices: UInt64Array =
                picked.iter().map(|(row, item)| lists.item(*row, *item)).collect();
            take(&lists.items, &indices, None)
        };
        let values = level.lists.iter().map(|lists| lists.as_ref().map(items).transpose());
        let parents =
            UInt32Array::from_iter_values(picked.iter().map(|(row, _)| level.parents.value(*row)));
        Ok((level.depth - 1, parents, values.collect::<Result<_, _>>()?))
    }

    fn output(
        &self,
        input: &Rows,
        parents: &UInt32Array,
        values: Vec<Option<ArrayRef>>,
    ) -> Result<Rows> {
        let mut columns = Vec::new();
        for (index, column) in input.batch.columns().iter().enumerate() {
            let before = columns.len();
            let own = self.lists.iter().zip(&values).filter(|((column, _), _)| *column == index);
            columns.extend(own.filter_map(|(_, values)| values.clone()));
            if columns.len() > before {
                continue;
            }
            let column = take_arrays(std::slice::from_ref(column), parents, None)?.remove(0);
            if !self.structs.contains(&index) {
                columns.push(column);
                continue;
            }
            let missing = is_null(&column)?;
            for field in column.as_struct().columns() {
                columns.push(nullif(field, &missing)?);
            }
        }
        Ok(input.descend(assemble(&self.schema, columns, parents.len())?, parents))
    }
}
