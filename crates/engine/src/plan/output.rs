//! The way out of a plan: to a sink, or into `changes()`. Updating rows are consolidated first.

use datafusion::common::DFSchema;
use freshet_core::options::Period;
use freshet_core::sink::Changes;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::nullable;
use freshet_sql::changes::ChangesNode;
use freshet_state::recovery::{HELD, TOLD, result_name};
use itertools::Itertools;

use super::journals::is_followed;
use super::lower::Lowering;
use super::stream::Stream;
use super::{OperatorPlan, StatePlan, Write};
use crate::operators::consolidate::{Consolidate, ConsolidatePlan};
use crate::operators::{ChangesAsRows, Replace};

impl Lowering<'_> {
    pub fn write(
        &mut self,
        mut stream: Stream,
        index: usize,
        write: &Write,
        is_shared: bool,
    ) -> Result<Changes> {
        let changes = match stream.keys.first() {
            _ if stream.only_appends => Changes::Appends,
            Some(key) => Changes::Keyed(key.clone()),
            None => Changes::Unkeyed,
        };
        write.sink.accepts(&changes)?;
        let mut label = format!("Write: {}", write.sink.describe());
        if !stream.only_appends {
            if is_shared && write.is_stored {
                let message =
                    format!("this query's rows change, so it needs {} to itself", write.name);
                return Err(Error::invalid(message).with_help("join the writes with UNION ALL"));
            }
            stream.schema = nullable(write.sink.schema().fields());
            self.settle(&mut stream, self.options.emit_interval)?;
            if write.is_stored && self.options.state_ttl.is_some() {
                self.replace_by_key(&mut stream);
            }
            label += &format!("\ninput: {}", stream.describe_changes());
        }
        if write.sink.transaction_interval().is_some() {
            self.exchange(&mut stream, &[]);
        }
        let sink = self.attach(&mut stream, OperatorPlan::Sink(index), Some(label));
        // The target's rows are state too: later changes must fit those that it has been given.
        let place = write.sink.destination().map(|it| format!(" in {it}"));
        let is_kept = (write.is_stored || place.is_some()) && !stream.only_appends;
        self.nodes[sink].state = (is_kept || write.sink.is_in_checkpoints()).then(|| StatePlan {
            name: result_name(&write.name),
            meaning: stream
                .lineage
                .meaning(|it| it.list(0..stream.width()) + place.as_deref().unwrap_or_default()),
            grows: false,
            horizon: None,
        });
        Ok(changes)
    }

    pub fn changes_as_rows(&mut self, node: &ChangesNode, schema: &DFSchema) -> Result<Stream> {
        let mut stream = self.lower(&node.input)?;
        stream.check_storable()?;
        let interval = self.options.emit_interval;
        if !stream.only_appends && (interval.is_some() || !is_followed(&node.input)) {
            self.settle(&mut stream, interval)?;
        }
        // What has been told is state too: a row must go in the form in which it came.
        let told = (!stream.only_appends).then(|| StatePlan {
            name: self.name(TOLD),
            meaning: stream.lineage.meaning(|it| it.list(0..stream.width())),
            grows: false,
            horizon: None,
        });
        let schema = nullable(schema.fields());
        let from = (0..stream.width()).map(Some).chain([None]).collect_vec();
        stream.rearrange(schema.clone(), &from);
        let label = "Changes, as rows\noutput: append-only".to_owned();
        let node =
            self.operator(&mut stream, Some(label), move |_| Ok(ChangesAsRows::new(&schema)));
        self.nodes[node].state = told;
        stream.frontiers.fill(None);
        (stream.only_appends, stream.keys, stream.sources) = (true, Vec::new(), None);
        Ok(stream)
    }

    /// Keeps a stored result's key unique, though the state that made its rows may expire.
    fn replace_by_key(&mut self, stream: &mut Stream) {
        let Some(keys) = stream.keys.first().cloned() else { return };
        let (name, schema) = (self.name("last rows"), stream.schema.clone());
        let meaning = stream.lineage.meaning(|it| format!("by {}", it.list(keys.clone())));
        let label =
            format!("Replace by key\nstate: `{name}`, as large as the table, since the TTL is set");
        self.exchange(stream, &keys);
        let node = self
            .operator(stream, Some(label), move |site| Replace::new(keys.clone(), &schema, site));
        self.nodes[node].state = Some(StatePlan { name, meaning, grows: false, horizon: None });
        stream
            .lineage
            .0
            .iter_mut()
            .for_each(|it| it.conditions.push("`pipeline.state-ttl` is set".to_owned()));
    }

    /// Brings the changes of each key to one worker, and cancels what can be.
    fn settle(&mut self, stream: &mut Stream, interval: Option<Micros>) -> Result<()> {
        if stream.is_placed && stream.settled_by.is_some() && interval.is_none() {
            return Ok(());
        }
        stream.check_storable()?;
        let keys = stream.keys.first().cloned().unwrap_or_else(|| (0..stream.width()).collect());
        // What is held across a checkpoint must be with the owner of its key group.
        if !stream.is_placed || interval.is_some() {
            self.exchange(stream, &keys);
        }
        let meaning = stream
            .lineage
            .meaning(|it| format!("{} by {}", it.list(0..stream.width()), it.list(keys.clone())));
        let node = self.consolidate(stream, keys, interval);
        if let Some(interval) = interval {
            let (name, period) = (self.name(HELD), Period::micros(interval));
            self.nodes[node].label =
                Some(format!("Hold changes for {period}\nstate: `{name}`, freed each time"));
            self.nodes[node].state = Some(StatePlan { name, meaning, grows: false, horizon: None });
        }
        Ok(())
    }

    /// Cancels what can be on each worker.
    pub fn consolidate(
        &mut self,
        stream: &mut Stream,
        keys: Vec<usize>,
        interval: Option<Micros>,
    ) -> usize {
        let plan = ConsolidatePlan { schema: stream.schema.clone(), keys, interval };
        self.operator(stream, None, move |site| Consolidate::new(&plan, site))
    }
}
