//! One error type, classified by what the caller should do next.

use std::fmt;

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use crate::secret::scrub;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorKind {
    /// The call, the settings or the SQL are wrong.
    Invalid,
    /// A record or a file is bad.
    Data,
    /// The work can't go on until someone acts: a denial, a full disk, a fence, a limit.
    Failed,
    /// The same call may succeed later. It may also have succeeded already.
    Unavailable,
    /// Whoever read the output has stopped reading.
    Closed,
    /// A bug in Freshet.
    Internal,
}

/// Why a request was not met, where a protocol has a word for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The text is no statement.
    Syntax,
    /// Nothing has the name.
    Missing,
    /// The name is taken, or the object is in use or in another state.
    Conflict,
    /// Whoever asks has not proved who they are.
    Unknown,
    Denied,
    TooLarge,
    /// Too many are asking.
    Overloaded,
    /// The server takes no such request for now.
    Paused,
    Cancelled,
    TimedOut,
    /// Another run has the pipeline.
    Fenced,
    /// A user's function can't run, whatever it is given.
    Broken,
}

/// A stretch of a script, in lines and characters counted from 1. The end is exclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    pub start: (u64, u64),
    pub end: (u64, u64),
}

impl Span {
    /// The same stretch, if its text begins at `origin` of a larger one.
    pub fn from(self, origin: (u64, u64)) -> Self {
        let moved = |(line, column): (u64, u64)| {
            (origin.0 + line - 1, if line == 1 { origin.1 + column - 1 } else { column })
        };
        Self { start: moved(self.start), end: moved(self.end) }
    }
}

/// A message that names the place and the cause, and optionally the likely fix.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    cause: Option<Cause>,
    message: String,
    help: Option<String>,
    #[serde(skip)]
    span: Option<Span>,
    /// An option that isn't known, and those that are.
    #[serde(skip)]
    unknown: Option<(String, Vec<String>)>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = scrub(message.to_string());
        Self(Box::new(Details {
            kind,
            cause: None,
            message,
            help: None,
            span: None,
            unknown: None,
        }))
    }

    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn data(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub(crate) fn unknown_option<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let mut error = Self::invalid(format!("unknown option `{key}`"));
        error.0.unknown = Some((key.into(), Vec::new()));
        error.among_options(known)
    }

    /// Adds `others` to what an unknown option may be meant for. Whoever refused it knew only their own.
    #[must_use]
    pub fn among_options<'a>(mut self, others: impl IntoIterator<Item = &'a str>) -> Self {
        let Some((key, known)) = &mut self.0.unknown else { return self };
        known.extend(others.into_iter().map(String::from));
        let help = did_you_mean(key, &*known).unwrap_or_else(|| match known.as_slice() {
            [] => "no options apply here".into(),
            known => format!("the options are {}", known.join(", ")),
        });
        self.with_help(help)
    }

    /// What a caught panic said.
    pub fn panicked(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        Self::internal(text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic"))
    }

    /// Puts the place (a file, a table, a step) in front of the message.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", scrub(place.to_string()), self.0.message);
        self
    }

    /// Says what to do about it.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(scrub(help.into()));
        self
    }

    /// Like [`Self::with_help`], for a suggestion that may not exist.
    #[must_use]
    pub fn or_help(mut self, help: Option<String>) -> Self {
        self.0.help = self.0.help.or(help.map(scrub));
        self
    }

    /// Points at the script, unless the error already points somewhere more exact.
    #[must_use]
    pub fn at(mut self, span: impl Into<Option<Span>>) -> Self {
        self.0.span = self.0.span.or(span.into());
        self
    }

    /// For an error in a text other than the script at hand.
    #[must_use]
    pub fn without_span(mut self) -> Self {
        self.0.span = None;
        self
    }

    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    #[must_use]
    pub fn because(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }

    pub fn cause(&self) -> Option<Cause> {
        self.0.cause
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    pub fn span(&self) -> Option<Span> {
        self.0.span
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] that travelled through `Read` or `Write` comes back as it was.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{BrokenPipe, FileTooLarge, QuotaExceeded, StorageFull};
        error.downcast::<Error>().unwrap_or_else(|error| match error.kind() {
            BrokenPipe => Self::new(ErrorKind::Closed, error),
            // Someone will make room.
            StorageFull | QuotaExceeded | FileTooLarge => Self::unavailable(error),
            _ => Self::failed(error),
        })
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::IoError(_, error) => error.into(),
            ArrowError::ExternalError(error) => {
                error.downcast::<Error>().map_or_else(Self::failed, |error| *error)
            }
            error => Self::failed(error),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

/// Suggests the known name nearest to a mistyped one, if any is near.
pub fn did_you_mean<S: AsRef<str>>(
    typed: &str,
    known: impl IntoIterator<Item = S>,
) -> Option<String> {
    let typed = typed.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typed, &name.as_ref().to_lowercase()), name))
        .filter(|(likeness, _)| *likeness >= 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| format!("did you mean `{}`?", name.as_ref()))
}
