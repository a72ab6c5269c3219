//! Upserts into a table that another engine works on too.

use std::collections::HashMap;
use std::sync::Mutex;

use arrow::array::StringArray;
use arrow::datatypes::Schema;
use async_trait::async_trait;
use iceberg::TableUpdate;
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_DELETE_FILE_PATH as PATH, RESERVED_FIELD_ID_DELETE_FILE_POS as POSITION,
};
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, FormatVersion, MAIN_BRANCH, ManifestFile,
};
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY};
use roaring::RoaringBitmap;

use super::history::Updates;
use super::updating::{Updating, pairs};
use super::*;
use crate::Catalog;
use crate::commit::{Change, NewSnapshot, Proposal, Removal};
use crate::shape::Layout;

/// Adds files, and may remove all data files as a compaction does, leaving their deletes.
struct Rival {
    added: Vec<DataFile>,
    replaces: bool,
}

impl Removal for Rival {
    fn may_touch(&self, _: &ManifestFile) -> bool {
        self.replaces
    }

    fn removes(&self, entry: &iceberg::spec::ManifestEntry) -> bool {
        entry.content_type() == DataContentType::Data
    }
}

#[async_trait]
impl Change for Rival {
    async fn propose(&self, table: &Version, drafts: &mut Vec<String>) -> Result<Option<Proposal>> {
        let mut snapshot = NewSnapshot::begin(table, &table.metadata, drafts).await?;
        snapshot.remove(self).await?;
        snapshot.add(&Layout::of(&table.metadata), self.added.clone()).await?;
        snapshot.finish(HashMap::new(), 0).await.map(Some)
    }
}

impl World {
    fn foreign_file(&self, rows: &RecordBatch, ids: &[i32]) -> DataFileBuilder {
        let fields = rows.schema_ref().fields().iter().zip(ids).map(|(field, id)| {
            let id = [(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())];
            field.as_ref().clone().with_metadata(id.into())
        });
        let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
        let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), None).unwrap();
        writer.write(&RecordBatch::try_new(schema, rows.columns().to_vec()).unwrap()).unwrap();
        let path = self.folder.path().join(format!("{}.parquet", Uuid::new_v4()));
        std::fs::write(&path, writer.into_inner().unwrap()).unwrap();
        let mut file = DataFileBuilder::default();
        file.file_path(path.to_str().unwrap().into()).file_format(DataFileFormat::Parquet);
        file.record_count(rows.num_rows() as u64).content(DataContentType::Data);
        file.file_size_in_bytes(path.metadata().unwrap().len());
        file
    }

    fn compaction(&self, rows: &RecordBatch) -> Rival {
        Rival { added: vec![self.foreign_file(rows, &[1, 2]).build().unwrap()], replaces: true }
    }

    fn rival_adds(&self, added: Vec<DataFile>) {
        self.wait(self.lake().commit(&name(), &Rival { added, replaces: false })).unwrap();
    }

    fn rival_updates(&self, update: TableUpdate) {
        self.wait(self.lake().commit(&name(), &Updates(vec![update]))).unwrap();
    }
}

/// Lets a rival commit just before the first swap.
struct Overtaking(Lake, Mutex<Option<Rival>>);

impl Overtaking {
    fn inner(&self) -> &dyn Catalog {
        let crate::catalog::Backend::Pointers { catalog, .. } = &self.0.backend else {
            unreachable!()
        };
        &**catalog
    }
}

#[async_trait]
impl Catalog for Overtaking {
    async fn load(&self, name: &TableName) -> Result<Option<String>> {
        self.inner().load(name).await
    }

    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool> {
        self.inner().create(name, metadata).await
    }

    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool> {
        let rival = self.1.lock().unwrap().take();
        if let Some(rival) = rival {
            self.0.commit(name, &rival).await?;
        }
        self.inner().swap(name, expected, new).await
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        self.inner().list().await
    }

    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool> {
        self.inner().remove(name, expected).await
    }
}

fn four_rows(world: &World, version: u8) -> Updating<'_> {
    let mut table = Updating::of_pairs(world, version);
    table.change(&pairs((0..4).map(|key| (key, 0))), 1);
    table.commit();
    table
}

#[test]
fn a_row_stays_deleted_when_its_file_is_compacted_during_the_commit() {
    for version in [2, 3] {
        let world = World::new();
        let mut table = four_rows(&world, version);
        table.update([0], 0, 1);
        table.commit();
        table.change(&pairs([(1, 0)]), -1);
        let commit = table.prepare();
        let rival = world.compaction(&pairs([(3, 0), (2, 0), (1, 0), (0, 1)]));
        let catalog = Arc::new(Overtaking(world.lake(), Mutex::new(Some(rival))));
        let shape = shape(&pairs([]), &[], json!({})).unwrap();
        let backend = crate::catalog::Backend::Pointers { catalog, warehouse: "lake".into() };
        let sink = Lake { backend, ..world.lake() }.create_sink(name(), shape);
        world.wait(sink.commit(&commit)).unwrap();
        table.check();
        assert_eq!(world.file_rows(), (vec![4], vec![1]), "the dangling delete file is gone");
        assert_eq!(world.files_in("data").len(), 4, "and so is that of the first attempt");

        table.update([3], 0, 1);
        table.commit_and_check();
    }
}

#[test]
fn a_row_that_a_rival_has_deleted_is_not_missed_and_one_it_has_doubled_goes_twice() {
    let world = World::new();
    let mut table = four_rows(&world, 2);
    let rival = world.compaction(&pairs([(1, 0), (1, 9), (2, 0), (3, 0)]));
    world.wait(world.lake().commit(&name(), &rival)).unwrap();
    table.update([0, 1], 0, 1);
    table.commit_and_check();
}

#[test]
fn rows_are_found_again_after_a_rollback() {
    let world = World::new();
    let mut table = four_rows(&world, 3);
    let reference = world.version().refs().unwrap().remove(MAIN_BRANCH).unwrap();
    table.update([0], 0, 1);
    table.commit();
    world.rival_updates(TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference });
    table.update([0], 1, 2);
    table.commit_and_check();
}

#[test]
fn position_deletes_still_apply_after_the_manifests_were_merged() {
    let world = World::new();
    world.append(&*world.plain_sink(), "p", ids(10..14));
    let paths = Arc::new(StringArray::from(vec![world.data_files()[0].file_path(); 2]));
    let rows = batch([("file_path", paths), ("pos", ids([0, 2]).column(0).clone())]);
    let mut file = world.foreign_file(&rows, &[PATH, POSITION]);
    world.rival_adds(vec![file.content(DataContentType::PositionDeletes).build().unwrap()]);
    (14..26).for_each(|id| world.append(&*world.plain_sink(), "p", ids([id])));
    assert_eq!(world.ids()[..3], [11, 13, 14]);
}

#[test]
fn a_vector_takes_in_the_position_deletes_from_before_an_upgrade() {
    let world = World::new();
    let mut table = four_rows(&world, 2);
    let paths = Arc::new(StringArray::from(vec![world.data_files()[0].file_path(), "other"]));
    let rows = batch([("file_path", paths), ("pos", ids([0, 3]).column(0).clone())]);
    let mut shared = world.foreign_file(&rows, &[PATH, POSITION]);
    world.rival_adds(vec![shared.content(DataContentType::PositionDeletes).build().unwrap()]);
    table.expected.remove("0|0");
    table.change(&pairs([(1, 0)]), -1);
    table.commit_and_check();
    assert_eq!(world.file_rows(), (vec![4], vec![1, 2]));

    world.rival_updates(TableUpdate::UpgradeFormatVersion { format_version: FormatVersion::V3 });
    table.change(&pairs([(2, 0)]), -1);
    table.commit_and_check();
    assert_eq!(world.file_rows(), (vec![4], vec![2, 3]));
}

#[test]
fn a_file_of_several_vectors_outlives_one_of_them() {
    let world = World::new();
    let options = json!({"format_version": 3, "keep_snapshots": 1, "keep_snapshots_for": "0s"});
    let mut table = Updating::new(&world, pairs([]), &[], options, Changes::Keyed(vec![0]));
    for start in [0, 10] {
        table.change(&pairs((start..start + 5).map(|key| (key, 0))), 1);
        table.commit();
        table.expected.remove(&format!("{start}|0"));
    }
    let (metadata, mut bytes) = (world.version().metadata, Vec::new());
    let vectors = world.data_files().into_iter().map(|data| {
        let encoded = crate::deletes::encode(&metadata, &data, 0, &RoaringBitmap::from([0]));
        let (alone, file) = encoded.unwrap();
        let mut vector = DataFileBuilder::default();
        vector.content(alone.content_type()).file_format(alone.file_format()).record_count(1);
        vector.file_path(format!("{}/data/both.puffin", metadata.location()));
        vector.content_offset(alone.content_offset().map(|it| it + bytes.len() as i64));
        vector.content_size_in_bytes(alone.content_size_in_bytes()).file_size_in_bytes(0);
        bytes.extend(file);
        vector.referenced_data_file(alone.referenced_data_file()).build().unwrap()
    });
    let vectors = vectors.collect();
    std::fs::write(world.folder.path().join("lake/shop/t/data/both.puffin"), bytes).unwrap();
    world.rival_adds(vectors);
    for key in 1..4 {
        world.pass(60_000_000);
        table.update([key], 0, 1);
        table.commit_and_check();
    }
}

#[test]
fn equality_deletes_with_nulls_are_read_and_updates_over_them_refused() {
    let world = World::new();
    let nullable = |rows: &[(Option<i64>, Option<i64>)]| {
        let (keys, values): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
        batch([
            ("id", Arc::new(Int64Array::from(keys))),
            ("value", Arc::new(Int64Array::from(values))),
        ])
    };
    let mut table = Updating::new(&world, pairs([]), &[], json!({}), Changes::Unkeyed);
    let rows =
        [(None, None), (None, Some(1)), (Some(1), None), (Some(1), Some(1)), (Some(2), None)];
    table.change(&nullable(&rows), 1);
    table.commit();
    let deletes = |rows: RecordBatch, ids: &[i32]| {
        let mut file = world.foreign_file(&rows, ids);
        file.content(DataContentType::EqualityDeletes)
            .equality_ids(Some(ids.into()))
            .build()
            .unwrap()
    };
    let by_both = deletes(nullable(&[(None, Some(1)), (Some(1), None)]), &[1, 2]);
    world.rival_adds(vec![by_both, deletes(ids([2]), &[1])]);
    table.expected = [("NULL|NULL".into(), 1), ("1|1".into(), 1), ("2|7".into(), 1)].into();
    world.rival_adds(vec![world.foreign_file(&pairs([(2, 7)]), &[1, 2]).build().unwrap()]);
    table.check();

    table.update([1], 1, 2);
    let commit = table.prepare();
    let refusal = world.wait(table.sink.commit(&commit)).unwrap_err().to_string();
    assert!(refusal.contains("equality deletes"), "{refusal}");
    table.reset();
    let commit = Commit { previous: commit.previous, ..table.prepare() };
    world.wait(table.sink.commit(&commit)).unwrap();
    assert_eq!(world.file_rows(), (vec![], vec![]));
}
