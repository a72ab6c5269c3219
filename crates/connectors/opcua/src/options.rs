//! What a connection and a table say.

use freshet_core::options::{Names, Period};
use freshet_core::{Result, Secret};
use freshet_messages::refuse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::nodes;

#[derive(Deserialize, JsonSchema)]
pub struct ConnectionOptions {
    /// Like `opc.tcp://host:4840`. It is dialled as it is written, whatever the server calls itself.
    pub endpoint: String,
    /// To sign in. By default the session is anonymous.
    pub username: Option<String>,
    /// That user's.
    pub password: Option<Secret>,
    /// By default `basic256sha256` if there is a certificate, and else `none`.
    pub security_policy: Option<Policy>,
    /// With a policy: `sign`, or `sign_and_encrypt`, which is the default.
    pub security_mode: Option<Mode>,
    /// This client's certificate, in DER or PEM, with its application URI. The server must trust it.
    pub cert_file: Option<String>,
    /// Its RSA key, in PEM.
    pub key_file: Option<String>,
    /// The trust list: files, or folders of them, with the certificates that the server may have.
    pub trusted_certs: Option<Names>,
    /// Send the password without encryption, to a server on another machine.
    #[serde(default)]
    pub allow_plaintext: bool,
    /// How long the server may be silent before it counts as down: from 1 second to 5 minutes, and by default
    /// 20 seconds.
    pub timeout: Option<Period>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    #[serde(alias = "None")]
    None,
    #[serde(rename = "basic256sha256", alias = "Basic256Sha256")]
    Basic256Sha256,
    #[serde(alias = "Aes128_Sha256_RsaOaep")]
    Aes128Sha256RsaOaep,
    #[serde(alias = "Aes256_Sha256_RsaPss")]
    Aes256Sha256RsaPss,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[serde(alias = "Sign")]
    Sign,
    #[serde(alias = "SignAndEncrypt")]
    SignAndEncrypt,
}

#[derive(Deserialize, JsonSchema)]
pub struct TableOptions {
    /// Variables, like `ns=2;s=Oven.Heat` or `nsu=urn:plant;i=7`. A table that is written has one.
    pub nodes: Option<Names>,
    /// To read: also all the variables below these nodes.
    pub browse: Option<Names>,
    /// Or else, to write: the column that has each row's node.
    pub node_column: Option<String>,
    /// How often the server sends what has changed. By default, `250ms`.
    pub publish_interval: Option<Period>,
    /// How often it looks at each variable; `0s` is as often as it can. By default, `publish_interval`.
    pub sampling_interval: Option<Period>,
    /// How many changes of each variable it keeps between two sendings. By default, 100.
    pub queue_size: Option<u32>,
    /// Leave out a change that is no larger than this.
    pub deadband: Option<f64>,
    /// What that is: `absolute`, which is the default, or `percent` of the variable's range.
    pub deadband_type: Option<Deadband>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Deadband {
    Absolute = 1,
    Percent = 2,
}

pub fn all(names: &Option<Names>) -> &[String] {
    names.as_ref().map_or(&[], |it| &it.0)
}

impl TableOptions {
    pub fn checked(self) -> Result<Self> {
        let mut named = all(&self.nodes).iter().chain(all(&self.browse)).peekable();
        refuse([
            (
                named.peek().is_none() == self.node_column.is_none(),
                "give the options `nodes` or `browse`, or else `node_column`",
            ),
            (
                self.publish_interval.is_some_and(|it| it.0.as_millis() < 10),
                "option `publish_interval` must be at least 10ms",
            ),
            (self.queue_size == Some(0), "option `queue_size` must be at least 1"),
            (
                self.deadband.map_or(self.deadband_type.is_some(), |it| it < 0.0),
                "option `deadband` must be a number from 0 up",
            ),
        ])?;
        named.try_for_each(|it| nodes::parse(it).map(drop))?;
        Ok(self)
    }
}
