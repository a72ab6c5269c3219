//! Signing in and out, where the server has users.

use axum::body::Body;
use axum::http::{Response, StatusCode};
use freshet_access::Tokens;
use freshet_control::Freshet;
use freshet_core::options::{Size, schema_of};
use freshet_core::{Error, Result};
use futures::FutureExt;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::bodies::Nothing;
use super::route::{Gives, Handler, Route, Visit, from_body};
use super::{DOOR, JSON, openapi, read, respond};

/// Those that take no token, after the prefix.
pub const OPEN: [&str; 2] = ["/auth/login", "/auth/refresh"];
const MAX_BODY: Size = Size(16 << 10);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Login {
    username: String,
    password: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Refresh {
    refresh_token: String,
}

#[derive(Serialize, JsonSchema)]
struct Given {
    access_token: String,
    /// It works once.
    refresh_token: String,
    token_type: &'static str,
    /// The access token's seconds.
    expires_in: u64,
}

pub fn routes() -> Vec<Route> {
    vec![
        giving_tokens("POST /auth/login", "Sign in", |freshet, it: Login| {
            freshet.log_in(&it.username, &it.password, DOOR)
        }),
        giving_tokens(
            "POST /auth/refresh",
            "Get a session's next tokens",
            |freshet, it: Refresh| freshet.renew_session(&it.refresh_token, DOOR),
        ),
        Route::direct("POST /auth/logout", "End this token's session", Gives::Nothing, log_out),
    ]
}

fn giving_tokens<I: DeserializeOwned + JsonSchema + Send + 'static>(
    line: &'static str,
    summary: &'static str,
    give: fn(&Freshet, I) -> Result<Tokens>,
) -> Route {
    let answer = Handler::Open(Box::new(move |shared, uri, body| {
        let answer = async move {
            let asked = from_body(&uri, &read(body, MAX_BODY).await?)?;
            let Tokens { access, refresh, lifetime } =
                spawn_blocking(move || give(&shared.freshet, asked)).await??;
            let given = Given {
                access_token: access,
                refresh_token: refresh,
                token_type: "Bearer",
                expires_in: lifetime.as_secs(),
            };
            Ok(respond(
                StatusCode::OK,
                JSON,
                serde_json::to_vec(&given).map_err(Error::internal)?.into(),
            ))
        };
        answer.boxed()
    }));
    Route::of(line, summary, Gives::Other(JSON, openapi::bare(schema_of::<Given>())), answer)
        .taking(JSON, schema_of::<I>())
}

async fn log_out(visit: Visit, Nothing {}: Nothing) -> Result<Response<Body>> {
    spawn_blocking(move || visit.session.log_out()).await??;
    Ok(respond(StatusCode::OK, JSON, "{}".into()))
}
