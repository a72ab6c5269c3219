//! Tables that another engine has changed.

use arrow::array::StructArray;
use iceberg::TableUpdate;
use iceberg::spec::{NestedField, PrimitiveType, StructType, Type};

use super::history::Updates;
use super::*;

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
fn a_field_that_is_dropped_and_added_again_is_null() {
    let world = World::new();
    let rows = batch([("pair", Arc::new(StructArray::from(ids([1]))))]);
    world.append(&*world.sink(&rows, &[], json!({})), "p", rows);
    let readded = Type::Struct(StructType::new(vec![long(3, "id").into()]));
    evolve(&world, [NestedField::optional(1, "pair", readded)]);
    assert_eq!(world.column(&name(), 0).unwrap()[0].as_struct().column(0).null_count(), 1);
}
