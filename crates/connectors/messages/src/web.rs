//! A client of one HTTP service. It follows no redirect, since that would take credentials elsewhere, and keeps
//! them out of its errors.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::{Error, ErrorKind, Result, Secret};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
pub use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, header};

use crate::net::{Net, broken, credentials_in, guard_credentials, is_loopback};

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_SHOWN_CHARS: usize = 500;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// Who a client says it is, with secrets as they are written.
#[derive(Default)]
pub struct Login<'a> {
    pub username: Option<&'a str>,
    pub password: Option<&'a Secret>,
    /// Each with the scheme that comes before its value, if it has one.
    pub headers: Vec<(&'a str, &'a str, Secret)>,
    /// Its requests will be signed.
    pub signs: bool,
    pub allow_http: bool,
}

#[derive(Clone)]
pub struct Web {
    client: reqwest::Client,
    pub url: Url,
    pub net: Net,
    hidden: Vec<String>,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Web {
    /// It resolves secrets, and reaches nothing.
    pub fn new(net: &Net, written: &Secret, login: Login) -> Result<Self> {
        let secrets = &net.around.secrets;
        let url = Url::parse(&written.reveal(secrets)?)
            .ok()
            .filter(|it| matches!(it.scheme(), "http" | "https"));
        let mut url =
            url.ok_or_else(|| Error::invalid("the URL must be like 'https://host:port'"))?;
        let written_url = url.clone();
        let (mut headers, mut hidden, (user, password)) =
            (HeaderMap::new(), Vec::new(), credentials_in(&url));
        let user = login.username.map(|it| secrets.expand(it)).transpose()?.or(user);
        let password = login
            .password
            .map(|it| it.reveal(secrets))
            .transpose()?
            .or(password)
            .filter(|it| !it.is_empty());
        let basic = (user.is_some() || password.is_some()).then(|| {
            BASE64_STANDARD.encode(format!(
                "{}:{}",
                user.unwrap_or_default(),
                password.as_deref().unwrap_or_default()
            ))
        });
        let mut add = |name: &str, scheme: &str, value: String| {
            let pair = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::try_from(format!("{scheme}{value}")).ok());
            let (name, mut whole) =
                pair.ok_or_else(|| Error::invalid("a header has a character that it can't have"))?;
            whole.set_sensitive(true);
            headers.append(name, whole);
            hidden.extend(value.rsplit(' ').next().map(String::from));
            Ok::<_, Error>(())
        };
        basic.map_or(Ok(()), |it| add(AUTHORIZATION.as_str(), "Basic ", it))?;
        login
            .headers
            .iter()
            .try_for_each(|(name, scheme, value)| add(name, scheme, value.reveal(secrets)?))?;
        // A webhook's URL is its credential.
        let after_host = written.as_written().splitn(4, '/').nth(3);
        let has_any = password.is_some()
            || !login.headers.is_empty()
            || login.signs
            || !url.username().is_empty()
            || after_host
                .unwrap_or(if url.path() == "/" && url.query().is_none() {
                    ""
                } else {
                    written.as_written()
                })
                .contains("${");
        let (host, has_tls) =
            (url.host_str().unwrap_or_default().to_owned(), url.scheme() == "https");
        guard_credentials(
            has_any && !has_tls && !login.allow_http,
            &host,
            "use `https://`, or else add `allow_http = true`",
        )?;
        _ = (url.set_username(""), url.set_password(None));
        hidden.extend(
            password
                .or(credentials_in(&written_url).0)
                .into_iter()
                .chain(url.query_pairs().map(|it| it.1.into())),
        );
        hidden.extend(
            url.path_segments()
                .into_iter()
                .flatten()
                .filter(|it| it.len() > 15 || !written.as_written().contains(it))
                .map(String::from),
        );
        hidden.retain(|it| it.len() > 3);
        let mut client = reqwest::Client::builder()
            .user_agent(concat!("freshet/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(net.timeout)
            .read_timeout(net.timeout)
            .tls_built_in_root_certs(false);
        if let Some(tls) = net.tls(has_tls)? {
            client = client.use_preconfigured_tls(tls);
        }
        if is_loopback(&host) {
            client = client.no_proxy();
        }
        Ok(Self { client: client.build().map_err(Error::invalid)?, url, net: net.clone(), hidden })
    }

    /// The service's URL with these names added to its path, each as text.
    pub fn below<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(names);
        }
        url
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.client.request(method, url)
    }

    pub fn failure(&self, error: reqwest::Error) -> Error {
        let error =
            if error.is_timeout() { self.net.silence() } else { broken(&error.without_url()) };
        error.context(format!(
            "{}:{}",
            self.url.host_str().unwrap_or_default(),
            self.url.port_or_known_default().unwrap_or(0)
        ))
    }

    /// Gives the head of the reply, whatever its status.
    pub async fn begin(&self, request: RequestBuilder) -> Result<Response> {
        request.send().await.map_err(|it| self.failure(it))
    }

    pub async fn chunk(&self, response: &mut Response) -> Result<Option<bytes::Bytes>> {
        response.chunk().await.map_err(|it| self.failure(it))
    }

    pub async fn finish(&self, mut response: Response) -> Result<Reply> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk(&mut response).await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(Error::failed(format!(
                    "a reply is larger than {}MiB",
                    MAX_REPLY_BYTES >> 20
                )));
            }
        }
        Ok(Reply {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            body,
        })
    }

    /// Gives the reply, whatever its status.
    pub async fn ask(&self, request: RequestBuilder) -> Result<Reply> {
        self.finish(self.begin(request).await?).await
    }

    /// Gives the reply if it is a success.
    pub async fn get(&self, request: RequestBuilder) -> Result<Reply> {
        let reply = self.ask(request).await?;
        if reply.status.is_success() { Ok(reply) } else { Err(self.error(&reply)) }
    }

    /// What a reply that is no success means, by its status.
    pub fn error(&self, reply: &Reply) -> Error {
        let kind = match reply.status.as_u16() {
            501 | 505 => ErrorKind::Failed,
            408 | 425 | 429 | 500.. => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        let help = match reply.status.as_u16() {
            300..=399 => Some("redirects are not followed: give the URL that it leads to"),
            401 | 403 => Some("check the connection's credentials, and their rights"),
            _ => None,
        };
        let said = self.shown(&String::from_utf8_lossy(&reply.body));
        let message = format!("the server answered {}: {said}", reply.status);
        Error::new(kind, message.trim_end_matches([':', ' '])).or_help(help.map(String::from))
    }

    /// The start of what the server said, on one line and without the credentials that it may repeat.
    pub fn shown(&self, text: &str) -> String {
        let text =
            self.hidden.iter().fold(text.to_owned(), |text, it| text.replace(it, Secret::HIDDEN));
        text.trim()
            .chars()
            .map(|it| if it.is_control() { ' ' } else { it })
            .take(MAX_SHOWN_CHARS)
            .collect()
    }
}

impl Reply {
    pub fn header(&self, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|it| {
            Error::failed(format!("the reply is not of this kind of server: {:?}", it.classify()))
        })
    }

    /// In seconds or as a date, up to an hour.
    pub fn retry_after(&self) -> Option<Duration> {
        let text = self.header(RETRY_AFTER)?;
        let until = || {
            let date = SystemTime::from(chrono::DateTime::parse_from_rfc2822(text).ok()?);
            Some(date.duration_since(SystemTime::now()).unwrap_or_default())
        };
        let asked = match text.parse::<u64>() {
            Ok(seconds) => Duration::from_secs(seconds),
            Err(error) if *error.kind() == IntErrorKind::PosOverflow => Duration::MAX,
            Err(_) => until()?,
        };
        Some(asked.min(MAX_RETRY_AFTER))
    }
}
