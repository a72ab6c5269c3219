//! The reference is made from the option structs, and from the planner's functions. `FRESHET_BLESS=1` writes it anew.

use std::fmt::Write;

use freshet_config::Config;
use freshet_console::StdoutOptions;
use freshet_core::connector::Connector;
use freshet_core::options::schema_of;
use freshet_files::{BucketConnector, ExportOptions, FileConnector};
use freshet_lake::{HistoryOptions, TableOptions};
use freshet_postgres::PostgresConnector;
use freshet_sql::ReadOptions;
use itertools::Itertools;
use serde_json::Value;

/// What a value may be, in words.
fn accepted(schema: &Value) -> Vec<String> {
    let list = |key: &str| schema[key].as_array().cloned().unwrap_or_default();
    let literals =
        list("enum").into_iter().chain(schema.get("const").cloned()).filter(|it| !it.is_null());
    let choices = literals.map(|it| format!("`{}`", it.to_string().trim_matches('"')));
    let choices = choices
        .chain([list("oneOf"), list("anyOf")].concat().iter().flat_map(accepted))
        .collect_vec();
    if !choices.is_empty() {
        return choices;
    }
    let types = list("type").into_iter().chain([schema["type"].clone()]);
    let types = types.filter_map(|it| it.as_str().filter(|it| *it != "null").map(String::from));
    schema["x-unit"].as_str().map_or_else(|| types.collect(), |unit| vec![unit.to_owned()])
}

fn rows(prefix: &str, schema: &Value, page: &mut String) {
    for (key, option) in schema["properties"].as_object().into_iter().flatten() {
        if option.get("properties").is_some() {
            rows(&format!("{prefix}{key}."), option, page);
            continue;
        }
        let meaning =
            option["description"].as_str().unwrap_or_else(|| panic!("{key} has no description"));
        let meaning = meaning.split_whitespace().join(" ").replace('|', "\\|");
        writeln!(page, "| `{prefix}{key}` | {} | {meaning} |", accepted(option).join(", "))
            .unwrap();
    }
}

#[test]
fn the_reference_is_current() {
    let sections = [
        ("Settings", Config::schema()),
        ("Connections of type `file`", FileConnector.connection_options()),
        ("Connections of type `s3`", BucketConnector::S3.connection_options()),
        ("Connections of type `gcs`", BucketConnector::Gcs.connection_options()),
        ("Connections of type `azure`", BucketConnector::Azure.connection_options()),
        ("Connections of type `iceberg`", schema_of::<freshet_lake::CatalogOptions>()),
        ("Connections of type `postgres`", PostgresConnector.connection_options()),
        ("Connections of type `kafka`", freshet_topics::KafkaConnector.connection_options()),
        ("Every source table", schema_of::<ReadOptions>()),
        ("Tables of files", FileConnector.table_options()),
        ("Tables of Postgres", PostgresConnector.table_options()),
        ("Tables of Kafka", freshet_topics::KafkaConnector.table_options()),
        ("Tables of a generator", freshet_generator::GeneratorConnector.table_options()),
        ("Streams: what is kept", schema_of::<freshet_log::PolicyOptions>()),
        ("Streams, and tables over them: records", schema_of::<freshet_streams::StreamOptions>()),
        ("Materialized views", freshet_live::ViewOptions::schema()),
        ("Connections of type `archive`", freshet_archive::ArchiveConnector.connection_options()),
        ("Tables of an archive", freshet_archive::ArchiveConnector.table_options()),
        ("Lake tables, and mirrors", schema_of::<TableOptions>()),
        ("Lake tables as sources", schema_of::<freshet_lake::SourceOptions>()),
        ("`VACUUM`", schema_of::<freshet_lake::VacuumOptions>()),
        ("`COPY … TO`", schema_of::<ExportOptions>()),
        ("Mirrors: what is read", schema_of::<freshet_postgres::MirrorOptions>()),
        ("Mirrors: history", schema_of::<HistoryOptions>()),
        ("Mirrors: rejects and comparisons", schema_of::<freshet_control::MirrorOptions>()),
        ("Functions", schema_of::<freshet_sql::FunctionOptions>()),
        ("Retrievers", schema_of::<freshet_control::RetrieverOptions>()),
        ("Actions", schema_of::<freshet_control::ActionOptions>()),
        ("Identity providers of type `oidc`", freshet_control::provider_options("oidc").unwrap()),
        ("Identity providers of type `ldap`", freshet_control::provider_options("ldap").unwrap()),
        ("Identity providers of type `saml`", freshet_control::provider_options("saml").unwrap()),
        ("Tables on `stdout`", schema_of::<StdoutOptions>()),
    ];
    let mut page = "# Reference\n\nEvery setting and option. This page is generated from their declarations.\n".to_owned();
    let kinds = [
        freshet_mqtt::MQTT,
        freshet_nats::NATS,
        freshet_opcua::OPCUA,
        freshet_clickhouse::CLICKHOUSE,
        freshet_redis::REDIS,
        freshet_http::HTTP,
        freshet_kinesis::KINESIS,
        freshet_opensearch::OPENSEARCH,
    ];
    let of_kinds = kinds.iter().flat_map(|it| {
        let title = |what| format!("{what} of type `{}`", it.name);
        [(title("Connections"), it.connection_options()), (title("Tables"), it.table_options())]
    });
    for (title, schema) in sections.map(|it| (it.0.to_owned(), it.1)).into_iter().chain(of_kinds) {
        write!(page, "\n## {title}\n\n| Key | Value | Meaning |\n|---|---|---|\n").unwrap();
        rows("", schema.as_value(), &mut page);
    }
    check("reference", &page);
}

#[test]
fn the_reference_of_functions_is_current() {
    let planner = freshet_sql::Planner::with_clock(freshet_core::time::Clock::system()).unwrap();
    let state = planner.state();
    let topic = |name: &str| {
        let of_json = name.starts_with("json_").then_some("JSON Functions");
        let documented = || state.scalar_functions().get(name)?.documentation();
        of_json.or(documented().map(|it| it.doc_section.label)).unwrap_or("Other Functions")
    };
    let topics = planner.functions().into_iter().map(|(name, kind)| {
        let topic = if kind == "scalar" { topic(&name) } else { kind };
        (topic.trim_end_matches(" Functions").to_lowercase(), format!("`{name}`"))
    });
    let mut page = "# Reference: functions\n\n\
        Every built-in function of [SQL](sql.md). This page is generated from their declarations. Most are DataFusion's, \
        and [its guide](https://datafusion.apache.org/user-guide/sql/) has their arguments.\n\n\
        | Kind | Functions |\n|---|---|\n"
        .to_owned();
    for (topic, names) in topics.into_group_map().into_iter().sorted() {
        writeln!(page, "| {topic} | {} |", names.join(", ")).unwrap();
    }
    check("reference-functions", &page);
}

fn check(name: &str, page: &str) {
    let path = format!("../../docs/{name}.md");
    if std::env::var_os("FRESHET_BLESS").is_some() {
        std::fs::write(&path, page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run this test with FRESHET_BLESS=1");
}
