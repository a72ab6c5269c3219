//! The Kubernetes operator. For a `FreshetCluster` it keeps a ConfigMap, a Deployment of servers and a Service; the servers
//! start the workers' pods themselves. For a `FreshetPipeline` it calls that cluster's REST API.
//!
//! It is one more client, and knows nothing of how Freshet works inside.

mod cluster;
mod pipeline;

use std::sync::Arc;
use std::time::Duration;

use freshet_core::{Error, Result};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

/// Who owns the fields that it sets.
const MANAGER: &str = "freshet-operator";
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

struct Context {
    client: Client,
    namespace: String,
    http: reqwest::Client,
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("freshet.dev", "v1alpha1", kind))
}

fn explain(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(it) => Error::unavailable(it.message),
        other => Error::unavailable(other),
    }
}

impl Context {
    fn api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, resource)
    }

    /// Gives an object these fields of its status, and a condition `Ready`. Nothing is written if it has them.
    async fn report(
        &self,
        kind: &str,
        object: &DynamicObject,
        mut status: Value,
        (is_ready, reason, message): (bool, &str, String),
    ) -> Result<()> {
        let (old, ready) = (&object.data["status"], if is_ready { "True" } else { "False" });
        let last = &old["conditions"][0];
        let since = if last["status"] == ready {
            last["lastTransitionTime"].clone()
        } else {
            k8s_openapi::jiff::Timestamp::now().strftime("%FT%TZ").to_string().into()
        };
        status["conditions"] = json!([{"type": "Ready", "status": ready, "reason": reason, "message": message, "lastTransitionTime": since}]);
        if status.as_object().into_iter().flatten().any(|(key, it)| old[key] != *it) {
            let patch = Patch::Merge(json!({"status": status}));
            self.api(&resource(kind))
                .patch_status(&object.name_any(), &PatchParams::default(), &patch)
                .await
                .map_err(explain)?;
        }
        Ok(())
    }
}

/// Looks after one namespace, until it is dropped.
pub async fn run(namespace: Option<String>) -> Result<()> {
    #[expect(
        deprecated,
        reason = "the other provider would be a second, beside that of object stores"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client =
        Client::try_default().await.map_err(|it| Error::invalid(it).context("Kubernetes"))?;
    let http = reqwest::Client::builder()
        .timeout(Duration::from_secs(60))
        .redirect(reqwest::redirect::Policy::none());
    let (namespace, http) = (
        namespace.unwrap_or(client.default_namespace().into()),
        http.build().map_err(Error::internal)?,
    );
    let context = Arc::new(Context { client, namespace, http });
    let controller = |kind| {
        Controller::new_with(
            context.api(&resource(kind)),
            watcher::Config::default(),
            resource(kind),
        )
    };
    let retry = |object: Arc<DynamicObject>, error: &Error, _| {
        tracing::warn!(name = object.name_any(), %error, "could not reconcile it");
        Action::requeue(AFTER_A_FAILURE)
    };
    let servers = Api::<Deployment>::namespaced(context.client.clone(), &context.namespace);
    let clusters = controller(cluster::KIND).owns(servers, watcher::Config::default()).run(
        cluster::reconcile,
        retry,
        context.clone(),
    );
    let pipelines = controller(pipeline::KIND).run(pipeline::reconcile, retry, context.clone());
    tracing::info!(namespace = context.namespace, "ready");
    let mut outcomes = std::pin::pin!(futures::stream::select(clusters, pipelines));
    while let Some(outcome) = outcomes.next().await {
        if let Err(kube::runtime::controller::Error::QueueError(error)) = outcome {
            tracing::warn!(%error, "could not watch Kubernetes");
        }
    }
    Ok(())
}
