//! The columns that may quote a record, which are encrypted when objects are; and the keys.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_keys::{Cipher, KeyId};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Meta, Record};

const COLUMNS: [&str; 6] = ["sql", "uses", "error", "records", "detail", "verdict"];
/// Base64 follows. That is of the plain text, if the text itself begins so.
const MARK: char = '\u{1}';

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredKey {
    pub id: KeyId,
    pub sealed: String,
    pub created_at: Micros,
    /// Since then it only opens.
    pub retired_at: Option<Micros>,
}

impl Record for StoredKey {
    const TABLE: &str = "data_keys";
    const KEY: &[&str] = &["id"];
    const ORDER: &[&str] = &["created_at"];
}

pub(crate) fn seal(cipher: &Cipher, column: &str, value: &mut Value) -> Result<()> {
    if let Value::String(text) = value
        && COLUMNS.contains(&column)
        && (cipher.current()?.is_some() || text.starts_with(MARK))
    {
        *text =
            format!("{MARK}{}", BASE64_STANDARD.encode(cipher.seal(std::mem::take(text).into())?));
    }
    Ok(())
}

pub(crate) fn open(cipher: &Cipher, row: &mut Map<String, Value>) -> Result<()> {
    for (_, value) in row.iter_mut().filter(|it| COLUMNS.contains(&it.0.as_str())) {
        if let Some(Ok(stored)) =
            value.as_str().and_then(|it| it.strip_prefix(MARK)).map(|it| BASE64_STANDARD.decode(it))
        {
            *value =
                String::from_utf8(cipher.open(stored.into())?.into()).map_err(Error::data)?.into();
        }
    }
    Ok(())
}

impl Meta {
    /// The same database, with the columns that may quote a record under `cipher`.
    #[must_use]
    pub fn under(&self, cipher: Cipher) -> Self {
        Self(self.0.clone(), cipher)
    }

    pub async fn retire_key(&self, id: KeyId, at: Micros) -> Result<()> {
        self.0
            .write("UPDATE data_keys SET retired_at = ? WHERE id = ?", &[json!(at), json!(id)])
            .await
    }

    /// Encrypts the SQL and the replays that are from before encryption. Nothing else would ever replace them.
    pub async fn seal_the_rest(&self) -> Result<()> {
        for (table, column) in [
            ("definitions", "sql"),
            ("versions", "sql"),
            ("versions", "uses"),
            ("jobs", "sql"),
            ("replays", "records"),
        ] {
            let plain = format!(
                "SELECT DISTINCT {column} AS text FROM {table} WHERE substr({column}, 1, 1) <> ?"
            );
            for row in self.0.read(&plain, &[json!(MARK)]).await? {
                let mut new = row["text"].clone();
                seal(&self.1, column, &mut new)?;
                self.0
                    .write(
                        &format!("UPDATE {table} SET {column} = ? WHERE {column} = ?"),
                        &[new, row["text"].clone()],
                    )
                    .await?;
            }
        }
        Ok(())
    }

    /// Gives `change` each record's name and text from these two columns, and stores what it returns. A text that
    /// another has changed meanwhile stays as that one left it.
    pub async fn rewrite<T: Record>(
        &self,
        [name, column]: [&str; 2],
        change: impl Fn(&str, &str) -> Result<Option<String>>,
    ) -> Result<()> {
        let table = T::TABLE;
        let all = format!("SELECT {name} AS name, {column}, {column} AS stored FROM {table}");
        for row in self.read::<Map<String, Value>>(&all, &[]).await? {
            let text = |column: &str| row[column].as_str().unwrap_or_default();
            if let Some(mut new) = change(text("name"), text(column))?.map(Value::from) {
                seal(&self.1, column, &mut new)?;
                let update = format!("UPDATE {table} SET {column} = ? WHERE {column} = ?");
                self.0.write(&update, &[new, row["stored"].clone()]).await?;
            }
        }
        Ok(())
    }
}
