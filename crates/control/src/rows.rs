//! Structs as rows. One declaration gives a `system` table, a statement's answer, and a route's schema.

use arrow::array::{RecordBatch, new_empty_array};
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use freshet_core::Result;
use freshet_core::time::{Micros, UTC};
use freshet_sql::error::running;

use crate::Reply;

/// The key, in a column's metadata, of what the column means.
pub const DESCRIPTION: &str = "description";

pub trait Row: Sized {
    fn schema() -> SchemaRef;

    fn cells(self) -> Vec<ScalarValue>;

    fn batch(rows: impl IntoIterator<Item = Self>) -> Result<RecordBatch> {
        let schema = Self::schema();
        let mut columns = vec![Vec::new(); schema.fields().len()];
        for row in rows {
            columns.iter_mut().zip(row.cells()).for_each(|(column, cell)| column.push(cell));
        }
        let arrays =
            columns.into_iter().zip(schema.fields()).map(|(cells, field)| match cells.is_empty() {
                true => Ok(new_empty_array(field.data_type())),
                false => ScalarValue::iter_to_array(cells).map_err(running),
            });
        Ok(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)
    }
}

pub(crate) fn send<T: Row>(rows: impl IntoIterator<Item = T>, reply: &mut dyn Reply) -> Result<()> {
    crate::inspect::send(T::batch(rows)?, reply)
}

/// A point in time.
#[derive(Clone, Copy, Debug, Default)]
pub struct At(pub Micros);

pub(crate) trait Cell: Sized {
    const IS_NULLABLE: bool = false;

    fn scalar(value: Option<Self>) -> ScalarValue;
}

macro_rules! cells {
    ($($type:ty => $scalar:expr,)*) => {$(
        impl Cell for $type {
            fn scalar(value: Option<Self>) -> ScalarValue {
                $scalar(value)
            }
        }
    )*};
}

cells! {
    String => ScalarValue::Utf8,
    &'static str => |it: Option<&str>| ScalarValue::Utf8(it.map(String::from)),
    bool => ScalarValue::Boolean,
    f64 => ScalarValue::Float64,
    i32 => ScalarValue::Int32,
    i64 => ScalarValue::Int64,
    u64 => |it: Option<u64>| ScalarValue::Int64(it.map(|it| it as i64)),
    At => |it: Option<At>| ScalarValue::TimestampMicrosecond(it.map(|it| it.0), Some(UTC.into())),
}

impl<T: Cell> Cell for Option<T> {
    const IS_NULLABLE: bool = true;

    fn scalar(value: Option<Self>) -> ScalarValue {
        T::scalar(value.flatten())
    }
}

/// Declares structs that are [`Row`]s. A field's doc comment describes its column.
macro_rules! rows {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[doc = $doc:literal])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default)]
        $vis struct $name {
            $($(#[doc = $doc])* pub $field: $type,)*
        }

        impl $crate::rows::Row for $name {
            fn schema() -> arrow::datatypes::SchemaRef {
                use $crate::rows::{Cell, DESCRIPTION};
                let fields = vec![$(
                    arrow::datatypes::Field::new(
                        stringify!($field).trim_start_matches("r#"),
                        <$type as Cell>::scalar(None).data_type(),
                        <$type as Cell>::IS_NULLABLE,
                    )
                    .with_metadata([(DESCRIPTION.into(), concat!("" $(, $doc)*).trim().into())].into()),
                )*];
                arrow::datatypes::Schema::new(fields).into()
            }

            fn cells(self) -> Vec<datafusion::common::ScalarValue> {
                vec![$($crate::rows::Cell::scalar(Some(self.$field)),)*]
            }
        }
    )*};
}
pub(crate) use rows;

rows! {
    /// The answer to `SHOW CREATE`.
    pub struct Declaration {
        name: String,
        /// With literal credentials hidden.
        sql: String,
    }
}
