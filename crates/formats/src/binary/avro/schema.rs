//! A schema as a graph of types, and the columns that it stands for.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use freshet_core::time::{TIMESTAMP, timestamptz};
use freshet_core::{Error, Result};
use serde_json::Value;

use crate::binary::columns;

pub struct Schema {
    /// Each names others by their places here.
    pub(super) types: Vec<Type>,
    pub(super) root: usize,
}

pub(super) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// Of a fixed size, or else after their length.
    Bytes(Option<usize>),
    Decimal {
        size: Option<usize>,
        precision: u64,
        scale: i8,
    },
    Date,
    /// In so many ticks a second.
    Time(i64),
    Timestamp {
        ticks: i64,
        is_local: bool,
    },
    Enum(Vec<String>),
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    Record(Vec<(String, usize)>),
}

#[derive(Default)]
struct Parser {
    types: Vec<Type>,
    named: HashMap<String, usize>,
}

fn wrong(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the Avro schema is not valid: {why}"))
}

fn full_name(name: &str, space: &str) -> String {
    if name.contains('.') || space.is_empty() { name.into() } else { format!("{space}.{name}") }
}

impl Parser {
    fn add(&mut self, kind: Type) -> usize {
        self.types.push(kind);
        self.types.len() - 1
    }

    fn parse(&mut self, schema: &Value, space: &str) -> Result<usize> {
        if let Value::Array(branches) = schema {
            let branches =
                branches.iter().map(|it| self.parse(it, space)).collect::<Result<_>>()?;
            return Ok(self.add(Type::Union(branches)));
        }
        let word = match schema.get("type").unwrap_or(schema) {
            Value::String(word) => word.as_str(),
            inner if schema.get("type").is_some() => return self.parse(inner, space),
            _ => return Err(wrong("a type is missing")),
        };
        let list = |key| schema[key].as_array().ok_or_else(|| wrong(format!("`{key}` is missing")));
        let text =
            |it: &Value| it.as_str().map(String::from).ok_or_else(|| wrong("a name is missing"));
        let (id, mut name) = (self.types.len(), String::new());
        if let "record" | "error" | "enum" | "fixed" = word {
            name =
                full_name(&text(&schema["name"])?, schema["namespace"].as_str().unwrap_or(space));
            self.named.insert(name.clone(), id);
        }
        self.add(Type::Null);
        // A logical type that doesn't fit is to be ignored.
        let logical = schema["logicalType"].as_str().unwrap_or_default();
        let bytes = |size| match (
            logical,
            schema["precision"].as_u64(),
            schema["scale"].as_u64().unwrap_or(0),
        ) {
            ("decimal", Some(precision), scale) if scale <= precision && scale < 128 => {
                Type::Decimal { size, precision, scale: scale as i8 }
            }
            _ => Type::Bytes(size),
        };
        let unit = logical.rsplit_once('-').and_then(|(kind, unit)| {
            Some((
                kind,
                1000_i64.pow(
                    1 + ["millis", "micros", "nanos"].iter().position(|it| *it == unit)? as u32,
                ),
            ))
        });
        self.types[id] = match (word, unit) {
            ("null", _) => Type::Null,
            ("boolean", _) => Type::Boolean,
            ("int", _) if logical == "date" => Type::Date,
            ("int", Some(("time", ticks @ 1000))) | ("long", Some(("time", ticks @ 1_000_000))) => {
                Type::Time(ticks)
            }
            ("long", Some((kind @ ("timestamp" | "local-timestamp"), ticks))) => {
                Type::Timestamp { ticks, is_local: kind != "timestamp" }
            }
            ("int", _) => Type::Int,
            ("long", _) => Type::Long,
            ("float", _) => Type::Float,
            ("double", _) => Type::Double,
            ("string", _) => Type::String,
            ("bytes", _) => bytes(None),
            ("fixed", _) => bytes(Some(
                schema["size"].as_u64().ok_or_else(|| wrong("`size` is missing"))? as usize,
            )),
            ("enum", _) => Type::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?),
            ("array", _) => Type::Array(self.parse(&schema["items"], space)?),
            ("map", _) => Type::Map(self.parse(&schema["values"], space)?),
            ("record" | "error", _) => {
                let space = name.rsplit_once('.').map_or("", |it| it.0);
                let field = |it: &Value| Ok((text(&it["name"])?, self.parse(&it["type"], space)?));
                Type::Record(list("fields")?.iter().map(field).collect::<Result<_>>()?)
            }
            _ => {
                let found = self.named.get(&full_name(word, space)).or(self.named.get(word));
                return found.copied().ok_or_else(|| wrong(format!("no type is named `{word}`")));
            }
        };
        Ok(id)
    }
}

impl Schema {
    /// The last of `texts`, which may name the types of those before it.
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let (mut parser, mut root) = (Parser::default(), None);
        for text in texts {
            let text = text.strip_prefix(crate::text::BOM).unwrap_or(text);
            root = Some(parser.parse(&serde_json::from_slice(text).map_err(wrong)?, "")?);
        }
        Ok(Self { root: root.ok_or_else(|| wrong("there is none"))?, types: parser.types })
    }

    /// A record's fields; any other type is the one column `value`.
    pub fn columns(&self) -> Result<Fields> {
        Ok(match self.data_type(self.root, 0, &mut 0)? {
            DataType::Struct(fields) => fields,
            other => vec![Field::new("value", other, true)].into(),
        })
    }

    fn data_type(&self, id: usize, depth: usize, count: &mut usize) -> Result<DataType> {
        columns::count(depth, count)?;
        let mut field = |name: &str, id| {
            Ok::<_, Error>(Field::new(name, self.data_type(id, depth + 1, count)?, true))
        };
        Ok(match &self.types[id] {
            Type::Boolean => DataType::Boolean,
            Type::Int => DataType::Int32,
            Type::Long => DataType::Int64,
            Type::Float => DataType::Float32,
            Type::Double => DataType::Float64,
            Type::Bytes(_) => DataType::Binary,
            Type::Decimal { precision: precision @ 1..=38, scale, .. } => {
                DataType::Decimal128(*precision as u8, *scale)
            }
            Type::Null | Type::String | Type::Enum(_) | Type::Decimal { .. } => DataType::Utf8,
            Type::Date => DataType::Date32,
            Type::Time(_) => DataType::Time64(TimeUnit::Microsecond),
            Type::Timestamp { is_local: true, .. } => TIMESTAMP,
            Type::Timestamp { .. } => timestamptz(),
            Type::Array(item) => DataType::List(field("item", *item)?.into()),
            Type::Map(value) => {
                columns::map_of(DataType::Utf8, field("", *value)?.data_type().clone())
            }
            Type::Record(fields) => {
                DataType::Struct(fields.iter().map(|it| field(&it.0, it.1)).collect::<Result<_>>()?)
            }
            Type::Union(branches) => {
                match Vec::from_iter(
                    branches.iter().filter(|it| !matches!(self.types[**it], Type::Null)),
                )[..]
                {
                    [only] => field("", *only)?.data_type().clone(),
                    _ => DataType::Utf8,
                }
            }
        })
    }
}
