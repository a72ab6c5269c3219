//! Signing in through an identity provider.

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Response, StatusCode, header};
use freshet_access::Tokens;
use freshet_control::{Departure, Freshet, Return};
use freshet_core::options::{Size, schema_of};
use freshet_core::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::auth::{MAX_BODY, give, giving_tokens, open, tokens};
use super::openapi::object;
use super::route::{Gives, Route, from_query};
use super::{DOOR, JSON, respond};

const PATH: &str = "/auth/sso";
const FORM: &str = "application/x-www-form-urlencoded";
const METADATA: &str = "application/samlmetadata+xml";
const MAX_FORM: Size = Size::mib(1);
/// With the rest of the state, it fits the 80 bytes of SAML's `RelayState`.
const MAX_MARK_BYTES: usize = 32;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Exchange {
    /// A JWT of the provider's.
    token: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Login {
    /// Ends the sign-in at the console, which knows it for its own by this random word.
    console: Option<String>,
}

/// `path` is what follows the prefix.
pub fn is_own(path: &str) -> bool {
    path.strip_prefix(PATH).is_some_and(|it| it.is_empty() || it.starts_with('/'))
}

pub fn is_callback(path: &str) -> bool {
    is_own(path) && path.ends_with("/callback")
}

pub fn routes() -> Vec<Route> {
    let text = json!({"type": "string"});
    let providers = object(
        json!({"providers": {"type": "array", "items": object(json!({"name": text, "type": text}))}}),
    );
    let login = open(
        "GET /auth/sso/{name}/login",
        "Send a browser to an identity provider",
        Gives::Nothing,
        MAX_BODY,
        depart,
    );
    vec![
        open(
            "GET /auth/sso",
            "List the identity providers that a browser can go to",
            Gives::Other(JSON, providers),
            MAX_BODY,
            |freshet, _, _, _| {
                let all = freshet
                    .sign_in_providers()?
                    .into_iter()
                    .map(|(name, kind)| json!({"name": name, "type": kind}));
                Ok(respond(
                    StatusCode::OK,
                    JSON,
                    json!({"providers": Value::from_iter(all)}).to_string().into(),
                ))
            },
        ),
        Route { status: StatusCode::FOUND, query: Some(schema_of::<Login>()), ..login },
        open(
            "GET /auth/sso/{name}/callback",
            "End a sign-in by OpenID Connect",
            tokens(),
            MAX_BODY,
            |freshet, names, head, _| {
                come_back(freshet, &names[0], head, head.uri.query().unwrap_or_default().as_bytes())
            },
        ),
        open(
            "POST /auth/sso/{name}/callback",
            "End a sign-in by SAML",
            tokens(),
            MAX_FORM,
            |freshet, names, head, form| come_back(freshet, &names[0], head, form),
        )
        .taking(FORM, schema_of::<std::collections::HashMap<String, String>>()),
        giving_tokens(
            "POST /auth/sso/{name}/token",
            "Sign in with a provider's token",
            |freshet, names, it: Exchange| freshet.exchange_token(&names[0], &it.token, DOOR),
        ),
        open(
            "GET /auth/sso/{name}/metadata",
            "Describe this server to a SAML provider",
            Gives::Other(METADATA, text),
            MAX_BODY,
            |freshet, names, _, _| {
                Ok(respond(StatusCode::OK, METADATA, freshet.saml_metadata(&names[0])?.into()))
            },
        ),
    ]
}

fn redirect(url: String, cookie: Option<String>) -> Result<Response<Body>> {
    let mut response = respond(StatusCode::FOUND, JSON, "{}".into());
    for (name, value) in
        [(header::LOCATION, url)].into_iter().chain(cookie.map(|it| (header::SET_COOKIE, it)))
    {
        response.headers_mut().insert(name, HeaderValue::try_from(value).map_err(Error::internal)?);
    }
    Ok(response)
}

fn depart(freshet: &Freshet, names: &[String], head: &Parts, _: &[u8]) -> Result<Response<Body>> {
    let Login { console } = from_query(&head.uri)?;
    if console.as_ref().is_some_and(|it| {
        it.len() > MAX_MARK_BYTES || !it.bytes().all(|it| it.is_ascii_alphanumeric())
    }) {
        return Err(Error::invalid(format!(
            "`console` has up to {MAX_MARK_BYTES} letters and digits"
        )));
    }
    match (freshet.begin_sign_in(&names[0], console.as_deref()), console) {
        (Ok(Departure { url, cookie }), _) => redirect(url, cookie),
        (Err(error), Some(mark)) => to_console(&mark, Err(error)),
        (Err(error), None) => Err(error),
    }
}

/// A fragment reaches no server, and a refresh token works only once.
fn to_console(mark: &str, tokens: Result<Tokens>) -> Result<Response<Body>> {
    let (name, value) =
        tokens.map_or_else(|it| ("error", it.to_string()), |it| ("token", it.refresh));
    let fragment = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("mark", mark), (name, &value)])
        .finish();
    redirect(format!("/sign-in#{fragment}"), None)
}

fn come_back(
    freshet: &Freshet,
    provider: &str,
    head: &Parts,
    fields: &[u8],
) -> Result<Response<Body>> {
    let cookies = head
        .headers
        .get_all(header::COOKIE)
        .iter()
        .map(|it| String::from_utf8_lossy(it.as_bytes()));
    let back = Return {
        fields: url::form_urlencoded::parse(fields).into_owned().collect(),
        cookies: Vec::from_iter(cookies).join(";"),
    };
    match (freshet.end_sign_in(provider, &back, DOOR), back.mark()) {
        (tokens, Some(mark)) => to_console(mark, tokens),
        (tokens, None) => give(tokens?),
    }
}
