//! The tables in which Freshet tells of itself: `system`, `information_schema` and `pg_catalog`.
//! A statement sees each as it was when the statement was planned.

mod information;
mod lake;
mod postgres;
mod running;
mod server;

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, StringArray};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::datasource::{MemTable, provider_as_source};
use freshet_core::batch::relabel;
use freshet_core::{Error, Result};
use freshet_lake::TableName;
use freshet_meta::Deployment;
use freshet_sql::Relation;
use freshet_sql::error::planning;
use freshet_sql::parse::{Name, ObjectKind, hide_secrets};

pub use self::postgres::PgType;
use crate::answers::*;
use crate::rows::At;
use crate::scope::{PUBLIC, Scope, table_object};
use crate::{
    Freshet, access, catalogs, deploy, inspect, jobs, maintenance, pipeline, streams, views,
};

const SYSTEM: &str = "system";
const INFORMATION_SCHEMA: &str = "information_schema";
pub(crate) const PG_CATALOG: &str = "pg_catalog";

struct Table {
    name: &'static str,
    schema: fn() -> SchemaRef,
    rows: fn(&Scope) -> Result<RecordBatch>,
}

/// Each with its row, and a function of the scope that gives those.
macro_rules! tables {
    ($($name:literal: $row:ty = $rows:expr,)*) => {
        &[$($crate::system::Table {
            name: $name,
            schema: <$row as $crate::rows::Row>::schema,
            rows: |scope| {
                let rows: fn(&$crate::scope::Scope) -> freshet_core::Result<Vec<$row>> = $rows;
                $crate::rows::Row::batch(rows(scope)?)
            },
        },)*]
    };
}
use tables;

const TABLES: &[Table] = tables! {
    "pipelines": PipelineStatus = |it| pipeline::statuses(it.freshet, |own| it.wants("name", own)),
    "versions": VersionRow = |it| of_deployments(it.freshet, |own| deploy::versions(it.freshet, own)),
    "savepoints": SavepointRow = |it| of_deployments(it.freshet, |own| deploy::savepoints(it.freshet, &own.name)),
    "checkpoints": running::CheckpointRow = |it| Ok(running::checkpoints(it.freshet)),
    "sources": running::SourceRow = |it| Ok(running::sources(it.freshet)),
    "operators": running::OperatorRow = |it| Ok(running::operators(it.freshet)),
    "graph": running::VertexRow = |it| Ok(running::graph(it)),
    "source_partitions": running::SourcePartitionRow = |it| Ok(running::partitions(it)),
    "pipeline_trends": pipeline::TrendRow = |it| Ok(running::trends(it)),
    "server": server::ServerRow = |it| Ok(vec![server::server(it)]),
    "workers": crate::cluster::WorkerRow = |it| crate::cluster::workers(it.freshet),
    "settings": server::SettingRow = |it| Ok(server::settings(it)),
    "types": server::TypeRow = server::types,
    "query_plans": crate::service::PlanRow = |it| {
        Ok(it.freshet.service.iter().flat_map(|own| own.history.plans(|id| it.wants("id", id))).collect())
    },
    "queries": QueryRow = |it| {
        Ok(it.freshet.service.iter().flat_map(|own| own.history.list(At(it.freshet.clock.now()))).collect())
    },
    "jobs": JobRow = |it| jobs::list(it.freshet),
    "job_runs": JobRunRow = |it| jobs::runs(it.freshet, None),
    "connections": Named = |it| Ok(it.connections().into_iter().map(|(name, r#type)| Named { name, r#type }).collect()),
    "catalogs": CatalogRow = |it| Ok(catalogs::rows(it)),
    "table_health": HealthRow = |it| Ok(maintenance::health(it)),
    "lake_tables": HealthRow = |it| Ok(maintenance::recent(it)),
    "maintenance_runs": MaintenanceRow = |it| maintenance::runs(it.freshet),
    "streams": StreamRow = |it| streams::streams(it.freshet),
    "stream_partitions": PartitionRow = |it| streams::partitions(it.freshet),
    "cursors": CursorRow = |it| streams::cursors(it.freshet),
    "views": ViewRow = |it| it.freshet.view_rows(),
    "indexes": views::IndexRow = |it| views::indexes(it.freshet),
    "definitions": DefinitionRow = |it| Ok(crate::definitions::list(it, None)),
    "action_calls": CallRow = crate::actions::list,
    "secrets": SecretRow = |it| it.freshet.secrets(),
    "users": access::UserRow = access::users,
    "grants": access::GrantRow = access::grants,
    "policies": access::PolicyRow = access::policies,
    "access_keys": access::KeyRow = access::keys,
    "identity_providers": access::ProviderRow = |it| access::providers(it.freshet),
    "data_keys": crate::encryption::DataKeyRow = |it| it.freshet.data_keys(),
    "lineage": crate::lineage::LineageRow = |it| it.freshet.lineage(),
    // Its rows are too many for one batch, so `find` adds them.
    "audit": access::AuditRow = |_| Ok(Vec::new()),
};

const NAMESPACES: [(&str, &[Table]); 3] =
    [(SYSTEM, TABLES), (INFORMATION_SCHEMA, information::TABLES), (PG_CATALOG, postgres::TABLES)];

/// What `"table$kind"` stands for.
pub(crate) fn of_lake_table(
    freshet: &Freshet,
    table: &freshet_lake::Table,
    kind: &str,
) -> Result<Arc<dyn TableProvider>> {
    let rows = lake::rows(freshet, table, kind)?;
    Ok(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]]).map_err(planning)?))
}

pub(crate) fn find(scope: &Scope, namespace: &str, name: &str) -> Result<Option<Relation>> {
    let mut tables = NAMESPACES.iter().filter(|it| it.0 == namespace).flat_map(|it| it.1);
    let Some(table) = tables.find(|it| it.name == name) else { return Ok(None) };
    // Descriptions would follow the columns into queries, and keep unions from matching.
    let plain = |it: &Arc<Field>| it.as_ref().clone().with_metadata(Default::default());
    let schema = Arc::new(Schema::new(Vec::from_iter((table.schema)().fields().iter().map(plain))));
    // A view of the catalog is listed in it too, and only its columns are wanted then.
    let rows = match scope.is_listing() {
        true => RecordBatch::new_empty(schema.clone()),
        false if namespace == SYSTEM => relabel(rows(scope, name)?, &schema)?,
        false => relabel((table.rows)(scope)?, &schema)?,
    };
    let (mut pages, is_audit) = (vec![rows], (namespace, name) == (SYSTEM, "audit"));
    if is_audit && !scope.is_listing() {
        for page in access::hot_entries(scope.freshet)? {
            pages.push(relabel(page, &schema)?);
        }
    }
    let table = MemTable::try_new(schema, vec![pages]).map_err(planning)?;
    let (own, tiered) = (Relation::Table(provider_as_source(Arc::new(table))), TableName::audit());
    // The lake's part is bound second, so an entry that moves meanwhile is in both, and in neither twice.
    if is_audit && scope.freshet.wait(scope.freshet.lake.table(&tiered))?.is_some() {
        let sql = format!(
            "SELECT * FROM {tiered} WHERE sequence < (SELECT min(sequence) FROM hot) UNION ALL SELECT * FROM hot"
        );
        return Ok(Some(Relation::View(scope.query_beside(&sql, "hot", own)?.0.into())));
    }
    Ok(Some(own))
}

/// Those of a table of `system` that the actor may see.
pub(crate) fn rows(scope: &Scope, name: &str) -> Result<RecordBatch> {
    let table = TABLES
        .iter()
        .find(|it| it.name == name)
        .ok_or_else(|| Error::internal("there is no such table"))?;
    // First without rows, so that a denial costs nothing.
    let visible = |rows| access::visible(&scope.actor(), name, rows);
    visible(RecordBatch::new_empty((table.schema)())).and_then(|_| visible((table.rows)(scope)?))
}

/// The tables that [`matching`] gives, with their columns. The audit trail is partly in the lake, and takes a query.
pub fn system_tables() -> impl Iterator<Item = (&'static str, SchemaRef)> {
    TABLES.iter().filter(|it| it.name != "audit").map(|it| (it.name, (it.schema)()))
}

/// Of the rows that the actor may see, those whose columns have these values, as text.
pub(crate) fn matching(
    freshet: &Freshet,
    actor: &freshet_access::Actor,
    name: &str,
    conditions: &[(String, String)],
) -> Result<RecordBatch> {
    let mut scope = Scope::load(freshet, freshet.around.clone(), false, actor)?;
    scope.conditions = conditions;
    conditions.iter().try_fold(rows(&scope, name)?, |rows, (column, value)| {
        let own = rows.column_by_name(column).ok_or_else(|| {
            Error::invalid(format!("system.{name} has no column `{column:.100}`"))
        })?;
        let is_equal: BooleanArray =
            eq(&cast(own, &DataType::Utf8)?, &StringArray::new_scalar(value))?;
        Ok(filter_record_batch(&rows, &is_equal)?)
    })
}

pub(crate) fn has(namespace: &str) -> bool {
    NAMESPACES.iter().any(|it| it.0 == namespace)
}

fn of_deployments<T>(
    freshet: &Freshet,
    rows: impl Fn(&Deployment) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    itertools::process_results(freshet.all(&[])?.iter().map(rows), |all| all.flatten().collect())
}

/// Something that a query can read, as catalogs list it.
struct Entry {
    namespace: String,
    name: String,
    origin: Origin,
}

enum Origin {
    Lake,
    Table,
    /// With its declaration.
    View(String),
    Own(fn() -> SchemaRef),
}

/// In order. Of two that have one name, the one that the name means.
fn entries(scope: &Scope) -> Result<Vec<Entry>> {
    let in_lake = scope.freshet.wait(scope.freshet.lake.tables())?.into_iter();
    let mut all = Vec::from_iter(in_lake.map(|it| Entry {
        namespace: it.namespace,
        name: it.name,
        origin: Origin::Lake,
    }));
    for (name, declared) in scope.all() {
        let origin = match declared.kind() {
            ObjectKind::Table | ObjectKind::Stream => Origin::Table,
            ObjectKind::View | ObjectKind::Materialized => {
                Origin::View(hide_secrets(&declared.located.text))
            }
            _ => continue,
        };
        all.push(Entry { namespace: PUBLIC.into(), name: name.into(), origin });
    }
    let actor = scope.actor();
    all.retain(|it| actor.sees(&table_object(&TableName::new(&it.namespace, &it.name))));
    for (namespace, tables) in NAMESPACES {
        all.extend(tables.iter().map(|it| Entry {
            namespace: namespace.into(),
            name: it.name.into(),
            origin: Origin::Own(it.schema),
        }));
    }
    all.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    all.dedup_by(|a, b| (&a.namespace, &a.name) == (&b.namespace, &b.name));
    Ok(all)
}

fn namespaces(scope: &Scope) -> Result<Vec<String>> {
    let all = entries(scope)?.into_iter().map(|it| it.namespace).chain([PUBLIC.into()]);
    Ok(std::collections::BTreeSet::from_iter(all).into_iter().collect())
}

impl Entry {
    fn is_view(&self) -> bool {
        matches!(self.origin, Origin::View(_) | Origin::Own(_))
    }

    /// None, if it can't be opened: one broken table must not hide the others.
    fn columns(&self, scope: &Scope) -> SchemaRef {
        let parts = match self.origin {
            Origin::Own(schema) => return schema(),
            Origin::Lake => vec![self.namespace.clone(), self.name.clone()],
            Origin::Table | Origin::View(_) => vec![self.name.clone()],
        };
        scope
            .while_listing(|| inspect::columns(scope, &Name { parts, span: None }))
            .unwrap_or_else(|_| Schema::empty().into())
    }
}
