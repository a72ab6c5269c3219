//! A row-wise step, as an operator.

use freshet_core::Result;
use freshet_eval::{Pieces, Rows, Step};

use super::{Context, Operator};

pub(crate) struct StepOperator {
    step: Step,
    output: Option<Pieces>,
}

impl StepOperator {
    pub fn new(step: Step) -> Self {
        Self { step, output: None }
    }
}

impl Operator for StepOperator {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        self.output = Some(self.step.apply(rows, &mut context.rejects)?);
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        let next = self.output.as_mut().and_then(Iterator::next);
        if next.is_none() {
            self.output = None;
        }
        next.transpose()
    }
}
