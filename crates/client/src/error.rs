//! What can go wrong.

use std::fmt;

use serde::Deserialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Error {
    /// The HTTP status, if the server answered.
    pub status: Option<u16>,
    /// The place and the cause.
    pub detail: String,
    /// The likely fix.
    pub help: Option<String>,
    #[serde(skip)]
    is_of_the_network: bool,
}

impl Error {
    pub fn new(detail: impl fmt::Display) -> Self {
        Self { status: None, detail: detail.to_string(), help: None, is_of_the_network: false }
    }

    pub(crate) fn of_the_network(detail: impl fmt::Display) -> Self {
        Self { is_of_the_network: true, ..Self::new(detail) }
    }

    /// Whether the same request may succeed later.
    pub fn may_pass(&self) -> bool {
        self.is_of_the_network || matches!(self.status, Some(408 | 429 | 502..=504))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)?;
        self.help.iter().try_for_each(|it| write!(f, "; {it}"))
    }
}

impl std::error::Error for Error {}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let (is_ours, error) = (error.is_builder(), error.without_url());
        let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source())
            .last()
            .unwrap_or(&error);
        if is_ours {
            Self::new(cause)
        } else {
            Self::of_the_network(format!("could not reach the server: {cause}"))
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error)
    }
}
