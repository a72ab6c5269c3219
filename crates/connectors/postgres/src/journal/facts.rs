//! A table as one feed takes it, with all that could show that its rows changed unannounced.

use std::sync::Arc;

use freshet_core::database::TableId;
use freshet_core::journal::Layout;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::catalog::{self, Partition, Relation};
use crate::values::{Kind, Rows};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Facts {
    pub oid: u32,
    pub id: TableId,
    /// Changes when the table is rewritten or truncated. A partitioned table has 0.
    pub filenode: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<Partition>,
    /// All that the stream sends, in its order.
    pub columns: Vec<Column>,
    /// The places among them of those that are taken, in the order in which they are.
    pub taken: Vec<usize>,
    /// Places in `taken`.
    pub key: Vec<usize>,
    /// Its row in the publication, which is a new one whenever its filter or its columns are set.
    pub entry: Option<u32>,
    /// It is published by name, so it can't be made unlogged.
    pub is_listed: bool,
    pub filter: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    pub kind: Kind,
    pub version: u32,
    /// An update or a delete sends its old value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub identifies: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fills_old_rows: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spelling: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<u64>,
}

impl Facts {
    pub fn taken(&self) -> impl Iterator<Item = &Column> + Clone {
        self.taken.iter().map(|it| &self.columns[*it])
    }

    pub fn layout(&self) -> Layout {
        let id = |it: &Column| u64::from(self.oid) << 16 | it.number as u64;
        Layout {
            columns: catalog::schema(self.taken().map(|it| (it.name.as_str(), &it.kind))),
            ids: self.taken().map(id).collect(),
            key: self.key.clone(),
        }
    }

    pub fn rows(&self) -> Rows {
        let kinds = self.taken().map(|it| it.kind.clone()).collect_vec();
        Rows::new(Arc::from(self.id.to_string()), self.layout().columns, &kinds, &self.key)
    }

    pub fn scanned(&self) -> String {
        Relation::scanned(&self.id, self.filenode == 0)
    }

    pub fn has_partition(&self, oid: u32) -> bool {
        self.partitions.iter().any(|it| it.oid == oid)
    }

    /// The oid and the file of each relation that holds its rows.
    pub fn files(&self) -> Vec<(u32, u32)> {
        match self.filenode {
            0 => self.partitions.iter().map(|it| (it.oid, it.filenode)).collect(),
            filenode => vec![(self.oid, filenode)],
        }
    }

    /// A query of the taken columns, as a copy decodes them, where `condition` holds too.
    pub fn copy(&self, condition: &str) -> String {
        let columns = self.taken().map(|it| it.kind.selected(&it.name)).join(", ");
        let (from, filter) = (self.scanned(), self.filter.as_deref().unwrap_or("true"));
        format!(
            "COPY (SELECT {columns} FROM {from} WHERE {condition} AND ({filter})) \
             TO STDOUT (FORMAT binary)"
        )
    }
}
