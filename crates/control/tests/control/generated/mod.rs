//! Generated queries over generated changes. A stream's output, folded into a table, must equal the
//! batch answer over the input so far: at several points, across restores, and with little memory.
//!
//! A seed fixes the query, the input and the runs, but not how the workers' threads interleave.
//!
//! | Variable | Sets |
//! |---|---|
//! | `FRESHET_CASES` | how many cases are run |
//! | `FRESHET_SEED` | the seed of the first |
//! | `FRESHET_STEP` | how far apart the seeds are: with 10, the default, each has its own query; with 1, ten share one |
//! | `FRESHET_QUERY` | a query to run in place of the generated ones, to narrow a failure down |

mod bench;
mod case;
mod dice;
mod expression;
mod input;
mod query;
mod sink;
mod source;
mod subquery;
mod time;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::Mutex;

use self::bench::Bench;
use self::case::{CASES_PER_QUERY, Case, Outcome, Planned};

const SHORT_FORM: u64 = 60;
/// A case spends much of its time waiting for its threads, so several run at once.
const LANES: usize = 4;
/// If no case ends for this long, those that are left hang.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
struct Counts {
    equal: u64,
    comparisons: usize,
    with_rows: u64,
    restored: u64,
    with_little_memory: u64,
    refused: u64,
    failed: u64,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |it| it.parse().expect(name))
}

#[test]
fn streams_equal_batches() {
    let cases = setting("FRESHET_CASES", SHORT_FORM);
    let step = setting("FRESHET_STEP", CASES_PER_QUERY);
    let seeds =
        (setting("FRESHET_SEED", 0)..).step_by(step as usize).take(cases as usize).collect_vec();
    let by_query = seeds.chunk_by(|a, b| a / CASES_PER_QUERY == b / CASES_PER_QUERY);
    let waiting = Arc::new(Mutex::new(VecDeque::from_iter(by_query.map(Vec::from))));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (sender, outcomes) = mpsc::channel();
    for _ in 0..LANES {
        let (runtime, sender) = (runtime.handle().clone(), sender.clone());
        let waiting = waiting.clone();
        let lane = move || {
            let (bench, sql) = (Bench::new(runtime).unwrap(), std::env::var("FRESHET_QUERY").ok());
            for seeds in std::iter::from_fn(|| waiting.lock().pop_front()) {
                let planned = Planned::new(&bench, seeds[0], sql.as_deref());
                for seed in seeds {
                    sender.send((seed, Case::new(seed, &planned).check(&bench))).unwrap();
                }
            }
        };
        std::thread::Builder::new().stack_size(64 << 20).spawn(lane).unwrap();
    }
    drop(sender);

    let (began, mut left) = (Instant::now(), BTreeSet::from_iter(seeds));
    let (mut counts, mut refusals) = (Counts::default(), BTreeMap::new());
    while let Ok((seed, outcome)) = outcomes.recv_timeout(PATIENCE) {
        left.remove(&seed);
        match outcome {
            Outcome::Equal { comparisons, has_rows, is_restored, is_tight } => {
                counts.equal += 1;
                counts.comparisons += comparisons;
                counts.with_rows += u64::from(has_rows);
                counts.restored += u64::from(is_restored);
                counts.with_little_memory += u64::from(is_tight);
            }
            Outcome::Refused(reason) => {
                counts.refused += 1;
                let kind: String = reason.chars().filter(|it| !it.is_numeric()).take(60).collect();
                refusals.entry(kind).or_insert((0, seed, reason)).0 += 1;
            }
            Outcome::Failed(report) => {
                counts.failed += 1;
                println!("{report}");
            }
        }
        if left.len().is_multiple_of(1000) {
            println!("{counts:?} after {:.0?}", began.elapsed());
        }
    }
    runtime.shutdown_background();
    for (count, seed, reason) in refusals.values() {
        println!("the batch refused {count}, such as seed {seed}: {reason:.300}");
    }
    assert!(left.is_empty(), "these never ended: {:?}", Vec::from_iter(left.iter().take(LANES)));
    assert_eq!(counts.failed, 0, "run one again with FRESHET_SEED=… FRESHET_CASES=1");
    assert!(counts.refused <= cases / 10 + 1, "too few queries were compared");
}
