use std::collections::BTreeMap;

use freshet_core::Secrets;
use freshet_core::connector::Surroundings;
use freshet_store::Stores;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use super::*;
use crate::{Checkpoints, KeyGroups, Run};

fn checkpoints(folder: &TempDir) -> Checkpoints {
    let (working_dir, runtime) = (folder.path().to_owned(), tokio::runtime::Handle::current());
    let around = Surroundings::new(working_dir, Secrets::new(|_| None), runtime);
    Checkpoints::new(Stores::new(around, vec![]).open("checkpoints").unwrap())
}

fn empty(folder: &TempDir) -> Keyed {
    Keyed::new("test".into(), folder.path().join("spill"))
}

fn key(bytes: &[u8; 4]) -> Key<'_> {
    Key::new(bytes[0].wrapping_mul(37), bytes)
}

async fn save(state: &mut Keyed, to: &Checkpoints) -> Vec<Run> {
    store(state.save().unwrap(), to).await
}

async fn store(parts: Vec<std::sync::Arc<Part>>, to: &Checkpoints) -> Vec<Run> {
    let mut runs = Vec::new();
    for part in parts {
        runs.push(to.write_part(1, KeyGroups::ALL, part).await.unwrap());
    }
    runs
}

fn contents(bag: &[u8]) -> BTreeMap<Vec<u8>, i64> {
    let mut all = BTreeMap::new();
    Items(bag).for_each(|(item, weight)| *all.entry(item.to_vec()).or_default() += weight);
    all
}

#[tokio::test]
async fn it_agrees_with_a_map_through_spills_and_restores() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoints, mut rng) = (checkpoints(&folder), StdRng::seed_from_u64(3));
    let (mut state, mut model) = (empty(&folder), BTreeMap::<_, BTreeMap<Vec<u8>, i64>>::new());
    for step in 0..60_000 {
        let most = if rng.random() { 20u32 } else { 3000 };
        let id = rng.random_range(0..most).to_le_bytes();
        let (own, item) = (model.entry(id).or_default(), vec![7; rng.random_range(0..5) * 60]);
        match rng.random_range(0..20) {
            0 => {
                state.remove(key(&id)).unwrap();
                own.clear();
            }
            1..5 => {
                let found = state.find(key(&id)).unwrap();
                assert_eq!(found.map(|it| contents(state.value(it))).unwrap_or_default(), *own);
            }
            5..12 if let Some(weight) = own.remove(&item) => {
                state.add(key(&id), &item, -weight).unwrap();
            }
            _ => {
                state.add(key(&id), &item, 2).unwrap();
                *own.entry(item).or_default() += 2;
            }
        }
        match rng.random_range(0..6000) {
            0..600 => state.tidy(),
            600..610 if step > 20_000 => state.spill().unwrap(),
            610..630 => drop(state.save().unwrap()),
            630 if step > 20_000 => {
                let parts = std::mem::replace(&mut state, empty(&folder)).into_parts();
                let runs = store(parts.unwrap(), &checkpoints).await;
                state.restore(&checkpoints, &runs, &KeyGroups::ALL).await.unwrap();
            }
            _ => {}
        }
    }
    let (runs, mut found) = (save(&mut state, &checkpoints).await, BTreeMap::new());
    for worker in 0..3 {
        let mut share = empty(&folder);
        share.restore(&checkpoints, &runs, &KeyGroups::of_worker(worker, 3)).await.unwrap();
        let keep = |key: Key, value: &[u8]| {
            assert!(found.insert(key.bytes.try_into().unwrap(), contents(value)).is_none());
            Ok(())
        };
        share.scan_restored(keep).unwrap();
    }
    model.retain(|_, items| !items.is_empty());
    assert_eq!(found, model);
}

#[tokio::test]
async fn a_checkpoint_stores_only_what_changed() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoints, mut state) = (checkpoints(&folder), empty(&folder));
    let write = |state: &mut Keyed, every| {
        for id in (0..20_000u32).step_by(every).map(u32::to_le_bytes) {
            let handle = state.open(key(&id)).unwrap();
            state.put(handle, &[&every.to_le_bytes()]).unwrap();
        }
    };
    write(&mut state, 1);
    let first = save(&mut state, &checkpoints).await;
    write(&mut state, 100);
    let second = save(&mut state, &checkpoints).await;
    assert_eq!((&second[..1], second[1].rows, second.len()), (&first[..], 200, 2));
}

#[tokio::test]
async fn runs_of_one_checkpoint_each_dont_pile_up_segments() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoints, mut runs, ids) = (checkpoints(&folder), Vec::new(), [[1; 4], [2; 4]]);
    for run in 0..60 {
        let mut state = empty(&folder);
        state.restore(&checkpoints, &runs, &KeyGroups::ALL).await.unwrap();
        ids.iter().for_each(|id| state.add(key(id), &[run], 1).unwrap());
        runs = store(state.into_parts().unwrap(), &checkpoints).await;
        assert!(runs.len() <= 41);
    }
    let mut state = empty(&folder);
    state.restore(&checkpoints, &runs, &KeyGroups::ALL).await.unwrap();
    let handle = state.open(key(&ids[0])).unwrap();
    assert_eq!(state.items(handle).count(), 60);
}

#[test]
fn keys_that_never_repeat_level_off_under_a_ttl() {
    let folder = tempfile::tempdir().unwrap();
    for spills in [false, true] {
        let (mut state, mut most) = (empty(&folder), 0);
        for second in 0..400u32 {
            state.set_time(i64::from(second) * 1_000_000, Some(10_000_000)).unwrap();
            for id in (second * 100..(second + 1) * 100).map(u32::to_le_bytes) {
                state.add(key(&id), &[1; 20], 1).unwrap();
            }
            if spills {
                state.spill().unwrap();
            }
            while state.compaction.as_ref().is_some_and(|it| !it.is_done()) {
                std::thread::yield_now();
            }
            most = most.max(state.memory() + state.bytes_on_disk());
        }
        assert!(most < 400_000, "{most}");
        assert!(state.find(key(&39_100u32.to_le_bytes())).unwrap().is_some());
        assert!(state.find(key(&38_000u32.to_le_bytes())).unwrap().is_none());
    }
}
