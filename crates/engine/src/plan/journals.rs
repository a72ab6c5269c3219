//! Plans what is read from databases. All of a connection's mirrors and tables share one journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use freshet_config::OnError;
use freshet_core::database::{Database, Fixed, Followed, Selection};
use freshet_core::mirror::Mirror;
use freshet_core::{Error, Result};
use freshet_eval::{Step, compile, nullable};
use freshet_sql::error::planning;
use freshet_sql::{Planner, SourceTable};
use freshet_state::StateKind;
use itertools::Itertools;

use super::lineage::Lineage;
use super::lower::Lowering;
use super::stream::{Stream, names};
use super::{NodeId, Plan, StatePlan};
use crate::operators::current_rows::{CurrentRows, Reading};

/// A `MIRROR`. It goes by the name of its selection.
#[derive(Clone)]
pub struct Mirroring {
    pub connection: String,
    pub database: Arc<dyn Database>,
    pub selection: Selection,
    pub mirror: Arc<dyn Mirror>,
    pub on_error: Option<OnError>,
}

pub struct JournalPlan {
    pub connection: String,
    pub database: Arc<dyn Database>,
    pub selections: Vec<Selection>,
    /// For each selection.
    pub(crate) consumers: Vec<Consumer>,
}

#[derive(Clone)]
pub(crate) enum Consumer {
    Mirror(Arc<dyn Mirror>, Option<OnError>),
    /// With each node that reads it.
    Table(Arc<SourceTable>, Vec<(NodeId, Reading)>),
}

/// A table that queries read. The columns of its readers are the source's, until all are known.
pub(super) struct FollowedTable {
    table: Arc<SourceTable>,
    followed: Followed,
    readers: Vec<(NodeId, Reading)>,
}

impl Consumer {
    pub fn on_error(&self) -> Option<OnError> {
        match self {
            Self::Mirror(_, on_error) => *on_error,
            Self::Table(table, _) => table.on_error,
        }
    }
}

impl JournalPlan {
    /// The columns that queries may name of each table.
    pub fn columns(&self) -> BTreeMap<String, Vec<String>> {
        let own = |it: &Consumer| {
            let Consumer::Table(table, _) = it else { return None };
            Some((
                table.name.clone(),
                table.schema.fields().iter().map(|it| it.name().clone()).collect(),
            ))
        };
        self.consumers.iter().filter_map(own).collect()
    }

    pub(super) fn states(&self) -> impl Iterator<Item = (String, (StateKind, String))> {
        self.selections.iter().zip(&self.consumers).map(|(selection, consumer)| {
            let meaning = match consumer {
                Consumer::Mirror(..) => selection.name.clone(),
                Consumer::Table(table, _) => table.source.describe(),
            };
            (selection.name.clone(), (StateKind::Source, meaning))
        })
    }

    pub(super) fn mirror_labels(&self) -> impl Iterator<Item = String> {
        self.selections.iter().zip(&self.consumers).filter_map(|(selection, consumer)| {
            let Consumer::Mirror(mirror, _) = consumer else { return None };
            let (connection, table) = (&self.connection, selection.table.as_deref().unwrap_or("*"));
            Some(format!(
                "Mirror: {}\n  Read {connection}.{}.{table}: a copy, and then its changes\n  \
                 | state: a position for each table\n",
                mirror.describe(),
                selection.schema
            ))
        })
    }
}

impl Plan {
    pub fn add_mirror(
        &mut self,
        Mirroring { connection, database, selection, mirror, on_error }: Mirroring,
    ) {
        add(
            &mut self.journals,
            connection,
            database,
            selection,
            Consumer::Mirror(mirror, on_error),
        );
    }

    pub fn journals(&self) -> &[JournalPlan] {
        &self.journals
    }

    /// By their names.
    pub fn mirrors(&self) -> BTreeMap<String, Arc<dyn Mirror>> {
        let all = self.journals.iter().flat_map(|it| it.selections.iter().zip(&it.consumers));
        let own = |(selection, consumer): (&Selection, &Consumer)| match consumer {
            Consumer::Mirror(mirror, _) => Some((selection.name.clone(), mirror.clone())),
            Consumer::Table(..) => None,
        };
        all.filter_map(own).collect()
    }
}

fn add(
    journals: &mut Vec<JournalPlan>,
    connection: String,
    database: Arc<dyn Database>,
    selection: Selection,
    consumer: Consumer,
) {
    let at = journals.iter().position(|it| it.connection == connection).unwrap_or_else(|| {
        journals.push(JournalPlan {
            connection,
            database,
            selections: Vec::new(),
            consumers: Vec::new(),
        });
        journals.len() - 1
    });
    journals[at].selections.push(selection);
    journals[at].consumers.push(consumer);
}

fn state_name(table: &SourceTable) -> String {
    format!("source {}", table.name)
}

impl Lowering<'_> {
    /// Reads these `columns` of a database's table.
    pub fn follow(
        &mut self,
        table: Arc<SourceTable>,
        followed: Followed,
        columns: &[usize],
    ) -> Result<Stream> {
        let values = columns.iter().map(|it| table.values[*it].clone()).collect_vec();
        let read =
            values.iter().flat_map(Expr::column_refs).map(|it| table.inputs.index_of_column(it));
        let read = Vec::from_iter(read.collect::<Result<BTreeSet<_>, _>>().map_err(planning)?);
        let given = table.source.schema();
        let texts = read.iter().map(|it| given.field(*it));
        let texts = texts.map(|it| format!("{} {}", it.name(), Planner::type_name(it.data_type())));
        let key = followed.key.iter().map(|key| read.iter().position(|it| it == key));
        let schema = nullable(given.project(&read)?.fields());
        let mut stream = Stream {
            tails: Vec::new(),
            schema: schema.clone(),
            only_appends: false,
            keys: key.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()).into_iter().collect(),
            is_placed: true,
            settled_by: None,
            frontiers: vec![None; read.len()],
            lineage: Lineage::new(&state_name(&table), texts.collect()),
            sources: None,
        };
        let (name, has_key) =
            (self.name(&format!("rows of {}", table.name)), !followed.key.is_empty());
        let label = format!(
            "Read {} [{}]: {}, a copy and then its changes\n\
             state: `{name}`, on one worker, as large as these columns\noutput: {}",
            table.name,
            schema.fields().iter().map(|it| it.name()).join(", "),
            table.source.describe(),
            stream.describe_changes()
        );
        let by = names(&given, &followed.key);
        let meaning = stream.lineage.meaning(|it| format!("{} by {by}", it.list(0..read.len())));
        let node = self.operator(&mut stream, Some(label), move |site| {
            CurrentRows::new(&schema, has_key, site)
        });
        self.nodes[node].state = Some(StatePlan { name, meaning, grows: false, horizon: None });

        let inputs =
            DFSchema::try_from(table.inputs.as_arrow().project(&read)?).map_err(planning)?;
        let compiled = values.iter().map(|it| compile(it, &inputs, &self.props)).try_collect()?;
        let declared = nullable(table.schema.project(columns)?.fields());
        self.step(&mut stream, Step::project(compiled, &declared), None);
        self.projected(&mut stream, &values, &inputs, declared)?;

        let reader = (node, Reading { columns: read, key: followed.key.clone() });
        match self.followed.iter_mut().find(|it| it.table.name == table.name) {
            Some(known) if Arc::ptr_eq(&known.table, &table) => known.readers.push(reader),
            Some(_) => {
                return Err(Error::invalid(format!(
                    "a pipeline can't read two versions of {}",
                    table.name
                )));
            }
            None => self.followed.push(FollowedTable { table, followed, readers: vec![reader] }),
        }
        Ok(stream)
    }
}

pub(super) fn journal_plans(tables: Vec<FollowedTable>) -> Result<Vec<JournalPlan>> {
    let mut journals = Vec::new();
    for FollowedTable { table, followed, mut readers } in tables {
        let Followed { connection, database, table: id, options, key } = followed;
        let read = readers.iter().flat_map(|it| &it.1.columns).chain(&key).copied();
        let mut read = read.sorted().dedup().collect_vec();
        // Rows are counted by a column, even where none is wanted.
        read.extend((read.is_empty() && !table.inputs.fields().is_empty()).then_some(0));
        let place = |column: &mut usize| *column = read.partition_point(|it| it < column);
        readers
            .iter_mut()
            .flat_map(|(_, it)| it.columns.iter_mut().chain(&mut it.key))
            .for_each(place);
        let fixed = Fixed {
            columns: Arc::new(table.source.schema().project(&read)?),
            key: readers[0].1.key.clone(),
        };
        let selection = Selection {
            name: state_name(&table),
            schema: id.schema,
            table: Some(id.name),
            options,
            fixed: Some(fixed),
        };
        add(&mut journals, connection, database, selection, Consumer::Table(table, readers));
    }
    Ok(journals)
}

/// Whether `plan` is a database's table, whose changes come one by one and in order.
pub(super) fn is_followed(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(scan) => {
            SourceTable::of(scan).is_some_and(|it| it.source.followed().is_some())
        }
        LogicalPlan::SubqueryAlias(it) => is_followed(&it.input),
        _ => false,
    }
}
