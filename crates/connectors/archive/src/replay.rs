//! Reads a table as it was at one position. The diffs are summed up in memory, and the snapshot is read file by file.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use freshet_core::{Error, Result};
use freshet_live::Layout;
use freshet_store::Store;

use crate::files;
use crate::manifest::{Entry, File};

const BATCH_ROWS: usize = 4096;

pub struct Replay {
    folder: Store,
    pub layout: Arc<Layout>,
    files: VecDeque<File>,
    batches: VecDeque<RecordBatch>,
    /// How many copies of a row the diffs add, less those of the snapshot that they have taken so far.
    net: HashMap<Box<[u8]>, i64>,
}

/// For each row of a diff, whether it comes.
pub fn comes(rows: &RecordBatch) -> Result<Vec<bool>> {
    let one = |op| match op {
        Some("insert") => Ok(true),
        Some("delete") => Ok(false),
        _ => Err(Error::data("a diff has a row that is neither inserted nor deleted")),
    };
    rows.column(rows.num_columns() - 1).as_string::<i32>().iter().map(one).collect()
}

impl Replay {
    pub async fn new(folder: &Store, chain: &[Entry]) -> Result<Self> {
        let layout = chain
            .first()
            .and_then(Entry::layout)
            .ok_or_else(|| Error::internal("a chain has no snapshot"))?
            .clone();
        let mut net = HashMap::<Box<[u8]>, i64>::new();
        for file in chain[1..].iter().flat_map(|it| &it.files) {
            for rows in files::read(folder, file, layout.change_schema()).await? {
                for (row, comes) in layout.encode(&rows)?.iter().zip(comes(&rows)?) {
                    let sum = net.remove(row).unwrap_or(0) + if comes { 1 } else { -1 };
                    net.extend((sum != 0).then(|| (row.into(), sum)));
                }
            }
        }
        Ok(Self {
            folder: folder.clone(),
            layout,
            files: chain[0].files.clone().into(),
            batches: VecDeque::new(),
            net,
        })
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        while self.batches.is_empty() {
            match self.files.pop_front() {
                Some(file) => {
                    for rows in files::read(&self.folder, &file, &self.layout.schema).await? {
                        let kept = self.kept(rows)?;
                        self.batches.push_back(kept);
                    }
                }
                None if self.net.is_empty() => return Ok(None),
                None if self.net.values().any(|it| *it < 0) => {
                    return Err(Error::data(format!(
                        "{}: its diffs delete a row that its snapshot lacks",
                        self.folder.location()
                    )));
                }
                None => {
                    let net = std::mem::take(&mut self.net);
                    let rows = Vec::from_iter(
                        net.iter()
                            .flat_map(|(row, count)| std::iter::repeat_n(&**row, *count as usize)),
                    );
                    self.batches = rows
                        .chunks(BATCH_ROWS)
                        .map(|it| self.layout.decode(it.iter().copied()))
                        .collect::<Result<_>>()?;
                }
            }
        }
        Ok(self.batches.pop_front())
    }

    fn kept(&mut self, rows: RecordBatch) -> Result<RecordBatch> {
        if self.net.is_empty() {
            return Ok(rows);
        }
        let is_kept = |row: &[u8]| {
            Some(self.net.get_mut(row).filter(|it| **it < 0).map(|it| *it += 1).is_none())
        };
        let kept = BooleanArray::from_iter(self.layout.encode(&rows)?.iter().map(is_kept));
        Ok(filter_record_batch(&rows, &kept)?)
    }
}
