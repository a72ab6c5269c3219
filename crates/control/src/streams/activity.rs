//! The stream `__activity`, which tells of changes to streams and pipelines. An event is written after its
//! change, so a crash in between loses it.

use std::sync::LazyLock;
use std::time::Duration;

use freshet_core::{Result, time};
use freshet_log::{Append, BatchBuilder};
use freshet_sql::parse::{self, CreateTable, Located, Statement};
use serde_json::json;

use crate::Freshet;

pub(crate) const ACTIVITY: &str = "__activity";
const MAX_DETAIL_BYTES: usize = 64 << 10;

pub(crate) fn declaration() -> Option<&'static Located> {
    static OWN: LazyLock<Option<Located>> = LazyLock::new(|| {
        let columns =
            "happened_at TIMESTAMPTZ, kind VARCHAR, name VARCHAR, action VARCHAR, detail VARCHAR";
        let options =
            "partitions = 1, compact = false, read_only = false, require_expected_offset = false";
        parse::script(&format!("CREATE STREAM {ACTIVITY} ({columns}) WITH ({options})")).ok()?.pop()
    });
    OWN.as_ref()
}

pub(super) fn table() -> Option<CreateTable> {
    let Statement::CreateTable(table) = &declaration()?.statement else { return None };
    Some(table.as_ref().clone())
}

impl Freshet {
    /// Does nothing in a process that doesn't have the streams.
    pub(crate) fn announce(&self, kind: &str, name: &str, action: &str, detail: Option<&str>) {
        let Some(stream) = self.streams.open.get().and_then(|it| it.log.stream(ACTIVITY)) else {
            return;
        };
        let (now, detail) =
            (self.clock.now(), detail.map(|it| &it[..it.floor_char_boundary(MAX_DETAIL_BYTES)]));
        let event = json!({"happened_at": time::display(now) + "Z", "kind": kind, "name": name, "action": action, "detail": detail});
        let write = async || -> Result<_> {
            let mut builder = BatchBuilder::default();
            builder.push(
                now / 1000,
                Some(name.as_bytes()),
                Some(event.to_string().as_bytes()),
                &[],
            )?;
            let batches = builder.finish().into_iter().map(|it| (0, it)).collect();
            stream
                .append(Append { batches, patience: Duration::from_secs(5), ..Append::default() })
                .await?
                .await
        };
        if let Err(error) = self.wait(write()) {
            tracing::warn!(%error, "could not write to {ACTIVITY}");
        }
    }
}
