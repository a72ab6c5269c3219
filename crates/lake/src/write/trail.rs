//! Where the rows of a rewrite came from, in the order in which they were written. It is 8 bytes a row,
//! in a temporary file.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::UInt64Type;
use freshet_core::Result;
use iceberg::spec::DataFile;
use roaring::RoaringBitmap;

use crate::deletes::position;

pub(crate) struct Trail(File);

impl Trail {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempfile()?))
    }

    /// A row's origin, by the number of its file and its position there.
    pub fn origin(file: usize, position: u64) -> u64 {
        ((file as u64) << 32) | position
    }

    pub fn add(&mut self, origins: &ArrayRef) -> Result<()> {
        Ok(self.0.write_all(origins.as_primitive::<UInt64Type>().values().inner())?)
    }

    /// For each of the files that were `written`, the rows that came from those `wanted` of each source.
    pub fn follow(
        &self,
        wanted: &[RoaringBitmap],
        written: &[DataFile],
    ) -> Result<Vec<RoaringBitmap>> {
        let (mut origins, mut bytes) = (BufReader::with_capacity(1 << 20, &self.0), [0; 8]);
        origins.rewind()?;
        let mut found = vec![RoaringBitmap::new(); written.len()];
        for (file, rows) in written.iter().zip(&mut found) {
            for row in 0..file.record_count() {
                origins.read_exact(&mut bytes)?;
                let origin = u64::from_ne_bytes(bytes);
                if wanted[(origin >> 32) as usize].contains(origin as u32) {
                    rows.insert(position(row)?);
                }
            }
        }
        Ok(found)
    }
}
