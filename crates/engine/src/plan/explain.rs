//! The plan as text: each write, with what feeds it indented below.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use freshet_core::options::Period;
use freshet_state::Work;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::{JournalPlan, NodeId, Plan, Port, SourcePlan};

impl Plan {
    /// The plan, with what each line did in the last run, where `work` knows it.
    pub fn explain(&self, work: &BTreeMap<String, Work>) -> String {
        let mut text = String::new();
        let mut sinks = self.nodes.iter().positions(|node| node.next.is_none());
        let written = sinks.try_for_each(|sink| self.write_node(sink, 0, work, &mut text));
        text.extend(self.journals.iter().flat_map(JournalPlan::mirror_labels));
        written.map(|()| text).unwrap_or_default()
    }

    /// For each node: the line that it serves, and whether it is that line's own node.
    pub(crate) fn lines(&self) -> Vec<(String, bool)> {
        (0..self.nodes.len()).map(|id| (self.line(self.owner(id)), self.owner(id) == id)).collect()
    }

    /// For each node, the name that metrics know its line by.
    pub(crate) fn operator_names(&self) -> Vec<(String, bool)> {
        let name = |id| {
            let own = self.owner(id);
            let word =
                self.nodes[own].label.as_deref().and_then(|it| it.split([' ', ':', '\n']).next());
            (format!("{own}:{}", word.unwrap_or_default()), own == id)
        };
        (0..self.nodes.len()).map(name).collect()
    }

    /// The node whose line this one serves.
    fn owner(&self, id: NodeId) -> NodeId {
        let mut onwards = std::iter::successors(Some(id), |it| Some(self.nodes[*it].next?.node));
        onwards.find(|it| self.nodes[*it].label.is_some()).unwrap_or(id)
    }

    /// A name that an edit of the node, or of the plan before it, changes.
    fn line(&self, id: NodeId) -> String {
        let label = self.nodes[id].label.as_deref().and_then(|it| it.lines().next());
        format!("{id}:{:08x}", xxh3_64(label.unwrap_or_default().as_bytes()) as u32)
    }

    fn write_node(
        &self,
        id: NodeId,
        depth: usize,
        work: &BTreeMap<String, Work>,
        out: &mut impl Write,
    ) -> fmt::Result {
        let label = self.nodes[id].label.as_deref();
        if let Some(label) = label {
            let done = work.get(&self.line(id)).map(|Work { rows, micros }| {
                format!("\nlast run: {rows} rows in {:.1?}", Duration::from_micros(*micros))
            });
            write_label(&(label.to_owned() + &done.unwrap_or_default()), depth, out)?;
        }
        let depth = depth + usize::from(label.is_some());
        for is_right in [false, true] {
            let port = Port { node: id, is_right };
            for input in self.nodes.iter().positions(|node| node.next == Some(port)) {
                self.write_node(input, depth, work, out)?;
            }
            for source in &self.sources {
                for reader in source.readers.iter().filter(|reader| reader.next == port) {
                    write_label(&source_label(source, &reader.columns), depth, out)?;
                }
            }
        }
        Ok(())
    }
}

fn write_label(label: &str, depth: usize, out: &mut impl Write) -> fmt::Result {
    let indent = "  ".repeat(depth);
    writeln!(out, "{indent}{}", label.replace('\n', &format!("\n{indent}| ")))
}

pub(super) fn source_label(source: &SourcePlan, columns: &[usize]) -> String {
    let table = &source.feed.table;
    let names = columns.iter().map(|it| source.feed.schema.field(*it).name()).join(", ");
    let end = if table.source.is_bounded() { "bounded" } else { "unbounded" };
    let mut label =
        format!("Read {} [{names}]: {}, {end}, append-only", table.name, table.source.describe());
    if let Some(watermark) = table.watermark {
        let delay = Period::micros(watermark.delay);
        label += &format!("\nwatermark: {} - {delay}", table.schema.field(watermark.column).name());
    }
    format!("{label}\nstate: a position for each partition; read {}", table.source.guarantee())
}
