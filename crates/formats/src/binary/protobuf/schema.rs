//! Finds a type of message in `.proto` text or in descriptors.

use std::collections::HashMap;
use std::path::Path;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result, did_you_mean};
use prost_reflect::{DescriptorPool, FileDescriptor, MessageDescriptor};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::Message;

/// A `.proto` file, with all that it imports.
pub struct Proto {
    file: FileDescriptor,
    /// Its text spells out the messages that maps are made of.
    spells_maps: bool,
}

/// What a registry's schemas import without a reference to it: a file, its package, and what it declares.
const KNOWN: [(&str, &str, &str); 8] = [
    (
        "confluent/meta",
        "confluent",
        r#"import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal",
        "confluent.type",
        "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date",
        "google.type",
        "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    (
        "google/type/timeofday",
        "google.type",
        "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
    (
        "google/type/money",
        "google.type",
        "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/latlng",
        "google.type",
        "message LatLng { double latitude = 1; double longitude = 2; }",
    ),
    ("google/type/decimal", "google.type", "message Decimal { string value = 1; }"),
    (
        "google/type/fraction",
        "google.type",
        "message Fraction { int64 numerator = 1; int64 denominator = 2; }",
    ),
];

fn known(name: &str) -> Option<String> {
    let (_, package, rest) = KNOWN.iter().find(|it| name.strip_suffix(".proto") == Some(it.0))?;
    Some(format!("syntax = \"proto3\"; package {package}; {rest}"))
}

struct Texts<F>(F);

impl<F: Fn(&str) -> Option<String>> FileResolver for Texts<F> {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        (self.0)(name).or_else(|| known(name)).map_or_else(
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
        let (mut files, spells_maps) =
            (ChainFileResolver::new(), find(name).is_some_and(|it| it.contains("map_entry")));
        files.add(GoogleFileResolver::new());
        files.add(Texts(find));
        let mut compiler = protox::Compiler::with_file_resolver(files);
        let pool = compiler
            .include_imports(true)
            .open_file(Path::new(name))
            .map_err(wrong)?
            .descriptor_pool();
        pool.get_file_by_name(name)
            .map(|file| Self { file, spells_maps })
            .ok_or_else(|| wrong(name))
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
            .map(|file| Self { file, spells_maps: true })
            .ok_or_else(|| wrong("it is empty"))
    }

    /// By its full or its own name. Without one, the file's only message.
    fn named(&self, name: Option<&str>) -> Result<Message> {
        let (pool, own) = (self.file.parent_pool(), Vec::from_iter(self.file.messages()));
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
            .try_fold(self.file.messages().nth(*first)?, |it, nth| {
                it.child_messages().filter(|it| self.spells_maps || !it.is_map_entry()).nth(*nth)
            })
            .map(Message)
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
