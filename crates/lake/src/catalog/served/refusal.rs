//! Errors, as Iceberg's REST protocol has them.

use freshet_core::{Error, ErrorKind};

use crate::TableName;

/// An HTTP status, the name of Iceberg's exception, and the cause.
pub struct Refusal(pub u16, pub &'static str, pub String);

pub(super) type Result<T> = std::result::Result<T, Refusal>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => bad(error),
            ErrorKind::Unavailable => Self(503, "ServiceUnavailableException", error.to_string()),
            _ => Self(500, "ServiceFailureException", error.to_string()),
        }
    }
}

pub(super) fn bad(why: impl ToString) -> Refusal {
    Refusal(400, "BadRequestException", why.to_string())
}

pub(super) fn taken(name: impl std::fmt::Display) -> Refusal {
    Refusal(409, "AlreadyExistsException", format!("{name} already exists"))
}

pub(super) fn overtaken(why: impl ToString) -> Refusal {
    Refusal(409, "CommitFailedException", why.to_string())
}

pub(super) fn no_table(name: &TableName) -> Refusal {
    Refusal(404, "NoSuchTableException", format!("there is no table {name}"))
}

/// A client that is told so keeps the files that it has written.
pub(super) fn unknown(error: Error) -> Refusal {
    Refusal(500, "CommitStateUnknownException", error.to_string())
}
