//! Tables that another engine has changed.

use std::collections::HashMap;

use arrow::array::{StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Schema};
use async_trait::async_trait;
use iceberg::TableUpdate;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, NestedField, PrimitiveType, StructType, Type,
};
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY};

use super::history::Updates;
use super::*;
use crate::commit::{Change, NewSnapshot, Proposal};
use crate::shape::Layout;

fn long(id: i32, name: &str) -> NestedField {
    NestedField::optional(id, name, Type::Primitive(PrimitiveType::Long))
}

fn evolve<const N: usize>(world: &World, fields: [NestedField; N]) {
    let schema =
        iceberg::spec::Schema::builder().with_fields(fields.map(Arc::new)).build().unwrap();
    let updates =
        vec![TableUpdate::AddSchema { schema }, TableUpdate::SetCurrentSchema { schema_id: -1 }];
    world.wait(world.lake().commit(&name(), &Updates(updates))).unwrap();
}

#[test]
fn columns_are_followed_by_id_through_renames_and_drops() {
    let world = World::new();
    let rows = batch([("a", ids([1]).column(0).clone()), ("b", ids([2]).column(0).clone())]);
    world.append(&*world.sink(&rows, &[], json!({})), "p", rows);
    evolve(&world, [long(2, "a"), long(1, "b")]);
    assert_eq!(world.ids(), [2]);
    let table = world.wait(world.lake().table(&name())).unwrap().unwrap();
    let filter = iceberg::expr::Reference::new("a").equal_to(iceberg::spec::Datum::long(2));
    assert_eq!(world.wait(table.scan(&[0], filter)).unwrap().indirect.len(), 1);

    evolve(&world, [long(3, "a"), long(2, "b")]);
    assert_eq!(world.column(&name(), 0).unwrap()[0].null_count(), 1);
}

#[test]
fn a_change_inside_a_column_is_refused_by_name() {
    let world = World::new();
    let rows = batch([("pair", Arc::new(StructArray::from(ids([1]))))]);
    world.append(&*world.sink(&rows, &[], json!({})), "p", rows);
    let readded = Type::Struct(StructType::new(vec![long(3, "id").into()]));
    evolve(&world, [NestedField::optional(1, "pair", readded)]);
    let refusal = world.column(&name(), 0).unwrap_err().to_string();
    assert!(refusal.contains("the fields in `pair` changed"), "{refusal}");
}

struct AddDeletes(DataFile);

#[async_trait]
impl Change for AddDeletes {
    async fn propose(&self, table: &Version, drafts: &mut Vec<String>) -> Result<Option<Proposal>> {
        let mut snapshot = NewSnapshot::begin(table, &table.metadata, drafts).await?;
        snapshot.add(&Layout::of(&table.metadata), vec![self.0.clone()]).await?;
        snapshot.finish(HashMap::new(), 0).await.map(Some)
    }
}

#[test]
fn position_deletes_are_applied_and_equality_deletes_refused() {
    let world = World::new();
    world.append(&*world.plain_sink(), "p", ids(10..14));
    let field = |name, data_type, id: i32| {
        let id = HashMap::from([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())]);
        Field::new(name, data_type, false).with_metadata(id)
    };
    let fields = vec![
        field("file_path", DataType::Utf8, 2147483546),
        field("pos", DataType::Int64, 2147483545),
    ];
    let paths = Arc::new(StringArray::from(vec![world.data_files()[0].file_path(); 2]));
    let rows = RecordBatch::try_new(
        Schema::new(fields).into(),
        vec![paths, ids([0, 2]).column(0).clone()],
    )
    .unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(&rows).unwrap();
    let (path, bytes) = (world.folder.path().join("deletes.parquet"), writer.into_inner().unwrap());
    std::fs::write(&path, &bytes).unwrap();
    let mut file = DataFileBuilder::default();
    file.file_path(path.to_str().unwrap().into()).file_format(DataFileFormat::Parquet);
    file.record_count(2).file_size_in_bytes(bytes.len() as u64);
    let add = |file: &mut DataFileBuilder| {
        world.wait(world.lake().commit(&name(), &AddDeletes(file.build().unwrap()))).unwrap();
    };

    add(file.content(DataContentType::PositionDeletes));
    (14..26).for_each(|id| world.append(&*world.plain_sink(), "p", ids([id])));
    assert_eq!(world.ids()[..3], [11, 13, 14], "also after the manifests were merged");

    add(file.content(DataContentType::EqualityDeletes).equality_ids(Some(vec![1])));
    assert!(world.column(&name(), 0).unwrap_err().to_string().contains("equality deletes"));

    let replace = world.prepare(&*world.plain_sink(), "p", true, &[ids([1])]).unwrap();
    world.wait(world.plain_sink().commit(&replace)).unwrap();
    assert_eq!((world.ids(), world.summary("total-delete-files")), (vec![1], "0".into()));
}
