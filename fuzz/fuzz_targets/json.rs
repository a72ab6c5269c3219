//! Besides the common checks: a record is sound exactly if `serde_json` finds an object in it.

#![no_main]

use std::sync::{Arc, LazyLock};

use freshet_formats::{Format, TextDecoder, TextOptions};
use freshet_fuzz::{check, check_inferred, decoder};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

static DECODERS: LazyLock<[Arc<TextDecoder>; 2]> =
    LazyLock::new(|| [true, false].map(|all| decoder(Format::Json, &TextOptions::default(), all)));

static EVENTS: LazyLock<Arc<TextDecoder>> =
    LazyLock::new(|| decoder(Format::DebeziumJson, &TextOptions::default(), true));

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let [all, none] = &*DECODERS;
    if file.windows(4).any(|it| it == br#""op""#) {
        check(file, &EVENTS);
        check_inferred(file, Format::DebeziumJson);
    }
    match file.len() % 4 {
        0 => check_inferred(file, Format::Json),
        1 => drop(check(file, all)),
        _ => {
            let Some(outcome) = check(file, none).filter(|_| str::from_utf8(file).is_ok()) else {
                return;
            };
            for record in outcome.good {
                let text = record.payload.replace('\u{feff}', "");
                assert!(serde_json::from_str::<&RawValue>(&text).unwrap().get().starts_with('{'));
            }
            for bad in outcome.bad {
                assert!(serde_json::from_str::<Map<String, Value>>(&bad.record.payload).is_err());
            }
        }
    }
});
