//! Protobuf messages, by their descriptors.

use std::collections::HashMap;
use std::path::Path;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result, did_you_mean};
use prost_reflect::{
    DescriptorPool, DynamicMessage, FileDescriptor, Kind, MapKey, MessageDescriptor,
    ReflectMessage, Value,
};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::{Transcoder, spell};

/// One type of message.
#[derive(Clone, Debug, PartialEq)]
pub struct Message(MessageDescriptor);

/// A `.proto` file, with all that it imports.
pub struct Proto(FileDescriptor);

struct Texts<F>(F);

impl<F: Fn(&str) -> Option<String>> FileResolver for Texts<F> {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        (self.0)(name).map_or_else(
            || Err(protox::Error::file_not_found(name)),
            |it| File::from_source(name, &it),
        )
    }
}

fn wrong(why: impl std::fmt::Debug) -> Error {
    Error::invalid(format!("the Protobuf schema is not valid: {why:?}"))
}

impl Proto {
    /// `find` gives a file's text by its name. Google's well-known types are built in.
    fn compile(name: &str, find: impl Fn(&str) -> Option<String> + 'static) -> Result<Self> {
        let mut files = ChainFileResolver::new();
        files.add(GoogleFileResolver::new());
        files.add(Texts(find));
        let mut compiler = protox::Compiler::with_file_resolver(files);
        let pool = compiler
            .include_imports(true)
            .open_file(Path::new(name))
            .map_err(wrong)?
            .descriptor_pool();
        pool.get_file_by_name(name).map(Self).ok_or_else(|| wrong(name))
    }

    pub fn of_texts(name: &str, texts: HashMap<String, String>) -> Result<Self> {
        Self::compile(name, move |it| texts.get(it).cloned())
    }

    /// The last file of what `protoc --include_imports --descriptor_set_out` writes.
    fn of_descriptors(set: &[u8]) -> Result<Self> {
        DescriptorPool::decode(set)
            .map_err(wrong)?
            .files()
            .last()
            .map(Self)
            .ok_or_else(|| wrong("it is empty"))
    }

    /// By its full or its own name. Without one, the file's only message.
    fn named(&self, name: Option<&str>) -> Result<Message> {
        let (pool, own) = (self.0.parent_pool(), Vec::from_iter(self.0.messages()));
        let names = || own.iter().map(MessageDescriptor::full_name);
        let found = match (name, &own[..]) {
            (None, [only]) => Some(only.clone()),
            (None, _) => None,
            (Some(name), _) => pool
                .get_message_by_name(name)
                .or_else(|| own.iter().find(|it| it.name() == name).cloned()),
        };
        found.map(Message).ok_or_else(|| {
            let all = format!("there are {}", Vec::from_iter(names()).join(", "));
            Error::invalid("option `message` must name a message of the schema")
                .with_help(name.and_then(|it| did_you_mean(it, names())).unwrap_or(all))
        })
    }

    /// By its place among the file's messages, and then among the nested ones.
    pub fn at(&self, path: &[usize]) -> Option<Message> {
        let (first, nested) = path.split_first()?;
        nested
            .iter()
            .try_fold(self.0.messages().nth(*first)?, |it, nth| it.child_messages().nth(*nth))
            .map(Message)
    }
}

impl Transcoder for Message {
    fn json(&self, record: &[u8], out: &mut Vec<u8>) -> Result<()> {
        object(&DynamicMessage::decode(self.0.clone(), record).map_err(Error::data)?, out);
        Ok(())
    }
}

/// A field that can't tell "absent" from its default has the default.
fn object(message: &DynamicMessage, out: &mut Vec<u8>) {
    out.push(b'{');
    for field in
        message.descriptor().fields().filter(|it| !it.supports_presence() || message.has_field(it))
    {
        spell::name(field.name(), out);
        value(&message.get_field(&field), &field.kind(), out);
    }
    out.push(b'}');
}

fn value(own: &Value, kind: &Kind, out: &mut Vec<u8>) {
    match own {
        Value::Bool(it) => spell::plain(it, out),
        Value::I32(it) => spell::plain(it, out),
        Value::I64(it) => spell::plain(it, out),
        Value::U32(it) => spell::plain(it, out),
        Value::U64(it) => spell::plain(it, out),
        Value::F32(it) => spell::float(*it, out),
        Value::F64(it) => spell::float(*it, out),
        Value::String(it) => spell::string(it, out),
        Value::Bytes(it) => spell::bytes(it, out),
        Value::EnumNumber(number) => match kind.as_enum().and_then(|it| it.get_value(*number)) {
            Some(known) => spell::string(known.name(), out),
            None => spell::plain(number, out),
        },
        Value::Message(message) => nested(message, out),
        Value::List(items) => {
            out.push(b'[');
            for item in items {
                spell::next(out);
                value(item, kind, out);
            }
            out.push(b']');
        }
        Value::Map(entries) => {
            let kind =
                kind.as_message().map_or(Kind::Bytes, |it| it.map_entry_value_field().kind());
            let mut entries = Vec::from_iter(entries);
            entries.sort_by_key(|it| it.0);
            out.push(b'{');
            for (key, item) in entries {
                let mut name = Vec::new();
                match key {
                    MapKey::String(text) => name.extend(text.bytes()),
                    other => value(&other.clone().into(), &kind, &mut name),
                }
                spell::name(&String::from_utf8_lossy(&name), out);
                value(item, &kind, out);
            }
            out.push(b'}');
        }
    }
}

/// Of Google's well-known types, a timestamp and a wrapper are single values.
fn nested(message: &DynamicMessage, out: &mut Vec<u8>) {
    let (descriptor, field) = (message.descriptor(), |name| message.get_field_by_name(name));
    match descriptor.full_name().strip_prefix("google.protobuf.") {
        Some("Timestamp") => {
            let seconds = field("seconds").and_then(|it| it.as_i64()).unwrap_or_default();
            let nanos = field("nanos").and_then(|it| it.as_i32()).unwrap_or_default();
            spell::timestamp(
                seconds.saturating_mul(1_000_000).saturating_add((nanos / 1000).into()),
                1_000_000,
                out,
            );
        }
        Some(name)
            if name.ends_with("Value")
                && let Some(inner) = field("value") =>
        {
            value(&inner, &Kind::Bytes, out)
        }
        _ => object(message, out),
    }
}

impl Message {
    /// From the file that a table's `schema_file` names. A `.proto` file's imports start from its folder.
    pub fn of_file(file: &str, name: Option<&str>, around: &Surroundings) -> Result<Self> {
        let (bytes, path) = (around.read("schema_file", file)?, around.path(file)?);
        let Some(own) =
            path.file_name().map(|it| it.to_string_lossy()).filter(|it| it.ends_with(".proto"))
        else {
            return Proto::of_descriptors(&bytes)?.named(name);
        };
        let (folder, confinement) = (path.with_file_name(""), around.confinement.clone());
        let find = move |name: &str| {
            let path = folder.join(name);
            confinement.check(&path).ok().and_then(|()| std::fs::read_to_string(path).ok())
        };
        Proto::compile(&own, find)?.named(name)
    }
}
