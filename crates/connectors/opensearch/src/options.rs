//! What a connection and a table say.

use freshet_core::options::Names;
use freshet_core::{Result, Secret};
use freshet_messages::refuse;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct ConnectionOptions {
    /// Like `https://host:9200`.
    pub url: Secret,
    /// To sign in.
    pub username: Option<String>,
    /// That user's.
    pub password: Option<Secret>,
    /// Or else an API key of Elasticsearch, in its encoded form.
    pub api_key: Option<Secret>,
    /// Send credentials over `http://`, to another machine.
    #[serde(default)]
    pub allow_http: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct TableOptions {
    /// An index, an alias or a data stream. The cluster creates one that is missing, if it is set to.
    pub index: String,
    /// The columns that make a document's id. By default those of an updating query; new rows get ids of their own.
    pub key: Option<Names>,
}

impl TableOptions {
    pub fn checked(self) -> Result<Self> {
        let is_illegal =
            |it: char| it.is_uppercase() || it.is_control() || r#"\/*?"<>| ,#:"#.contains(it);
        let is_wrong = matches!(&*self.index, "" | "." | "..")
            || self.index.len() > 255
            || self.index.starts_with(['_', '-', '+'])
            || self.index.contains(is_illegal);
        refuse([(
            is_wrong,
            "option `index`: it must be a name in lower case, without spaces or wildcards",
        )])
        .map(|()| self)
    }
}
