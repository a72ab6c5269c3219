//! Reads the rows of a snapshot that a filter admits, through the index that suits it best.
//!
//! Between two calls a scan keeps only a cut, from which it seeks again. That cut is also what a client gives for its
//! next page.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use arrow::array::RecordBatch;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use freshet_core::{Cause, Error, Result};
use freshet_state::ByteRows;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::filter::Span;
use crate::layout::{BATCH_BYTES, BATCH_ROWS};
use crate::order::{Edge, Order};
use crate::table::{Index, Table};
use crate::{Filter, Layout, Snapshot};

/// Past this, a further column is only checked, and not sought.
const MAX_SPANS: usize = 10_000;
/// One call looks at no more entries, so that it ends within a millisecond or so.
const MAX_LOOKS: usize = 8192;

pub struct Scan {
    snapshot: Arc<Snapshot>,
    filter: Filter,
    /// `None` for the rows themselves.
    index: Option<usize>,
    /// Those that are left, the next one last.
    spans: Vec<Span>,
    /// So many copies of the first row have been given.
    given: u64,
}

/// The spans of entries with these columns that hold all that `filter` admits, and twice the number of columns that they
/// fix, plus one if they also bound the next.
fn spans(filter: &Filter, columns: &[usize]) -> (Vec<Span>, usize) {
    let mut all = vec![(Edge::before([]), Edge::after([]))];
    for (nth, column) in columns.iter().enumerate() {
        let Some(own) = filter.spans(*column).filter(|it| all.len() * it.len() <= MAX_SPANS) else {
            return (all, 2 * nth);
        };
        let within = |outer: &Edge, inner: &Edge| Edge {
            cells: [&outer.cells[..], &inner.cells].concat(),
            is_after: inner.is_after,
        };
        all = all
            .iter()
            .cartesian_product(own)
            .map(|(outer, it)| (within(&outer.0, &it.0), within(&outer.0, &it.1)))
            .collect();
        if own.iter().any(|it| it.0.cells != it.1.cells) {
            return (all, 2 * nth + 1);
        }
    }
    (all, 2 * columns.len())
}

fn choose(table: &Table, filter: &Filter) -> (Option<usize>, Vec<Span>, usize) {
    let identity = table.layout.identity();
    let (own, score) = spans(filter, identity);
    let mut best = (None, own, score);
    for (nth, index) in table.indexes.iter().enumerate().take_while(|_| score < 2 * identity.len())
    {
        let ((own, score), definition) =
            (spans(filter, &index.shape.columns), &index.shape.definition);
        let score = if definition.is_unique && score >= 2 * definition.columns.len() {
            usize::MAX
        } else {
            score
        };
        if score > best.2 {
            best = (Some(nth), own, score);
        }
    }
    best
}

impl Scan {
    pub fn new(snapshot: Arc<Snapshot>, filter: Filter) -> Self {
        let (index, mut spans, _) = choose(&snapshot.table, &filter);
        spans.reverse();
        Self { snapshot, filter, index, spans, given: 0 }
    }

    /// What a scan would seek in, if anything.
    pub(crate) fn access(table: &Table, filter: &Filter) -> Option<String> {
        match choose(table, filter) {
            (_, _, 0) => None,
            (None, ..) => Some("by its key".into()),
            (Some(index), ..) => {
                Some(format!("by the index {}", table.indexes[index].shape.definition.name))
            }
        }
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.snapshot.table.layout
    }

    fn index(&self) -> Option<&Index> {
        self.index.map(|it| &self.snapshot.table.indexes[it])
    }

    /// Stands for the order in which it reads.
    fn fingerprint(&self) -> [u8; 8] {
        let columns = self.index().map_or(&self.layout().columns, |it| &it.shape.columns);
        let fields = columns.iter().map(|it| self.layout().schema.field(*it));
        xxh3_64(fields.map(|it| format!("{} {}", it.name(), it.data_type())).join(",").as_bytes())
            .to_le_bytes()
    }

    /// What another scan with the same filter, perhaps of a later snapshot, goes on from. `None` at the end.
    pub fn bookmark(&self) -> Option<String> {
        let parts = [
            &self.fingerprint()[..],
            &self.given.to_le_bytes(),
            &self.spans.last()?.0.cells,
            &[self.spans.last()?.0.is_after.into()],
        ];
        Some(BASE64_URL_SAFE_NO_PAD.encode(parts.concat()))
    }

    pub fn resume(&mut self, bookmark: &str) -> Result<()> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(bookmark).unwrap_or_default();
        let parts = || {
            let (fingerprint, rest) = bytes.split_first_chunk::<8>()?;
            let (given, rest) = rest.split_first_chunk()?;
            rest.split_last().map(|(is_after, cells)| {
                (fingerprint, u64::from_le_bytes(*given), (cells, *is_after > 0))
            })
        };
        let (fingerprint, given, cut) = parts()
            .ok_or_else(|| Error::invalid("`page` must be the `next` of an earlier reply"))?;
        if *fingerprint != self.fingerprint() {
            let error = Error::invalid(
                "the filter, the view's columns or its indexes have changed since that page",
            );
            return Err(error.with_help("begin again, without `page`").because(Cause::Conflict));
        }
        let kinds = self.index().map_or(&self.layout().kinds, |it| &it.shape.kinds).clone();
        self.spans.retain(|it| Order(&kinds).compare_cuts(it.1.cut(), cut).is_gt());
        if let Some((start, _)) =
            self.spans.last_mut().filter(|it| Order(&kinds).compare_cuts(it.0.cut(), cut).is_le())
        {
            (*start, self.given) = (Edge { cells: cut.0.into(), is_after: cut.1 }, given);
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.spans.is_empty()
    }

    /// Up to `most` further rows, and one batch's worth at most. There may be none though it isn't done.
    pub fn rows(&mut self, most: usize) -> ByteRows {
        let Self { snapshot, filter, index, spans, given } = self;
        let (table, most, mut rows, mut looks) =
            (&snapshot.table, most.min(BATCH_ROWS), ByteRows::default(), 0);
        let index = index.map(|it| &table.indexes[it]);
        let (tree, order) = index
            .map_or((&table.rows, table.layout.order()), |it| (&it.tree, Order(&it.shape.kinds)));
        while let Some((start, end)) = spans.last_mut() {
            let mut before = None;
            let stop = tree.walk(start.cut(), order, |(entry, count)| {
                if order.is_past(entry, end.cut()) {
                    return Break(None);
                }
                let row =
                    index.map_or(Some(entry), |it| table.row_of(&it.shape, entry).map(|it| it.0));
                let row = row.filter(|it| filter.admits(&table.layout, it));
                // The copies that were given are those of the row that the cut spells out.
                let mut done = if before.is_none() && start.cells == entry { *given } else { 0 };
                while let Some(row) =
                    row.filter(|_| done < count && rows.len() < most && rows.bytes() < BATCH_BYTES)
                {
                    rows.push(&[row]);
                    done += 1;
                }
                looks += 1;
                match before.replace(entry) {
                    Some(before) if row.is_some() && done == 0 => {
                        Break(Some((Edge::before(order.separator(before, entry)), 0)))
                    }
                    None if row.is_some() && done == 0 => Break(Some((start.clone(), 0))),
                    _ if row.is_some() && done < count => Break(Some((Edge::before(entry), done))),
                    Some(before) if row.is_none() && looks >= MAX_LOOKS => {
                        Break(Some((Edge::before(order.separator(before, entry)), 0)))
                    }
                    _ => Continue(()),
                }
            });
            match stop.flatten() {
                Some(next) => {
                    (*start, *given) = next;
                    break;
                }
                None => (_, *given) = (spans.pop(), 0),
            }
        }
        rows
    }
}

impl Iterator for Scan {
    type Item = Result<RecordBatch>;

    /// A batch may have no rows.
    fn next(&mut self) -> Option<Self::Item> {
        let rows = (!self.is_done()).then(|| self.rows(usize::MAX))?;
        Some(self.layout().decode(rows.iter()))
    }
}
