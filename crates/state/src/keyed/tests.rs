use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_core::Secrets;
use freshet_core::connector::Surroundings;
use freshet_store::Stores;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::merge::worth_merging;
use super::*;
use crate::{Checkpoints, KeyGroups, Manifest, Run, SavedState, StateKind};

/// One pipeline's folders.
struct Disk {
    runtime: Runtime,
    folder: TempDir,
    checkpoints: Checkpoints,
    /// That of the next checkpoint.
    sequence: u64,
    has_shortcut: bool,
}

impl Disk {
    fn new(has_shortcut: bool) -> Self {
        let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let around = Surroundings::new(
            folder.path().into(),
            Secrets::new(|_| None),
            runtime.handle().clone(),
        );
        let checkpoints =
            Checkpoints::new(Stores::new(around, vec![]).open("checkpoints").unwrap());
        Self { runtime, folder, checkpoints, sequence: 1, has_shortcut }
    }

    fn restore(&self, runs: &[Run], owned: &KeyGroups) -> Keyed {
        let Self { runtime, checkpoints, sequence, .. } = self;
        let spill = self.folder.path().join("spill");
        let found =
            Shortcut::find(checkpoints, *sequence, owned, &spill, 8 << 20, None, runtime.handle());
        let mut shortcut = found.unwrap().unwrap();
        shortcut.min_step = 40 << 10;
        let mut state = Keyed::new("test".into(), spill, self.has_shortcut.then_some(shortcut));
        runtime.block_on(state.restore(checkpoints, runs, owned)).unwrap();
        state
    }

    fn empty(&self) -> Keyed {
        self.restore(&[], &KeyGroups::ALL)
    }

    fn save(&mut self, state: &mut Keyed) -> Vec<Run> {
        self.take_checkpoint(state.save(self.sequence).unwrap())
    }

    /// It also deletes all other runs.
    fn take_checkpoint(&mut self, parts: Vec<Arc<Part>>) -> Vec<Run> {
        let Self { runtime, checkpoints, sequence, .. } = self;
        let write = |it| runtime.block_on(checkpoints.write_part(*sequence, KeyGroups::ALL, it));
        let runs = parts.into_iter().map(write).collect::<Result<Vec<_>>>().unwrap();
        let (kind, meaning, header) = (StateKind::Operator, String::new(), ().into());
        let states = [(String::new(), SavedState { kind, meaning, header, runs: runs.clone() })];
        let manifest =
            Manifest { sequence: *sequence, states: states.into(), ..Manifest::default() };
        runtime.block_on(checkpoints.clean(&manifest)).unwrap();
        *sequence += 1;
        runs
    }
}

fn key(bytes: &[u8; 4]) -> Key<'_> {
    Key::new(bytes[0].wrapping_mul(37), bytes)
}

fn contents(bag: &[u8]) -> BTreeMap<Vec<u8>, i64> {
    let mut all = BTreeMap::new();
    Items(bag).for_each(|(item, weight)| *all.entry(item.to_vec()).or_default() += weight);
    all
}

#[test]
fn it_agrees_with_a_map_through_spills_and_restores() {
    agrees_with_a_map(Disk::new(false));
    agrees_with_a_map(Disk::new(true));
}

fn agrees_with_a_map(mut disk: Disk) {
    let mut rng = StdRng::seed_from_u64(3);
    let (mut state, mut model) = (disk.empty(), BTreeMap::<_, BTreeMap<Vec<u8>, i64>>::new());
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
            0..500 => state.tidy(),
            500..600 => state.store_growth().unwrap(),
            600..610 if step > 20_000 => state.spill().unwrap(),
            610..620 => drop(disk.save(&mut state)),
            630 | 631 if step > 20_000 => {
                let runs = disk.take_checkpoint(state.into_parts(disk.sequence).unwrap());
                state = disk.restore(&runs, &KeyGroups::ALL);
            }
            _ => {}
        }
    }
    let (runs, mut found) = (disk.save(&mut state), BTreeMap::new());
    for worker in 0..3 {
        let share = disk.restore(&runs, &KeyGroups::of_worker(worker, 3));
        let keep = |key: Key, value: &[u8]| {
            assert!(found.insert(key.bytes.try_into().unwrap(), contents(value)).is_none());
            Ok(())
        };
        share.scan_restored(keep).unwrap();
    }
    model.retain(|_, items| !items.is_empty());
    assert_eq!(found, model);
}

#[test]
fn a_checkpoint_stores_only_what_changed() {
    let mut disk = Disk::new(false);
    let mut state = disk.empty();
    let write = |state: &mut Keyed, every| {
        for id in (0..20_000u32).step_by(every).map(u32::to_le_bytes) {
            let handle = state.open(key(&id)).unwrap();
            state.put(handle, &[&every.to_le_bytes()]).unwrap();
        }
    };
    write(&mut state, 1);
    let first = disk.save(&mut state);
    write(&mut state, 100);
    let second = disk.save(&mut state);
    assert_eq!((&second[..1], second[1].rows, second.len()), (&first[..], 200, 2));
}

#[test]
fn what_is_stored_while_a_checkpoint_is_taken_is_written_once_and_outlives_that() {
    let mut disk = Disk::new(true);
    let (mut state, mut ids) = (disk.empty(), (0u32..).map(u32::to_le_bytes));
    let mut grow = |state: &mut Keyed| {
        ids.by_ref().take(100).for_each(|id| state.add(key(&id), &[id[0]; 1000], 1).unwrap());
        state.store_growth().unwrap();
    };
    grow(&mut state);
    let handed_over = state.save(disk.sequence).unwrap();
    grow(&mut state);
    let ahead = state.segments[1].parts[0].clone();
    while ahead.run.get().is_none() {
        std::thread::yield_now();
    }
    assert_eq!(disk.take_checkpoint(handed_over).len(), 1);
    state.spill().unwrap();
    let runs = disk.save(&mut state);
    assert_eq!(runs.get(1), ahead.run.get());
    for mut state in [state, disk.restore(&runs, &KeyGroups::ALL)] {
        for id in (0..200u32).map(u32::to_le_bytes) {
            let handle = state.open(key(&id)).unwrap();
            assert_eq!(Vec::from_iter(state.items(handle)), [(&[id[0]; 1000][..], 1)]);
        }
    }
    assert!(!disk.folder.path().join("spill").exists());

    let mut state = disk.restore(&runs, &KeyGroups::ALL);
    disk.runtime.block_on(disk.checkpoints.delete_all()).unwrap();
    let error = state.open(key(&[0; 4])).unwrap_err().to_string();
    assert!(error.contains(&runs[0].file) && error.contains("it is missing"), "{error}");
}

#[test]
fn a_state_that_is_dropped_deletes_what_no_checkpoint_was_given() {
    let mut disk = Disk::new(true);
    let (mut state, mut runs) = (disk.empty(), Vec::new());
    for id in [[1; 4], [2; 4]] {
        runs = disk.save(&mut state);
        state.add(key(&id), &[0; 100_000], 1).unwrap();
        state.store_growth().unwrap();
    }
    while state.segments[1].parts[0].run.get().is_none() {
        std::thread::yield_now();
    }
    let folder = disk.folder.path().join("checkpoints");
    let count = || folder.join("state").read_dir().unwrap().count();
    assert_eq!(count(), 2);
    drop(state);
    assert!(count() == 1 && folder.join(&runs[0].file).exists());
}

#[test]
fn large_segments_are_merged_once_that_pays_or_they_are_many() {
    let (small, large) = ([1 << 20; 8], [100 << 20; 40]);
    assert_eq!(worth_merging(&small[..7], 0, usize::MAX), None);
    assert_eq!(worth_merging(&[&large[..20], &small].concat(), 0, usize::MAX), Some(20));
    assert_eq!(worth_merging(&large[..39], 0, usize::MAX), None);
    assert_eq!(worth_merging(&large[..8], 400 << 20, usize::MAX), Some(0));
    assert_eq!(worth_merging(&large, 0, usize::MAX), Some(0));
    assert_eq!(worth_merging(&large, 4000 << 20, 1000 << 20), Some(30));
}

#[test]
fn a_compaction_gives_up_before_it_fills_the_disk_and_comes_again_once_there_is_room() {
    let disk = Disk::new(false);
    let (mut state, item) = (disk.empty(), vec![7; 1 << 20]);
    let grow = |state: &mut Keyed, ids: std::ops::Range<u32>| {
        for id in ids {
            state.add(key(&id.to_le_bytes()), &item, 1).unwrap();
            state.add(key(&(id + 100).to_le_bytes()), &item, 1).unwrap();
            state.spill().unwrap();
            while state.compaction.as_ref().is_some_and(|it| !it.is_done()) {
                std::thread::yield_now();
            }
        }
        (state.segments.len(), state.compaction.is_some())
    };
    state.folders.free = |_| 12 << 20;
    assert_eq!(grow(&mut state, 0..8), (8, true));
    assert_eq!(grow(&mut state, 8..10), (10, false));
    state.folders.free = |_| 100 << 20;
    assert_eq!(grow(&mut state, 10..12), (2, false));
    for id in (0..12u32).chain(100..112).map(u32::to_le_bytes) {
        let handle = state.open(key(&id)).unwrap();
        assert!(state.items(handle).eq([(item.as_slice(), 1)]));
    }
}

#[test]
fn runs_of_one_checkpoint_each_dont_pile_up_segments() {
    let (mut disk, mut runs, ids) = (Disk::new(false), Vec::new(), [[1; 4], [2; 4]]);
    for run in 0..100 {
        let mut state = disk.restore(&runs, &KeyGroups::ALL);
        ids.iter().for_each(|id| state.add(key(id), &[run], 1).unwrap());
        runs = disk.take_checkpoint(state.into_parts(disk.sequence).unwrap());
        assert!(runs.len() <= 81);
    }
    let mut state = disk.restore(&runs, &KeyGroups::ALL);
    let handle = state.open(key(&ids[0])).unwrap();
    assert_eq!(state.items(handle).count(), 100);
}

#[test]
fn keys_that_never_repeat_level_off_under_a_ttl() {
    let disk = Disk::new(false);
    for spills in [false, true] {
        let (mut state, mut most) = (disk.empty(), 0);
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
