//! Measures decoding and encoding on one core, from memory, with Nexmark's bids.
//!
//! `cargo run --release -p freshet-formats --example speed [CASE]`

use std::hint::black_box;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use bytes::Bytes;
use freshet_core::{Error, Result};
use freshet_formats::{Format, Inference, TextDecoder, TextOptions, TextReader, encode};
use nexmark::EventGenerator;
use nexmark::event::{Event, EventType};
use serde_json::{Map, Value, json};

const BIDS: usize = 200_000;
const ROUNDS: usize = 15;

type Bid = Map<String, Value>;

fn bids() -> Vec<Bid> {
    let events = EventGenerator::default().with_type_filter(EventType::Bid).take(BIDS);
    let bids = events
        .filter_map(|event| if let Event::Bid(bid) = event { Some(json!(bid)) } else { None });
    bids.filter_map(|bid| bid.as_object().cloned()).collect()
}

fn lines(bids: &[Bid], change: impl Fn(&mut Bid, usize)) -> String {
    let line = |(at, bid): (usize, &Bid)| {
        let mut bid = bid.clone();
        change(&mut bid, at.wrapping_mul(0x9e37_79b9).wrapping_pow(3) >> 16);
        format!("{}\n", Value::Object(bid))
    };
    bids.iter().enumerate().map(line).collect()
}

/// The shortest of several runs, in seconds.
fn best(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..ROUNDS).try_fold(f64::MAX, |best, _| {
        let start = Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}

fn decoder(format: Format, sample: &Bytes, wanted: Option<&[&str]>) -> Result<Arc<TextDecoder>> {
    let options = TextOptions::default();
    let mut inference = Inference::new(format, &options);
    inference.add("bids", Box::new(Cursor::new(sample.clone())), false)?;
    let columns = inference.finish()?;
    let is_wanted =
        |at: &usize| wanted.is_none_or(|it| it.contains(&columns.field(*at).name().as_str()));
    let wanted: Vec<_> = (0..columns.fields().len()).filter(is_wanted).collect();
    TextDecoder::new(format, &options, columns, &wanted, false)
}

fn read(file: &Bytes, decoder: &Arc<TextDecoder>, mut take: impl FnMut(RecordBatch)) -> Result<()> {
    let input = Box::new(Cursor::new(file.clone()));
    let mut reader = TextReader::open("bids".into(), input, decoder.clone(), None, false)?;
    while let Some(chunk) = reader.next(512 << 10)? {
        let (decoded, _) = chunk.decode()?;
        decoded.bad.first().map_or(Ok(()), |bad| Err(Error::data(&bad.error)))?;
        take(decoded.rows);
    }
    Ok(())
}

fn measure(case: &str, format: Format, files: &[Bytes]) -> Result<()> {
    let bytes = files.iter().map(Bytes::len).sum::<usize>() as f64;
    print!("{case:<14} {:>5.0} bytes a row", bytes / BIDS as f64);
    for (name, wanted) in [("two columns", Some(&["auction", "price"][..])), ("all", None)] {
        let decoder = decoder(format, &files[0], wanted)?;
        let seconds = best(|| {
            files.iter().try_for_each(|it| read(it, &decoder, |rows| drop(black_box(rows))))
        })?;
        print!("   {name} {:5.2} GB/s", bytes / seconds / 1e9);
    }
    println!();
    Ok(())
}

fn main() -> Result<()> {
    let only = std::env::args().nth(1);
    let is_chosen = |case: &str| only.as_deref().is_none_or(|only| only == case);
    let bids = bids();
    let plain = lines(&bids, |_, _| {});
    let shuffle = |bid: &mut Bid, dice: usize| {
        let mut members: Vec<_> = std::mem::take(bid).into_iter().collect();
        (1..7).for_each(|at| members.swap(at, (dice >> (4 * at)) % (at + 1)));
        bid.extend(members);
    };
    let nullify = |bid: &mut Bid, dice: usize| {
        bid.values_mut()
            .enumerate()
            .filter(|(at, _)| (dice >> (2 * at)).is_multiple_of(4))
            .for_each(|(_, it)| *it = Value::Null);
    };
    let nest = |bid: &mut Bid, dice: usize| {
        bid["extra"] = json!({"tags": ["a", "bc"], "at": {"x": dice % 999, "y": 0.25}})
    };
    let cases: [(&str, &dyn Fn() -> String); 7] = [
        ("plain", &|| plain.clone()),
        ("spaced", &|| plain.replace("\":", "\": ").replace(",\"", ", \"")),
        ("shuffled", &|| lines(&bids, shuffle)),
        ("nulls", &|| lines(&bids, nullify)),
        ("long-strings", &|| {
            lines(&bids, |bid, dice| bid["extra"] = "word ".repeat(100 + dice % 99).into())
        }),
        ("nested", &|| lines(&bids, nest)),
        ("array", &|| format!("[{}]", plain.trim_end().replace('\n', ","))),
    ];
    for (case, make) in cases.iter().filter(|(case, _)| is_chosen(case)) {
        measure(case, Format::Json, &[make().into()])?;
    }
    if is_chosen("tiny-files") {
        let lines: Vec<_> = plain.split_inclusive('\n').collect();
        let files: Vec<Bytes> = lines.chunks(2).map(|it| it.concat().into()).collect();
        measure("tiny-files", Format::Json, &files)?;
    }
    let (plain, mut batches, mut out) = (Bytes::from(plain), Vec::new(), Vec::new());
    read(&plain, &decoder(Format::Json, &plain, None)?, |rows| batches.push(rows))?;
    for (case, format) in [("write-json", Format::Json), ("write-csv", Format::Csv)] {
        if is_chosen(case) {
            let seconds = best(|| write(&batches, format, &mut out))?;
            println!("{case:<14} {:5.2} GB/s", out.len() as f64 / seconds / 1e9);
        }
    }
    if is_chosen("csv") {
        write(&batches, Format::Csv, &mut out)?;
        measure("csv", Format::Csv, &[out.into()])?;
    }
    Ok(())
}

fn write(batches: &[RecordBatch], format: Format, out: &mut Vec<u8>) -> Result<()> {
    out.clear();
    batches.iter().try_for_each(|rows| match format {
        Format::Csv => encode::csv(rows, out.is_empty(), out),
        _ => encode::json_lines(rows, out),
    })
}
