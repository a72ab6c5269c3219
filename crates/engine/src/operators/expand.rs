//! Gives each batch once for each of several projections: one for each grouping set.

use freshet_core::Result;
use freshet_eval::{Rows, Step};

use super::{Context, Operator};

pub(crate) struct Expand {
    projections: Vec<Step>,
    /// The batch, and how many projections it has had.
    input: Option<(Rows, usize)>,
}

impl Expand {
    pub fn new(projections: Vec<Step>) -> Self {
        Self { projections, input: None }
    }
}

impl Operator for Expand {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        self.input = Some((rows, 0));
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        self.input.take_if(|(_, done)| *done == self.projections.len());
        let Some((rows, done)) = &mut self.input else { return Ok(None) };
        *done += 1;
        self.projections[*done - 1].apply_whole(rows.clone(), &mut context.rejects).map(Some)
    }
}
