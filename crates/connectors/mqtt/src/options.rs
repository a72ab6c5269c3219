//! What a connection and a table say.

use freshet_core::options::{Names, Period};
use freshet_core::{Result, Secret};
use freshet_messages::refuse;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct ConnectionOptions {
    /// The broker's name or address.
    pub host: String,
    /// By default 1883, or 8883 with TLS.
    pub port: Option<u16>,
    /// Of the protocol. By default, `5`.
    pub version: Option<Version>,
    /// Connect with TLS. It is the default if a certificate is given.
    pub tls: Option<bool>,
    /// To sign in.
    pub username: Option<String>,
    /// That user's.
    pub password: Option<Secret>,
    /// Send the password without TLS, to a broker on another machine.
    #[serde(default)]
    pub allow_plaintext: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Version {
    #[serde(rename = "3.1.1")]
    Three,
    #[default]
    #[serde(rename = "5", alias = "5.0")]
    Five,
}

#[derive(Deserialize, JsonSchema)]
pub struct TableOptions {
    /// To read: one or more filters, with `+` and `#`. To write: a topic.
    pub topic: Option<Names>,
    /// Or else, to write: the column that has each row's topic.
    pub topic_column: Option<String>,
    /// 0, 1 or 2. By default, 1.
    pub qos: Option<u8>,
    /// To write: have the broker keep each topic's last message.
    #[serde(default)]
    pub retain: bool,
    /// By default one that is made up, and that a pipeline keeps for as long as it exists. A sink adds `-out`, and a query never uses it.
    pub client_id: Option<String>,
    /// In version 5: how long the broker keeps a pipeline's session while that is away. By default, `7d`.
    pub session_expiry: Option<Period>,
}

impl TableOptions {
    pub fn checked(self) -> Result<Self> {
        refuse([
            (
                self.topics().is_empty() == self.topic_column.is_none(),
                "give either the option `topic` or `topic_column`",
            ),
            (self.qos() > 2, "option `qos`: it must be 0, 1 or 2"),
            (
                self.client_id.as_deref().is_some_and(|it| !is_text(it)),
                "option `client_id`: it must be a line of text",
            ),
        ])
        .map(|()| self)
    }

    pub fn topics(&self) -> &[String] {
        self.topic.as_ref().map_or(&[], |it| &it.0)
    }

    pub fn qos(&self) -> u8 {
        self.qos.unwrap_or(1)
    }
}

/// A broker may cut the connection at any other string.
pub fn is_text(text: &str) -> bool {
    let is_noncharacter =
        |it: char| ('\u{fdd0}'..='\u{fdef}').contains(&it) || u32::from(it) & 0xfffe == 0xfffe;
    (1..=usize::from(u16::MAX)).contains(&text.len())
        && !text.chars().any(|it| it.is_control() || is_noncharacter(it))
}
