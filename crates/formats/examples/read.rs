//! Prints a file as JSON lines, and its rejects on standard error.
//!
//! `read FILE [OPTIONS [LIKE]]`, where OPTIONS is a JSON object. The columns are inferred from the
//! file itself, or declared to be those of the file LIKE.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::source::Decoded;
use freshet_core::{Error, Result};
use freshet_formats::parquet::{self, ParquetReader};
use freshet_formats::{Format, Inference, Ranges, TextDecoder, TextOptions, TextReader, encode};

struct Loaded(Bytes);

impl Ranges for Loaded {
    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        Ok(ranges.iter().map(|it| self.0.slice(it.start as usize..it.end as usize)).collect())
    }
}

/// Prints a chunk, and says whether it had rejects.
fn print(decoded: &Decoded) -> Result<bool> {
    let mut out = Vec::new();
    encode::json_lines(&decoded.rows, &mut out)?;
    std::io::stdout().write_all(&out)?;
    decoded.bad.iter().for_each(|bad| eprintln!("{}: {}", bad.record.position, bad.error));
    Ok(!decoded.bad.is_empty())
}

fn read(path: &str, options: &str, like: &str) -> Result<bool> {
    let format = Format::of_path(path).ok_or_else(|| Error::invalid("unknown extension"))?;
    let mut options: TextOptions =
        freshet_core::options::parse(&serde_json::from_str(options).map_err(Error::invalid)?)?;
    let mut has_rejects = false;
    if format == Format::Parquet {
        let columns = parquet::infer(like, &Loaded(std::fs::read(like)?.into()))?;
        let all: Vec<_> = (0..columns.fields().len()).collect();
        let file = Arc::new(Loaded(std::fs::read(path)?.into()));
        let mut reader = ParquetReader::open(path.into(), file, columns, &all, 0)?;
        while let Some(chunk) = reader.next(8192)? {
            has_rejects |= print(&chunk.decode()?.0)?;
        }
        return Ok(has_rejects);
    }
    let mut inference = Inference::new(format, &options);
    inference.add(like, Box::new(File::open(like)?), false)?;
    if like == path {
        options = inference.options();
    }
    let columns = inference.finish()?;
    let all: Vec<_> = (0..columns.fields().len()).collect();
    let decoder = TextDecoder::new(format, &options, columns, &all, false)?;
    let mut reader =
        TextReader::open(path.into(), Box::new(File::open(path)?), decoder, None, false)?;
    while let Some(chunk) = reader.next(512 << 10)? {
        has_rejects |= print(&chunk.decode()?.0)?;
    }
    Ok(has_rejects)
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match &arguments[..] {
        [path] => read(path, "{}", path),
        [path, options] => read(path, options, path),
        [path, options, like] => read(path, options, like),
        _ => Err(Error::invalid("usage: read FILE [OPTIONS [LIKE]]")),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
        error.help().inspect(|help| eprintln!("help: {help}"));
    }
    if matches!(outcome, Ok(false)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
