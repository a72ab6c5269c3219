//! Iceberg catalogs: the built-in one, and connections to others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_access::{Actor, Object};
use freshet_core::connector::{Connection, Surroundings};
use freshet_core::options::{self, Options};
use freshet_core::{Error, Result};
use freshet_lake::served::{Call, Refusal, Served};
use freshet_lake::{Lake, SqlCatalog, TableName};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::rows::{Row, rows};
use crate::scope::Scope;
use crate::{Freshet, usage};

/// The type of a connection to one.
pub(crate) const ICEBERG: &str = "iceberg";
/// For a list of its tables, when all catalogs are asked.
const PATIENCE: Duration = Duration::from_secs(20);

/// Those that have been connected to, by name and options. Each has its tokens and its connections.
#[derive(Default)]
pub(crate) struct Catalogs(Mutex<HashMap<String, Vec<(Options, Lake)>>>);

impl Catalogs {
    /// Scripts may declare one name in several ways. More than this many are connected to anew.
    const MAX_NAMESAKES: usize = 8;

    pub fn connect(
        &self,
        own: &Lake,
        name: &str,
        options: &Options,
        around: &Surroundings,
    ) -> Result<Arc<dyn Connection>> {
        // Clients hold the values that secrets had when they were made.
        let value = |it: &Value| {
            it.as_str()
                .and_then(|it| around.secrets.expand(it).ok())
                .map_or(it.clone(), Value::from)
        };
        let resolved = Options::from_iter(options.iter().map(|it| (it.0.clone(), value(it.1))));
        let mut all = self.0.lock();
        if let Some((_, lake)) = all.get(name).into_iter().flatten().find(|it| it.0 == resolved) {
            return Ok(Arc::new(lake.clone()));
        }
        let lake = own.outside(name, options::parse(options)?, around)?;
        let namesakes = all.entry(name.into()).or_default();
        namesakes.insert(0, (resolved, lake.clone()));
        namesakes.truncate(Self::MAX_NAMESAKES);
        Ok(Arc::new(lake))
    }

    pub fn connected(&self) -> Vec<Lake> {
        self.0.lock().values().flatten().map(|it| it.1.clone()).collect()
    }
}

rows! {
    pub struct CatalogRow {
        name: String,
        is_available: bool,
        /// Why it isn't.
        reason: Option<String>,
        tables: Option<u64>,
    }

    /// What another engine's request is answered with.
    pub struct CatalogAnswer {
        status: u64,
        /// JSON, or nothing.
        body: String,
    }
}

type Listed = Result<(Lake, Vec<TableName>)>;

/// Each catalog's name, and the catalog with its tables. One that is down holds up no other.
pub(crate) fn survey(scope: &Scope) -> Vec<(String, Listed)> {
    let (actor, others) = (&scope.actor(), scope.visible_connections());
    let others = others.into_iter().filter(|it| it.1 == ICEBERG).map(|it| it.0);
    let list = |name: String| {
        let lake = scope.catalog(&name);
        let silent = |_| {
            Error::unavailable(format!("the catalog has not listed its tables in {PATIENCE:?}"))
        };
        let tables = async move {
            let lake = lake?;
            let mut tables =
                tokio::time::timeout(PATIENCE, lake.probe()).await.map_err(silent)??;
            tables.retain(|it| actor.sees(&crate::scope::table_object(it)));
            Ok((lake, tables))
        };
        async move { (name, tables.await) }
    };
    scope.freshet.wait(join_all([freshet_lake::LAKE.into()].into_iter().chain(others).map(list)))
}

pub(crate) fn rows(scope: &Scope) -> Vec<CatalogRow> {
    let row = |(name, found): (String, Listed)| CatalogRow {
        name,
        is_available: found.is_ok(),
        tables: found.as_ref().ok().map(|it| it.1.len() as u64),
        reason: found.err().map(|it| it.to_string()),
    };
    survey(scope).into_iter().map(row).collect()
}

/// Answers another engine, in the words of Iceberg's REST protocol.
pub(crate) fn serve(freshet: &Freshet, call: &Call, actor: &Actor) -> Result<RecordBatch> {
    crate::access::of_catalog(actor, call)?;
    call.removes().iter().try_for_each(|it| usage::refuse_if_written(freshet, &it.to_string()))?;
    let catalog = &SqlCatalog::sqlite(crate::catalog_file(freshet.config.settings()));
    let (status, body) = match freshet.wait(Served { lake: &freshet.lake, catalog }.answer(call)) {
        Ok(body) if body.is_null() => (204, String::new()),
        Ok(mut body) => {
            if let (Call::Tables(namespace), Some(all)) =
                (call, body.get_mut("identifiers").and_then(Value::as_array_mut))
            {
                all.retain(|it| {
                    actor.sees(&Object::table([
                        freshet_lake::LAKE,
                        namespace,
                        it["name"].as_str().unwrap_or_default(),
                    ]))
                });
            }
            (200, body.to_string())
        }
        Err(Refusal(code, kind, message)) => {
            (code, json!({"error": {"message": message, "type": kind, "code": code}}).to_string())
        }
    };
    CatalogAnswer::batch([CatalogAnswer { status: status.into(), body }])
}
