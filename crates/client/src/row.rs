//! A row as the server has sent it.

use std::borrow::Cow;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::{Error, Result};

const OP: &str = "_op";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Column {
    pub name: String,
    /// As SQL writes it.
    pub r#type: String,
}

/// Each value is its JSON text, so no number has lost a digit.
pub struct Row<'a> {
    values: IndexMap<Cow<'a, str>, &'a RawValue>,
    pub(crate) comes: bool,
}

impl<'a> Row<'a> {
    pub(crate) fn new(json: &'a str) -> Result<Self> {
        let mut values: IndexMap<Cow<str>, &RawValue> = serde_json::from_str(json)?;
        let comes = values.shift_remove(OP).is_none_or(|it| it.get() != "\"delete\"");
        Ok(Self { values, comes })
    }

    /// Each column's name and JSON text, in order.
    pub fn values(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.values.iter().map(|(name, value)| (&**name, value.get()))
    }

    /// One column's JSON text.
    pub fn text(&self, column: &str) -> Result<&'a str> {
        self.values
            .get(column)
            .map(|it| it.get())
            .ok_or_else(|| Error::new(format!("the view has no column `{column}`")))
    }

    pub fn get<V: DeserializeOwned>(&self, column: &str) -> Result<V> {
        serde_json::from_str(self.text(column)?)
            .map_err(|it| Error::new(format!("column `{column}`: {it}")))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let json = serde_json::to_string(&self.values)?;
        serde_json::from_str(&json)
            .map_err(|it| Error::new(format!("the row {json:.300} doesn't fit its type: {it}")))
    }

    /// What tells it from the view's other rows.
    pub(crate) fn identity(&self, key: Option<&[String]>) -> Result<Box<str>> {
        let parts = key.map_or_else(
            || Ok(self.values().map(|it| it.1).collect()),
            |key| key.iter().map(|it| self.text(it)).collect::<Result<Vec<_>>>(),
        );
        Ok(parts?.join(",").into())
    }
}
