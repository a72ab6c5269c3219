//! What a checkpoint holds of a writer's files: only the place of a list of them.
//!
//! The list is an Iceberg manifest that no snapshot refers to, so it also states the layout of its
//! files. The commit copies its entries, and then deletes it.

use std::sync::Arc;

use freshet_core::sink::Prepared;
use freshet_core::{Error, ErrorKind, Result};
use iceberg::spec::{DataFile, Manifest, ManifestWriterBuilder, UNASSIGNED_SEQUENCE_NUMBER};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Destination;
use crate::io::{Files, explain};
use crate::shape::Layout;
use crate::table::damaged;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Work {
    version: u64,
    /// Tells the table from a later one of the same name.
    pub table: Uuid,
    pub list: String,
}

impl Work {
    const VERSION: u64 = 1;

    pub(super) async fn write(destination: &Destination, files: Vec<DataFile>) -> Result<Self> {
        let (table, Layout { schema, spec }) = (&destination.table, destination.layout.clone());
        let list = format!("{}/prepared/{}.avro", table.metadata.location(), Uuid::new_v4());
        let written = async {
            let output = table.files.io().new_output(&list)?;
            let mut manifest =
                ManifestWriterBuilder::new(output, None, schema, spec).build_v2_data();
            files
                .into_iter()
                .try_for_each(|it| manifest.add_file(it, UNASSIGNED_SEQUENCE_NUMBER))?;
            manifest.write_manifest_file().await
        };
        written.await.map_err(explain)?;
        Ok(Self { version: Self::VERSION, table: table.metadata.uuid(), list })
    }

    pub async fn read(&self, files: &Files) -> Result<(Layout, Vec<DataFile>)> {
        let bytes = files.open(&self.list)?.get("").await?.ok_or_else(|| {
            Error::failed(format!("the checkpoint's list of files, {}, is missing", self.list))
                .with_help("if the catalog was restored from a backup, run with --reset")
        })?;
        let manifest = Manifest::parse_avro(&bytes)
            .map_err(|error| damaged(&self.list, error).with_kind(ErrorKind::Data))?;
        let (entries, metadata) = manifest.into_parts();
        let files = entries.into_iter().map(|entry| Arc::unwrap_or_clone(entry).data_file);
        Ok((Layout { schema: metadata.schema, spec: metadata.partition_spec }, files.collect()))
    }

    pub(super) fn encode(&self) -> Result<Prepared> {
        serde_json::to_value(self).map(Prepared).map_err(Error::internal)
    }

    pub fn decode(Prepared(json): &Prepared) -> Result<Self> {
        if json["version"].as_u64().is_some_and(|version| version > Self::VERSION) {
            return Err(Error::failed("the checkpoint was written by a newer version of Freshet"));
        }
        Self::deserialize(json)
            .map_err(|error| Error::data(format!("the checkpoint's work is damaged: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_form_is_fixed_and_a_newer_one_is_refused() {
        let stored = json!({"version": 1, "table": Uuid::nil(), "list": "/t/prepared/a.avro"});
        let work = Work::decode(&Prepared(stored.clone())).unwrap();
        assert_eq!(work.encode().unwrap().0, stored);
        let newer = Work::decode(&Prepared(json!({"version": 2})));
        assert!(newer.unwrap_err().to_string().contains("newer version"));
    }
}
