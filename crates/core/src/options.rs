//! Options are declared once, as a typed struct. Its JSON Schema says which keys exist and what
//! each holds, so `port = '5432'` and `port = 5432` read alike and a mistyped key is refused.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::{Error, Result};

/// The contents of a `WITH (…)` clause, or of one table of settings.
pub type Options = serde_json::Map<String, Value>;

/// The JSON Schema of `T`, with nothing left behind a reference.
pub fn schema_of<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>()
}

/// Reads all of `options` as a `T`, and refuses a key that `T` doesn't have.
pub fn parse<T: DeserializeOwned + JsonSchema>(options: &Options) -> Result<T> {
    check_keys(options, &schema_of::<T>())?;
    part(options)
}

/// Reads those of `options` that `T` has.
pub fn part<T: DeserializeOwned + JsonSchema>(options: &Options) -> Result<T> {
    take(&mut options.clone())
}

/// The schema of options that are read in parts.
pub fn joined(parts: impl IntoIterator<Item = Schema>) -> Schema {
    let (mut properties, mut required) = (Options::new(), Vec::new());
    for part in parts.into_iter().map(Schema::to_value) {
        properties.extend(part["properties"].as_object().cloned().unwrap_or_default());
        required.extend(part["required"].as_array().cloned().unwrap_or_default());
    }
    json_schema!({ "type": "object", "properties": properties, "required": required })
}

/// Refuses a key that `schema` doesn't have.
pub fn check_keys(options: &Options, schema: &Schema) -> Result<()> {
    let known = keys(schema);
    let unknown = options.keys().find(|key| !known.contains(&key.as_str()));
    unknown.map_or(Ok(()), |key| Err(Error::unknown_option(key, known)))
}

/// Removes the keys of `T` from `options`, and reads them as a `T`.
pub fn take<T: DeserializeOwned + JsonSchema>(options: &mut Options) -> Result<T> {
    let schema = schema_of::<T>();
    let own = keys(&schema).into_iter().filter_map(|key| {
        let value = options.shift_remove(key)?;
        Some((key.to_owned(), coerce(value, &schema.as_value()["properties"][key])))
    });
    serde_path_to_error::deserialize(Value::Object(own.collect())).map_err(|error| {
        let message = error.inner().to_string().replace("missing field", "missing option");
        match error.path().iter().next() {
            Some(key) => Error::invalid(format!("option `{key}`: {message}")),
            None => Error::invalid(message),
        }
    })
}

pub fn keys(schema: &Schema) -> Vec<&str> {
    let properties = schema.get("properties").and_then(Value::as_object);
    properties.into_iter().flat_map(|it| it.keys()).map(String::as_str).collect()
}

/// Gives `value` the type that `schema` asks for, where it spells one.
pub fn coerce(value: Value, schema: &Value) -> Value {
    let wants = |name: &str| match &schema["type"] {
        Value::Array(names) => names.iter().any(|it| it == name),
        only => only == name,
    };
    match value {
        Value::String(text) if wants("boolean") || wants("integer") || wants("number") => {
            match serde_json::from_str(&text.to_lowercase()) {
                Ok(value @ (Value::Bool(_) | Value::Number(_))) => value,
                _ => Value::String(text),
            }
        }
        Value::Bool(_) | Value::Number(_) if wants("string") => value.to_string().into(),
        value => value,
    }
}

/// Names or patterns, written as a list or as one text with commas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names(pub Vec<String>);

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match Value::deserialize(deserializer)? {
            Value::String(text) => {
                let names = text.split(',').map(str::trim).filter(|it| !it.is_empty());
                names.map(String::from).collect()
            }
            list => Vec::deserialize(list).map_err(D::Error::custom)?,
        }))
    }
}

impl JsonSchema for Names {
    fn schema_name() -> Cow<'static, str> {
        "Names".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "array"], "items": { "type": "string" } })
    }
}

/// A duration, written like `10s`, `250ms` or `4 seconds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// The length of a stretch of time, whichever way it goes.
    pub const fn micros(micros: crate::time::Micros) -> Self {
        Self(Duration::from_micros(micros.unsigned_abs()))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl std::str::FromStr for Period {
    type Err = humantime::DurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The library has every other unit by its full name.
        let units = [("milliseconds", "ms"), ("millisecond", "ms"), ("microseconds", "us")];
        let text =
            units.iter().fold(text.to_owned(), |text, (long, short)| text.replace(long, short));
        humantime::parse_duration(&text).map(Self)
    }
}

/// A number of bytes, written like `64MiB` or `2GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    pub const fn mib(mib: u64) -> Self {
        Self(mib << 20)
    }

    pub fn bytes(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl fmt::Display for Size {
    /// Exact: in the largest unit that leaves no remainder.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift)
            .unwrap_or((0, "B"));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

impl std::str::FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<bytesize::ByteSize>().map(|size| Self(size.0))
    }
}

macro_rules! written_as_text {
    ($type:ident, $format:literal, $example:literal) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(|_| {
                    D::Error::custom(format!("`{text}` is not a {}, like {}", $format, $example))
                })
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": "string", "x-unit": $format, "examples": [$example] })
            }
        }
    };
}

written_as_text!(Period, "duration", "10s");
written_as_text!(Size, "size", "64MiB");

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    struct Example {
        follow: Option<bool>,
        port: u16,
        wait: Option<Period>,
        limit: Option<Size>,
    }

    fn read(value: Value) -> Result<Example> {
        parse(value.as_object().unwrap())
    }

    #[test]
    fn text_and_typed_values_read_alike() {
        let options = json!({"follow": "TRUE", "port": "80", "wait": "4 seconds", "limit": 1024});
        let expected = Example {
            follow: Some(true),
            port: 80,
            wait: Some(Period::seconds(4)),
            limit: Some(Size(1024)),
        };
        assert_eq!(read(options).unwrap(), expected);
    }

    #[test]
    fn an_unknown_option_may_be_meant_for_another_part() {
        let help = |options| {
            let error = read(options).unwrap_err().context("t").among_options(["follows", "zone"]);
            error.help().map(String::from)
        };
        assert_eq!(help(json!({"zon": 1})).unwrap(), "did you mean `zone`?");
        assert_eq!(help(json!({"folow": 1})).unwrap(), "did you mean `follow`?");
        let all = help(json!({"xyz": 1})).unwrap();
        assert!(all.contains("port") && all.ends_with("follows, zone"), "{all}");
        assert_eq!(help(json!({})), None);
    }

    #[test]
    fn mistakes_name_the_option() {
        assert_eq!(
            read(json!({"folow": true})).unwrap_err().help(),
            Some("did you mean `follow`?")
        );
        assert_eq!(read(json!({})).unwrap_err().to_string(), "missing option `port`");
        assert_eq!(
            read(json!({"port": 1, "wait": 5})).unwrap_err().to_string(),
            "option `wait`: `5` is not a duration, like 10s"
        );
    }
}
