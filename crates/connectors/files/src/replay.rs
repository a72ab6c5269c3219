//! Decodes a rejected record again. A JSON object stands for a row of any format; other text is read
//! under the header of the CSV file that it came from.

use std::io::Cursor;
use std::sync::Arc;

use freshet_core::source::{Decoded, Partition, Record};
use freshet_core::{Error, Result};
use freshet_formats::{Format, TextDecoder, TextReader};

use crate::reader::named;
use crate::seen::{Check, Seen, Witness};
use crate::source::{Decoding, Table};
use crate::storage::Storage;

pub fn decode(
    table: &Table,
    storage: &dyn Storage,
    record: &Record,
    wanted: &Arc<[usize]>,
) -> Result<Decoded> {
    if table.columns.log.count() > 0 {
        return Err(Error::invalid(
            "its records replace each other in the order of their files, so none can be replayed",
        )
        .with_help("add the mended records as a new file"));
    }
    let decoding = table.decoding(wanted)?;
    if decoding.columns.needs_the_file() {
        return Err(Error::invalid(
            "a replayed record has no `offset` and no `modified_at`, which the query reads",
        ));
    }
    let place =
        record.position.rsplit_once(':').and_then(|(key, line)| Some((key, line.parse().ok()?)));
    let (key, line): (_, u64) = place.unwrap_or((&record.position, 1));
    let is_object = record.payload.trim_start().starts_with('{');
    let reader = match &decoding.text {
        Some(decoder) if table.format == Format::Csv && !is_object => {
            let head = || {
                let content = storage.open(&place_of(storage, key)?, table.format);
                let input =
                    Witness::open(content.clone(), content.facts()?, Seen::default(), Check::Tail)?;
                TextReader::open(key.into(), Box::new(input), decoder.clone(), None, false)
            };
            let help = "its header is needed; without the file, give the record as a JSON object";
            head().map_err(|it| named(key, it).with_help(help))?
        }
        _ => {
            let Decoding { columns, .. } = &*decoding;
            let decoder = TextDecoder::new(
                Format::Json,
                &table.text.for_json(),
                table.columns.stored.clone(),
                &columns.stored,
                columns.needs_places(),
            )?;
            TextReader::open(key.into(), Box::new(Cursor::new("{}\n")), decoder, None, false)?
        }
    };
    let (decoded, places) =
        reader.in_place_of(&record.payload, line.saturating_sub(1))?.decode()?;
    decoding.columns.complete(decoded, places, key, &[], 0)
}

/// The file as it is listed now.
fn place_of(storage: &dyn Storage, key: &str) -> Result<Partition> {
    let mut found = None;
    let mut note = |file: Partition| {
        found = found.take().or(Some(file).filter(|it| *it.key == *key));
        Ok(())
    };
    storage.scan(&storage.select(key)?, &mut note)?;
    found.ok_or_else(|| Error::invalid("the file is gone"))
}
