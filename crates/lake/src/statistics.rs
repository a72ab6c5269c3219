//! What a table's manifests say of all its rows, for estimates.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_core::Result;
use iceberg::spec::{DataContentType, Datum, PrimitiveLiteral};

use crate::{Table, inventory};

/// A table with more files is only counted, since its manifests would take longer to read than is gained.
const MAX_FILES: u64 = 10_000;

#[derive(Debug)]
pub struct Statistics {
    pub rows: u64,
    /// For each column of numbers or times, its least and its greatest value. A decimal's are unscaled.
    pub ranges: Vec<Option<(f64, f64)>>,
}

impl Table {
    pub async fn statistics(&self) -> Result<Arc<Statistics>> {
        let (cache, key) =
            (&self.version.files.cache, format!("statistics of {}", self.identity()));
        if let Some(known) = cache.get(&key) {
            return Ok(known);
        }
        let (health, mut ranges) = (self.health(0).await?, HashMap::<i32, (f64, f64)>::new());
        if health.data_files <= MAX_FILES {
            let manifests = inventory::read(&self.version).await?;
            let entries = manifests.values().flat_map(|it| it.entries());
            for file in
                entries.filter(|it| it.is_alive() && it.content_type() == DataContentType::Data)
            {
                for (id, least) in file.data_file.lower_bounds() {
                    if let Some(own) =
                        number(least).zip(file.data_file.upper_bounds().get(id).and_then(number))
                    {
                        ranges
                            .entry(*id)
                            .and_modify(|it| *it = (it.0.min(own.0), it.1.max(own.1)))
                            .or_insert(own);
                    }
                }
            }
        }
        let columns = self.metadata().current_schema().as_struct().fields();
        let ranges = columns.iter().map(|it| ranges.remove(&it.id)).collect();
        let rows = health.rows.saturating_sub(health.deleted_rows).max(health.rows / 10);
        Ok(cache.put(&key, Statistics { rows, ranges }, 24 * columns.len()))
    }
}

fn number(bound: &Datum) -> Option<f64> {
    let number = match bound.literal() {
        PrimitiveLiteral::Int(it) => f64::from(*it),
        PrimitiveLiteral::Long(it) => *it as f64,
        PrimitiveLiteral::Int128(it) => *it as f64,
        PrimitiveLiteral::Float(it) => it.0.into(),
        PrimitiveLiteral::Double(it) => it.0,
        _ => return None,
    };
    number.is_finite().then_some(number)
}
