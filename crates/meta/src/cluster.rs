//! Who is in a cluster, who leads it, and where its pipelines run.
//!
//! A member's row is also its licence to write. Each of its writes first locks that row, so once the row is
//! deleted, nothing more of that member lands, however long it was frozen and whatever it believes.

use std::time::Duration;

use freshet_core::time::Micros;
use freshet_core::{Cause, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{Executor, PgConnection, Row};
use uuid::Uuid;

use crate::records::as_json;
use crate::{Meta, Record};

const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Each start of a process has another.
    pub id: Uuid,
    pub name: String,
    pub role: Role,
    /// As `host:port`.
    pub address: String,
    /// What those who call it must show.
    pub token: Uuid,
    pub version: String,
    /// How a server lets clients in.
    pub doors: String,
    /// The settings that all members must have alike, one on each line.
    pub shares: String,
    pub slots: u64,
    /// Set if it was started for one run.
    pub placement: Option<Uuid>,
    pub is_draining: bool,
    pub started_at: Micros,
    /// By the database's clock.
    pub beat_at: Micros,
}

impl Record for Member {
    const TABLE: &str = "members";
    const KEY: &[&str] = &["id"];
    const ORDER: &[&str] = &["started_at"];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Server,
    Worker,
}

/// One run of a pipeline, and the members that have it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub pipeline: String,
    pub id: Uuid,
    pub version: u64,
    /// As it was asked for.
    pub parallelism: u64,
    /// On each host.
    pub threads: u64,
    /// None while they are being started.
    #[serde(with = "as_json")]
    pub hosts: Vec<Uuid>,
}

impl Record for Placement {
    const TABLE: &str = "placements";
    const KEY: &[&str] = &["pipeline"];
}

/// The cluster at one moment.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Census {
    /// By the database's clock.
    pub now: Micros,
    pub members: Vec<Member>,
    /// Who holds the lease, or last did.
    pub leader: Option<Uuid>,
    pub term: u64,
    pub placements: Vec<Placement>,
}

/// A connection for heartbeats alone, so that they wait for nothing else.
pub struct Pulse {
    meta: Meta,
    session: Option<PgConnection>,
}

impl Pulse {
    /// Says that a member is alive, if it still is one, and gives up after `patience`.
    pub async fn beat(
        &mut self,
        id: Uuid,
        is_draining: bool,
        patience: Duration,
    ) -> Result<Census> {
        let (database, session) = (&self.meta.0, self.session.take());
        // It is one transaction, which is sent whole, so a member that freezes holds no lock.
        let sql = format!(
            "UPDATE members SET beat_at = {NOW}, is_draining = {is_draining} WHERE id = '{id}';
            SELECT json_build_object('now', {NOW}, 'leader', (SELECT holder FROM leases WHERE name = 'leader'),
                'term', coalesce((SELECT term FROM leases WHERE name = 'leader'), 0),
                'members', (SELECT coalesce(json_agg(it ORDER BY started_at, id), '[]') FROM members it),
                'placements', (SELECT coalesce(json_agg(it ORDER BY pipeline), '[]') FROM placements it))::text"
        );
        let beat = async {
            let mut session = match session {
                Some(it) => it,
                None => database.session().await?,
            };
            let rows = session.fetch_all(sql.as_str()).await.map_err(|it| database.explain(it))?;
            let text = rows.last().and_then(|it| it.try_get::<&str, _>(0).ok()).unwrap_or_default();
            let census = serde_json::from_str(text)
                .map_err(|it| Error::data(it).context(database.place()))?;
            Ok::<_, Error>((session, census))
        };
        let (session, census) =
            tokio::time::timeout(patience, beat).await.map_err(|_| database.silent())??;
        self.session = Some(session);
        Ok(census)
    }
}

/// What begins each of a member's transactions. It gives a row, unless that member has been expelled.
pub(crate) fn licence(member: Uuid) -> String {
    // One that freezes within its transaction must not keep others from expelling it.
    format!(
        "SET LOCAL idle_in_transaction_session_timeout = '5s'; SELECT 1 FROM freshet.members WHERE id = '{member}' FOR KEY SHARE"
    )
}

pub fn expelled() -> Error {
    Error::unavailable("this process is no longer a member of the cluster").because(Cause::Fenced)
}

impl Meta {
    pub fn pulse(&self) -> Pulse {
        Pulse { meta: self.clone(), session: None }
    }

    /// From now on this process writes only for as long as it is this member.
    pub async fn join(&self, member: &Member) -> Result<()> {
        let now = self.0.read(&format!("SELECT {NOW} AS now"), &[]).await?;
        let beat_at = now.first().and_then(|it| it["now"].as_i64()).unwrap_or_default();
        self.put(&Member { beat_at, ..member.clone() }).await?;
        self.0.member.get_or_init(|| member.id);
        Ok(())
    }

    /// For those who write to the same database by other ways. See the module.
    pub fn licence(&self) -> Option<String> {
        self.0.member.get().copied().map(licence)
    }

    /// Unless it has given a heartbeat since it was seen so.
    pub async fn expel(&self, seen: &Member) -> Result<()> {
        self.0
            .write(
                "DELETE FROM members WHERE id = ? AND beat_at = ?",
                &[json!(seen.id), json!(seen.beat_at)],
            )
            .await
    }

    /// Takes the lease, if it is still in `term` and its holder is no member. The next census tells.
    pub async fn stand(&self, id: Uuid, term: u64) -> Result<()> {
        let sql = "INSERT INTO leases VALUES ('leader', ?, 1) ON CONFLICT (name)
            DO UPDATE SET holder = excluded.holder, term = leases.term + 1
            WHERE leases.term = ? AND leases.holder NOT IN (SELECT id FROM members)";
        self.0.write(sql, &[json!(id), json!(term)]).await
    }

    /// Leaves a later placement of its pipeline as it is.
    pub async fn unplace(&self, id: Uuid) -> Result<()> {
        self.0.write("DELETE FROM placements WHERE id = ?", &[json!(id)]).await
    }

    /// Copies all that a single node has declared and recorded, over what an earlier attempt has.
    pub async fn import(&self, node: &Self) -> Result<()> {
        for table in crate::migrations::OF_A_NODE {
            self.0.write(&format!("DELETE FROM {table}"), &[]).await?;
            // In SQLite's own order, which is that of the definitions.
            let rows = node.0.read(&format!("SELECT * FROM {table} ORDER BY rowid"), &[]).await?;
            for some in rows.chunks(500) {
                let kept = |row: &serde_json::Value| {
                    let fields =
                        row.as_object().into_iter().flatten().filter(|it| it.0 != "position");
                    Vec::from_iter(
                        fields.map(|(name, value)| (format!("\"{name}\""), value.clone())),
                    )
                };
                let names = Vec::from_iter(kept(&some[0]).into_iter().map(|it| it.0));
                let marks =
                    vec![format!("({})", vec!["?"; names.len()].join(", ")); some.len()].join(", ");
                let values = Vec::from_iter(some.iter().flat_map(kept).map(|it| it.1));
                self.0
                    .write(
                        &format!("INSERT INTO {table} ({}) VALUES {marks}", names.join(", ")),
                        &values,
                    )
                    .await?;
            }
        }
        Ok(())
    }
}
