//! Moves a single node's data into a cluster, while neither runs. Each step can be repeated, and only the last one changes the
//! node: it renames three of its files, so that it can't run beside its copy.

use freshet_config::{Config, DatabaseKind};
use freshet_core::{Cause, Error, Result};
use freshet_meta::{Definition, Deployment, Flag, PipelineRecord, State};
use freshet_store::Store;
use futures::{StreamExt, TryStreamExt};

use crate::encryption::master_key;
use crate::locks::Lock;
use crate::{Freshet, Reply, pipeline};

/// It is on while an import is under way.
pub(super) const IMPORTING: &str = "importing";

/// What is left of a node must not begin anew as an empty one.
pub(crate) fn refuse_imported(config: &Config) -> Result<()> {
    let folder = &config.settings().data_dir;
    let has = |it: &&str| folder.join(it).exists();
    match !config.is_cluster()
        && ["freshet.db.imported", "lake/catalog.db.imported"].iter().any(has)
    {
        true => {
            Err(Error::invalid(format!("{} has been imported into a cluster", folder.display()))
                .with_help(
                    "name one of its servers with `--url`, or another folder with `--data-dir`",
                ))
        }
        false => Ok(()),
    }
}

/// As they are stored, so what is encrypted stays so.
async fn copy(from: Store, to: Store) -> Result<()> {
    let names = if from.location() == to.location() { Vec::new() } else { from.list().await? };
    let each = futures::stream::iter(&names)
        .map(async |name| to.put(name, from.get(name).await?.unwrap_or_default()).await);
    each.buffer_unordered(4).try_collect().await
}

fn check(node: &Freshet, cluster: &Freshet, is_same_database: bool) -> Result<()> {
    let refuse =
        |why: &str, help: &str| Err(Error::invalid(why).with_help(help).because(Cause::Conflict));
    if super::workers(cluster)?.iter().any(|it| it.state != "silent") {
        return refuse("the cluster is running", "stop all its members first");
    }
    let is_used = !cluster.all::<Definition>(&[])?.is_empty()
        || !cluster.all::<Deployment>(&[])?.is_empty()
        || !cluster.secrets()?.is_empty();
    if is_used && !is_same_database && !cluster.one::<Flag>(IMPORTING)?.is_some_and(|it| it.is_on) {
        return refuse("the cluster has objects of its own", "import into a new database");
    }
    if let Ok(own) = master_key(&node.config)
        && master_key(&cluster.config).and_then(|it| it.open("", &own.seal("", "")?)).is_err()
    {
        return refuse(
            "the cluster lacks the node's master key",
            "set `secrets.master-key-file` to a copy of it; it is `master.key`, unless you gave it one",
        );
    }
    for record in node.all::<PipelineRecord>(&[])? {
        let latest =
            node.wait(pipeline::checkpoints(node, &record.checkpoint_url, &record.name)?.latest())?;
        if record.state == State::Running
            || latest
                .iter()
                .flat_map(|it| it.sinks.values())
                .any(|it| it.commits().next().is_some())
        {
            return refuse(
                &format!("{} has not ended with a last checkpoint", record.name),
                "run it once more and stop it with SIGTERM, or drop it",
            );
        }
    }
    Ok(())
}

pub fn import(node: &Freshet, cluster: &Freshet, reply: &mut dyn Reply) -> Result<()> {
    let (old, new) = (node.config.settings(), cluster.config.settings());
    let place = |it: &freshet_config::PostgresSettings| {
        (it.host.clone(), it.port, it.database_name.clone())
    };
    let is_same_database = old.database.kind == DatabaseKind::Postgres;
    if is_same_database && place(&old.database.postgres) != place(&new.database.postgres) {
        return Err(Error::invalid(
            "the node's database is in Postgres already, so give the cluster that one",
        ));
    } else if node.config.is_cluster()
        || !["freshet.db", "lake/catalog.db", "streams"]
            .iter()
            .any(|it| old.data_dir.join(it).exists())
    {
        return Err(Error::invalid(format!(
            "{} holds no single node's data",
            old.data_dir.display()
        )));
    }
    let _alone = Lock::of_server(&old.data_dir)?
        .ok_or_else(|| Error::failed("the node's server is running").with_help("stop it first"))?;
    check(node, cluster, is_same_database)?;
    cluster.put(&Flag { name: IMPORTING.into(), is_on: true })?;
    let streams = node.export_streams(cluster)?;
    node.close_streams();
    let tables = node.wait(node.lake.tables())?;
    for name in &tables {
        node.wait(node.lake.relocate(name, &cluster.lake)).map_err(|it| it.context(name))?;
    }
    for (from, to) in [(&old.checkpoint_url, &new.checkpoint_url), (&old.logs.url, &new.logs.url)] {
        node.wait(copy(node.stores.open(from)?, cluster.stores.open(to)?))?;
    }
    if !is_same_database {
        node.wait(cluster.meta.import(&node.meta))?;
    }
    cluster.stores.cipher().reload()?;
    let mut records = cluster.all::<PipelineRecord>(&[])?;
    records.retain(|it| it.checkpoint_url == old.checkpoint_url);
    records.iter().try_for_each(|it| {
        cluster.put(&PipelineRecord { checkpoint_url: new.checkpoint_url.clone(), ..it.clone() })
    })?;
    cluster.put(&Flag { name: IMPORTING.into(), is_on: false })?;
    for name in ["freshet.db", "lake/catalog.db", "streams"]
        .into_iter()
        .filter(|it| old.data_dir.join(it).exists())
    {
        std::fs::rename(old.data_dir.join(name), old.data_dir.join(format!("{name}.imported")))?;
    }
    if std::fs::read_dir(node.files_dir()).is_ok_and(|mut it| it.next().is_some()) {
        reply.notice(&format!(
            "{} was not moved: share it among the members, and make it the first of `files.roots`",
            node.files_dir().display()
        ));
    }
    reply.text(&format!(
        "Imported {} tables, {streams} streams and {} pipelines.\n",
        tables.len(),
        records.len()
    ))
}
