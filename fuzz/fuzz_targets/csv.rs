#![no_main]

use std::sync::{Arc, LazyLock};

use freshet_core::options::Size;
use freshet_formats::{Format, TextDecoder, TextOptions};
use freshet_fuzz::{check, check_inferred, decoder};

static DECODERS: LazyLock<[Arc<TextDecoder>; 2]> = LazyLock::new(|| {
    let named = TextOptions { allow_missing_columns: Some(true), ..TextOptions::default() };
    let unusual = TextOptions {
        header: Some(false),
        decimal_separator: Some(",".into()),
        thousands_separator: Some(" ".into()),
        timestamp_format: Some("%d.%m.%Y %H:%M".into()),
        date_format: Some("epoch_seconds".into()),
        max_record_size: Some(Size(100)),
        ..TextOptions::default()
    };
    [named, unusual].map(|options| decoder(Format::Csv, &options, true))
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| match DECODERS.get(file.len() % 3) {
    Some(decoder) => drop(check(file, decoder)),
    None => check_inferred(file, Format::Csv),
});
