use std::fs;

use freshet_core::options::{Period, Size};
use freshet_core::{Error, ErrorKind};
use serde_json::json;
use tempfile::TempDir;

use super::*;

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn with_set(set: &[&str]) -> Result<Config> {
    Config::load(&Layers {
        set: set.iter().map(ToString::to_string).collect(),
        environment: pairs(&[("HIDE", "hunter2"), ("HOME", "/home/ada")]),
        working_dir: "/project".into(),
        ..Layers::default()
    })
}

fn from_file(name: &str, text: &str) -> Result<Config> {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(name), text).unwrap();
    let working_dir = dir.path().into();
    Config::load(&Layers { config: Some(name.into()), working_dir, ..Layers::default() })
}

fn entry(config: &Config, key: &str) -> (String, String) {
    let entry = config.entries().into_iter().find(|it| it.key == key).unwrap();
    (entry.value, entry.origin)
}

fn told(error: Error) -> String {
    assert_eq!(error.kind(), ErrorKind::Invalid);
    format!("{error} / {}", error.help().unwrap_or_default())
}

#[test]
fn defaults_follow_the_data_directory() {
    let config = with_set(&[]).unwrap();
    let settings = config.settings();
    assert_eq!(settings.checkpoint_url, "/project/.freshet/checkpoints");
    assert_eq!(settings.default_checkpoint_interval, Period::seconds(10));
    assert_eq!(settings.pipeline.on_error, None);
    assert!(settings.pipeline.max_memory >= Size::mib(64));

    let config = with_set(&["data-dir=./d", "checkpoint-url=s3://b/c"]).unwrap();
    assert_eq!(entry(&config, "lake.warehouse"), ("/project/d/lake".into(), "default".into()));
    assert_eq!(config.settings().checkpoint_url, "s3://b/c");
    assert_eq!(with_set(&["lake.warehouse=~/w"]).unwrap().settings().lake.warehouse, "/home/ada/w");
}

#[test]
fn each_layer_beats_the_one_below() {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("conf")).unwrap();
    for (name, text) in [
        ("conf/b.yaml", "pipeline:\n  parallelism: 2\nlogging:\n"),
        ("conf/a.toml", "[pipeline]\nparallelism = 1\nallowed-restarts = -1"),
        ("conf/notes.txt", "not settings"),
        ("one.json", r#"{"pipeline": {"parallelism": 3}}"#),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let mut layers = Layers { working_dir: dir.path().into(), ..Layers::default() };
    let check = |layers: &Layers, value: usize, origin: &str| {
        let config = Config::load(layers).unwrap();
        assert_eq!(config.settings().pipeline.parallelism, value);
        assert_eq!(config.settings().pipeline.allowed_restarts, -1);
        assert_eq!(entry(&config, "pipeline.parallelism").1, origin);
        config.with("parallelism", "9", "a.sql").unwrap().settings().pipeline.parallelism
    };
    layers.config_dir = Some("conf".into());
    check(&layers, 2, "conf/b.yaml");
    layers.config = Some("one.json".into());
    check(&layers, 3, "one.json");
    layers.environment = pairs(&[("FRESHET__PIPELINE__PARALLELISM", "4"), ("FRESHET_URL", "x")]);
    check(&layers, 4, "$FRESHET__PIPELINE__PARALLELISM");
    layers.set = vec!["pipeline.parallelism=5".into()];
    assert_eq!(check(&layers, 5, "--set"), 9);
    layers.flags = vec![("parallelism".into(), "pipeline.parallelism".into(), "6".into())];
    assert_eq!(check(&layers, 6, "--parallelism"), 6);
}

#[test]
fn mistakes_name_their_origin_and_the_fix() {
    for (set, expected) in [
        (
            "checkpoint-ulr=x",
            "--set: unknown setting `checkpoint-ulr` / did you mean `checkpoint-url`?",
        ),
        ("parallelism=2", "did you mean `pipeline.parallelism`?"),
        ("query.max_memory=1GB", "did you mean `query.max-memory`?"),
        ("checkpoint-interval=1s", "did you mean `default-checkpoint-interval`?"),
        ("api.bind-address=here", "`here` is not an IP address"),
        ("logging=json", "it holds logging.format"),
        ("pipeline.parallelism=0", "`0` is not a whole number from 1 to 256"),
        ("pipeline.on-error=drop", "`drop` is not one of quarantine, skip, fail"),
        ("default-checkpoint-interval=10", "`10` is not a duration"),
        ("query.max-memory=512", "`512` is not a size of at least 1MiB"),
        ("logging.nonblocking=maybe", "`maybe` is not true or false"),
        ("data-dir=", "is not a path"),
        ("data-dir=s3://b", "must be a local folder"),
        ("data-dir=${NOPE}", "`data-dir`: the secret ${NOPE} is not set"),
        ("connections.raw.bucket=b", "`raw` has no type"),
    ] {
        let told = told(with_set(&[set]).unwrap_err());
        assert!(told.contains(expected), "{set}: {told}");
    }
    let told = told(from_file("f.toml", "[pipline]\nparallelism = 1").unwrap_err());
    assert!(told.starts_with("f.toml: ") && told.contains("`pipeline.parallelism`?"), "{told}");
}

#[test]
fn connections_merge_across_layers_and_keep_their_templates() {
    let config = Config::load(&Layers {
        environment: pairs(&[("FRESHET__CONNECTIONS__RAW_DATA__ACCESS_KEY_ID", "${ID}")]),
        set: vec![
            "connections.raw_data.type=s3".into(),
            "connections.raw_data.allow-http=true".into(),
        ],
        ..Layers::default()
    });
    let expected = json!({"type": "s3", "access_key_id": "${ID}", "allow_http": "true"});
    assert_eq!(json!(config.unwrap().settings().connections["raw_data"]), expected);
}

#[test]
fn no_secret_is_shown() {
    let config = with_set(&[
        "connections.a.type=s3",
        "connections.a.secret-access-key=hunter2",
        "connections.a.session_token=${HIDE}",
        "connections.a.endpoint=https://me:hunter2@host/?sig=hunter2",
        "checkpoint-url=s3://${HIDE}/c",
        "api.api-key=hunter2",
        "admin.api-key=hunter2",
        "iam.admin-password=hunter2",
        "lineage.api-key=hunter2",
        "secrets.master-key=hunter2",
        "database.postgres.password=hunter2",
    ])
    .unwrap();
    assert_eq!(config.settings().checkpoint_url, "s3://hunter2/c");
    assert_eq!(entry(&config, "connections.a.session_token").0, "${HIDE}");
    assert!(!format!("{config:?}").contains("hunter2"));
    assert!(config.entries().iter().all(|it| !it.value.contains("hunter2")));

    for result in [
        with_set(&["pipeline.parallelism=${HIDE}"]),
        with_set(&["connections.a.password:hunter2"]),
        from_file("f.toml", "[connections.a]\npassword = hunter2"),
        from_file("f.toml", "[connections.a]\npassword = \"hunter2"),
        from_file("f.yaml", "connections:\n  a:\n    password: !!int hunter2"),
        from_file("f.yaml", "password: hunter2: x"),
        from_file("f.yaml", "hunter2"),
        from_file("f.json", r#"{"password": hunter2}"#),
    ] {
        let told = told(result.unwrap_err());
        assert!(!told.contains("hunter2"), "{told}");
    }
    assert!(told(from_file("f.toml", "\n\na = b").unwrap_err()).contains("line 3"));
}

#[test]
fn a_script_sets_only_what_is_its_own() {
    let config = with_set(&["logging.format=text"]).unwrap();
    let set = |key, value| config.with(key, value, "a.sql");
    let changed = set("max_memory", "1GiB").unwrap();
    assert_eq!(changed.settings().pipeline.max_memory, Size::mib(1024));
    assert_eq!(changed.settings().query.max_memory, Size::mib(1024));
    let changed = set("CHECKPOINT_INTERVAL", "1 second").unwrap();
    assert_eq!(changed.settings().default_checkpoint_interval, Period::seconds(1));
    let changed = set("pipeline.on_error", "SKIP").unwrap();
    assert_eq!(changed.settings().pipeline.on_error.unwrap().to_string(), "skip");
    assert!(told(set("data_dir", "x").unwrap_err()).contains("--set data-dir="));
    assert!(told(set("paralelism", "1").unwrap_err()).contains("did you mean `parallelism`?"));
}

#[test]
fn the_schema_requires_nothing_and_describes_everything() {
    let schema = Config::schema();
    assert!(!schema.as_value().to_string().contains("\"required\""));
    assert_eq!(schema.pointer("/properties/logging/properties/level/default").unwrap(), "info");
    assert!(keys::known().iter().all(|key| keys::describe(key)["description"].is_string()));
}
