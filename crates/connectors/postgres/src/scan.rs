//! A table or a view as a source: one `COPY` of the wanted rows and columns.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use freshet_core::condition::Condition;
use freshet_core::connector::TableRequest;
use freshet_core::database::Followed;
use freshet_core::options::{self, Options};
use freshet_core::source::{
    Block, Decoded, Partition, PartitionReader, Position, ReadRequest, Record, Records, Source,
    Watcher,
};
use freshet_core::{Error, Result};
use itertools::Itertools;

use crate::catalog::{self, Relation};
use crate::client::Client;
use crate::connector::{Postgres, table_id};
use crate::options::{ReadOptions, TableOptions};
use crate::values::{Kind, Rows};
use crate::{filter, sql};

const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Scan {
    postgres: Postgres,
    connection: String,
    relation: Arc<Relation>,
    columns: Vec<(String, Kind)>,
    /// Its own, less `table`.
    options: Options,
    conditions: Vec<String>,
}

impl Scan {
    pub fn new(postgres: &Postgres, request: &TableRequest) -> Result<Self> {
        let TableOptions { table, read } = options::parse(&request.options)?;
        let read = ReadOptions { computes: true, ..read };
        if !request.metadata.is_empty() {
            return Err(Error::invalid("a Postgres table has no METADATA columns"));
        }
        let table = table_id(&table)?;
        let relation = postgres.with_client(|client| catalog::get(client, &table))?;
        let key: Vec<_> = request.key.iter().map(|it| relation.column(it)).try_collect()?;
        if !key.is_empty()
            && !key.iter().map(|it| it.number).sorted().eq(relation.key.iter().copied().sorted())
        {
            return Err(Error::invalid(format!(
                "that PRIMARY KEY is not the one that {} has in Postgres",
                relation.id
            ))
            .with_help("leave it out: Postgres's own is used"));
        }
        catalog::check_as_text(&read, &[&relation])?;
        let mut columns = relation.taken(&read)?;
        if let Some(declared) = &request.columns {
            if read.columns.is_some() {
                return Err(Error::invalid("option `columns`: the table declares its columns"));
            }
            columns =
                declared.fields().iter().map(|it| relation.column(it.name())).try_collect()?;
        }
        let columns = columns.iter().map(|it| (it.name.clone(), relation.kind_of(it, &read)));
        let mut options = request.options.clone();
        options.shift_remove("table");
        Ok(Self {
            postgres: postgres.clone(),
            connection: request.connection.clone(),
            columns: columns.collect(),
            conditions: read.filter.iter().map(|it| sql::enclosed(it)).collect(),
            relation: Arc::new(relation),
            options,
        })
    }

    fn query(&self, columns: &[usize]) -> String {
        let columns = columns.iter().map(|it| &self.columns[*it]);
        let columns = columns.map(|(name, kind)| kind.selected(name)).join(", ");
        let from = Relation::scanned(&self.relation.id, self.relation.is_partitioned());
        let conditions = self.conditions.iter().map(String::as_str).chain(["true"]).join(" AND ");
        format!("COPY (SELECT {columns} FROM {from} WHERE {conditions}) TO STDOUT (FORMAT binary)")
    }
}

impl Source for Scan {
    fn schema(&self) -> SchemaRef {
        catalog::schema(self.columns.iter().map(|(name, kind)| (name.as_str(), kind)))
    }

    fn followed(&self) -> Option<Result<Followed>> {
        let relation = &self.relation;
        let place = |number: &i16| {
            let name = &relation.columns.iter().find(|it| it.number == *number)?.name;
            self.columns.iter().position(|it| it.0 == *name)
        };
        let key: Option<Vec<_>> = relation.key.iter().map(place).collect();
        Some(match key {
            None if relation.identity != 'f' => Err(Error::invalid(format!(
                "a pipeline needs the key of {} among its columns",
                relation.id
            ))),
            key => Ok(Followed {
                connection: self.connection.clone(),
                database: Arc::new(self.postgres.clone()),
                table: relation.id.clone(),
                options: self.options.clone(),
                key: key.unwrap_or_default(),
            }),
        })
    }

    fn filtered(&self, condition: &Condition) -> Option<Arc<dyn Source>> {
        let mut scan = self.clone();
        scan.conditions.push(format!("({})", filter::sql(condition, &self.columns)?));
        Some(Arc::new(scan))
    }

    fn describe(&self) -> String {
        format!("the Postgres table {} of {}", self.relation.id, self.connection)
    }

    fn is_bounded(&self) -> bool {
        false
    }

    fn list(&self) -> Result<Vec<Partition>> {
        let key = self.relation.id.to_string().into();
        Ok(vec![Partition { key, version: "".into(), bytes: 0, modified: 0 }])
    }

    fn watch(&self, _: &[Partition], _: Watcher) -> Result<Box<dyn Send>> {
        Err(Error::internal("a table's changes come from the journal"))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        Box::new(Reader {
            scan: Arc::new(self.clone()),
            table: partition.key.clone(),
            columns: request.columns.clone(),
            client: None,
            has_ended: false,
        })
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

struct Reader {
    scan: Arc<Scan>,
    table: Arc<str>,
    columns: Arc<[usize]>,
    client: Option<Client>,
    has_ended: bool,
}

impl Reader {
    fn cut(&mut self) -> Result<Option<Block>> {
        if self.has_ended {
            return Ok(None);
        }
        let client = match &mut self.client {
            Some(client) => client,
            None => {
                let mut client = self.scan.postgres.connect()?;
                client.execute("BEGIN READ ONLY")?;
                // What people wrote may name things in their own schemas.
                if self.scan.options.contains_key("where") || self.scan.relation.kind == 'v' {
                    client.execute("RESET search_path")?;
                }
                client.start_copy(&self.scan.query(&self.columns))?;
                self.client.insert(client)
            }
        };
        let (mut bytes, mut ends) = (Vec::with_capacity(BLOCK_BYTES + 4096), vec![0]);
        while bytes.len() < BLOCK_BYTES && !self.has_ended {
            match client.copied()? {
                Some(message) => {
                    bytes.extend_from_slice(message);
                    ends.push(bytes.len());
                }
                None => self.has_ended = true,
            }
        }
        let (scan, table, columns) = (self.scan.clone(), self.table.clone(), self.columns.clone());
        let decode = move || {
            let kinds = columns.iter().map(|it| scan.columns[*it].1.clone()).collect_vec();
            let schema = Arc::new(scan.schema().project(&columns)?);
            let mut rows = Rows::new(table.clone(), schema, &kinds, &[]);
            ends.windows(2).try_for_each(|it| rows.push_copied(&bytes[it[0]..it[1]]))?;
            let (rows, bad) = rows.take()?;
            Ok(Decoded { records: Box::new(Copied { table, rows: rows.clone() }), rows, bad })
        };
        Ok(Some(Block { end: Position(Box::default()), decode: Box::new(decode) }))
    }
}

impl PartitionReader for Reader {
    fn next(&mut self) -> Result<Option<Block>> {
        self.cut().map_err(|it| it.context(&self.table))
    }

    fn bytes_done(&self) -> u64 {
        0
    }
}

struct Copied {
    table: Arc<str>,
    rows: arrow::array::RecordBatch,
}

impl Records for Copied {
    fn record(&self, row: usize) -> Record {
        let columns = Vec::from_iter(0..self.rows.num_columns());
        let payload = freshet_core::batch::key_text(&self.rows, &columns, row);
        Record { position: self.table.to_string(), payload }
    }
}
