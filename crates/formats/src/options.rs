//! What a table may say about its files, and the same once it has been checked.

use std::fmt;

use encoding_rs::Encoding;
use freshet_core::options::Size;
use freshet_core::{Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::binary::protobuf::Message;
use crate::value::{Spelling, TimeFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[serde(alias = "JSON", alias = "jsonl", alias = "ndjson")]
    Json,
    #[serde(alias = "CSV", alias = "tsv")]
    Csv,
    #[serde(alias = "PARQUET")]
    Parquet,
    DebeziumJson,
    Avro,
    Protobuf,
    Raw,
}

impl Format {
    /// The format that a file's extension names, looking past that of a compression.
    pub fn of_path(path: &str) -> Option<Self> {
        let path = path.to_ascii_lowercase();
        let bare = [".gz", ".gzip", ".zst", ".zstd"].iter().find_map(|it| path.strip_suffix(it));
        match bare.unwrap_or(&path).rsplit_once('.')?.1 {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Csv),
            "parquet" | "pq" => Some(Self::Parquet),
            "avro" => Some(Self::Avro),
            _ => None,
        }
    }

    /// The format that the names of its files speak of.
    pub fn carrier(self) -> Self {
        if self == Self::DebeziumJson { Self::Json } else { self }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Json => "json",
            Self::Csv => "csv",
            Self::Parquet => "parquet",
            Self::DebeziumJson => "debezium_json",
            Self::Avro => "avro",
            Self::Protobuf => "protobuf",
            Self::Raw => "raw",
        })
    }
}

/// How to read JSON and CSV.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TextOptions {
    /// CSV: the character between fields; `'\t'` is a tab. By default, whichever of comma,
    /// semicolon, tab and `|` the header fits.
    pub delimiter: Option<String>,
    /// CSV: the character around a field that holds a delimiter or a line break; `''` for none.
    /// By default, `"`.
    pub quote: Option<String>,
    /// CSV: whether a row names the columns, as it does by default. If `false`, fields are taken
    /// in the order of the columns.
    pub header: Option<bool>,
    /// CSV: if `true`, a nullable column that a file's header lacks is NULL. By default it is an
    /// error.
    pub allow_missing_columns: Option<bool>,
    /// CSV: the words that stand for NULL, separated by commas, like `'NA,n/a'`. An empty field
    /// without quotes is always NULL.
    #[schemars(extend("type" = ["string", "array", "null"]))]
    pub null_values: Option<NullValues>,
    /// CSV: `','` for numbers written like `12,5`. By default, `'.'`.
    pub decimal_separator: Option<String>,
    /// CSV: the character between groups of three digits, like `','` for `1,234.5`. By default there
    /// is none.
    pub thousands_separator: Option<String>,
    /// How timestamps are written: a strftime pattern like `'%d/%m/%Y %H:%M'`, or `epoch_seconds`,
    /// `epoch_millis`, `epoch_micros` or `epoch_nanos`. ISO 8601 needs no format.
    pub timestamp_format: Option<String>,
    /// How dates are written: a strftime pattern like `'%d/%m/%Y'`, or one of the `epoch_` units.
    /// ISO 8601 needs no format.
    pub date_format: Option<String>,
    /// Debezium: what a string in a `DECIMAL` column is, in events without a schema. By default
    /// whichever it can be, and a string that could be both is a reject.
    pub decimal_format: Option<DecimalFormat>,
    /// The encoding of files without a byte-order mark, like `'windows-1252'` or `'shift_jis'`.
    /// By default, UTF-8.
    pub encoding: Option<String>,
    /// The size of the longest record, up to `1GiB`; a longer one is an error. By default, `16MiB`.
    pub max_record_size: Option<Size>,
    /// How many times its size a compressed file may expand to, over any long stretch, before it
    /// is refused as a compression bomb. By default, 500.
    pub max_compression_ratio: Option<u32>,
    /// What Protobuf files hold, which whoever can read `schema_file` fills in.
    #[serde(skip)]
    pub message: Option<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DecimalFormat {
    Base64,
    Text,
}

/// Words separated by commas, or a list of words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected words like 'NA,n/a', or a list of strings")]
pub enum NullValues {
    Joined(String),
    List(Vec<String>),
}

impl TextOptions {
    /// Refuses an option that is malformed, or doesn't apply to `format`.
    pub fn check(&self, format: Format) -> Result<()> {
        Settings::new(format, self).map(drop)
    }

    /// Those that also hold for a row of the same table that is written as JSON, in UTF-8.
    pub fn for_json(&self) -> Self {
        let Self { timestamp_format, date_format, max_record_size, .. } = self.clone();
        Self { timestamp_format, date_format, max_record_size, ..Self::default() }
    }

    fn refuse_foreign(&self, format: Format) -> Result<()> {
        let csv = [
            ("delimiter", self.delimiter.is_some()),
            ("quote", self.quote.is_some()),
            ("header", self.header.is_some()),
            ("allow_missing_columns", self.allow_missing_columns.is_some()),
            ("null_values", self.null_values.is_some()),
            ("decimal_separator", self.decimal_separator.is_some()),
            ("thousands_separator", self.thousands_separator.is_some()),
        ];
        let text = [
            ("timestamp_format", self.timestamp_format.is_some()),
            ("date_format", self.date_format.is_some()),
            ("encoding", self.encoding.is_some()),
            ("max_record_size", self.max_record_size.is_some()),
            ("max_compression_ratio", self.max_compression_ratio.is_some()),
        ];
        let csv = csv.iter().filter(|_| format != Format::Csv);
        let is_binary = matches!(format, Format::Avro | Format::Protobuf);
        let text =
            text.iter().filter(|it| format == Format::Parquet || (is_binary && it.0 == "encoding"));
        let debezium = [("decimal_format", self.decimal_format.is_some())];
        let debezium = debezium.iter().filter(|_| format != Format::DebeziumJson);
        match csv.chain(text).chain(debezium).find(|(_, is_set)| *is_set) {
            Some((name, _)) => {
                Err(Error::invalid(format!("option `{name}` doesn't apply to {format} files"))
                    .with_help("remove it, or set `format`"))
            }
            None => Ok(()),
        }
    }
}

/// [`TextOptions`], checked and with the defaults filled in.
#[derive(Debug)]
pub(crate) struct Settings {
    pub format: Format,
    pub delimiter: Option<u8>,
    pub quote: Option<u8>,
    pub header: bool,
    pub allow_missing_columns: bool,
    pub null_values: Vec<String>,
    pub spelling: Spelling,
    pub decimal_format: Option<DecimalFormat>,
    /// `None` is UTF-8.
    pub encoding: Option<&'static Encoding>,
    pub max_record_size: usize,
    pub max_compression_ratio: u32,
    pub message: Option<Message>,
}

impl Settings {
    pub fn new(format: Format, options: &TextOptions) -> Result<Self> {
        options.refuse_foreign(format)?;
        let delimiter = options.delimiter.as_deref().map(|it| mark("delimiter", it)).transpose()?;
        let quote = match options.quote.as_deref() {
            None => Some(b'"'),
            Some("") => None,
            Some(" ") => return Err(wrong("quote", "it can't be a space")),
            Some(quote) => Some(mark("quote", quote)?),
        };
        if delimiter.is_some() && delimiter == quote {
            return Err(wrong("delimiter", "it must differ from the quote"));
        }
        let header = options.header.unwrap_or(true);
        if !header && options.allow_missing_columns.is_some() {
            return Err(wrong("allow_missing_columns", "it doesn't apply without a header"));
        }
        let null_values = match &options.null_values {
            None => Vec::new(),
            Some(NullValues::Joined(all)) => all.split(',').map(|it| it.trim().into()).collect(),
            Some(NullValues::List(words)) => words.iter().map(|it| it.trim().into()).collect(),
        };
        let point = match options.decimal_separator.as_deref() {
            None | Some(".") => b'.',
            Some(",") => b',',
            Some(_) => return Err(wrong("decimal_separator", "it must be '.' or ','")),
        };
        let thousands = match options.thousands_separator.as_deref().map(str::parse::<char>) {
            None => None,
            Some(Ok(mark @ (',' | '.' | ' ' | '\'' | '_'))) if mark != char::from(point) => {
                Some(mark)
            }
            Some(_) => {
                let why = "it must be a comma, point, space, apostrophe or underscore, and differ from `decimal_separator`";
                return Err(wrong("thousands_separator", why));
            }
        };
        let time_format = |name, text: &Option<String>| {
            text.as_deref().map(TimeFormat::new).transpose().map_err(|why| wrong(name, why))
        };
        let spelling = Spelling {
            point,
            thousands,
            timestamps: time_format("timestamp_format", &options.timestamp_format)?,
            dates: time_format("date_format", &options.date_format)?,
        };
        let max_record_size = options.max_record_size.unwrap_or(Size::mib(16));
        if !(Size(1)..=Size::mib(1024)).contains(&max_record_size) {
            return Err(wrong("max_record_size", "it must be between 1B and 1GiB"));
        }
        if options.max_compression_ratio == Some(0) {
            return Err(wrong("max_compression_ratio", "it must be at least 1"));
        }
        let encoding = options.encoding.as_deref().map(encoding).transpose()?;
        Ok(Self {
            format,
            delimiter,
            quote,
            header,
            allow_missing_columns: options.allow_missing_columns.unwrap_or(false),
            null_values,
            spelling,
            decimal_format: options.decimal_format,
            encoding: encoding.filter(|it| *it != encoding_rs::UTF_8),
            max_record_size: max_record_size.bytes(),
            max_compression_ratio: options.max_compression_ratio.unwrap_or(500),
            message: options.message.clone(),
        })
    }

    pub fn is_null_value(&self, text: &[u8]) -> bool {
        self.null_values.iter().any(|word| word.as_bytes() == text.trim_ascii())
    }
}

fn wrong(option: &str, why: impl fmt::Display) -> Error {
    Error::invalid(format!("option `{option}`: {why}"))
}

fn mark(option: &str, text: &str) -> Result<u8> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        [mark] if !matches!(mark, b'\r' | b'\n') => Ok(*mark),
        _ => Err(wrong(option, "it must be one ASCII character, and not a line break")),
    }
}

fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        wrong("encoding", format!("`{label}` is not a known encoding"))
            .with_help("use a name like utf-8, utf-16le, windows-1252, latin1, gbk or shift_jis")
    })
}
