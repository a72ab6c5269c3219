//! A table as a destination. A batch is one insert, of one block, with the batch's id for its token.

use std::sync::Once;
use std::time::Duration;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_messages::{Batch, Composer, Destination, Limits, Link, Repeats, Sending, Verdict};
use itertools::Itertools;

use crate::client::{Client, Server, name};
use crate::options::TableOptions;
use crate::rows::{IS_DELETED, Rows, nulls};
use crate::table::{self, Table};

pub struct Inserts {
    pub server: Server,
    pub options: TableOptions,
    pub sending: Sending,
    pub columns: SchemaRef,
    pub has_warned: Once,
}

struct Inserter {
    client: Client,
    statement: String,
    columns: SchemaRef,
    takes_nulls: Vec<bool>,
}

impl Inserts {
    fn key(&self, changes: &Changes) -> Option<Vec<&str>> {
        let Changes::Keyed(key) = changes else { return None };
        Some(key.iter().map(|it| self.columns.field(*it).name().as_str()).collect())
    }

    /// Rows that change are replaced by their key, so a repeat does them no harm.
    async fn check_repeats(&self, client: &Client, table: &Table) -> Result<()> {
        let error = match client.is_modern() {
            _ if self.sending.allows_repeats() => return Ok(()),
            true if table.deduplicates(client).await? => return Ok(()),
            true => "the table doesn't deduplicate inserts, so a retry would double rows",
            false if self.sending.insists() => {
                "ClickHouse before 22.2 can't tell a repeated insert"
            }
            false => return Ok(()),
        };
        let alter = format!(
            "ALTER TABLE {} MODIFY SETTING non_replicated_deduplication_window = 10000",
            name(&self.options.table)
        );
        Err(Error::invalid(error).with_help(format!(
            "set `delivery = 'at_least_once'`; or from 22.2 on, for a MergeTree, run {alter}"
        )))
    }

    fn warn_of_age(&self, is_updating: bool) {
        let table = &self.options.table;
        if !is_updating && !self.sending.allows_repeats() {
            tracing::warn!(
                table,
                "ClickHouse before 22.2 can't tell a repeated insert, so it is written at least once"
            );
        }
        if self.columns.fields().iter().any(|it| matches!(it.data_type(), DataType::Timestamp(..)))
        {
            tracing::warn!(table, "a DateTime of this ClickHouse drops fractions of a second");
        }
    }
}

#[async_trait]
impl Destination for Inserts {
    fn describe(&self) -> String {
        format!("ClickHouse's {}", self.options.table)
    }

    fn repeats(&self) -> Repeats {
        Repeats::AreDropped("from ClickHouse 22.2 on, and else at least once")
    }

    fn limits(&self) -> Limits {
        // Up to a million rows are one block, and ClickHouse asks for about one insert a second.
        Limits { letters: 500_000, bytes: 32 << 20, linger: Duration::from_secs(1) }
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        self.key(changes)
            .map_or(Ok(()), |it| table::check_options(&self.options, &self.columns, &it))?;
        match changes {
            Changes::Unkeyed => {
                Err(Error::invalid("the query's rows change, and have no key to replace them by")
                    .with_help("select from `changes(…)` to write each change as a row"))
            }
            Changes::Keyed(_) if self.columns.index_of(IS_DELETED).is_ok() => {
                Err(Error::invalid(format!("the column `{IS_DELETED}` is Freshet's own here")))
            }
            _ => Ok(Box::new(Rows { is_updating: *changes != Changes::Appends, text: Vec::new() })),
        }
    }

    async fn connect(&self, _: &str, changes: &Changes) -> Result<Box<dyn Link>> {
        let (client, own, columns) =
            (self.server.connect().await?, &self.options.table, self.columns.clone());
        let key = self.key(changes);
        let mut table = Table::find(&client, own).await?;
        if table.is_none() && self.options.create_table != Some(false) {
            table::create(&client, &self.options, &columns, key.as_deref()).await?;
            table = Table::find(&client, own).await?;
        }
        let table = table.ok_or_else(|| Error::invalid("the table doesn't exist"))?;
        match &key {
            Some(key) => table.check_key(key)?,
            None => self.check_repeats(&client, &table).await?,
        }
        if !client.is_modern() {
            self.has_warned.call_once(|| self.warn_of_age(key.is_some()));
        }
        let names = columns
            .fields()
            .iter()
            .map(|it| it.name().as_str())
            .chain(key.map(|_| IS_DELETED))
            .map(name)
            .join(", ");
        let (statement, takes_nulls) = (
            format!("INSERT INTO {} ({names}) FORMAT JSONEachRow", name(own)),
            table.takes_nulls(&columns, client.is_modern())?,
        );
        Ok(Box::new(Inserter { client, statement, columns, takes_nulls }))
    }
}

#[async_trait]
impl Link for Inserter {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        let bytes = batch.letters.iter().filter_map(|it| it.value).map(<[u8]>::len).sum::<usize>();
        let (mut body, mut verdicts, token) =
            (Vec::with_capacity(self.statement.len() + 1 + bytes), Vec::new(), batch.id());
        body.extend(self.statement.bytes().chain(*b"\n"));
        for (place, letter) in batch.letters.iter().enumerate() {
            match nulls(letter.key).find(|it| self.takes_nulls.get(*it) == Some(&false)) {
                Some(null) => verdicts.push((
                    place,
                    Verdict::Refused(format!(
                        "column `{}` can't be NULL there",
                        self.columns.field(null).name()
                    )),
                )),
                None => body.extend_from_slice(letter.value.unwrap_or_default()),
            }
        }
        let mut settings = vec![("date_time_input_format", "best_effort")];
        match self.client.is_modern() {
            true => settings.extend([
                ("insert_deduplicate", "1"),
                ("insert_deduplication_token", &token),
                ("async_insert", "0"),
            ]),
            // It would go by the rows alone, and drop new ones that are equal to old ones.
            false => settings.push(("insert_deduplicate", "0")),
        }
        settings
            .extend((self.client.version >= (26, 2)).then_some(("deduplicate_insert", "enable")));
        self.client.post(&settings, body).await.map(|_| verdicts)
    }
}
