//! Sends a request to a server, and gives its answer as a local session would.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use freshet_control::{Reply, Request, Script};
use freshet_core::{Error, ErrorKind, Result, Span};
use freshet_server::relay::{self, Problem};
use freshet_sql::command::{Body, Command};
use freshet_sql::parse::{self, Statement};
use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, StatusCode, Url, header};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use crate::args::Global;
use crate::frames::Frames;

const NAMES: &str =
    "SELECT table_name FROM information_schema.tables WHERE table_schema <> 'pg_catalog'
                     UNION SELECT table_schema FROM information_schema.tables";

pub struct Remote {
    client: Client,
    url: Url,
    token: Option<String>,
    runtime: Handle,
    /// A server keeps no session over REST, so a shell's `SET`s are sent again with each statement.
    settings: String,
}

impl Remote {
    pub fn new(url: &str, token: Option<String>, global: &Global, runtime: Handle) -> Result<Self> {
        let whole = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let is_plain = |it: &Url| {
            ["http", "https"].contains(&it.scheme())
                && it.username().is_empty()
                && it.password().is_none()
        };
        let url = format!("{}/api/v1/", whole.trim_end_matches('/'))
            .parse()
            .ok()
            .filter(is_plain)
            .ok_or_else(|| {
                Error::invalid("the server's URL must be like http://127.0.0.1:8000")
                    .with_help("a key goes in `--token`")
            })?;
        let read = |file: &Path| {
            std::fs::read(file).map_err(|it| Error::invalid(it).context(file.display()))
        };
        let unfit = |file: &Path, what| {
            Error::invalid(format!("it must hold {what}, in PEM")).context(file.display())
        };
        let mut client = Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        if let Some(file) = &global.ca_cert {
            let all = Certificate::from_pem_bundle(&read(file)?).ok().filter(|it| !it.is_empty());
            client = all
                .ok_or_else(|| unfit(file, "a certificate"))?
                .into_iter()
                .fold(client, |it, own| it.add_root_certificate(own));
        }
        if let Some(file) = &global.client_cert {
            client = client.identity(
                Identity::from_pem(&read(file)?)
                    .map_err(|_| unfit(file, "a certificate and its key"))?,
            );
        }
        Ok(Self {
            client: client.build().map_err(Error::invalid)?,
            url,
            token,
            runtime,
            settings: String::new(),
        })
    }

    pub fn execute(&mut self, request: Request, reply: &mut dyn Reply) -> Result<()> {
        let never = CancellationToken::new();
        match request {
            Request::Sql { script, cancel, .. } => self.script(script, &cancel, reply),
            Request::Command(command, cancel) => self.command(&command, &cancel, reply),
            Request::Explain(script) => {
                self.command(&Command::Validate(Body::new(&script.text)), &never, reply)
            }
            Request::Names => self.post("sql", json!({"sql": NAMES}), &never, reply),
            Request::Apply(it) => {
                let files = Vec::from_iter(
                    it.files.iter().map(|it| json!({"name": it.file, "sql": it.text})),
                );
                let (keep_rows, from) = (it.how.keep_rows, &it.how.from);
                let body = json!({"files": files, "dry_run": it.is_dry_run, "prune": it.prune, "reset": it.reset, "keep_rows": keep_rows, "from": from});
                self.post("apply", body, &never, reply)
            }
            _ => Err(local_only()),
        }
    }

    fn script(
        &mut self,
        script: &Script,
        cancel: &CancellationToken,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let sql = format!("{}{}", self.settings, script.text);
        let origin = (self.settings.lines().count() as u64 + 1, 1);
        self.post("sql", json!({"sql": sql, "file": script.file}), cancel, reply)
            .map_err(|it| within(it, origin))?;
        let sets = parse::script(&script.text)
            .into_iter()
            .flatten()
            .filter(|it| matches!(it.statement, Statement::Set { .. }));
        self.settings.extend(sets.map(|it| it.text + ";\n"));
        Ok(())
    }

    fn command(
        &self,
        command: &Command,
        cancel: &CancellationToken,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let sql = command.to_string();
        // A command's script comes last, after its opening quote.
        let script = command.script().map(|it| (it.to_string().len() + it.text.len()) / 2);
        let origin = script.map(|after| (1, sql[..sql.len() - after].chars().count() as u64 + 1));
        let sent = self.post("sql", json!({"sql": sql}), cancel, reply);
        sent.map_err(|error| match origin {
            Some(origin) => within(error, origin),
            None => error.without_span(),
        })
    }

    fn post(
        &self,
        route: &str,
        body: Value,
        cancel: &CancellationToken,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let request = self.request(Method::POST, route).body(body.to_string());
        let request = request
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, relay::MEDIA_TYPE);
        let input = Frames::new(self.send(request, Some(relay::MEDIA_TYPE), cancel)?);
        relay::read(input, reply).map_err(|it| if cancel.is_cancelled() { cancelled() } else { it })
    }

    pub fn client(&self) -> freshet_client::Result<freshet_client::Client> {
        let client = freshet_client::Client::new(self.url.as_str().trim_end_matches("api/v1/"))?
            .with_http(self.client.clone());
        Ok(self.token.iter().fold(client, |it, token| it.with_token(token)))
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("{}{route}", self.url));
        self.token.iter().fold(request, |it, token| it.bearer_auth(token))
    }

    /// The body of the answer, as it comes.
    pub fn open(&self, request: RequestBuilder) -> Result<impl Read> {
        self.send(request, None, &CancellationToken::new())
    }

    pub fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        serde_json::from_reader(self.open(request)?)
            .map_err(|it| Error::unavailable(format!("could not read the server's answer: {it}")))
    }

    fn send(
        &self,
        request: RequestBuilder,
        media_type: Option<&str>,
        cancel: &CancellationToken,
    ) -> Result<impl Read + use<>> {
        let server = self.url.origin().ascii_serialization();
        let unreachable = |error: reqwest::Error| {
            let cause =
                std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source())
                    .last();
            let cause = cause.unwrap_or(&error).to_string();
            let help = [
                (
                    "CaUsedAsEndEntity",
                    "the server's certificate is an authority's; make it with `-addext basicConstraints=critical,CA:FALSE`",
                ),
                ("invalid HTTP version", "if the server speaks TLS, begin its URL with `https://`"),
            ];
            let help = help.iter().find(|it| cause.contains(it.0)).map(|it| it.1.to_owned());
            Error::unavailable(format!("could not reach {server}: {cause}")).or_help(help)
        };
        let sent =
            self.runtime.block_on(cancel.run_until_cancelled(async { request.send().await }));
        let response = sent.ok_or_else(cancelled)?.map_err(unreachable)?;
        let (status, is_expected) = (
            response.status(),
            media_type.is_none_or(|own| {
                response.headers().get(header::CONTENT_TYPE).is_some_and(|it| it == own)
            }),
        );
        if status != StatusCode::OK || !is_expected {
            let problem = serde_json::from_slice::<Problem>(
                &self.runtime.block_on(response.bytes()).map_err(unreachable)?,
            );
            // A proxy answers so while the server behind it is away.
            let is_away = matches!(status.as_u16(), 502..=504);
            let kind = if is_away { ErrorKind::Unavailable } else { ErrorKind::Failed };
            return Err(problem.map_or_else(
                |_| {
                    Error::new(kind, format!("{server} is not Freshet's API: it answered {status}"))
                },
                Into::into,
            ));
        }
        let chunks = futures::stream::try_unfold(
            (response, cancel.clone()),
            async |(mut response, cancel)| match cancel.run_until_cancelled(response.chunk()).await
            {
                Some(chunk) => {
                    Ok(chunk.map_err(std::io::Error::other)?.map(|it| (it, (response, cancel))))
                }
                None => Err(std::io::Error::other("it was cancelled")),
            },
        );
        Ok(SyncIoBridge::new_with_handle(StreamReader::new(Box::pin(chunks)), self.runtime.clone()))
    }
}

fn cancelled() -> Error {
    Error::failed("the query was cancelled")
}

pub fn local_only() -> Error {
    Error::invalid("this command works on a data directory, and not through a server").with_help(
        "leave out `--url`, unset FRESHET_URL, and run it on the server's machine, with its `--data-dir` and settings",
    )
}

/// Makes an error point into the text that begins at `origin` of what was sent.
fn within(error: Error, origin: (u64, u64)) -> Error {
    let moved = |(line, column): (u64, u64)| {
        (line + 1 - origin.0, if line == origin.0 { column + 1 - origin.1 } else { column })
    };
    let span = error
        .span()
        .filter(|it| it.start >= origin)
        .map(|it| Span { start: moved(it.start), end: moved(it.end) });
    error.without_span().at(span)
}
