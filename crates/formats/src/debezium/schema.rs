//! Kafka Connect's description of an event, which says what its numbers and strings stand for.

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use freshet_core::time::{TIMESTAMP, timestamptz};
use serde::Deserialize;

use super::Coding;
use crate::column::{Column, Kind};
use crate::names::locate;
use crate::options::Settings;

/// One value's schema.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Description {
    #[serde(rename = "type")]
    literal: String,
    /// What it means, like `io.debezium.time.MicroTimestamp`.
    name: Option<String>,
    /// Its name in the struct that holds it.
    field: String,
    parameters: serde_json::Value,
    fields: Vec<Description>,
    items: Option<Box<Description>>,
    values: Option<Box<Description>>,
}

#[derive(Clone, Copy)]
enum Meaning {
    Date,
    /// With the power of ten that makes microseconds of it.
    Time(i8),
    Timestamp(i8),
    ZonedTimestamp,
    Decimal(i8),
    VariableDecimal,
}

impl Description {
    /// That of a row, from the schema of its event.
    pub fn of_row(schema: &[u8]) -> Result<Self, String> {
        let event: Self = serde_json::from_slice(schema)
            .map_err(|error| format!("`schema` is not a Kafka Connect schema: {error}"))?;
        let image = event.fields.into_iter().rfind(|it| matches!(&*it.field, "before" | "after"));
        Ok(image.unwrap_or_default())
    }

    fn meaning(&self) -> Option<Meaning> {
        let name = self.name.as_deref()?;
        let own = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        Some(match own.iter().find_map(|it| name.strip_prefix(it))? {
            "Date" => Meaning::Date,
            "Time" => Meaning::Time(3),
            "MicroTime" => Meaning::Time(0),
            "NanoTime" => Meaning::Time(-3),
            "Timestamp" => Meaning::Timestamp(3),
            "MicroTimestamp" => Meaning::Timestamp(0),
            "NanoTimestamp" => Meaning::Timestamp(-3),
            "ZonedTimestamp" => Meaning::ZonedTimestamp,
            "Decimal" => Meaning::Decimal(self.parameter("scale")?),
            "VariableScaleDecimal" => Meaning::VariableDecimal,
            _ => return None,
        })
    }

    fn parameter(&self, name: &str) -> Option<i8> {
        match self.parameters.get(name)? {
            serde_json::Value::String(text) => text.parse().ok(),
            number => number.as_i64()?.try_into().ok(),
        }
    }

    /// Tells the `columns` of a row or a struct how their values are spelled.
    pub fn apply_to_fields(&self, columns: &mut [Column], settings: &Settings) {
        let described: Vec<_> = self.fields.iter().map(|it| &it.field).collect();
        let places = locate(columns.iter().map(|it| it.plan.field.name().as_str()), &described);
        let unknown = Self::default();
        for (column, place) in columns.iter_mut().zip(places) {
            place.map_or(&unknown, |it| &self.fields[it]).apply(column, settings);
        }
    }

    fn apply(&self, column: &mut Column, settings: &Settings) {
        column.coding = match (self.meaning(), column.kind) {
            (Some(Meaning::Date), Kind::Date) => Coding::Days,
            (Some(Meaning::Time(scale)), Kind::Time)
            | (Some(Meaning::Timestamp(scale)), Kind::Timestamp) => Coding::Ticks { scale },
            // Its numbers would be taken for days.
            (Some(Meaning::Time(_) | Meaning::Timestamp(_)), Kind::Date) => Coding::Plain,
            (Some(Meaning::Decimal(scale)), kind) if kind.is_numeric() => {
                Coding::Unscaled { scale }
            }
            (_, kind) if kind.is_numeric() && self.literal == "string" => Coding::Number,
            (_, kind) => Coding::assumed(kind, &settings.spelling, settings.decimal_format),
        };
        if column.kind == Kind::Struct {
            return self.apply_to_fields(&mut column.children, settings);
        }
        // A list's items or a map's values.
        if let Some(inner) = column.children.last_mut() {
            let described = self.items.as_deref().or(self.values.as_deref());
            described.unwrap_or(&Self::default()).apply(inner, settings);
        }
    }

    /// The fields of a row or a struct, as columns that can hold them.
    pub fn columns(&self) -> Fields {
        self.fields.iter().map(|it| Field::new(&it.field, it.data_type(), true)).collect()
    }

    fn data_type(&self) -> DataType {
        match (self.meaning(), self.literal.as_str(), &self.items) {
            (Some(Meaning::Date), ..) => DataType::Date32,
            (Some(Meaning::Time(_)), ..) => DataType::Time64(TimeUnit::Microsecond),
            (Some(Meaning::Timestamp(_)), ..) => TIMESTAMP,
            (Some(Meaning::ZonedTimestamp), ..) => timestamptz(),
            (Some(Meaning::Decimal(scale)), ..) => {
                let scale = scale.clamp(0, 38);
                let precision = self.parameter("connect.decimal.precision");
                let precision = precision.filter(|it| (scale.max(1)..=38).contains(it));
                DataType::Decimal128(precision.unwrap_or(38).cast_unsigned(), scale)
            }
            (Some(Meaning::VariableDecimal), ..) => DataType::Decimal128(38, 10),
            (_, "boolean", _) => DataType::Boolean,
            (_, "int8" | "int16" | "int32", _) => DataType::Int32,
            (_, "int64", _) => DataType::Int64,
            (_, "float" | "float32", _) => DataType::Float32,
            (_, "double" | "float64", _) => DataType::Float64,
            (_, "bytes", _) => DataType::Binary,
            (_, "array", Some(items)) => DataType::new_list(items.data_type(), true),
            (_, "struct", _) if !self.fields.is_empty() => DataType::Struct(self.columns()),
            _ => DataType::Utf8,
        }
    }
}
