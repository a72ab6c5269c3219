//! A function in Rust is a program: its own lines, and then a `main` that calls it. That is built once, and kept by its content.

mod values;

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use arrow::datatypes::{DataType, TimeUnit};
use freshet_config::{CompilerSettings, Settings};
use freshet_core::{Error, Result, Span};
use freshet_store::{Store, Stores};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::Value;

pub use self::values::{decode, encode};
use crate::process::{Group, isolate};
use crate::{Code, digest};

const HOST: &str = include_str!("../../hosts/host.rs");
/// The beginnings of the names of the variables that Cargo needs too.
const FOR_CARGO: [&str; 7] =
    ["CARGO", "RUSTUP", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "no_proxy"];

pub struct Compiler {
    settings: CompilerSettings,
    folder: PathBuf,
    artifacts: String,
    stores: Stores,
    building: Mutex<()>,
}

impl Compiler {
    pub fn new(settings: &Settings, stores: Stores) -> Self {
        let own = settings.compiler.clone();
        let beside = || format!("{}/.artifacts", settings.checkpoint_url.trim_end_matches('/'));
        Self {
            folder: own.build_dir.clone().unwrap_or_else(|| settings.data_dir.join("build")),
            artifacts: own.artifact_url.clone().unwrap_or_else(beside),
            settings: own,
            stores,
            building: Mutex::default(),
        }
    }

    pub fn artifacts(&self) -> Result<Store> {
        self.stores.open_own(&self.artifacts)
    }

    pub fn command(&self, code: &Code) -> Result<Command> {
        let (main, dependencies) = (program(code)?, code.dependencies.join("\n"));
        let name = format!(
            "f{}",
            digest(&[&main, &dependencies, HOST, std::env::consts::ARCH, std::env::consts::OS])
        );
        let file = self.folder.join("bin").join(&name);
        if !file.exists() {
            self.fetch(code, (&name, &main), &file)?;
        }
        let mut command = Command::new(file);
        isolate(&mut command, &[]);
        Ok(command)
    }

    fn fetch(&self, code: &Code, (name, main): (&str, &str), file: &Path) -> Result<()> {
        let (_alone, store, runtime) =
            (self.building.lock(), self.artifacts()?, self.stores.runtime());
        if file.exists() {
            return Ok(());
        }
        let program = match runtime.block_on(store.get(name))? {
            Some(kept) => kept,
            None => {
                let built = self.build(code, name, main)?;
                runtime.block_on(store.put(name, built.clone().into()))?;
                built.into()
            }
        };
        let folder = self.folder.join("bin");
        std::fs::create_dir_all(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&program)?;
        draft.as_file().set_permissions(PermissionsExt::from_mode(0o700))?;
        draft.as_file().sync_all()?;
        Ok(draft.into_temp_path().persist(file).map_err(|it| it.error)?)
    }

    fn build(&self, code: &Code, name: &str, main: &str) -> Result<Vec<u8>> {
        std::fs::create_dir_all(&self.folder)?;
        let source = tempfile::tempdir_in(&self.folder)?;
        let manifest = format!(
            "[package]\nname = '{name}'\nedition = '2021'\nversion = '0.0.0'\n[[bin]]\nname = '{name}'\npath = 'main.rs'\n[workspace]\n\
             [profile.release]\noverflow-checks = true\nstrip = true\n[dependencies]\n{}\n",
            code.dependencies.join("\n")
        );
        for (file, text) in
            [("Cargo.toml", manifest.as_str()), ("main.rs", main), ("freshet_host.rs", HOST)]
        {
            std::fs::write(source.path().join(file), text)?;
        }
        let (mut output, printed) = std::io::pipe()?;
        let mut cargo = Command::new(&self.settings.cargo_path);
        isolate(&mut cargo, &FOR_CARGO);
        cargo.args([
            "build",
            "--release",
            "--quiet",
            "--color=never",
            "--message-format=json",
            "--target-dir",
        ]);
        cargo.arg(self.folder.join("target")).current_dir(source.path());
        cargo.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(printed);
        tracing::info!(function = code.name, "building");
        let _cargo = Group::spawn(&mut { cargo }).map_err(|error| {
            Error::failed(format!("could not start {}: {error}", self.settings.cargo_path))
                .with_help("a function in Rust is built with Cargo: install it, or set `compiler.cargo-path`")
        })?;
        let (sender, said) = mpsc::channel();
        std::thread::spawn(move || {
            let mut text = String::new();
            _ = sender.send(output.read_to_string(&mut text).map(|_| text));
        });
        let said = said.recv_timeout(self.settings.timeout.0).map_err(|_| {
            Error::failed(format!("its build took more than {}", self.settings.timeout))
                .with_help("raise `compiler.timeout`")
        })??;
        let messages =
            Vec::from_iter(said.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok()));
        let Some(built) = messages.iter().rev().find_map(|it| it["executable"].as_str()) else {
            return Err(failure(code, &messages, &said));
        };
        let program = std::fs::read(built)?;
        _ = std::fs::remove_file(built);
        Ok(program)
    }
}

/// The compiler's first error, at its place in the function's body; or else what Cargo has said.
fn failure(code: &Code, messages: &[Value], said: &str) -> Error {
    let Some(error) = messages.iter().map(|it| &it["message"]).find(|it| it["level"] == "error")
    else {
        let plain = said.lines().filter(|it| !it.starts_with('{')).map(str::trim).join(" ");
        return Error::invalid(format!("Cargo could not build it: {plain:.1000}"));
    };
    let each = |key: &str| error[key].as_array().into_iter().flatten();
    let (text, place) = (
        error["message"].as_str().unwrap_or_default(),
        each("spans").find(|it| it["is_primary"] == true),
    );
    let Some(place) = place.filter(|it| it["file_name"] == "main.rs") else {
        return Error::invalid(format!(
            "it doesn't compile: {:.1000}",
            error["rendered"].as_str().unwrap_or(text)
        ));
    };
    let at = |key: &str| place[key].as_u64().unwrap_or(1);
    if at("line_start") > code.body.lines().count() as u64 {
        let spelled = |it| types(it).map(|it| it.1).unwrap_or_default();
        let parameters = code.parameters.iter().map(|it| format!("_: {}", spelled(it))).join(", ");
        return Error::invalid(format!(
            "the code has no function that fits the declaration: {text}"
        ))
        .with_help(format!(
            "write `fn {}({parameters}) -> {}`",
            code.name,
            spelled(&code.returns).replace("&str", "String").replace("&[u8]", "Vec<u8>")
        ));
    }
    let label = place["label"].as_str().map(|it| format!(": {it}")).unwrap_or_default();
    Error::invalid(format!("{text}{label}"))
        .at(Span {
            start: (at("line_start"), at("column_start")),
            end: (at("line_end"), at("column_end")),
        })
        .or_help(
            each("children")
                .find(|it| it["level"] == "help")
                .and_then(|it| it["message"].as_str())
                .map(String::from),
        )
}

/// What stands for it in the host, and the plainest type that takes it.
fn types(own: &DataType) -> Result<(String, String)> {
    use DataType::*;
    let plain = match own {
        Utf8 => return Ok(("Text".into(), "&str".into())),
        Binary => return Ok(("Bytes".into(), "&[u8]".into())),
        List(item) => {
            return types(item.data_type())
                .map(|it| (format!("List<{}>", it.0), format!("Vec<{}>", it.1)));
        }
        Boolean => "bool".into(),
        Date32 => "i32".into(),
        Timestamp(TimeUnit::Microsecond, _) | Time64(TimeUnit::Microsecond) => "i64".into(),
        Decimal128(..) => "i128".into(),
        it if it.is_integer() || it.is_floating() => {
            let letter = if it.is_floating() {
                'f'
            } else if it.is_signed_integer() {
                'i'
            } else {
                'u'
            };
            format!("{letter}{}", 8 * it.primitive_width().unwrap_or_default())
        }
        _ => {
            return Err(Error::invalid(
                "a function in Rust takes and gives no struct, map or interval",
            )
            .with_help("pass its parts, or write the function in Python"));
        }
    };
    Ok((plain.clone(), plain))
}

fn program(code: &Code) -> Result<String> {
    let Code { name, body, parameters, .. } = code;
    if !name.chars().all(|it| it.is_alphanumeric() || it == '_') {
        return Err(Error::invalid("a function in Rust has a name of letters, digits and `_`"));
    }
    let each =
        |form: &str| (0..parameters.len()).map(|nth| form.replace('N', &nth.to_string())).join("");
    let reads = parameters
        .iter()
        .enumerate()
        .map(|(nth, it)| Ok(format!("Argument::<{}>::read(&mut column{nth}), ", types(it)?.0)));
    Ok(format!(
        "{body}
mod freshet_host;
#[allow(warnings)]
fn main() {{
    use freshet_host::{{Argument, Bytes, List, Returned, Text}};
    freshet_host::serve(|_rows, mut _input, _out| {{
        {columns}
        for _ in 0.._rows {{
            match ({reads}) {{
                ({patterns}) => Returned::<{returns}>::write(crate::r#{name}({values}), _out)?,
                _ => _out.push(0),
            }}
        }}
        Ok(())
    }})
}}
",
        columns = each("let mut columnN = _input.column(); "),
        reads = reads.collect::<Result<String>>()?,
        patterns = each("Some(valueN), "),
        returns = types(&code.returns)?.0,
        values = each("valueN, "),
    ))
}
