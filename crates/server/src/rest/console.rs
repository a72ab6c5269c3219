//! The console's files, which are built from `console/` and embedded. They hold no data, so anyone may have them.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{LazyLock, OnceLock};

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};
use bytes::Bytes;
use flate2::write::GzEncoder;
use include_dir::{Dir, include_dir};

use super::respond;

static BUILT: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../console/dist");
const PAGE: &str = "index.html";
/// The first part of each page's path.
const PAGES: [&str; 15] = [
    "",
    "sql",
    "pipelines",
    "connections",
    "new-connection",
    "streams",
    "views",
    "lake",
    "queries",
    "jobs",
    "definitions",
    "calls",
    "lineage",
    "admin",
    "sign-in",
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// `None` if the request is not for the console.
pub fn answer(request: &Request<Body>) -> Option<Response<Body>> {
    let path = request
        .uri()
        .path()
        .strip_prefix('/')
        .filter(|_| [Method::GET, Method::HEAD].contains(request.method()))?;
    let accepts = |name, what| {
        request
            .headers()
            .get(name)
            .and_then(|it| it.to_str().ok())
            .is_some_and(|it| it.contains(what))
    };
    let (name, status) = match path.split_once('/').unwrap_or((path, "")) {
        ("assets", name) => (name, StatusCode::OK),
        (first, _) if PAGES.contains(&first) => (PAGE, StatusCode::OK),
        (first, _)
            if !["api", "iceberg", "mcp"].contains(&first)
                && accepts(header::ACCEPT, "text/html") =>
        {
            (PAGE, StatusCode::NOT_FOUND)
        }
        _ => return None,
    };
    let (plain, kind) = (BUILT.get_file(name)?.contents(), name.rsplit('.').next()?);
    let media_type = match kind {
        "html" => "text/html; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        "woff2" => "font/woff2",
        _ => "text/plain; charset=utf-8",
    };
    let zipped = accepts(header::ACCEPT_ENCODING, "gzip")
        .then(|| zipped(name, plain))
        .flatten()
        .filter(|it| it.len() < plain.len());
    let encoding = zipped.as_ref().map(|_| (header::CONTENT_ENCODING, "gzip"));
    let mut response =
        respond(status, media_type, zipped.unwrap_or(Bytes::from_static(plain)).into());
    // The others are named by their hashes.
    let caching =
        if ["html", "txt"].contains(&kind) { "no-cache" } else { "max-age=31536000, immutable" };
    let headers: [(HeaderName, _); 4] = [
        (header::CACHE_CONTROL, caching),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        (header::VARY, "accept-encoding"),
    ];
    response.headers_mut().extend(
        headers
            .into_iter()
            .chain(encoding)
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    Some(response)
}

fn zipped(name: &str, plain: &[u8]) -> Option<Bytes> {
    type Once = OnceLock<Option<Bytes>>;
    static ALL: LazyLock<HashMap<&str, Once>> = LazyLock::new(|| {
        BUILT.files().filter_map(|it| Some((it.path().to_str()?, Once::new()))).collect()
    });
    let zip = || {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(plain).and_then(|()| encoder.finish()).ok().map(Bytes::from)
    };
    ALL.get(name)?.get_or_init(zip).clone()
}
