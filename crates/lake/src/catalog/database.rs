//! Runs a SQL catalog's statements, whose values are all text.

use std::path::{Path, PathBuf};
use std::time::Duration;

use freshet_core::{Error, Result};
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{Column, ConnectOptions, Connection, Executor, PgConnection, Row, SqliteConnection};

use super::sql::{LAYOUT, Properties};

const PATIENCE: Duration = Duration::from_secs(10);
/// Keeps two who make the tables at once from failing. The number means nothing.
const LAYOUT_LOCK: &str = "SELECT pg_advisory_xact_lock(7310575178842010)";

pub(super) type Statement<'a> = (&'static str, Vec<&'a str>);

pub(super) enum Database {
    /// Each call has a connection of its own, so an idle process holds no lock and no thread.
    Sqlite(PathBuf),
    Postgres(Box<Postgres>),
}

pub(super) struct Postgres {
    /// Resolves the secrets, for each new connection.
    pub options: Box<dyn Fn() -> Result<PgConnectOptions> + Send + Sync>,
    /// A query that begins each transaction, and must give a row.
    pub licence: Box<dyn Fn() -> Option<String> + Send + Sync>,
    pub idle: parking_lot::Mutex<Option<PgConnection>>,
}

macro_rules! query {
    ($statement:expr) => {
        $statement
            .1
            .iter()
            .fold(sqlx::query($statement.0).persistent(false), |it, own| it.bind(*own))
    };
}

/// A row by its columns' names, less its NULLs.
macro_rules! texts {
    ($rows:expr) => {
        Vec::from_iter($rows.iter().map(|row| {
            let text = |it: &_| {
                Some((
                    Column::name(it).into(),
                    row.try_get::<Option<_>, _>(Column::ordinal(it)).ok()??,
                ))
            };
            row.columns().iter().filter_map(text).collect::<Properties>()
        }))
    };
}

impl Database {
    pub async fn read(&self, statement: Statement<'_>) -> Result<Vec<Properties>> {
        match self {
            Self::Sqlite(path) => {
                let read =
                    async { query!(statement).fetch_all(&mut open(path, false).await?).await };
                in_file(path, false, async { Ok(texts!(read.await?)) }).await
            }
            Self::Postgres(it) => {
                let mut db = it.connect().await?;
                let rows =
                    tokio::time::timeout(PATIENCE, query!(statement).fetch_all(&mut db)).await;
                it.end(db, rows).map(|rows| texts!(rows))
            }
        }
    }

    /// All in one transaction, and whether the last changed a row. Only a call that `creates` makes
    /// the catalog's tables.
    pub async fn write(&self, statements: &[Statement<'_>], creates: bool) -> Result<bool> {
        let mut has_changed = false;
        match self {
            Self::Sqlite(path) => {
                if let Some(folder) =
                    std::path::absolute(path)?.parent().filter(|_| creates).map(PathBuf::from)
                {
                    tokio::task::spawn_blocking(move || freshet_store::create_dir_all(&folder))
                        .await??;
                }
                let written = async {
                    let mut db = open(path, creates).await?;
                    // Taking the lock first lets rivals queue; upgrading a read lock would fail at once.
                    let mut change = db.begin_with("BEGIN IMMEDIATE").await?;
                    if creates {
                        change.execute(LAYOUT).await?;
                    }
                    for statement in statements {
                        has_changed =
                            query!(statement).execute(&mut *change).await?.rows_affected() > 0;
                    }
                    change.commit().await.map(|()| has_changed)
                };
                in_file(path, creates, written).await
            }
            Self::Postgres(it) => {
                let mut db = it.connect().await?;
                let written = async {
                    let mut change = db.begin().await?;
                    if let Some(licence) = (it.licence)()
                        && change.fetch_all(licence.as_str()).await?.is_empty()
                    {
                        return Err(sqlx::Error::RowNotFound);
                    }
                    // Whoever may only use the tables is refused even `CREATE TABLE IF NOT EXISTS`.
                    let lack = sqlx::query_scalar("SELECT to_regclass('iceberg_tables') IS NULL");
                    if creates && lack.persistent(false).fetch_one(&mut *change).await? {
                        change.execute(LAYOUT_LOCK).await?;
                        change.execute(LAYOUT).await?;
                    }
                    for statement in statements {
                        has_changed =
                            query!(statement).execute(&mut *change).await?.rows_affected() > 0;
                    }
                    change.commit().await.map(|()| has_changed)
                };
                let written = tokio::time::timeout(PATIENCE, written).await;
                it.end(db, written)
            }
        }
    }
}

async fn open(path: &Path, create: bool) -> sqlx::Result<SqliteConnection> {
    SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(create)
        // A commit is the removal of the journal. EXTRA is FULL, and syncs that removal too.
        .synchronous(SqliteSynchronous::Extra)
        .busy_timeout(PATIENCE)
        .disable_statement_logging()
        .connect()
        .await
}

/// Does `work`, or gives the empty answer if nobody has made the catalog yet.
async fn in_file<T: Default>(
    path: &Path,
    creates: bool,
    work: impl Future<Output = sqlx::Result<T>>,
) -> Result<T> {
    const BUSY: i32 = 5;
    const LOCKED: i32 = 6;
    const IO_ERROR: i32 = 10;
    const FULL: i32 = 13;
    if !creates && !path.try_exists().map_err(|it| Error::failed(it).context(path.display()))? {
        return Ok(T::default());
    }
    let error = match work.await {
        Ok(done) => return Ok(done),
        Err(sqlx::Error::Database(it)) if it.message().starts_with("no such table") => {
            return Ok(T::default());
        }
        Err(error) => error,
    };
    let code = error.as_database_error().and_then(|it| it.code()?.parse::<i32>().ok());
    let error = match code.map(|extended| extended & 0xff) {
        Some(BUSY | LOCKED | IO_ERROR | FULL) => Error::unavailable(error),
        _ => Error::failed(error),
    };
    Err(error.context(path.display()))
}

impl Postgres {
    async fn connect(&self) -> Result<PgConnection> {
        let idle = self.idle.lock().take();
        if let Some(mut db) = idle
            && let Ok(Ok(())) = tokio::time::timeout(PATIENCE / 10, db.ping()).await
        {
            return Ok(db);
        }
        let options = (self.options)()?;
        tokio::time::timeout(PATIENCE / 2, options.connect())
            .await
            .map_err(silent)?
            .map_err(explain)
    }

    /// Keeps the connection, if all went well.
    fn end<T: Default>(
        &self,
        db: PgConnection,
        done: Result<sqlx::Result<T>, tokio::time::error::Elapsed>,
    ) -> Result<T> {
        const NO_SUCH_TABLE: &str = "42P01";
        match done.map_err(silent)? {
            Err(sqlx::Error::Database(it)) if it.code().as_deref() == Some(NO_SUCH_TABLE) => {
                Ok(T::default())
            }
            done => done.inspect(|_| *self.idle.lock() = Some(db)).map_err(explain),
        }
    }
}

fn silent(_: tokio::time::error::Elapsed) -> Error {
    super::down("Postgres gave no answer in time")
}

fn explain(error: sqlx::Error) -> Error {
    // Lost connections, rollbacks, a lack of resources, and a server that starts or stops.
    let may_pass =
        |code: &str| ["08", "25P03", "40", "53", "57"].iter().any(|it| code.starts_with(it));
    match &error {
        sqlx::Error::RowNotFound => {
            Error::failed("this process is no longer a member of the cluster")
                .because(freshet_core::Cause::Fenced)
        }
        sqlx::Error::Io(_) | sqlx::Error::Protocol(_) => super::down(error),
        sqlx::Error::Database(it) if it.code().is_some_and(|it| may_pass(&it)) => {
            super::down(error)
        }
        _ => Error::failed(error),
    }
}
