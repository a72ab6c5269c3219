//! Writes Nexmark events as JSON lines, for `bench/run`. The same count gives the same bytes.
//!
//! This crate knows nothing of Freshet, so it builds in seconds.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;

/// 2024-01-01T00:00:00Z, in milliseconds.
const BASE_TIME: u64 = 1_704_067_200_000;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let events = arguments.first().and_then(|count| count.to_str()?.parse().ok());
    let (Some(events), [_, folder]) = (events, arguments.as_slice()) else {
        eprintln!("usage: freshet-nexmark EVENTS FOLDER");
        return ExitCode::from(2);
    };
    if let Err(error) = write(events, Path::new(folder)) {
        eprintln!("{}: {error}", folder.display());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn write(events: usize, folder: &Path) -> io::Result<()> {
    let create = |table: &str, part: u8| {
        fs::create_dir_all(folder.join(table))?;
        let file = File::create(folder.join(table).join(format!("{part}.json")))?;
        io::Result::Ok(BufWriter::with_capacity(1 << 20, file))
    };
    let (mut persons, mut auctions) = (create("person", 0)?, create("auction", 0)?);
    // Bids are dealt out in turn, as to a topic's partitions, so each file spans the whole time.
    let (mut bids, mut turn) = ([create("bid", 0)?, create("bid", 1)?], 0);
    let mut all_bids = create("bid-single", 0)?;

    let config = NexmarkConfig { base_time: BASE_TIME, ..NexmarkConfig::default() };
    for event in EventGenerator::new(config).take(events) {
        let (mut line, file) = match &event {
            Event::Person(person) => (serde_json::to_vec(person)?, &mut persons),
            Event::Auction(auction) => (serde_json::to_vec(auction)?, &mut auctions),
            Event::Bid(bid) => (serde_json::to_vec(bid)?, &mut bids[turn]),
        };
        line.push(b'\n');
        file.write_all(&line)?;
        if let Event::Bid(_) = event {
            all_bids.write_all(&line)?;
            turn = (turn + 1) % bids.len();
        }
    }
    // Syncing keeps the system from writing gigabytes back while the first query is timed.
    let mut files = bids.into_iter().chain([persons, auctions, all_bids]);
    files.try_for_each(|file| file.into_inner()?.sync_all())
}
