//! Compares two tables in little memory. Rows are spread over buckets by their keys, and each side's
//! buckets are counted and summed. Only the buckets that differ are then compared row by row.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use freshet_core::batch::key_text;
use freshet_core::journal::{Change, Op};
use freshet_core::{Error, Result};
use freshet_lake::{Fingerprint, fingerprints};
use itertools::Itertools;

const BUCKETS: usize = 1 << 14;
/// How many rows are compared one by one in a pass over both tables.
const PASS_ROWS: i64 = 1 << 20;
/// How many keys are named.
pub(super) const MAX_NAMED: usize = 20;
const MAX_KEY_CHARS: usize = 200;
/// Of all tables together.
pub(crate) const MAX_IN_FLIGHT: usize = 10_000_000;

/// Gives all rows of one side, in the columns and the types that are compared.
pub(crate) type Scan<'a> = dyn FnMut(&mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> + 'a;

/// What the mirror has yet to take.
#[derive(Default)]
pub(crate) struct InFlight {
    /// With a key, whether each that was changed is there in the end. Without, each row's net copies. As bytes, a
    /// fingerprint needs no padding, which would be a quarter of the memory.
    pub rows: HashMap<[u8; 16], i64>,
    /// All that the mirror has will go.
    is_cleared: bool,
}

#[derive(Default)]
pub(crate) struct Verdict {
    pub source_rows: i64,
    pub mirror_rows: i64,
    /// The first keys that differ, each with how.
    pub differences: Vec<String>,
    pub has_more: bool,
    /// How many keys were found to differ.
    found: usize,
    /// The search ended early, so more may.
    is_partial: bool,
}

impl Verdict {
    /// How much differs, without any value, so that it may be logged.
    pub fn extent(&self) -> String {
        let least = if self.is_partial { "at least " } else { "" };
        format!("{least}{} {}", self.found, if self.found == 1 { "row" } else { "rows" })
    }

    /// `None` if they are equal.
    pub fn detail(&self) -> Option<String> {
        let more = if self.has_more { "; and more" } else { "" };
        (!self.differences.is_empty()).then(|| self.differences.join("; ") + more)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Sum {
    rows: i64,
    hashes: u128,
}

impl Sum {
    fn add(&mut self, hash: Fingerprint, copies: i64) {
        self.rows += copies;
        self.hashes = self.hashes.wrapping_add(hash.wrapping_mul(copies as u128));
    }
}

fn bucket(key: Fingerprint) -> usize {
    key as usize % BUCKETS
}

impl InFlight {
    /// `rows` gives the compared columns of edits, and `key` is among those.
    pub fn take(
        &mut self,
        change: Change,
        rows: impl Fn(&RecordBatch) -> Result<RecordBatch>,
        key: &[usize],
    ) -> Result<()> {
        let Change::Edits(edits) = change else {
            *self = Self { is_cleared: true, ..Self::default() };
            return Ok(());
        };
        let rows = rows(&edits.rows)?;
        let prints = fingerprints(&if key.is_empty() { rows } else { rows.project(key)? })?;
        for (print, op) in prints.into_iter().zip(edits.ops) {
            let own = self.rows.entry(print.to_ne_bytes()).or_default();
            let comes = matches!(op, Op::Insert | Op::Replace);
            *own = if key.is_empty() { *own + if comes { 1 } else { -1 } } else { comes.into() };
        }
        Ok(())
    }
}

pub(crate) struct Comparison<'a> {
    /// What the differences call the mirror.
    pub noun: &'a str,
    pub key: &'a [usize],
    pub in_flight: &'a InFlight,
    /// The mirror may have rows that the database doesn't.
    pub keeps_history: bool,
    pub source: &'a mut Scan<'a>,
    pub mirror: &'a mut Scan<'a>,
}

impl Comparison<'_> {
    pub fn run(mut self) -> Result<Verdict> {
        let mut sums = vec![[Sum::default(); 2]; BUCKETS];
        let [source_rows, mirror_rows] =
            self.visit(|side, key, hash, copies, _| sums[bucket(key)][side].add(hash, copies))?;
        let mut verdict = Verdict { source_rows, mirror_rows, ..Verdict::default() };
        let mut unequal = (0..BUCKETS).filter(|it| sums[*it][0] != sums[*it][1]).peekable();
        while unequal.peek().is_some() && verdict.differences.len() <= MAX_NAMED {
            let (mut is_taken, mut rows) = (vec![false; BUCKETS], 0);
            while let Some(bucket) = unequal.next_if(|_| rows < PASS_ROWS) {
                (is_taken[bucket], rows) =
                    (true, rows + sums[bucket][0].rows.max(sums[bucket][1].rows));
            }
            let named = self.name(&is_taken, &mut verdict.found)?;
            verdict.differences.extend(named);
        }
        verdict.is_partial = unequal.peek().is_some();
        verdict.has_more = verdict.differences.len() > MAX_NAMED;
        verdict.differences.truncate(MAX_NAMED);
        Ok(verdict)
    }

    fn name(&mut self, is_taken: &[bool], found: &mut usize) -> Result<Vec<String>> {
        let mut keys = HashMap::<Fingerprint, ([Sum; 2], Option<String>)>::new();
        self.visit(|side, key, hash, copies, text| {
            if is_taken[bucket(key)] {
                let (sums, name) = keys.entry(key).or_default();
                sums[side].add(hash, copies);
                *name = name.take().or_else(text);
            }
        })?;
        let describe = |([source, mirror], name): ([Sum; 2], Option<String>)| {
            let how = match mirror.rows - source.rows {
                _ if source == mirror => return None,
                1.. if self.keeps_history && (self.key.is_empty() || source.rows == 0) => {
                    return None;
                }
                1.. if source.rows == 0 => format!("is only in the {}", self.noun),
                1.. => format!("is in the {} too often", self.noun),
                0 => "differs".into(),
                _ => "is missing".into(),
            };
            Some((name.unwrap_or("a row that is being deleted".into()), how))
        };
        let named = keys.into_values().filter_map(describe).inspect(|_| *found += 1);
        let first =
            named.k_smallest_by(MAX_NAMED + 1, |a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
        Ok(first.map(|(name, how)| format!("{name} {how}")).collect())
    }

    /// Gives the side, the key, the hash, the copies and the name of each row that is compared, and
    /// then each side's rows. A key that is in flight is left out: the mirror's row is about to go.
    fn visit(
        &mut self,
        mut visit: impl FnMut(usize, Fingerprint, Fingerprint, i64, &dyn Fn() -> Option<String>),
    ) -> Result<[i64; 2]> {
        let (InFlight { rows: in_flight, is_cleared }, key) = (self.in_flight, self.key);
        let mut counts = [0, in_flight.values().sum()];
        if key.is_empty() {
            for (row, copies) in in_flight {
                let row = Fingerprint::from_ne_bytes(*row);
                visit(1, row, row, *copies, &|| None);
            }
        }
        for (side, scan) in [&mut self.source, &mut self.mirror]
            .into_iter()
            .enumerate()
            .take(2 - usize::from(*is_cleared))
        {
            scan(&mut |rows| {
                let hashes = fingerprints(&rows)?;
                let keys = if key.is_empty() {
                    hashes.clone()
                } else {
                    fingerprints(&rows.project(key)?)?
                };
                let shown = if key.is_empty() {
                    Vec::from_iter(0..rows.num_columns())
                } else {
                    key.to_vec()
                };
                for (row, (own, hash)) in keys.into_iter().zip(hashes).enumerate() {
                    let is_compared = key.is_empty() || !in_flight.contains_key(&own.to_ne_bytes());
                    counts[side] += i64::from(is_compared || side == 0);
                    if is_compared {
                        visit(side, own, hash, 1, &|| {
                            Some(key_text(&rows, &shown, row).chars().take(MAX_KEY_CHARS).collect())
                        });
                    }
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(counts)
    }
}
