//! The S3 client, against a scripted server on this machine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::connector::Surroundings;
use freshet_core::{ErrorKind, Result, Secrets};
use freshet_store::{S3Options, Store, Stores};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

struct Server {
    url: String,
    /// The head of each request so far.
    requests: Arc<Mutex<Vec<String>>>,
}

/// Gives `replies` in turn, and then the last one for ever.
async fn serve(replies: &[(u16, &str)]) -> Server {
    let replies: Vec<_> =
        replies.iter().map(|(status, body)| (*status, body.to_string())).collect();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Server { url, requests: Arc::default() };
    let requests = server.requests.clone();
    tokio::spawn(async move {
        for (status, body) in replies.iter().chain(std::iter::repeat(replies.last().unwrap())) {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while socket.read_line(&mut head).await.unwrap() > 2 {}
            let length =
                head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            socket.read_exact(&mut vec![0; length.unwrap_or(0)]).await.unwrap();
            requests.lock().push(head);
            let length = body.len();
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\netag: \"1\"\r\n");
            let reply = format!("{head}content-length: {length}\r\n\r\n{body}");
            socket.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    server
}

/// Nothing but `variables` is in the environment, so no real credential is ever looked for.
fn open(options: Option<Value>, variables: &[(&str, &str)]) -> Result<Store> {
    let variables = [variables, &[("AWS_EC2_METADATA_DISABLED", "true")]].concat();
    let variables: Vec<_> = variables.iter().map(|it| (it.0.to_owned(), it.1.to_owned())).collect();
    let secrets =
        Secrets::new(move |name| Some(variables.iter().find(|it| it.0 == name)?.1.clone()));
    let around = Surroundings::new("/".into(), secrets, tokio::runtime::Handle::current());
    let buckets = options.map(|it| serde_json::from_value::<S3Options>(it).unwrap());
    Stores::new(around, Vec::from_iter(buckets.into_iter().map(freshet_store::Access::S3)))
        .open("s3://bucket/prefix")
}

fn with_keys(endpoint: &str) -> Value {
    json!({
        "bucket": "bucket", "endpoint": endpoint, "access_key_id": "KEYID",
        "secret_access_key": "hunter2", "session_token": "TOKEN",
    })
}

#[tokio::test]
async fn every_option_is_expanded_and_an_unlisted_bucket_follows_the_environment() {
    let server = serve(&[(200, "")]).await;
    let options = json!({
        "bucket": "${B}", "endpoint": "${E}", "region": "${R}",
        "access_key_id": "${K}", "secret_access_key": "${K}",
    });
    let named = [("B", "bucket"), ("E", &server.url), ("R", "eu-west-1"), ("K", "KEYID")];
    let standard = [
        ("AWS_ENDPOINT_URL_S3", server.url.as_str()),
        ("AWS_REGION", "eu-west-1"),
        ("AWS_ACCESS_KEY_ID", "KEYID"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2"),
    ];
    for store in [open(Some(options.clone()), &named), open(None, &standard)] {
        store.unwrap().put("a b", "1".into()).await.unwrap();
        let request = server.requests.lock().pop().unwrap();
        assert!(request.starts_with("PUT /bucket/prefix/a%20b "), "{request}");
        assert!(request.contains("Credential=KEYID/") && request.contains("/eu-west-1/s3/"));
    }
    assert!(open(Some(options), &named[..3]).unwrap_err().to_string().contains("${K} is not set"));
    let keyless = open(None, &standard[..2]).unwrap().get("x").await.unwrap_err();
    assert!(keyless.to_string().contains("no AWS credentials"), "{keyless}");
}

/// Opening sends nothing, so these names are never looked up.
#[tokio::test]
async fn unsafe_endpoints_are_refused() {
    let refusal = |endpoint| open(Some(with_keys(endpoint)), &[]).unwrap_err().to_string();
    assert!(refusal("http://store.invalid").contains("plain http"));
    assert!(refusal("store.invalid:9000").contains("must be a URL"));
    assert!(!refusal("https://me:hunter2@store.invalid").contains("hunter2"));
    let allowed = [("AWS_ENDPOINT", "http://store.invalid"), ("AWS_ALLOW_HTTP", "true")];
    assert!(open(None, &allowed).is_ok() && open(None, &allowed[..1]).is_err());
}

#[tokio::test]
async fn errors_are_classified_and_hold_no_credential() {
    let denial = "<Error><Code>InvalidAccessKeyId</Code><Message>no KEYID with TOKEN</Message>\
                  <AWSAccessKeyId>KEYID</AWSAccessKeyId></Error>";
    let no_bucket = "<Error><Code>NoSuchBucket</Code></Error>";
    for (reply, kind, expected) in [
        ((403, denial), ErrorKind::Failed, "InvalidAccessKeyId: no ******** with ********"),
        ((404, no_bucket), ErrorKind::Failed, "NoSuchBucket"),
        ((503, "KEYID"), ErrorKind::Unavailable, "503"),
    ] {
        let store = open(Some(with_keys(&serve(&[reply]).await.url)), &[]).unwrap();
        let error = store.get("x").await.unwrap_err();
        let shown = format!("{error:?} {store:?} {:?}", store.objects());
        assert!(error.kind() == kind && shown.contains(expected), "{error}");
        assert!(error.to_string().starts_with("s3://bucket/prefix/x: "));
        assert!(["KEYID", "TOKEN", "hunter2"].iter().all(|secret| !shown.contains(secret)));
    }
}

#[tokio::test]
async fn a_dead_endpoint_is_reported_in_seconds() {
    // Bound, so that the port stays ours, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let store = open(Some(with_keys(&format!("http://{}", socket.local_addr().unwrap()))), &[]);
    let start = Instant::now();
    assert_eq!(store.unwrap().list().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(start.elapsed() < Duration::from_secs(20));
}

#[tokio::test]
async fn a_conflict_with_a_write_that_then_fails_is_tried_again() {
    let server = serve(&[(409, ""), (404, ""), (200, "")]).await;
    let store = open(Some(with_keys(&server.url)), &[]).unwrap();
    assert!(store.create("x", "1".into()).await.unwrap());
    assert!(server.requests.lock()[2].contains("if-none-match: *"));

    let error = store.check_conditional_create().await.unwrap_err();
    assert!(error.to_string().contains("ignores conditional writes"));
}

#[tokio::test]
async fn a_role_is_assumed_again_only_when_it_is_about_to_expire() {
    let grant = |id: &str, lasts: u64| {
        let end = std::time::SystemTime::now() + Duration::from_secs(lasts);
        format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{id}</AccessKeyId>\
             <SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>\
             <Expiration>{}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
            humantime::format_rfc3339_seconds(end)
        )
    };
    let (short, long) = (grant("ASIASHORTLIVED0000", 100), grant("ASIALONGLIVED00000", 3600));
    let (sts, s3) = (serve(&[(200, &short), (200, &long)]).await, serve(&[(200, "")]).await);
    let mut options = with_keys(&s3.url);
    options["role_arn"] = "arn:aws:iam::123456789012:role/writer".into();
    let store = open(Some(options), &[("AWS_ENDPOINT_URL_STS", &sts.url)]).unwrap();
    for key in ["ASIASHORT", "ASIALONG", "ASIALONG"] {
        store.put("x", "".into()).await.unwrap();
        assert!(s3.requests.lock().pop().unwrap().contains(key));
    }
    let asked = sts.requests.lock();
    assert!(asked.len() == 2 && asked[0].contains("Credential=KEYID/"));
}
