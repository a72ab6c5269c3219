//! The partials that memory has no room for: a bag for each pane and key group. A window that has
//! any is closed a key group at a time.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::BATCH_ROWS;
use freshet_sql::error::running;
use freshet_state::{ByteRows, Key, KeyGroups, Keyed, decode, key_groups};
use itertools::Itertools;

use super::{WindowPlan, starts};
use crate::operators::Site;
use crate::operators::groups::as_partials;

pub(super) struct Aside {
    pub table: Keyed,
    pub panes: BTreeSet<Micros>,
    types: Vec<DataType>,
}

fn name(pane: Micros, group: u8) -> [u8; 9] {
    let mut name = [group; 9];
    name[..8].copy_from_slice(&pane.to_le_bytes());
    name
}

impl Aside {
    pub fn new(plan: &WindowPlan, site: &Site) -> Result<Self> {
        let (table, mut panes) = (site.table("panes")?, BTreeSet::new());
        table.scan_restored(|key, _| {
            panes.extend(key.bytes.first_chunk().copied().map(Micros::from_le_bytes));
            Ok(())
        })?;
        let mut types = [vec![DataType::Int64], plan.key_types.clone()].concat();
        for call in &plan.calls {
            let fields = call.function.state_fields().map_err(running)?;
            types.extend(fields.iter().map(|it| it.data_type().clone()));
        }
        Ok(Self { table, panes, types })
    }

    pub fn add(&mut self, partials: &RecordBatch, plan: &WindowPlan) -> Result<()> {
        let columns = partials.columns().iter().zip(&self.types).map(|(it, to)| cast(it, to));
        let (columns, len) = (columns.collect::<Result<Vec<_>, _>>()?, partials.num_rows());
        let groups = key_groups(&columns[1..=plan.key_types.len()], len)?;
        let (panes, rows) = (starts(partials), ByteRows::encode(&columns, len)?);
        self.panes.extend(panes.iter().dedup());
        for ((pane, group), row) in panes.iter().zip(groups).zip(rows.iter()) {
            self.table.add(Key::new(group, &name(*pane, group)), row, 1)?;
        }
        Ok(())
    }

    /// Visits one key group's partials, of the leading panes that `is_due`.
    pub fn read(
        &mut self,
        group: u8,
        is_due: impl Fn(Micros) -> bool,
        mut visit: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<()> {
        for pane in self.panes.iter().take_while(|it| is_due(**it)) {
            let Some(bag) = self.table.find(Key::new(group, &name(*pane, group)))? else {
                continue;
            };
            for rows in &self.table.items(bag).map(|(row, _)| row).chunks(BATCH_ROWS) {
                visit(&as_partials(decode(&self.types, &mut rows.collect_vec())?)?)?;
            }
        }
        Ok(())
    }

    /// Drops the panes before the first that `is_live`.
    pub fn trim(&mut self, is_live: impl Fn(Micros) -> bool, owned: &KeyGroups) -> Result<()> {
        while let Some(pane) = self.panes.first().copied().filter(|it| !is_live(*it)) {
            self.panes.remove(&pane);
            owned.iter().try_for_each(|it| self.table.remove(Key::new(it, &name(pane, it))))?;
        }
        Ok(())
    }
}
