//! Turns a journal's edits of a table into weighted rows, in their order. A journal names a row that
//! goes by its key alone, leaves large values out, and empties a table in one word. So this keeps
//! the table's rows, in the columns that the query reads.
//!
//! A *renewal* is a copy that is compared with those rows, so that only the difference goes on.
//!
//! A journal is read by the first worker, and all of this state is in the first key group.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, UInt8Array, new_null_array};
use arrow::datatypes::{DataType, SchemaRef, UInt8Type};
use freshet_core::journal::{Edits, Op};
use freshet_core::{Error, Result};
use freshet_eval::Rows;
use freshet_state::{ByteRows, Key, Keyed, decode};

use super::changes::{Outlet, pick, types_of};
use super::{Context, Operator, Site};

/// Keys are also listed by their hash, in so many bags, so that all can be found again.
const SHELVES: u16 = 4096;

const COMES: u8 = 0;
const GOES: u8 = 1;
const MOVES: u8 = 2;
const ALL_GO: u8 = 3;
const RENEWAL_BEGINS: u8 = 4;
const RENEWAL_ENDS: u8 = 5;

/// Where its columns are in a journal's rows.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub columns: Vec<usize>,
    pub key: Vec<usize>,
}

impl Reading {
    /// The operator's input: its columns, the key, each row's kept columns, and what becomes of it.
    pub fn edits(&self, edits: &Edits) -> Result<Rows> {
        let kept = |row| {
            let own = edits
                .kept_in(row)
                .filter_map(|kept| self.columns.iter().position(|it| *it == kept));
            Vec::from_iter(own.flat_map(|it| (it as u16).to_le_bytes()))
        };
        let kept = BinaryArray::from_iter_values((0..edits.ops.len()).map(kept));
        let ops = edits.ops.iter().map(|op| match op {
            Op::Insert | Op::Replace => COMES,
            Op::Delete => GOES,
            Op::Move => MOVES,
        });
        let (columns, key) = (pick(&edits.rows, &self.columns), pick(&edits.rows, &self.key));
        input(
            [columns, key, vec![Arc::new(kept), Arc::new(UInt8Array::from_iter_values(ops))]]
                .concat(),
        )
    }

    pub fn all_go() -> Result<Rows> {
        signal(ALL_GO)
    }

    pub fn renewal_begins() -> Result<Rows> {
        signal(RENEWAL_BEGINS)
    }

    pub fn renewal_ends() -> Result<Rows> {
        signal(RENEWAL_ENDS)
    }
}

fn signal(op: u8) -> Result<Rows> {
    input(vec![new_null_array(&DataType::Binary, 1), Arc::new(UInt8Array::from(vec![op]))])
}

fn input(columns: Vec<ArrayRef>) -> Result<Rows> {
    Ok(RecordBatch::try_from_iter(columns.into_iter().map(|it| ("", it)))?.into())
}

pub(crate) struct CurrentRows {
    schema: SchemaRef,
    has_key: bool,
    /// With a key, a byte and then the row. Without one, the row is the key, and this its count.
    rows: Keyed,
    shelves: Keyed,
    /// In a renewal: how often it has had each key. No checkpoint falls within one.
    seen: Keyed,
    is_renewing: bool,
    /// The shelves that have yet to be emptied, of all but what was seen.
    emptying: std::ops::Range<u16>,
    outlet: Outlet,
}

impl CurrentRows {
    pub fn new(schema: &SchemaRef, has_key: bool, site: &Site) -> Result<Self> {
        let (rows, shelves) = (site.table("rows")?, site.table("shelves")?);
        Ok(Self {
            schema: schema.clone(),
            has_key,
            rows,
            shelves,
            seen: site.table("seen")?,
            is_renewing: false,
            emptying: 0..0,
            outlet: Outlet::new(schema, false),
        })
    }

    fn shelve(&mut self, key: Key, weight: i64) -> Result<()> {
        let shelf = (key.hash() >> 32) as u16 % SHELVES;
        self.shelves.add(Key::new(0, &shelf.to_le_bytes()), key.bytes, weight)
    }

    fn count(&mut self, row: &[u8], weight: i64) -> Result<()> {
        let key = Key::new(0, row);
        let handle = self.rows.open(key)?;
        let before = copies(self.rows.value(handle));
        let after = before + weight;
        if after < 0 {
            return Ok(());
        }
        self.rows.put(handle, &[&after.to_le_bytes()[..if after == 0 { 0 } else { 8 }]])?;
        self.outlet.push_in_order(row, weight);
        if before == 0 || after == 0 { self.shelve(key, weight) } else { Ok(()) }
    }

    /// Makes `new` the row of `key`.
    fn replace(&mut self, key: Key, new: Option<&[u8]>) -> Result<()> {
        let handle = self.rows.open(key)?;
        let old = self.rows.value(handle).get(1..);
        if old == new {
            return Ok(());
        }
        old.inspect(|old| self.outlet.push_in_order(old, -1));
        new.inspect(|new| self.outlet.push_in_order(new, 1));
        let gained = i64::from(new.is_some()) - i64::from(old.is_some());
        match new {
            Some(new) => self.rows.put(handle, &[&[1], new])?,
            None => self.rows.put(handle, &[])?,
        }
        if gained == 0 { Ok(()) } else { self.shelve(key, gained) }
    }

    /// One row of `columns`, with the `kept` ones from the row of `key`.
    fn complete(
        &mut self,
        columns: &[ArrayRef],
        row: usize,
        kept: &[u8],
        key: Key,
    ) -> Result<Vec<u8>> {
        let old = self.rows.find(key)?.map(|it| &self.rows.value(it)[1..]);
        let old =
            old.ok_or_else(|| Error::data("an update keeps a value of a row that isn't there"))?;
        let old = decode(&types_of(&self.schema), &mut [old])?;
        let mut columns = Vec::from_iter(columns.iter().map(|it| it.slice(row, 1)));
        for column in kept.as_chunks().0.iter().map(|it| usize::from(u16::from_le_bytes(*it))) {
            columns[column] = old[column].clone();
        }
        Ok(ByteRows::encode(&columns, 1)?.get(0).to_vec())
    }

    fn is_empty(&mut self) -> Result<bool> {
        (0..SHELVES).try_fold(true, |all, it| {
            Ok(all && self.shelves.find(Key::new(0, &it.to_le_bytes()))?.is_none())
        })
    }

    fn renew(&mut self, key: &[u8], row: &[u8]) -> Result<()> {
        let key = Key::new(0, if self.has_key { key } else { row });
        let handle = self.seen.open(key)?;
        let seen = copies(self.seen.value(handle)) + 1;
        self.seen.put(handle, &[&seen.to_le_bytes()])?;
        if self.has_key {
            return self.replace(key, Some(row));
        }
        let had = self.rows.find(key)?.map_or(0, |it| copies(self.rows.value(it)));
        if seen > had { self.count(row, 1) } else { Ok(()) }
    }

    fn sweep(&mut self, shelf: u16) -> Result<()> {
        let Some(shelf) = self.shelves.find(Key::new(0, &shelf.to_le_bytes()))? else {
            return Ok(());
        };
        for bytes in BTreeSet::from_iter(self.shelves.items(shelf).map(|it| it.0.to_vec())) {
            let key = Key::new(0, &bytes);
            let handle = self.seen.open(key)?;
            let seen = copies(self.seen.value(handle));
            self.seen.put(handle, &[])?;
            match self.rows.find(key)?.map(|it| copies(self.rows.value(it))) {
                Some(_) if self.has_key && seen == 0 => self.replace(key, None)?,
                Some(had) if !self.has_key && had > seen => self.count(&bytes, seen - had)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn empty(&mut self, shelf: u16) -> Result<()> {
        let Some(shelf) = self.shelves.find(Key::new(0, &shelf.to_le_bytes()))? else {
            return Ok(());
        };
        for (key, _) in self.shelves.items(shelf) {
            let handle = self.rows.open(Key::new(0, key))?;
            match self.rows.value(handle) {
                [] => {}
                [_, row @ ..] if self.has_key => self.outlet.push_in_order(row, -1),
                count => self.outlet.push_in_order(key, -copies(count)),
            }
            self.rows.put(handle, &[])?;
        }
        self.shelves.put(shelf, &[])
    }
}

fn copies(value: &[u8]) -> i64 {
    value.first_chunk().map_or(0, |it| i64::from_le_bytes(*it))
}

impl Operator for CurrentRows {
    fn push(&mut self, input: Rows, _: &mut Context) -> Result<()> {
        let [columns @ .., kept, ops] = input.batch.columns() else {
            return Err(Error::internal("edits have no operations"));
        };
        let (kept, ops) = (kept.as_binary::<i32>(), ops.as_primitive::<UInt8Type>().values());
        if let [signal @ (ALL_GO..)] = ops[..] {
            match signal {
                RENEWAL_BEGINS => self.is_renewing = !self.is_empty()?,
                RENEWAL_ENDS if !self.is_renewing => {}
                _ => self.emptying = 0..SHELVES,
            }
            return Ok(());
        }
        let (columns, key) = columns.split_at(self.schema.fields().len());
        let (rows, keys) =
            (ByteRows::encode(columns, ops.len())?, ByteRows::encode(key, ops.len())?);
        let key = |row| Key::new(0, keys.get(row));
        for (row, op) in ops.iter().enumerate() {
            let is_moved = row > 0 && ops[row - 1] == MOVES;
            match *op {
                _ if self.is_renewing => self.renew(keys.get(row), rows.get(row))?,
                // The next row may need it.
                MOVES => {}
                GOES if self.has_key => self.replace(key(row), None)?,
                GOES => self.count(rows.get(row), -1)?,
                _ if !self.has_key && !is_moved => self.count(rows.get(row), 1)?,
                _ if !self.has_key && rows.get(row - 1) == rows.get(row) => {}
                _ if !self.has_key => {
                    self.count(rows.get(row - 1), -1)?;
                    self.count(rows.get(row), 1)?;
                }
                _ => {
                    let (old, kept) = (key(row - usize::from(is_moved)), kept.value(row));
                    let whole = (!kept.is_empty())
                        .then(|| self.complete(columns, row, kept, old))
                        .transpose()?;
                    if is_moved {
                        self.replace(old, None)?;
                    }
                    self.replace(key(row), Some(whole.as_deref().unwrap_or(rows.get(row))))?;
                }
            }
        }
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        while !self.outlet.is_full()
            && let Some(shelf) = self.emptying.next()
        {
            if self.is_renewing {
                self.sweep(shelf)?
            } else {
                self.empty(shelf)?
            }
            self.is_renewing &= !self.emptying.is_empty();
        }
        self.outlet.pull()
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.rows, &mut self.shelves, &mut self.seen]
    }
}
