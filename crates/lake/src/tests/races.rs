//! A commit that other writers keep overtaking.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use freshet_core::ErrorKind;
use iceberg::TableUpdate;

use super::*;
use crate::commit::{Change, Proposal, delays};

/// Sets a property. During so many of its attempts, another process commits first.
struct Losing {
    key: &'static str,
    rival: Lake,
    races: AtomicI64,
}

#[async_trait]
impl Change for Losing {
    async fn propose(&self, table: &Version, _: &mut Vec<String>) -> Result<Option<Proposal>> {
        if self.races.fetch_sub(1, Ordering::Relaxed) > 0 {
            let winning = Self { key: "rival", rival: self.rival.clone(), races: 0.into() };
            self.rival.commit(&table.name, &winning).await?;
        }
        let updates = HashMap::from([(self.key.to_owned(), Uuid::new_v4().to_string())]);
        let updates = vec![TableUpdate::SetProperties { updates }];
        Ok(Some(Proposal { updates, ..Proposal::default() }))
    }
}

#[test]
fn a_commit_may_lose_200_races_and_no_more() {
    let world = World::new();
    world.append(&*world.plain_sink(), "p", ids([1]));
    let commit = |key, races: i64| {
        let change = Losing { key, rival: world.lake(), races: races.into() };
        let (lake, mut at_once) = (world.lake(), delays().map(|_| Duration::ZERO));
        world.wait(lake.commit_with(&name(), &change, &mut at_once)).map(drop)
    };
    commit("inside", 200).unwrap();
    let refusal = commit("past", 201).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    assert!(refusal.to_string().contains("200 times in a row"), "{refusal}");
    let table = world.version();
    assert!(table.property("inside").is_some() && table.property("past").is_none());
    assert_eq!(world.ids(), [1]);
}
