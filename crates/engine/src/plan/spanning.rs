//! What a plan needs to run in several processes.

use xxhash_rust::xxh3::xxh3_64;

use super::{Node, OperatorPlan, Plan, Port};

impl Plan {
    /// A mirror alone has nothing to share out. And before the first exchange, a worker knows only its own process's watermarks.
    pub fn can_span(&self) -> bool {
        let follows_time = |it: &Node| {
            matches!(it.operator, OperatorPlan::Merge(..))
                || it
                    .state
                    .as_ref()
                    .and_then(|it| it.horizon.as_ref())
                    .is_some_and(|it| it.frontier.is_some())
        };
        !self.nodes.is_empty() && !self.nodes.iter().any(|it| it.level == 0 && follows_time(it))
    }

    /// Leads the rows of each write that isn't divisible to the first process.
    pub fn gather(&mut self, is_divisible: impl Fn(usize) -> bool) {
        for id in 0..self.nodes.len() {
            if matches!(self.nodes[id].operator, OperatorPlan::Sink(write) if !is_divisible(write))
            {
                let (next, level) =
                    (Some(Port { node: self.nodes.len(), is_right: false }), self.nodes[id].level);
                let gather =
                    Node { operator: OperatorPlan::Gather, next, level, label: None, state: None };
                let sink = std::mem::replace(&mut self.nodes[id], gather);
                self.nodes.push(Node { level: level + 1, ..sink });
                self.depth = self.depth.max(level + 1);
            }
        }
    }

    /// Differs between processes that have bound one script otherwise, as when its files changed in between.
    pub fn fingerprint(&self) -> u64 {
        let sources = self.sources.iter().map(|it| format!("{} {:?}", it.name, it.feed.schema));
        let nodes =
            self.nodes.iter().map(|it| format!("{:?} {} {:?}", it.next, it.level, it.label));
        xxh3_64(String::from_iter(sources.chain(nodes)).as_bytes())
    }
}
