//! How one kind of broker's records differ from a stream's.

use std::sync::Arc;

use freshet_core::{ErrorKind, Result};
use freshet_formats::binary::Transcoder;
use freshet_log::{Records, RecordsBuilder};

use crate::columns::{METADATA, Metadata, fact};
use crate::keys;

/// Once a block's JSON has so many bytes, a record is a reject if it grows by more than that factor.
const FREE_EXPANSION: usize = 256 << 20;
const MAX_EXPANSION: usize = 200;

#[derive(Clone)]
pub struct Origin {
    /// The keys of `METADATA FROM`.
    pub metadata: &'static [(&'static str, Metadata)],
    /// Arrivals are the same at every reading, and order one key's records across partitions. Otherwise they
    /// only bound event time.
    pub has_arrivals: bool,
    /// Its records are messages: each has facts, and its timestamp is when it arrived.
    pub has_facts: bool,
    /// Set if the values aren't JSON yet.
    pub transcoder: Option<Arc<dyn Transcoder>>,
}

impl Origin {
    pub(crate) const STREAM: Self =
        Self { metadata: &METADATA, has_arrivals: true, has_facts: false, transcoder: None };
}

/// The same records with JSON for values, and for tombstones' keys where those are of the format too. One that
/// can't be read stays as it is, with its flaw.
pub(crate) fn transcoded(records: &Records, transcoder: &dyn Transcoder) -> Result<Records> {
    let (mut all, mut json) = (RecordsBuilder::default(), Vec::new());
    for record in records.iter() {
        let (mut record, mut flaw) = (record?, None);
        json.clear();
        match record.value.or(record.key).map(|it| transcoder.json(it, &mut json)) {
            Some(Err(error)) if error.kind() != ErrorKind::Data => return Err(error),
            Some(Err(error)) => flaw = record.value.map(|_| error.to_string()),
            Some(Ok(()))
                if all.size() > FREE_EXPANSION
                    && record.value.is_some_and(|it| json.len() > MAX_EXPANSION * it.len()) =>
            {
                flaw = Some(format!(
                    "it and those before it take more than {MAX_EXPANSION} times their size as JSON"
                ));
            }
            Some(Ok(())) if record.value.is_some() => record.value = Some(&json),
            Some(Ok(())) => {
                json = keys::unwrapped(&json).unwrap_or(json);
                record.key = Some(&json);
            }
            None => {}
        }
        let flaw = flaw.as_ref().map(|it| (fact::FLAW, Some(it.as_bytes())));
        let headers = Vec::from_iter(record.headers().chain(flaw));
        all.push(record.offset, record.timestamp, record.key, record.value, &headers);
    }
    Ok(Records::packed(all.finish().into()))
}
