//! Writers that retry, a stream, and a pipeline from it into a lake table and a second stream, on a disk that
//! tears writes, drops unsynced ones, fails and fills up. `FRESHET_LIVES` sets how often the power goes.

use std::path::Path;
use std::time::Duration;

use freshet_control::{Monitor, Opened, Produce, Request, Run, Script, Start};
use freshet_core::{ErrorKind, Result};
use freshet_faults::{Fault, Faults};
use freshet_log::{Append, Appended, Batch, BatchBuilder};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::process::Process;

const STREAMS: &str = "
    CREATE STREAM s (writer INT, n BIGINT, k INT, pad VARCHAR) WITH (partitions = 3, key = 'k', segment_bytes = '16KiB');
    CREATE STREAM second (writer INT, n BIGINT) WITH (partitions = 2, key = 'n');";
const PIPELINE: &str = r#"
    SET pipeline.allowed_restarts = 0;
    CREATE TABLE lake.n.copy AS SELECT writer, n, _partition, _offset FROM "s$records";
    INSERT INTO second SELECT writer, n FROM "s$records";"#;
const BATCH: u64 = 10;

/// The even ones write as HTTP's clients do, to all partitions. The odd ones are idempotent producers.
struct Writer {
    id: u64,
    producer: i64,
    acknowledged: u64,
}

impl Writer {
    fn append(&self, stream: &Opened) -> Result<Append> {
        let (id, first) = (self.id, self.acknowledged * BATCH);
        let records = (first..first + BATCH)
            .map(|n| format!(r#"{{"writer":{id},"n":{n},"k":{n},"pad":"{:>100}"}}"#, ""));
        if id % 2 == 0 {
            return stream.prepare(
                &Produce::default(),
                String::from_iter(records).as_bytes(),
                Some(format!("{id} {first}")),
                |_| Ok(()),
            );
        }
        let mut builder = BatchBuilder::default();
        records.for_each(|it| _ = builder.push(0, None, Some(it.as_bytes()), &[]));
        let mut bytes = builder.finish()[0].bytes().to_vec();
        bytes[43..57].copy_from_slice(
            &[&self.producer.to_be_bytes()[..], &[0; 2], &(first as u32).to_be_bytes()].concat(),
        );
        let crc = crc32c::crc32c(&bytes[21..]);
        bytes[17..21].copy_from_slice(&crc.to_be_bytes());
        Ok(Append {
            batches: vec![(0, Batch::parse(bytes.into())?)],
            patience: Duration::from_secs(60),
            ..Append::default()
        })
    }

    /// A failure leaves the batch to be sent again.
    fn write(&mut self, process: &Process, attempts: usize) -> Result<()> {
        let stream = process.session().stream("s", freshet_control::Intent::Append)?;
        for _ in 0..attempts {
            let append = self.append(&stream)?;
            match process.runtime.block_on(async { stream.stream.append(append).await?.await }) {
                Ok(Appended::Stored(_) | Appended::Repeated(_)) => self.acknowledged += 1,
                Ok(refusal) => panic!("writer {} got {refusal:?}", self.id),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}"),
            }
        }
        Ok(())
    }
}

fn start(dir: &Path, faults: &Faults) -> Process {
    let set =
        ["streams.max-buffer=1MiB", "streams.cleaner-interval=20ms", "pipeline.parallelism=2"];
    Process::start(dir, faults, set.map(String::from).into()).unwrap()
}

fn sql(process: &Process, text: &str) -> Vec<String> {
    process
        .ask(Request::Sql {
            script: &Script::new(text, None),
            parameters: &[],
            cancel: Default::default(),
        })
        .unwrap()
}

fn work(process: &Process, writers: &mut [Writer], attempts: usize) -> Result<()> {
    process.session().open_streams()?;
    std::thread::scope(|scope| {
        writers
            .iter_mut()
            .for_each(|it| _ = scope.spawn(move || it.write(process, attempts).unwrap()))
    });
    let script = &Script::new(PIPELINE, Some("p.sql".into()));
    let run = Run {
        script,
        name: "p".into(),
        start: Start::Resume,
        until_caught_up: true,
        monitor: Monitor::default(),
    };
    process.ask(Request::Run(run)).map(drop)
}

#[test]
fn each_acknowledged_record_is_there_once_and_in_order() {
    let (dir, sound) = (tempfile::tempdir().unwrap(), Faults::new(None));
    let (dir, mut chance) = (dir.path(), StdRng::seed_from_u64(7));
    sql(&start(dir, &sound), STREAMS);
    let now = freshet_core::time::Clock::system().now();
    let mut writers =
        [0, 1, 2, 3].map(|id| Writer { id, producer: now + id as i64, acknowledged: 0 });
    let (lives, mut struck) =
        (std::env::var("FRESHET_LIVES").map_or(40, |it| it.parse().unwrap()), 0);
    for life in 0..lives {
        let fault =
            [Fault::PowerLoss, Fault::DiskFull, Fault::PowerLoss, Fault::Fail, Fault::LoseReply]
                [life % 5];
        let steps = if chance.random() { 40 } else { 400 };
        let faults = Faults::new(Some((chance.random_range(0..steps), fault))).tearing(life as u64);
        let process = start(dir, &faults);
        for _ in 0..2 {
            let worked = work(&process, &mut writers, 5);
            assert!(
                worked.as_ref().map_or_else(
                    |it| faults.struck()
                        && ![ErrorKind::Internal, ErrorKind::Data].contains(&it.kind()),
                    |()| true
                ),
                "life {life}: {worked:?}"
            );
            faults.free_up();
        }
        // Closing flushes, so that faults strike there too.
        if chance.random() {
            faults.power_off();
        }
        drop(process);
        faults.power_off();
        struck += usize::from(faults.struck());
    }
    assert!(struck > lives / 2);

    let process = start(dir, &sound);
    work(&process, &mut writers, 1).unwrap();
    let expected = writers
        .map(|it| format!("{0} {0} {1} 0", it.acknowledged * BATCH, it.acknowledged * BATCH - 1));
    for table in [r#""s$records""#, "lake.n.copy", r#""second$records""#] {
        // Two workers write the second stream side by side.
        let is_back = if table.contains("second") {
            "false"
        } else {
            "n < lag(n) OVER (PARTITION BY writer, _partition ORDER BY _offset)"
        };
        let summary =
            "concat_ws(' ', count(*), count(DISTINCT n), max(n), count(*) FILTER (WHERE is_back))";
        let query = format!(
            "SELECT {summary} FROM (SELECT *, {is_back} AS is_back FROM {table}) GROUP BY writer ORDER BY writer"
        );
        assert_eq!(sql(&process, &query), expected, "{table}");
    }
}
