//! Secrets are written as `${NAME}`, stay that way wherever they are stored or shown, and are
//! resolved only at the moment of use.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Error, Result};

/// A credential as the user wrote it. Printing or serializing it never shows a literal value.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(extend("writeOnly" = true))]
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

    /// With nothing resolved, to be encrypted.
    pub fn as_written(&self) -> &str {
        &self.0
    }

    /// Whether an option of this name holds a credential, for text that no type describes yet.
    pub fn is_named_by(key: &str) -> bool {
        let key = key.to_lowercase();
        ["secret", "password", "token", "key", "headers"].iter().any(|word| key.contains(word))
            || key
                .split(|it: char| !it.is_ascii_alphabetic())
                .any(|word| word == "url" || word == "urls")
    }

    /// Whether `${text}` would be a reference.
    pub fn is_name(text: &str) -> bool {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    }

    fn shown(&self) -> &str {
        let name = self.0.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
        if name.is_some_and(Self::is_name) { &self.0 } else { Self::HIDDEN }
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

/// A shorter value would be found within common words.
const MIN_SCRUBBED_BYTES: usize = 6;

/// The values that a vault has given out, each with its name.
static GIVEN_OUT: RwLock<BTreeMap<String, String>> = RwLock::new(BTreeMap::new());

/// Puts `${NAME}` back where a value has reached a message: a secret may stand for a host or a
/// folder, and other systems quote what they are sent.
pub(crate) fn scrub(text: String) -> String {
    let given_out = GIVEN_OUT.read().unwrap_or_else(PoisonError::into_inner);
    // Backwards, so that a value comes before any that it begins with.
    given_out.iter().rev().fold(text, |text, (value, name)| match text.contains(value) {
        true => text.replace(value, &format!("${{{name}}}")),
        false => text,
    })
}

type Vault = dyn Fn(&str) -> Result<String> + Send + Sync;

/// The process's environment, and where `${NAME}` is looked up: by default there too.
#[derive(Clone)]
pub struct Secrets {
    environment: Arc<Lookup>,
    vault: Option<Arc<Vault>>,
}

impl Secrets {
    pub fn new(environment: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { environment: Arc::new(environment), vault: None }
    }

    /// Looks `${NAME}` up in `vault` alone.
    #[must_use]
    pub fn with_vault(
        self,
        vault: impl Fn(&str) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        Self { vault: Some(Arc::new(vault)), ..self }
    }

    pub fn from_environment() -> Self {
        Self::new(|name| std::env::var(name).ok())
    }

    /// An environment variable.
    pub fn get(&self, name: &str) -> Option<String> {
        (self.environment)(name)
    }

    /// The value of `${NAME}`.
    pub fn value(&self, name: &str) -> Result<String> {
        let Some(vault) = &self.vault else {
            return self.get(name).ok_or_else(|| {
                Error::invalid(format!("the secret ${{{name}}} is not set"))
                    .with_help(format!("set the environment variable {name}"))
            });
        };
        vault(name)
    }

    /// Keeps `value` out of all later errors.
    pub fn guard(name: &str, value: &str) {
        if value.len() >= MIN_SCRUBBED_BYTES {
            let mut given_out = GIVEN_OUT.write().unwrap_or_else(PoisonError::into_inner);
            given_out.insert(value.into(), name.into());
        }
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
            let (name, after) = rest
                .split_once('}')
                .filter(|(name, _)| Secret::is_name(name))
                .ok_or_else(|| {
                    Error::invalid("`${` must be followed by a name and `}`")
                        .with_help("write `$${` for a literal `${`")
                })?;
            text.push_str(&self.value(name)?);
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
