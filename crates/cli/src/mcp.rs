//! Passes each line of standard input to a server's MCP route, and prints what that answers. The server keeps no session, so
//! the two outlast each other's restarts.

use std::collections::HashMap;
use std::io::{BufRead, Write};
use std::sync::{Arc, OnceLock};

use freshet_core::{Error, Result};
use reqwest::{Method, RequestBuilder, header};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::remote::Remote;

const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const INTERNAL_ERROR: i32 = -32603;

pub fn run(remote: &Remote, runtime: &Runtime) -> Result<()> {
    let (agreed, mut open) =
        (Arc::new(OnceLock::<String>::new()), HashMap::<String, JoinHandle<()>>::new());
    for line in std::io::stdin().lock().split(b'\n') {
        let line = line?;
        open.retain(|_, it| !it.is_finished());
        let message: Value = match serde_json::from_slice(&line) {
            Ok(message @ Value::Object(_)) => message,
            Ok(_) => {
                print(&failure(
                    &Value::Null,
                    INVALID_REQUEST,
                    "a message is one object; batches are not taken",
                ));
                continue;
            }
            Err(_) if line.trim_ascii().is_empty() => continue,
            Err(error) => {
                print(&failure(&Value::Null, PARSE_ERROR, &error.to_string()));
                continue;
            }
        };
        let (Some(id), Some(method)) = (message.get("id").cloned(), message["method"].as_str())
        else {
            // Hanging up is how a request is cancelled over HTTP. No other notice means anything without a session.
            if message["method"] == "notifications/cancelled" {
                open.remove(&message["params"]["requestId"].to_string()).inspect(|it| it.abort());
            }
            continue;
        };
        let version =
            message["params"]["_meta"][VERSION].as_str().or(agreed.get().map(String::as_str));
        let headers = [
            ("mcp-protocol-version", version),
            ("mcp-method", Some(method)),
            ("mcp-name", message["params"]["name"].as_str()),
        ];
        let request =
            remote.request(Method::POST, "mcp").header(header::CONTENT_TYPE, "application/json");
        let request =
            request.header(header::ACCEPT, "application/json, text/event-stream").body(line);
        let request = headers
            .into_iter()
            .filter_map(|it| Some((it.0, it.1?)))
            .fold(request, |it, own| it.header(own.0, own.1));
        let (key, agreed) = (id.to_string(), agreed.clone());
        let exchange = async move {
            let answer = ask(request)
                .await
                .unwrap_or_else(|it| failure(&id, INTERNAL_ERROR, &it.to_string()));
            answer["result"]["protocolVersion"].as_str().inspect(|it| _ = agreed.set((*it).into()));
            print(&answer);
        };
        open.insert(key, runtime.spawn(exchange));
    }
    runtime.block_on(futures::future::join_all(open.into_values()));
    Ok(())
}

async fn ask(request: RequestBuilder) -> Result<Value> {
    let unreachable = |it: reqwest::Error| {
        Error::unavailable(format!("could not reach the server: {}", it.without_url()))
    };
    let response = request.send().await.map_err(unreachable)?;
    let (status, body) = (response.status(), response.text().await.map_err(unreachable)?);
    let answer: Value = serde_json::from_str(&body).unwrap_or_default();
    match answer.get("jsonrpc") {
        Some(_) => Ok(answer),
        None => Err(Error::failed(format!(
            "the server answered {status}: {:.300}",
            answer["detail"].as_str().unwrap_or(&body)
        ))),
    }
}

fn failure(id: &Value, code: i32, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
}

/// If nobody reads any more, standard input ends too.
fn print(message: &Value) {
    _ = writeln!(std::io::stdout().lock(), "{message}");
}
