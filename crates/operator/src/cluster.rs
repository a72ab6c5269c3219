//! A `FreshetCluster`, and the objects that it stands for.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::{Error, Result};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::controller::Action;
use serde_json::{Map, Value, json};

use crate::{Context, MANAGER, explain};

pub const KIND: &str = "FreshetCluster";
const RESYNC: Duration = Duration::from_secs(60);
const PORTS: [(&str, u16); 4] =
    [("api", 8000), ("flight", 47470), ("pgwire", 5433), ("kafka", 9092)];

/// Where its API is.
pub fn url(cluster: &DynamicObject) -> String {
    let own = format!(
        "http://{}.{}.svc:8000",
        cluster.name_any(),
        cluster.namespace().unwrap_or_default()
    );
    cluster.data["spec"]["url"].as_str().map_or(own, |it| it.trim_end_matches('/').into())
}

/// What both servers and workers have: `envFrom`, `volumes` and `volumeMounts`.
fn alike(name: &str, spec: &Value) -> [Value; 3] {
    let volumes = json!([{"name": "settings", "configMap": {"name": name}}, {"name": "tls", "secret": {"secretName": spec["tlsSecretName"]}}]);
    let mounts = ["settings", "tls"]
        .map(|it| json!({"name": it, "mountPath": format!("/etc/freshet/{it}"), "readOnly": true}));
    [json!([{"secretRef": {"name": spec["secretName"]}}]), volumes, mounts.into()]
}

/// The user's come second, and so hold.
fn settings(name: &str, namespace: &str, spec: &Value) -> Value {
    let [env_from, volumes, mounts] = alike(name, spec);
    let mut own = json!({
        "logging.format": "json",
        "api.auth-mode": "static-api-key",
        "admin.allow-unauthenticated": true,
        "admin.http-port": 8004,
        "database.type": "postgres",
        "kafka.advertised-address": format!("{name}.{namespace}.svc:9092"),
        "controller.scheduler": "kubernetes",
        "controller.tls.cert-file": "/etc/freshet/tls/tls.crt",
        "controller.tls.key-file": "/etc/freshet/tls/tls.key",
        "controller.tls.mtls-ca-file": "/etc/freshet/tls/ca.crt",
        "kubernetes-scheduler.namespace": namespace,
        "kubernetes-scheduler.worker": {
            "name-prefix": name,
            "image": spec["image"],
            "image-pull-secrets": spec["imagePullSecrets"],
            "command": "freshet worker --config-dir /etc/freshet/settings",
            "service-account-name": spec["workerServiceAccountName"],
            "env-from": env_from,
            "volumes": volumes,
            "volume-mounts": mounts,
        },
    });
    for section in PORTS.iter().map(|it| it.0).chain(["admin", "controller", "worker"]) {
        own[format!("{section}.bind-address")] = "0.0.0.0".into();
    }
    let given =
        Some(spec["settings"].clone()).filter(Value::is_object).unwrap_or(Map::new().into());
    json!({"1-operator.json": format!("{own:#}"), "2-cluster.json": format!("{given:#}")})
}

fn objects(name: &str, namespace: &str, spec: &Value) -> [Value; 3] {
    let (labels, settings) = (
        json!({"app.kubernetes.io/name": "freshet", "app.kubernetes.io/instance": name}),
        settings(name, namespace, spec),
    );
    let [env_from, mut volumes, mut mounts] = alike(name, spec);
    volumes
        .as_array_mut()
        .into_iter()
        .for_each(|it| it.push(json!({"name": "scratch", "emptyDir": {}})));
    mounts
        .as_array_mut()
        .into_iter()
        .for_each(|it| it.push(json!({"name": "scratch", "mountPath": "/var/lib/freshet"})));
    let probe = |path: &str, failures: u32| json!({"httpGet": {"path": path, "port": "admin"}, "periodSeconds": 5, "failureThreshold": failures});
    let ports = PORTS
        .iter()
        .chain(&[("admin", 8004)])
        .map(|it| json!({"name": it.0, "containerPort": it.1}));
    let pull_secrets =
        spec["imagePullSecrets"].as_array().into_iter().flatten().map(|it| json!({"name": it}));
    let pod = json!({
        // A change of the settings replaces the servers, one by one.
        "metadata": {"labels": labels, "annotations": {"freshet.dev/settings": format!("{:x}", xxhash_rust::xxh3::xxh3_64(settings.to_string().as_bytes()))}},
        "spec": {
            "serviceAccountName": spec["serviceAccountName"],
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 40,
            "imagePullSecrets": Vec::from_iter(pull_secrets),
            "securityContext": {"runAsNonRoot": true, "fsGroup": 10001, "seccompProfile": {"type": "RuntimeDefault"}},
            "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": labels}}],
            "volumes": volumes,
            "containers": [{
                "name": "server",
                "image": spec["image"],
                "command": ["freshet", "serve", "--config-dir", "/etc/freshet/settings"],
                "ports": Vec::from_iter(ports),
                "resources": spec["resources"],
                "envFrom": env_from,
                "env": [
                    {"name": "FRESHET__CONTROLLER__ADVERTISED_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                    {"name": "FRESHET__DATA_DIR", "value": "/var/lib/freshet"},
                    {"name": "TMPDIR", "value": "/var/lib/freshet"},
                ],
                "volumeMounts": mounts,
                "startupProbe": probe("/health/live", 60),
                "livenessProbe": probe("/health/live", 24),
                "readinessProbe": probe("/health/ready", 1),
                "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    });
    let strategy = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    [
        json!({"apiVersion": "v1", "kind": "ConfigMap", "data": settings}),
        json!({"apiVersion": "v1", "kind": "Service", "spec": {"selector": labels, "ports": PORTS.map(|it| json!({"name": it.0, "port": it.1}))}}),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"replicas": spec["servers"], "selector": {"matchLabels": labels}, "strategy": strategy, "template": pod}}),
    ]
}

/// Gives the Deployment.
async fn apply(cluster: &DynamicObject, context: &Context) -> Result<Value> {
    let (name, mut last) = (cluster.name_any(), Value::Null);
    let owner = json!({"apiVersion": "freshet.dev/v1alpha1", "kind": KIND, "name": name, "uid": cluster.uid(), "controller": true});
    for mut object in objects(&name, &context.namespace, &cluster.data["spec"]) {
        object["metadata"] = json!({"name": name, "ownerReferences": [owner]});
        let kind = object["kind"].as_str().unwrap_or_default();
        let api = context.api(&ApiResource::from_gvk(&GroupVersionKind::gvk(
            if kind == "Deployment" { "apps" } else { "" },
            "v1",
            kind,
        )));
        let found = api.get_opt(&name).await.map_err(explain)?;
        if found.is_some_and(|it| it.owner_references().iter().all(|it| it.kind != KIND)) {
            return Err(Error::invalid(format!(
                "the {kind} {name} exists, and is no FreshetCluster's"
            )));
        }
        last = json!(
            api.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(&object))
                .await
                .map_err(explain)?
        );
    }
    Ok(last)
}

pub async fn reconcile(cluster: Arc<DynamicObject>, context: Arc<Context>) -> Result<Action> {
    let applied = apply(&cluster, &context).await;
    let servers = applied.clone().unwrap_or_default();
    let (ready, wanted) = (
        servers["status"]["readyReplicas"].as_u64().unwrap_or(0),
        &cluster.data["spec"]["servers"],
    );
    let condition = match &applied {
        Err(error) => (false, "NotApplied", error.to_string()),
        Ok(_) => (
            ready > 0,
            if ready > 0 { "Serving" } else { "Starting" },
            format!("{ready} of {wanted} servers are ready"),
        ),
    };
    let status = json!({"observedGeneration": cluster.metadata.generation, "readyServers": ready, "url": url(&cluster)});
    context.report(KIND, &cluster, status, condition).await?;
    applied.map(|_| Action::requeue(RESYNC))
}
