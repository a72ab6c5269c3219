//! Where tables and their columns come from. Each write's plan is traced, and what is found is stored and announced.
//!
//! Lineage never fails a statement or a pipeline: what can't be stored or sent is logged.

mod events;
mod mirrors;
mod naming;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use freshet_core::time::{Micros, micros};
use freshet_core::{Error, Result};
use freshet_meta::{Derivation, Edge};
use freshet_sql::lineage::{Bearing, Lineage, Origins, trace};
use serde_json::json;
use uuid::Uuid;

use self::events::Sender;
pub(crate) use self::mirrors::of_mirrors;
pub(crate) use self::naming::in_connection;
use crate::Freshet;
use crate::rows::{At, rows};
use crate::scope::Scope;

/// A statement that is repeated is stored again only this often.
const PRECISION: Micros = 60_000_000;
const MAX_STATEMENTS: u64 = 100_000;
/// The relation of a table that is read, whatever its columns do.
const TABLE: &str = "table";

rows! {
    pub struct LineageRow {
        target: String,
        /// NULL where the source bears on the rows as a whole.
        target_column: Option<String>,
        source: String,
        source_column: Option<String>,
        relation: String,
        /// NULL for a statement.
        pipeline: Option<String>,
        /// How the statement begins.
        statement: Option<String>,
        user_name: String,
        seen_at: At,
    }
}

/// What goes into one target.
#[derive(Clone, PartialEq)]
pub(crate) struct Flow {
    target: String,
    columns: SchemaRef,
    edges: BTreeSet<Edge>,
}

#[derive(Default)]
pub(crate) struct Tracking {
    sender: OnceLock<Result<Option<Sender>>>,
}

/// One run of a pipeline, or of a statement.
pub(crate) struct Traced<'a> {
    freshet: &'a Freshet,
    id: Uuid,
    /// The one or the other.
    pipeline: Option<&'a str>,
    verb: Option<String>,
    user: String,
    flows: Vec<Flow>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Complete,
    Stopped,
    Failed,
}

impl Flow {
    fn new(target: &str, columns: SchemaRef, lineage: Lineage) -> Self {
        let edges = |column: Option<&String>, origins: Origins| {
            Vec::from_iter(origins.into_iter().map(|(source, own, bearing)| Edge {
                target_column: column.cloned(),
                source,
                source_column: Some(own),
                relation: bearing.name().into(),
            }))
        };
        let whole = |source| Edge {
            target_column: None,
            source,
            source_column: None,
            relation: TABLE.into(),
        };
        let each = columns
            .fields()
            .iter()
            .zip(lineage.columns)
            .flat_map(|it| edges(Some(it.0.name()), it.1));
        let edges = each
            .chain(edges(None, lineage.rows))
            .chain(lineage.tables.into_iter().map(whole))
            .collect();
        Self { target: target.into(), columns, edges }
    }

    pub fn is_into(&self, target: &str) -> bool {
        self.target == target
    }

    fn stored(&self, run: &Traced) -> Derivation {
        let (edges, now) = (Vec::from_iter(self.edges.iter().cloned()), run.freshet.clock.now());
        let digest = xxhash_rust::xxh3::xxh3_128(
            json!([self.target, edges, run.verb, run.user]).to_string().as_bytes(),
        );
        Derivation {
            pipeline: run.pipeline.unwrap_or_default().into(),
            digest: format!("{digest:032x}"),
            target: self.target.clone(),
            edges,
            verb: run.verb.clone(),
            user_name: run.user.clone(),
            seen_at: now,
        }
    }
}

impl Scope<'_> {
    /// `plan` gives exactly these columns.
    pub fn flow(&self, target: &str, columns: SchemaRef, plan: &LogicalPlan) -> Flow {
        Flow::new(target, columns, trace(plan, &self.origins.borrow()))
    }

    /// `plan` is an `UPDATE`'s, a `DELETE`'s or a `MERGE`'s. A column that stays as it was has no edge.
    pub fn flow_of_change(&self, target: &str, columns: SchemaRef, plan: &LogicalPlan) -> Flow {
        let mut lineage = trace(plan, &self.origins.borrow());
        lineage.columns.drain(..freshet_sql::CHANGE_COLUMNS);
        for (field, origins) in columns.fields().iter().zip(&mut lineage.columns) {
            origins.remove(&(target.into(), field.name().clone(), Bearing::Identity));
        }
        Flow::new(target, columns, lineage)
    }
}

impl Freshet {
    pub(crate) fn begin_statement(&self, verb: &str, user: &str, flow: Flow) -> Traced<'_> {
        Traced::begin(self, None, Some(verb.into()), user, vec![flow])
    }

    pub(crate) fn begin_pipeline<'a>(
        &'a self,
        name: &'a str,
        user: &str,
        flows: Vec<Flow>,
    ) -> Traced<'a> {
        let run = Traced::begin(self, Some(name), None, user, flows);
        run.store();
        run
    }

    pub(crate) fn lineage(&self) -> Result<Vec<LineageRow>> {
        let oldest = self.oldest_lineage();
        let all = self
            .all::<Derivation>(&[])?
            .into_iter()
            .filter(|it| it.verb.is_none() || it.seen_at >= oldest);
        let rows = |it: Derivation| {
            it.edges.into_iter().map(
                move |Edge { target_column, source, source_column, relation }| LineageRow {
                    target: it.target.clone(),
                    target_column,
                    source,
                    source_column,
                    relation,
                    pipeline: Some(it.pipeline.clone()).filter(|it| !it.is_empty()),
                    statement: it.verb.clone(),
                    user_name: it.user_name.clone(),
                    seen_at: At(it.seen_at),
                },
            )
        };
        Ok(all.flat_map(rows).collect())
    }

    fn oldest_lineage(&self) -> Micros {
        self.clock.now().saturating_sub(micros(self.config.settings().lineage.retention.0))
    }

    /// A server that starts refuses settings that are wrong.
    pub(crate) fn lineage_sender(&self) -> Result<Option<&Sender>> {
        let sender =
            self.tracking.sender.get_or_init(|| Sender::start(&self.config, &self.process.runtime));
        sender.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    /// For a process that is about to end.
    pub fn flush_lineage(&self) {
        if let Some(Ok(Some(sender))) = self.tracking.sender.get() {
            self.wait(sender.flush());
        }
    }
}

impl<'a> Traced<'a> {
    fn begin(
        freshet: &'a Freshet,
        pipeline: Option<&'a str>,
        verb: Option<String>,
        user: &str,
        flows: Vec<Flow>,
    ) -> Self {
        let run = Self { freshet, id: Uuid::now_v7(), pipeline, verb, user: user.into(), flows };
        run.announce("START");
        run
    }

    /// A pipeline's mirrors have taken on other tables or columns. The first `fixed` flows are of its queries.
    pub fn update(&mut self, fixed: usize, mirrored: Vec<Flow>) {
        if self.flows[fixed..] != mirrored {
            self.flows.splice(fixed.., mirrored);
            self.store();
            self.announce("RUNNING");
        }
    }

    pub fn end(self, outcome: Outcome) {
        if self.pipeline.is_none() && outcome == Outcome::Complete {
            self.store();
        }
        self.announce(match outcome {
            Outcome::Complete => "COMPLETE",
            Outcome::Stopped => "ABORT",
            Outcome::Failed => "FAIL",
        });
    }

    fn announce(&self, kind: &str) {
        match self.freshet.lineage_sender() {
            // What a test does never happened.
            Ok(Some(sender)) if self.freshet.stand_ins.is_none() => {
                sender.send(&events::event(self, kind))
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "could not send lineage"),
        }
    }

    fn store(&self) {
        let all = Vec::from_iter(
            self.flows.iter().filter(|it| !it.edges.is_empty()).map(|it| it.stored(self)),
        );
        let stored = match self.pipeline {
            Some(name) => self.freshet.wait(self.replace(name, all)),
            None => all.iter().try_for_each(|it| self.freshet.wait(self.refresh(it))),
        };
        stored.unwrap_or_else(|error| tracing::warn!(%error, "could not store lineage"));
    }

    async fn replace(&self, pipeline: &str, mut new: Vec<Derivation>) -> Result<()> {
        /// So many fit one statement of the database.
        const AT_ONCE: usize = 1000;
        let meta = &self.freshet.meta;
        new.sort_by(|a, b| a.digest.cmp(&b.digest));
        new.dedup_by(|a, b| a.digest == b.digest);
        let old = meta.list::<Derivation>(&[json!(pipeline)]).await?;
        for part in new.chunks(AT_ONCE) {
            meta.put_all(part).await?;
        }
        for gone in
            old.iter().filter(|it| new.binary_search_by_key(&&it.digest, |it| &it.digest).is_err())
        {
            meta.delete::<Derivation>(&[json!(pipeline), json!(gone.digest)]).await?;
        }
        Ok(())
    }

    async fn refresh(&self, new: &Derivation) -> Result<()> {
        let meta = &self.freshet.meta;
        match meta.get::<Derivation>(&[json!(""), json!(new.digest)]).await? {
            Some(old) if new.seen_at - old.seen_at < PRECISION => Ok(()),
            Some(_) => meta.put(new).await,
            None => {
                meta.put(new).await?;
                meta.forget_lineage_before(self.freshet.oldest_lineage(), MAX_STATEMENTS).await
            }
        }
    }
}
