//! Secrets are written as `${NAME}`, stay that way wherever they are stored or shown, and are
//! resolved only at the moment of use.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Error, Result};

/// A credential as the user wrote it. Printing or serializing it never shows a literal value.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub const HIDDEN: &str = "********";

    pub fn new(template: impl Into<String>) -> Self {
        Self(template.into())
    }

    /// The value itself, to be handed to a client library and to nothing else.
    pub fn reveal(&self, secrets: &Secrets) -> Result<String> {
        secrets.expand(&self.0)
    }

    /// Whether an option of this name holds a credential, for text that no type describes yet.
    pub fn is_named_by(key: &str) -> bool {
        let key = key.to_lowercase();
        ["secret", "password", "token", "key"].iter().any(|word| key.contains(word))
            || key.split(|it: char| !it.is_ascii_alphabetic()).any(|word| word == "url")
    }

    fn shown(&self) -> &str {
        let name = self.0.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
        if name.is_some_and(is_name) { &self.0 } else { Self::HIDDEN }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.shown())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.shown())
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.shown())
    }
}

type Lookup = dyn Fn(&str) -> Option<String> + Send + Sync;

/// Where `${NAME}` is looked up.
#[derive(Clone)]
pub struct Secrets(Arc<Lookup>);

impl Secrets {
    pub fn new(lookup: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(lookup))
    }

    pub fn from_environment() -> Self {
        Self::new(|name| std::env::var(name).ok())
    }

    pub fn get(&self, name: &str) -> Option<String> {
        (self.0)(name)
    }

    /// Replaces each `${NAME}` in `template`. `$${` stands for a literal `${`.
    pub fn expand(&self, template: &str) -> Result<String> {
        let mut text = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once("${") {
            text.push_str(before);
            rest = after;
            if before.ends_with('$') {
                text.push('{');
                continue;
            }
            let (name, after) =
                rest.split_once('}').filter(|(name, _)| is_name(name)).ok_or_else(|| {
                    Error::invalid("`${` must be followed by a name and `}`")
                        .with_help("write `$${` for a literal `${`")
                })?;
            text.push_str(&self.get(name).ok_or_else(|| {
                Error::invalid(format!("the secret ${{{name}}} is not set"))
                    .with_help(format!("set the environment variable {name}"))
            })?);
            rest = after;
        }
        Ok(text + rest)
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secrets")
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets() -> Secrets {
        Secrets::new(|name| (name == "KEY").then(|| "${hunter2}".to_owned()))
    }

    #[test]
    fn references_are_expanded_once() {
        assert_eq!(secrets().expand("a:${KEY}@$${KEY}").unwrap(), "a:${hunter2}@${KEY}");
    }

    #[test]
    fn a_missing_secret_is_named_and_a_malformed_one_is_not_echoed() {
        assert!(secrets().expand("${OTHER}").unwrap_err().to_string().contains("${OTHER}"));
        assert!(!secrets().expand("pa${ss word").unwrap_err().to_string().contains("word"));
    }

    #[test]
    fn only_a_bare_reference_is_shown() {
        assert_eq!(Secret::new("${KEY}").to_string(), "${KEY}");
        assert_eq!(format!("{:?}", Secret::new("hunter2")), Secret::HIDDEN);
        assert_eq!(serde_json::to_value(Secret::new("x${KEY}")).unwrap(), Secret::HIDDEN);
    }
}
