//! Remembers the last row of each key, so that a new one replaces it even where the state before has
//! expired, and no longer knows what it had emitted.

use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::{ByteRows, Keyed, Keys};

use super::changes::{Outlet, net, pick};
use super::{Context, Operator, Site};

pub(crate) struct Replace {
    keys: Vec<usize>,
    last: Keyed,
    outlet: Outlet,
}

impl Replace {
    pub fn new(keys: Vec<usize>, schema: &SchemaRef, site: &Site) -> Result<Self> {
        Ok(Self { keys, last: site.table("last rows")?, outlet: Outlet::new(schema, false) })
    }
}

impl Operator for Replace {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        let keys = Keys::new(&pick(&rows.batch, &self.keys), rows.len())?;
        let (all, mut changes) = (ByteRows::encode(rows.batch.columns(), rows.len())?, Vec::new());
        for (row, handle) in self.last.open_all(&keys)?.into_iter().enumerate() {
            let new = if rows.weight(row) > 0 { all.get(row) } else { &[] };
            changes.extend([(self.last.value(handle).to_vec(), -1), (new.to_vec(), 1)]);
            self.last.put(handle, &[new])?;
        }
        let changes = changes.iter().filter(|it| !it.0.is_empty()).map(|it| (&it.0[..], it.1));
        net(changes).into_iter().for_each(|(row, weight)| self.outlet.push(&[row], weight));
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        self.outlet.pull()
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.last]
    }
}
