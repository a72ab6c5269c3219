//! Where a query's rows go if not into a table: to whoever asked, or into a file.

use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use freshet_core::Result;
use freshet_sql::parse::With;

use super::Batch;
use crate::Reply;
use crate::lineage::in_connection;
use crate::scope::LOCAL;

impl Batch<'_> {
    pub(super) fn select(&mut self, plan: LogicalPlan, reply: &mut dyn Reply) -> Result<()> {
        let results = self.freshet.service.as_ref().map(|it| &it.results);
        let Some((results, key)) = results
            .filter(|_| self.config.settings().query.use_cache)
            .and_then(|it| Some((it, it.key(&plan)?)))
        else {
            return self.answer(plan, |mut answer| reply.rows(answer.schema(), &mut answer));
        };
        match results.get(&key) {
            Some(kept) => reply.rows(kept.columns.clone(), &mut kept.rows.iter().cloned().map(Ok)),
            None => self.answer(plan, |answer| {
                reply.rows(answer.schema(), &mut results.keeping(key, answer))
            }),
        }
    }

    pub(super) fn copy(&mut self, plan: LogicalPlan, path: &str, with: &With) -> Result<()> {
        let (columns, mut options) =
            (Arc::new(self.freshet.planner.columns(&plan)?), with.options.clone());
        let connection = options.shift_remove("connection");
        let name = connection.as_ref().map_or(LOCAL, |it| it.as_str().unwrap_or_default());
        let writer = self
            .scope
            .connection(name)
            .and_then(|it| it.export(path, columns.clone(), &options))
            .map_err(|it| with.blame(it))?;
        let plan = self.freshet.planner.conform(plan, &columns, &[])?;
        let flow = self.scope.flow(&in_connection(name, path), columns.clone(), &plan);
        self.totals.written += self
            .traced(flow, |it| it.answer(plan, |answer| answer.write(&columns, vec![writer])))?
            .1;
        Ok(())
    }
}
