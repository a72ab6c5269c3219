//! A `FreshetPipeline`. Its spec is sent to the cluster when that changes, so a pipeline may be rescaled or stopped by
//! other means in between. Deleting it drops the pipeline with its state; its tables stay.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::{Cause, Error, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::runtime::finalizer::{Event, finalizer};
use kube::{Api, ResourceExt};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Context, cluster, explain, resource};

pub const KIND: &str = "FreshetPipeline";
const FINALIZER: &str = "freshet.dev/drop";
const RESYNC: Duration = Duration::from_secs(5);

/// One pipeline's routes on its cluster.
struct Routes<'a> {
    context: &'a Context,
    url: String,
    token: Option<String>,
}

impl<'a> Routes<'a> {
    /// `None` if the cluster doesn't exist.
    async fn of(pipeline: &DynamicObject, context: &'a Context) -> Result<Option<Self>> {
        let name = pipeline.data["spec"]["cluster"].as_str().unwrap_or_default();
        let Some(cluster) =
            context.api(&resource(cluster::KIND)).get_opt(name).await.map_err(explain)?
        else {
            return Ok(None);
        };
        let secrets = Api::<Secret>::namespaced(context.client.clone(), &context.namespace);
        let secret = secrets
            .get(cluster.data["spec"]["secretName"].as_str().unwrap_or_default())
            .await
            .map_err(explain)?;
        let token = ["FRESHET_TOKEN", "FRESHET__API__API_KEY"]
            .iter()
            .find_map(|it| String::from_utf8(secret.data.as_ref()?.get(*it)?.0.clone()).ok());
        Ok(Some(Self {
            context,
            url: format!("{}/api/v1/pipelines/{}", cluster::url(&cluster), pipeline.name_any()),
            token,
        }))
    }

    async fn call(&self, method: Method, rest: &str, body: Value) -> Result<Value> {
        let mut request =
            self.token.iter().fold(
                self.context.http.request(method, format!("{}{rest}", self.url)),
                |it, token| it.bearer_auth(token),
            );
        if !body.is_null() {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let unreachable = |it: reqwest::Error| {
            Error::unavailable(format!("could not reach its cluster: {}", it.without_url()))
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, answer) = (response.status(), response.bytes().await.map_err(unreachable)?);
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let words = ["detail", "help"].iter().filter_map(|it| answer[it].as_str());
        let problem = Some(Vec::from_iter(words).join("; ")).filter(|it| !it.is_empty());
        match (status.as_u16(), problem) {
            _ if status.is_success() => Ok(answer),
            (404, Some(problem)) => Err(Error::invalid(problem).because(Cause::Missing)),
            (400 | 409 | 422, Some(problem)) => Err(Error::invalid(problem)),
            (_, problem) => Err(Error::unavailable(problem.unwrap_or(status.to_string()))),
        }
    }
}

/// Whether the cluster's pipeline of its name is its own. That is noted before the pipeline is made.
fn owns(pipeline: &DynamicObject) -> bool {
    pipeline.data["status"]["ownsPipeline"] == true
}

/// Gives its status.
async fn deploy(pipeline: &DynamicObject, context: &Context) -> Result<Value> {
    let spec = &pipeline.data["spec"];
    let missing = || Error::unavailable(format!("there is no FreshetCluster {}", spec["cluster"]));
    let routes = Routes::of(pipeline, context).await?.ok_or_else(missing)?;
    match routes.call(Method::GET, "", Value::Null).await {
        Ok(status)
            if pipeline.data["status"]["observedGeneration"]
                == json!(pipeline.metadata.generation) =>
        {
            return Ok(status);
        }
        Ok(_) if !owns(pipeline) && spec["adopt"] != true => {
            return Err(Error::invalid(
                "the cluster has another pipeline of this name; `adopt: true` takes it over",
            ));
        }
        Err(error) if error.cause() != Some(Cause::Missing) => return Err(error),
        _ => {}
    }
    if !owns(pipeline) {
        let (api, patch) =
            (context.api(&resource(KIND)), Patch::Merge(json!({"status": {"ownsPipeline": true}})));
        api.patch_status(&pipeline.name_any(), &PatchParams::default(), &patch)
            .await
            .map_err(explain)?;
    }
    routes
        .call(Method::PUT, "", json!({"sql": spec["sql"], "parallelism": spec["parallelism"]}))
        .await?;
    routes
        .call(Method::POST, if spec["stopped"] == true { "/stop" } else { "/start" }, Value::Null)
        .await?;
    routes.call(Method::GET, "", Value::Null).await
}

async fn on_event(event: Event<DynamicObject>, context: &Context) -> Result<Action> {
    let pipeline = match event {
        Event::Apply(pipeline) => pipeline,
        Event::Cleanup(pipeline) if !owns(&pipeline) => return Ok(Action::await_change()),
        Event::Cleanup(pipeline) => {
            let Some(routes) = Routes::of(&pipeline, context).await? else {
                return Ok(Action::await_change());
            };
            return match routes.call(Method::DELETE, "", Value::Null).await {
                Err(error) if error.cause() != Some(Cause::Missing) => Err(error),
                _ => Ok(Action::await_change()),
            };
        }
    };
    let (status, condition) = match deploy(&pipeline, context).await {
        Ok(it) => {
            let state = it["state"].as_str().unwrap_or_default();
            let is_ready = if pipeline.data["spec"]["stopped"] == true {
                state == "stopped"
            } else {
                ["running", "finished"].contains(&state)
            };
            let message = it["error"].as_str().map_or(format!("it is {state}"), String::from);
            let status = json!({"observedGeneration": pipeline.metadata.generation, "state": state, "version": it["version"], "parallelism": it["parallelism"]});
            (status, (is_ready, "Deployed", message))
        }
        Err(error) => (
            json!({}),
            (
                false,
                if error.kind() == freshet_core::ErrorKind::Invalid {
                    "Refused"
                } else {
                    "Unreachable"
                },
                error.to_string(),
            ),
        ),
    };
    context.report(KIND, &pipeline, status, condition).await.map(|()| Action::requeue(RESYNC))
}

pub async fn reconcile(pipeline: Arc<DynamicObject>, context: Arc<Context>) -> Result<Action> {
    finalizer(&context.api(&resource(KIND)), FINALIZER, pipeline, |it| on_event(it, &context))
        .await
        .map_err(Error::unavailable)
}
