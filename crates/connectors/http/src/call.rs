//! Single requests, for actions and reranking.

use async_trait::async_trait;
use freshet_core::connector::{self, ServiceReply, ServiceRequest};
use freshet_core::options::Period;
use freshet_core::{Error, ErrorKind, Result};
use freshet_messages::web::header::CONTENT_TYPE;

use crate::service::Service;

#[async_trait]
impl connector::Service for Service {
    async fn call(&self, request: ServiceRequest) -> Result<ServiceReply> {
        let ServiceRequest { method, path, idempotency_key, json, timeout } = request;
        // No escape keeps a URL from reading these as steps.
        if path.iter().any(|it| ["", ".", ".."].contains(&it.as_str())) {
            return Err(Error::invalid("a part of its path would be empty, `.` or `..`"));
        }
        let mut own = self.clone();
        // The whole exchange has its own limit, which comes first.
        own.net.timeout = timeout * 2;
        let web = own.web().map_err(|it| it.with_kind(ErrorKind::Failed))?;
        let url = if path.is_empty() {
            web.url.clone()
        } else {
            web.below(path.iter().map(String::as_str))
        };
        let request = web
            .request(method.parse().map_err(Error::invalid)?, url)
            .header(CONTENT_TYPE, "application/json");
        let request = idempotency_key
            .into_iter()
            .fold(request, |it, key| it.header("idempotency-key", key))
            .body(json);
        let exchange = async {
            let response = request.send().await.map_err(|it| {
                let kind = if it.is_connect() { ErrorKind::Failed } else { ErrorKind::Unavailable };
                web.failure(it).with_kind(kind)
            })?;
            web.finish(response).await.map_err(|it| it.with_kind(ErrorKind::Unavailable))
        };
        let late = |_| {
            Error::unavailable(format!("the service gave no answer within {}", Period(timeout)))
        };
        let reply = tokio::time::timeout(timeout, exchange).await.map_err(late)??;
        let shown = web.shown(&String::from_utf8_lossy(&reply.body));
        Ok(ServiceReply { status: reply.status.as_u16(), body: reply.body, shown })
    }
}
