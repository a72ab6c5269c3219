//! Sorts `object_store`'s errors by what the caller should do next.

use std::error::Error as StdError;
use std::io;

use freshet_core::Error;
use object_store::client::HttpError;

/// Only what may pass by itself is `Unavailable`: a lost connection, throttling, a server's fault.
pub fn classify(error: object_store::Error) -> Error {
    let causes = || std::iter::successors(Some(&error as &dyn StdError), |&it| it.source());
    if let Some(ours) = causes().find_map(ours) {
        return ours.clone();
    }
    if causes().any(|it| it.is::<HttpError>()) {
        let cause = causes().last().map(ToString::to_string).unwrap_or_default();
        return Error::unavailable(without_signatures(&format!("{error}: {cause}")));
    }
    // The type that holds the status is private to `object_store`; only its text tells.
    let text = without_signatures(&error.to_string());
    let reply = text.split_once("non-2xx status code: ").map(|(_, reply)| reply);
    let status = reply.and_then(|reply| reply.get(..3)?.parse::<u16>().ok());
    let shown = reply.map_or(text.clone(), |reply| format!("the store answered {reply}"));
    match status {
        Some(408 | 409 | 429 | 500 | 502..=599) => Error::unavailable(shown),
        Some(400) if text.contains("RequestTimeout:") => Error::unavailable(shown),
        Some(401 | 403) => {
            Error::failed(shown).with_help("check the credentials, and what they may do there")
        }
        Some(404) if is_missing_bucket(&error) => {
            Error::failed(shown).with_help("create the bucket first; Freshet never does")
        }
        // S3 may report a passing fault in the body of a 200.
        None if text.contains("Server returned error response") => Error::unavailable(text),
        _ => Error::failed(shown),
    }
}

/// The query of a URL may be one of Azure's signatures.
fn without_signatures(text: &str) -> String {
    let words = text.split(' ').map(|word| match word.split_once('?') {
        Some((url, query)) if query.contains("sig=") => url,
        _ => word,
    });
    Vec::from_iter(words).join(" ")
}

/// Whether the object is missing, and not the whole bucket.
pub fn is_missing(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) && !is_missing_bucket(error)
}

fn is_missing_bucket(error: &object_store::Error) -> bool {
    let text = error.to_string();
    ["NoSuchBucket:", ">NoSuchBucket<", ">ContainerNotFound<"].iter().any(|it| text.contains(it))
}

fn ours<'a>(cause: &'a (dyn StdError + 'static)) -> Option<&'a Error> {
    cause.downcast_ref().or_else(|| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
}
