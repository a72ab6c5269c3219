//! The plan as text: each write, with what feeds it indented below.

use std::fmt::{self, Write};
use std::time::Duration;

use freshet_core::options::Period;
use itertools::Itertools;

use super::{NodeId, Plan, Reader, SourcePlan};

impl Plan {
    fn write_node(&self, id: NodeId, depth: usize, out: &mut impl Write) -> fmt::Result {
        let label = self.nodes[id].label.as_deref();
        if let Some(label) = label {
            write_label(label, depth, out)?;
        }
        let depth = depth + usize::from(label.is_some());
        for input in self.nodes.iter().positions(|node| node.next == Some(id)) {
            self.write_node(input, depth, out)?;
        }
        for source in &self.sources {
            for reader in source.readers.iter().filter(|reader| reader.next == id) {
                write_label(&source_label(source, reader), depth, out)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes
            .iter()
            .positions(|node| node.next.is_none())
            .try_for_each(|sink| self.write_node(sink, 0, f))
    }
}

fn write_label(label: &str, depth: usize, out: &mut impl Write) -> fmt::Result {
    let indent = "  ".repeat(depth);
    writeln!(out, "{indent}{}", label.replace('\n', &format!("\n{indent}| ")))
}

fn source_label(source: &SourcePlan, reader: &Reader) -> String {
    let table = &source.feed.table;
    let names = reader.columns.iter().map(|it| source.feed.schema.field(*it).name()).join(", ");
    let end = if table.source.is_bounded() { "bounded" } else { "unbounded" };
    let mut label =
        format!("Read {} [{names}]: {}, {end}, append-only", table.name, table.source.describe());
    if let Some(watermark) = table.watermark {
        let delay = Period(Duration::from_micros(watermark.delay.unsigned_abs()));
        label += &format!("\nwatermark: {} - {delay}", table.schema.field(watermark.column).name());
    }
    label + "\nstate: a position for each partition"
}
