//! What a column's values become.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use freshet_core::time::{TIMESTAMP, timestamptz};
use serde::{Deserialize, Serialize};

use crate::sql::identifier;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Boolean,
    Int,
    Bigint,
    Real,
    Double,
    Decimal(u8, u8),
    /// A `numeric` that may have more digits than any decimal. It is [`Self::bounded`] before use.
    Unbounded,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Bytes,
    /// A type whose binary form is its text.
    Text,
    Uuid,
    Jsonb,
    /// Any other type, as Postgres prints it.
    Printed,
    /// With the delimiter between its elements.
    List(Box<Kind>, char),
}

impl Kind {
    /// Of a type that is no array and no domain.
    pub fn of(oid: u32, modifier: i32) -> Self {
        match oid {
            16 => Self::Boolean,
            17 => Self::Bytes,
            21 | 23 => Self::Int,
            20 | 26 => Self::Bigint,
            700 => Self::Real,
            701 => Self::Double,
            // name, text, json, char(n), varchar
            19 | 25 | 114 | 1042 | 1043 => Self::Text,
            1082 => Self::Date,
            1083 => Self::Time,
            1114 => Self::Timestamp,
            1184 => Self::Timestamptz,
            1700 if modifier >= 4 => Self::decimal(modifier - 4),
            1700 => Self::Unbounded,
            2950 => Self::Uuid,
            3802 => Self::Jsonb,
            _ => Self::Printed,
        }
    }

    /// The scale has 11 bits and a sign, and may be negative or above the precision.
    fn decimal(modifier: i32) -> Self {
        let (precision, scale) = (modifier >> 16, ((modifier & 0x7ff) ^ 1024) - 1024);
        match (precision - scale.min(0)).max(scale) {
            digits @ 1..=38 => Self::Decimal(digits as u8, scale.max(0) as u8),
            _ => Self::Unbounded,
        }
    }

    /// A mirror must keep every value. A query `computes`, and text would compare and sort wrongly.
    pub fn bounded(&self, computes: bool) -> Self {
        match self {
            Self::Unbounded if computes => Self::Decimal(38, 12),
            Self::Unbounded => Self::Printed,
            Self::List(item, delimiter) => Self::List(item.bounded(computes).into(), *delimiter),
            other => other.clone(),
        }
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Bigint => DataType::Int64,
            Self::Real => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale as i8),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => TIMESTAMP,
            Self::Timestamptz => timestamptz(),
            Self::Bytes => DataType::Binary,
            Self::Text | Self::Uuid | Self::Jsonb | Self::Printed | Self::Unbounded => {
                DataType::Utf8
            }
            Self::List(item, _) => {
                DataType::List(Arc::new(Field::new_list_field(item.data_type(), true)))
            }
        }
    }

    /// What a copy selects for such a column.
    pub fn selected(&self, column: &str) -> String {
        let column = identifier(column);
        match self {
            // A cast to text would differ from the stream for some types, and `IS NULL` holds for
            // a composite of NULLs.
            Self::Printed | Self::List(..) => format!(
                "CASE WHEN pg_catalog.num_nulls({column}) = 0 THEN pg_catalog.format('%s', {column}) END"
            ),
            _ => column,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_numeric_has_room_for_all_its_values() {
        let numeric =
            |precision: i32, scale: i32| Kind::of(1700, (precision << 16 | scale & 0x7ff) + 4);
        assert_eq!(numeric(12, 2), Kind::Decimal(12, 2));
        assert_eq!(numeric(3, -2), Kind::Decimal(5, 0));
        assert_eq!(numeric(2, 5), Kind::Decimal(5, 5));
        assert_eq!([numeric(39, 0), Kind::of(1700, -1)], [Kind::Unbounded, Kind::Unbounded]);
    }
}
