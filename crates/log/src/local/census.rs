//! The streams by name, and their numbers, so that declaring one looks at no other.

use std::collections::HashMap;

use uuid::Uuid;

#[derive(Default)]
pub struct Census {
    /// Each one's id, and how many partitions it has.
    named: HashMap<String, (Uuid, usize)>,
    pub streams: usize,
    pub partitions: usize,
}

/// Freshet's own don't count.
fn counts(name: &str) -> bool {
    !name.starts_with("__")
}

impl Census {
    pub fn id(&self, name: &str) -> Option<Uuid> {
        self.named.get(name).map(|it| it.0)
    }

    /// A stream is new, or has grown.
    pub fn note(&mut self, name: &str, id: Uuid, partitions: usize) {
        self.forget(name);
        self.named.insert(name.into(), (id, partitions));
        if counts(name) {
            self.streams += 1;
            self.partitions += partitions;
        }
    }

    pub fn forget(&mut self, name: &str) {
        if let Some((_, partitions)) = self.named.remove(name).filter(|_| counts(name)) {
            self.streams -= 1;
            self.partitions -= partitions;
        }
    }
}
