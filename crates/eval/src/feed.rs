//! One reading of a source table: which columns to decode, how the declared ones come from them,
//! and whether too many records are bad to go on.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use freshet_core::source::Decoded;
use freshet_core::{Error, Result};
use freshet_sql::SourceTable;
use freshet_sql::error::planning;
use parking_lot::Mutex;

use crate::{Reason, Rejects, Rows, Step, compile};

/// So many records must have been seen before their share of rejects means anything.
const SAMPLE: u64 = 1_000;
/// Past so many, the older records count half, so that a long good past can't hide a bad present.
const RECENT: u64 = 1_000_000;

#[derive(Debug)]
pub struct Feed {
    pub table: Arc<SourceTable>,
    /// The columns to ask of the source.
    pub inputs: Arc<[usize]>,
    /// The columns of its rows, by their place in the table, and as a schema.
    pub columns: Vec<usize>,
    pub schema: Schema,
    generate: Step,
    quality: Mutex<Quality>,
}

#[derive(Debug, Default)]
struct Quality {
    records: u64,
    rejected: u64,
    has_decoded: bool,
    first_error: Option<String>,
}

impl Feed {
    /// A feed of the table's `columns`, in that order.
    pub fn new(
        table: Arc<SourceTable>,
        columns: &[usize],
        props: &ExecutionProps,
    ) -> Result<Arc<Self>> {
        let values = || columns.iter().map(|column| &table.values[*column]);
        let read = values().flat_map(|value| value.column_refs());
        let read = read.map(|column| table.inputs.index_of_column(column));
        let inputs: Vec<_> =
            read.collect::<Result<BTreeSet<_>, _>>().map_err(planning)?.into_iter().collect();
        let decoded =
            DFSchema::try_from(table.inputs.as_arrow().project(&inputs)?).map_err(planning)?;
        let values =
            values().map(|value| compile(value, &decoded, props)).collect::<Result<_>>()?;
        let schema = table.schema.project(columns)?;
        let generate = Step::project(values, &schema);
        Ok(Arc::new(Self {
            table,
            inputs: inputs.into(),
            columns: columns.to_vec(),
            schema,
            generate,
            quality: Mutex::default(),
        }))
    }

    /// The block's good rows. Its bad records go to `rejects`.
    pub fn rows(self: &Arc<Self>, decoded: Decoded, rejects: &mut Rejects) -> Result<Rows> {
        let Decoded { rows, bad, records } = decoded;
        // A database's row stays, with NULL in place of a value that doesn't fit.
        let are_values = !bad.is_empty() && self.table.source.followed().is_some();
        let read = (rows.num_rows() + if are_values { 0 } else { bad.len() }) as u64;
        rejects.read += read;
        for bad in bad {
            match are_values {
                true => rejects.unfit(&self.table.name, self.table.on_error, bad)?,
                false => rejects.record(Some(self), Reason::Decode, bad.record, bad.error)?,
            }
        }
        let rows =
            self.generate.apply_whole(Rows::of_block(rows, self.clone(), records), rejects)?;
        let mut quality = self.quality.lock();
        quality.records += read;
        quality.has_decoded |= !rows.is_empty();
        Ok(rows)
    }

    /// The declared columns for a look ahead, which rejects and counts nothing.
    pub fn peek(&self, decoded: Decoded, scratch: &mut Rejects) -> Result<Rows> {
        self.generate.apply_whole(decoded.rows.into(), scratch)
    }

    pub(crate) fn count_reject(&self, describe: impl FnOnce() -> String) {
        let mut quality = self.quality.lock();
        quality.rejected += 1;
        quality.first_error.get_or_insert_with(describe);
    }

    /// Whether any record has ever decoded. Once one has, the declaration is taken to be right.
    pub fn has_decoded(&self) -> bool {
        self.quality.lock().has_decoded
    }

    pub fn restore_decoded(&self, has_decoded: bool) {
        self.quality.lock().has_decoded = has_decoded;
    }

    /// Fails if the rejects so far say that the declaration or the input is wrong as a whole.
    pub fn check_quality(&self, at_end: bool) -> Result<()> {
        let mut quality = self.quality.lock();
        let Quality { records, rejected, has_decoded, .. } = *quality;
        if records > RECENT {
            (quality.records, quality.rejected) = (records / 2, rejected / 2);
        }
        let Some(first) = quality.first_error.as_ref().filter(|_| at_end || records >= SAMPLE)
        else {
            return Ok(());
        };
        let table = &self.table;
        let error = match table.max_reject_ratio {
            _ if !has_decoded => Error::data(format!(
                "none of the first {} records of {} fits its declaration, such as {first}",
                records.min(SAMPLE),
                table.name
            ))
            .with_help("compare the declared columns, their types and the format with the data"),
            Some(limit) if rejected as f64 > limit * records as f64 => Error::data(format!(
                "{rejected} of {records} records of {} were rejected, which is past its \
                 max_reject_ratio of {limit}, such as {first}",
                table.name
            )),
            _ => return Ok(()),
        };
        Err(error.at(table.span))
    }
}
