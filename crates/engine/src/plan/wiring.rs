//! Adds nodes to the plan, and leads rows into them.

use freshet_core::Result;
use freshet_eval::Step;

use super::lower::Lowering;
use super::stream::{Stream, Tail};
use super::{Node, NodeId, OperatorPlan, Port};
use crate::operators::{Operator, Site, StepOperator};

impl Lowering<'_> {
    /// Leads `stream` into a new node, which becomes its tail.
    pub fn attach(
        &mut self,
        stream: &mut Stream,
        operator: OperatorPlan,
        label: Option<String>,
    ) -> NodeId {
        let node = self.nodes.len();
        self.nodes.push(Node { operator, next: None, level: 0, label, state: None });
        self.connect(
            std::mem::replace(&mut stream.tails, vec![Tail::Node(node)]),
            Port { node, is_right: false },
        );
        node
    }

    pub fn connect(&mut self, tails: Vec<Tail>, port: Port) {
        for tail in tails {
            match tail {
                Tail::Reader(reader) => self.reader(reader).next = port,
                Tail::Node(id) => {
                    let node = &mut self.nodes[id];
                    let level = node.level
                        + usize::from(matches!(node.operator, OperatorPlan::Exchange(_)));
                    node.next = Some(port);
                    self.nodes[port.node].level = level.max(self.nodes[port.node].level);
                }
            }
        }
    }

    pub fn operator<O: Operator + 'static>(
        &mut self,
        stream: &mut Stream,
        label: Option<String>,
        build: impl Fn(&Site) -> Result<O> + Send + Sync + 'static,
    ) -> NodeId {
        self.attach(
            stream,
            OperatorPlan::Other(Box::new(move |site| Ok(Box::new(build(site)?)))),
            label,
        )
    }

    pub fn step(&mut self, stream: &mut Stream, step: Step, label: Option<String>) {
        self.operator(stream, label, move |_| Ok(StepOperator::new(step.clone())));
    }

    pub fn exchange(&mut self, stream: &mut Stream, keys: &[usize]) {
        self.attach(stream, OperatorPlan::Exchange(keys.to_vec()), None);
    }
}
