//! The settings of users' own functions.

use std::path::PathBuf;

use freshet_core::options::{Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// Functions in Python and Rust.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct FunctionsSettings {
    /// Whether a server or a worker runs them. They can do all that its own user can. Local commands always do.
    pub allow_code: bool,
    /// How long one may take to load, or over one batch of rows, before it is stopped.
    pub timeout: Period,
    /// The memory that one of their processes may take.
    pub max_memory: Size,
    /// How many processes all of them may have together.
    #[schemars(range(min = 1, max = 10_000))]
    pub max_processes: usize,
}

/// Functions in Python.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct PythonSettings {
    /// The interpreter's executable, as a path or a command. It must have PyArrow.
    pub path: String,
}

/// How functions in Rust are built.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct CompilerSettings {
    /// Cargo's executable, as a path or a command.
    pub cargo_path: String,
    /// Where built functions are kept: a folder, or `s3://bucket/prefix`. By default `<checkpoint-url>/.artifacts`.
    pub artifact_url: Option<String>,
    /// The folder that they are built and run in. By default `<data-dir>/build`.
    pub build_dir: Option<PathBuf>,
    /// How long one build may take.
    pub timeout: Period,
}

pub(crate) fn defaults() -> Vec<(&'static str, Value)> {
    vec![
        ("functions.allow-code", json!(false)),
        ("functions.timeout", json!("1m")),
        ("functions.max-memory", json!("4GiB")),
        ("functions.max-processes", json!(64)),
        ("python.path", json!("python3")),
        ("compiler.cargo-path", json!("cargo")),
        ("compiler.timeout", json!("10m")),
    ]
}
