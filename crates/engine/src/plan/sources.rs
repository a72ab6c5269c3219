//! Lowers the reading of sources. Each is read once, for all the columns that any reader wants.

use std::sync::Arc;

use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use freshet_core::{Error, Result};
use freshet_eval::{Feed, nullable};
use freshet_sql::{Planner, SourceTable};
use freshet_state::StateKind;
use itertools::Itertools;

use super::frontier::Frontier;
use super::lineage::Lineage;
use super::lower::Lowering;
use super::spelling::spell;
use super::stream::{ReaderId, Stream, Tail};
use super::{Port, Reader, SourcePlan};

impl Lowering<'_> {
    /// The frontier that every column of a bounded stream has.
    pub fn until_end(&self, stream: &Stream) -> Option<Frontier> {
        let sources = stream.sources.clone().filter(|_| stream.only_appends)?;
        sources
            .iter()
            .all(|it| self.table(*it).source.is_bounded())
            .then(|| Frontier::until_end(sources))
    }

    pub fn read(
        &mut self,
        table: Arc<SourceTable>,
        kind: StateKind,
        columns: Vec<usize>,
    ) -> Stream {
        let known = self.sources.iter().position(|(other, ..)| Arc::ptr_eq(other, &table));
        let source = known.unwrap_or_else(|| {
            self.sources.push((table.clone(), kind, Vec::new()));
            self.sources.len() - 1
        });
        let reader = ReaderId { source, nth: self.sources[source].2.len() };
        let fields = || columns.iter().map(|it| &table.schema.fields()[*it]);
        let is_time = |column| table.watermark.is_some_and(|it| it.column == column);
        let texts = columns.iter().zip(fields()).map(|(column, field)| {
            let declared = format!("{} {}", field.name(), Planner::type_name(field.data_type()));
            match &table.values[*column] {
                Expr::Column(_) => declared,
                value => format!("{declared} as {}", spell(value.clone())),
            }
        });
        let stream = Stream {
            tails: vec![Tail::Reader(reader)],
            schema: nullable(fields()),
            only_appends: true,
            keys: Vec::new(),
            is_placed: false,
            settled_by: None,
            frontiers: columns
                .iter()
                .map(|it| {
                    is_time(*it).then(|| Frontier::watermark(reader, table.source.is_bounded()))
                })
                .collect(),
            lineage: Lineage::new(&state_name(&table, kind), texts.collect()),
            sources: Some(vec![source]),
        };
        self.sources[source].2.push(Reader { columns, next: Port::default(), is_timed: false });
        stream
    }

    pub fn reader(&mut self, id: ReaderId) -> &mut Reader {
        &mut self.sources[id.source].2[id.nth]
    }

    pub fn table(&self, source: usize) -> &SourceTable {
        &self.sources[source].0
    }
}

fn state_name(table: &SourceTable, kind: StateKind) -> String {
    match kind {
        StateKind::Source => format!("source {}", table.name),
        StateKind::Operator => table.name.clone(),
    }
}

pub(super) fn source_plans(
    all: Vec<(Arc<SourceTable>, StateKind, Vec<Reader>)>,
    props: &ExecutionProps,
) -> Result<Vec<SourcePlan>> {
    if let Some(name) = all.iter().map(|(table, ..)| &table.name).duplicates().next() {
        return Err(Error::invalid(format!("a pipeline can't read two versions of {name}")));
    }
    let mut sources = Vec::new();
    for (table, kind, mut readers) in all {
        let time = table.watermark.map(|it| it.column);
        let read = readers.iter().flat_map(|it| it.columns.iter().copied());
        let columns: Vec<usize> = read.chain(time).sorted().dedup().collect();
        let place = |column: usize| columns.partition_point(|it| *it < column);
        for column in readers.iter_mut().flat_map(|it| &mut it.columns) {
            *column = place(*column);
        }
        let (name, feed) = (state_name(&table, kind), Feed::new(table, &columns, props)?);
        sources.push(SourcePlan { name, kind, feed, time: time.map(place), readers });
    }
    Ok(sources)
}
