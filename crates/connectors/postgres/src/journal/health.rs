//! What a saved journal says of its tables, and what the server says of its slot.

use freshet_core::Result;
use freshet_core::database::{Health, Stage, Standing};
use freshet_core::options::Size;
use serde_json::Value;

use super::lsn::Moment;
use super::slot::{self, Slot};
use super::state::{Feed, Phase, State};
use crate::client::Client;
use crate::connector::Postgres;

pub(crate) fn standings(saved: &Value) -> Result<Vec<Standing>> {
    let standing = |Feed { selection, table, phase, copies, .. }| {
        let (stage, detail) = match phase {
            Phase::Due(reason) => (Stage::Copying, Some(format!("about to start: {reason}"))),
            Phase::Copying(it) => {
                let done: u64 = it.done.iter().map(|it| it.len() as u64).sum();
                (Stage::Copying, Some(format!("{}%", 100 * done / u64::from(it.pages.max(1)))))
            }
            Phase::Following => (Stage::Following, None),
            Phase::Paused { is_held: true } => {
                (Stage::Paused, Some("the slot keeps its changes".into()))
            }
            Phase::Paused { .. } => (Stage::Paused, Some("it is copied anew when resumed".into())),
            Phase::SetAside { cause, .. } => (Stage::SetAside, Some(cause.to_string())),
            Phase::Dropped => (Stage::Dropped, None),
        };
        Standing {
            selection: selection.to_string(),
            table: table.to_string(),
            stage,
            detail,
            copies,
        }
    };
    Ok(State::load(saved)?.feeds.into_iter().map(standing).collect())
}

pub(crate) fn health(postgres: &Postgres, saved: &Value) -> Result<Health> {
    let state = State::load(saved)?;
    let mut health = postgres.with_client(|client| of(client, &state))?;
    let loss = state.last_loss.filter(|_| state.anchor.is_some_and(|it| !it.is_temporary));
    health.warnings.extend(loss.map(|it| format!("the tables were last copied anew because {it}")));
    Ok(health)
}

pub(super) fn of(client: &mut Client, state: &State) -> Result<Health> {
    let Some(anchor) = &state.anchor else { return Ok(Health::default()) };
    let (slot, now) = (Slot::read(client, &anchor.slot)?, Moment::now(client)?);
    let mut health = Health { slot: anchor.slot.clone(), ..Health::default() };
    // While the pipeline runs, the slot may be past any checkpoint that was read before.
    let floor = slot.as_ref().filter(|it| it.is_active).and_then(|it| it.confirmed);
    let floor = floor.unwrap_or_default().max(state.floor());
    let loss = match slot::system(client).is_some_and(|it| it != anchor.system) {
        true => Some("the server is another one".to_owned()),
        false => Slot::gap(slot.as_ref(), &anchor.slot, floor),
    };
    if let Some(loss) = loss {
        health.warnings.extend((!anchor.is_temporary).then(|| format!("changes are lost: {loss}")));
        return Ok(health);
    }
    let lag = now.lsn.bytes_past(state.position);
    health.lag_bytes = Some(lag);
    health.lag_seconds =
        Some(if lag == 0 { 0.0 } else { ((now.time - state.as_of).max(0) / 1000) as f64 / 1e3 });
    health.retained_bytes =
        slot.as_ref().and_then(|it| it.restart_lsn).map(|it| now.lsn.bytes_past(it));
    let retained = health.retained_bytes.unwrap_or(0);
    let is_at_risk = slot.is_some_and(|it| it.wal_status.as_deref() == Some("unreserved"));
    if retained >= state.warn_retained_wal || is_at_risk {
        let risk = if is_at_risk { ", and is about to be invalidated" } else { "" };
        let size = Size::mib(retained.div_ceil(1 << 20));
        health.warnings.push(format!("the slot {} retains {size} of WAL{risk}", anchor.slot));
    }
    Ok(health)
}
