//! The plan as a graph: the same lines as `explain` has, each with those that feed it.

use itertools::Itertools;

use super::{Consumer, NodeId, Plan, Port};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Vertex {
    pub id: String,
    /// `source`, `operator` or `sink`.
    pub kind: std::borrow::Cow<'static, str>,
    /// Its lines in `explain`.
    pub label: String,
    pub inputs: Vec<String>,
    pub(crate) part: Part,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Part {
    /// With those that serve it.
    Node(NodeId, Vec<NodeId>),
    Source(usize),
    Mirror,
}

impl Plan {
    /// Each comes after its inputs.
    pub(crate) fn vertices(&self) -> Vec<Vertex> {
        let (names, mut all) = (self.operator_names(), Vec::new());
        let source_id = |nth: usize| format!("source {nth}");
        for (nth, source) in self.sources.iter().enumerate() {
            let columns = source
                .readers
                .iter()
                .flat_map(|it| &it.columns)
                .copied()
                .sorted()
                .dedup()
                .collect_vec();
            let label = super::explain::source_label(source, &columns);
            all.push(Vertex {
                id: source_id(nth),
                kind: "source".into(),
                label,
                inputs: Vec::new(),
                part: Part::Source(nth),
            });
        }
        for (id, node) in self.nodes.iter().enumerate() {
            let Some(label) = node.label.clone() else { continue };
            let is_ours = |port: &Port| names[port.node].0 == names[id].0;
            let nodes = self
                .nodes
                .iter()
                .positions(|it| it.label.is_some() && it.next.as_ref().is_some_and(is_ours));
            let sources =
                self.sources.iter().positions(|it| it.readers.iter().any(|it| is_ours(&it.next)));
            let inputs =
                sources.map(source_id).chain(nodes.map(|it| names[it].0.clone())).collect_vec();
            let kind = match node.next {
                None => "sink",
                Some(_) if inputs.is_empty() => "source",
                Some(_) => "operator",
            };
            let part = Part::Node(id, names.iter().positions(|it| it.0 == names[id].0).collect());
            all.push(Vertex { id: names[id].0.clone(), kind: kind.into(), label, inputs, part });
        }
        for journal in &self.journals {
            for (selection, consumer) in journal.selections.iter().zip(&journal.consumers) {
                let Consumer::Mirror(mirror, _) = consumer else { continue };
                let (read, table) = (
                    format!("source of the {}", selection.name),
                    selection.table.as_deref().unwrap_or("*"),
                );
                let label = format!(
                    "Read {}.{}.{table}: a copy, and then its changes",
                    journal.connection, selection.schema
                );
                all.push(Vertex {
                    id: read.clone(),
                    kind: "source".into(),
                    label,
                    inputs: Vec::new(),
                    part: Part::Mirror,
                });
                let label = format!("Mirror: {}", mirror.describe());
                all.push(Vertex {
                    id: selection.name.clone(),
                    kind: "sink".into(),
                    label,
                    inputs: vec![read],
                    part: Part::Mirror,
                });
            }
        }
        all
    }
}
