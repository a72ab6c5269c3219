//! A pipeline meets one fault, at each step of its storage in turn, and is then run again. Every
//! table must hold each row once.

use std::path::Path;

use freshet_control::{Monitor, Request, Run, Script, Start};
use freshet_core::{ErrorKind, Result};
use freshet_faults::{Fault, Faults};

use crate::process::Process;

const PIPELINE: &str = "
    SET pipeline.allowed_restarts = 0;
    CREATE TABLE t (s BIGINT, ts TIMESTAMP AS (to_timestamp(s)), WATERMARK FOR ts AS ts) WITH (path = 'in.json');
    CREATE TABLE lake.n.copy AS SELECT s FROM t;
    CREATE TABLE lake.n.counts AS
    SELECT count(*) AS n FROM tumble(t, ts, INTERVAL '10 seconds') GROUP BY window_start, s % 2;";
const CHECK: &str = "
    SELECT array_agg(s ORDER BY s) FROM lake.n.copy;
    SELECT array_agg(n ORDER BY n) FROM lake.n.counts;
    SELECT string_agg(reason, ' ' ORDER BY position) FROM lake.freshet.rejects;";
/// What each run finds added. The first leaves a window open, and the second ends the input.
const INPUT: [&str; 2] = ["1 12 13 true", "14 2 25"];
const EXPECTED: [&str; 3] = ["[1,2,12,13,14,25]", "[1,1,1,2]", "decode late"];

fn process(dir: &Path, faults: &Faults, workers: usize, request: Request) -> Result<Vec<String>> {
    Process::start(dir, faults, vec![format!("pipeline.parallelism={workers}")])?.ask(request)
}

fn run(
    dir: &Path,
    faults: &Faults,
    workers: usize,
    start: Start,
    until_caught_up: bool,
) -> Result<()> {
    let script = &Script::new(PIPELINE, Some("p.sql".into()));
    let run = Run { script, name: "p".into(), start, until_caught_up, monitor: Monitor::default() };
    process(dir, faults, workers, Request::Run(run)).map(drop)
}

/// Runs the first load, the second, and then a reset, with `plan` striking the one that is `hit`.
/// Gives whether it struck.
fn scenario(hit: usize, plan: (u64, Fault)) -> bool {
    let dir = tempfile::tempdir().unwrap();
    let (dir, sound, faults) = (dir.path(), Faults::new(None), Faults::new(Some(plan)));
    let mut lines = String::new();
    for stage in 0..INPUT.len().max(hit + 1) {
        let added = INPUT.get(stage).into_iter().flat_map(|it| it.split(' '));
        lines.extend(added.map(|it| format!("{{\"s\": {it}}}\n")));
        std::fs::write(dir.join("in.json"), &lines).unwrap();
        let start = if stage < INPUT.len() {
            Start::Resume
        } else {
            Start::Reset { keep_rows: false, from: None }
        };
        if stage != hit {
            run(dir, &sound, 2, start, stage == 0).unwrap();
            continue;
        }
        let result = run(dir, &faults, 1, start, stage == 0);
        // What a run has reported as done must outlast the power too.
        faults.power_off();
        if let Err(error) = result {
            assert!(faults.struck() && error.kind() != ErrorKind::Internal, "{plan:?}: {error}");
            run(dir, &sound, 3, Start::Resume, stage == 0)
                .unwrap_or_else(|it| panic!("{plan:?}: {it}"));
        }
    }
    let script = &Script::new(CHECK, None);
    let found = process(
        dir,
        &sound,
        1,
        Request::Sql { script, parameters: &[], cancel: Default::default() },
    );
    assert_eq!(
        found.map_err(|it| it.to_string()),
        Ok(EXPECTED.map(String::from).into()),
        "{plan:?} in stage {hit}"
    );
    faults.struck()
}

/// `FRESHET_FAULT_STRIDE=1` tries every step; by default, each kind of fault tries every eighth.
fn sweep(fault: Fault, offset: u64) {
    let stride = std::env::var("FRESHET_FAULT_STRIDE").map_or(8, |it| it.parse().unwrap());
    for hit in 0..=INPUT.len() {
        let steps = (offset % stride..).step_by(stride as usize);
        let struck = steps.take_while(|step| scenario(hit, (*step, fault))).count();
        println!("{fault:?} struck stage {hit} at {struck} steps");
        assert!(struck as u64 * stride > 40);
    }
}

#[test]
fn power_loss() {
    sweep(Fault::PowerLoss, 0);
}

#[test]
fn a_failed_call() {
    sweep(Fault::Fail, 3);
}

#[test]
fn a_lost_reply() {
    sweep(Fault::LoseReply, 6);
}
