//! The metrics, as they are at one moment, in Prometheus's text format.

use std::collections::BTreeMap;

use freshet_control::answers::{HealthRow, ViewRow};
use freshet_control::{Freshet, Load, Observed, State};
use freshet_core::time::{Clock, Micros};
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Result, TextEncoder};

type Labels<'a> = &'a [(&'a str, &'a str)];

/// By name. A counter's ends in `_total`.
#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

impl Families {
    fn add(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels,
        value: impl Into<Option<f64>>,
    ) {
        let Some(value) = value.into() else { return };
        let is_counter = name.ends_with("_total");
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("freshet_{name}"));
            family.set_help(help.into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family
        });
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let (mut metric, mut counter, mut gauge) = (
            Metric::from_label(labels.iter().map(pair).collect()),
            Counter::default(),
            Gauge::default(),
        );
        counter.set_value(value);
        gauge.set_value(value);
        if is_counter {
            metric.set_counter(counter)
        } else {
            metric.set_gauge(gauge)
        }
        family.mut_metric().push(metric);
    }
}

fn seconds(micros: Micros) -> f64 {
    micros as f64 / 1e6
}

pub fn render(freshet: &Freshet) -> Result<String> {
    let mut all = Families::default();
    all.add(
        "build_info",
        "The version, as a label.",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1.0,
    );
    freshet.observe().iter().for_each(|it| pipeline(&mut all, it));
    freshet.load().iter().for_each(|it| server(&mut all, it));
    freshet.table_health().iter().for_each(|it| table(&mut all, it));
    streams(&mut all, freshet);
    freshet.observe_views().iter().for_each(|it| view(&mut all, it));
    TextEncoder::new().encode_to_string(&Vec::from_iter(all.0.into_values()))
}

fn streams(all: &mut Families, freshet: &Freshet) {
    let is_writable = freshet.is_server().then(|| f64::from(freshet.streams_trouble().is_none()));
    all.add(
        "streams_writable",
        "0 while the streams can't be opened, or their disk fails.",
        &[],
        is_writable,
    );
    let (streams, cursors) = freshet.observe_streams();
    for it in &streams {
        let own = &[("stream", it.name.as_str())];
        all.add(
            "stream_records_total",
            "Records that it has taken.",
            own,
            it.records_written as f64,
        );
        all.add(
            "stream_size_bytes",
            "What it keeps, on the disk and in the tier.",
            own,
            it.bytes as f64,
        );
        all.add("stream_tiered_bytes", "What it keeps in the tier.", own, it.tiered_bytes as f64);
    }
    for it in &cursors {
        let own = &[("stream", it.stream.as_str()), ("cursor", &it.cursor)];
        all.add(
            "cursor_lag_records",
            "Records that the cursor has yet to pass.",
            own,
            it.lag as f64,
        );
    }
}

fn view(all: &mut Families, it: &ViewRow) {
    let counts = [
        ("view_loading", "1 until it has its first result.", (it.state == "loading").into()),
        (
            "view_stale",
            "1 while it is behind its sources, or cut off from them.",
            (it.state == "stale").into(),
        ),
        ("view_failing", "1 while `system.views` has an error for it.", it.error.is_some().into()),
        ("view_rows", "Its rows.", it.rows),
        ("view_memory_bytes", "What its rows and indexes take.", it.memory_bytes),
        ("view_journal_bytes", "What its latest changes take.", it.journal_bytes),
        ("view_subscribers", "Those that follow its changes.", it.subscribers),
        ("view_subscribers_dropped_total", "Those that were too slow.", it.subscribers_dropped),
    ];
    counts
        .into_iter()
        .for_each(|(name, help, count)| all.add(name, help, &[("view", &it.name)], count as f64));
}

fn table(all: &mut Families, it: &HealthRow) {
    let own = &[("table", it.table_name.as_str())];
    let is_available = it.status != "unavailable";
    all.add("table_available", "1 if the lake table could be read.", own, f64::from(is_available));
    let counts = [
        (
            "table_needs_maintenance",
            "1 if `system.table_health` advises it.",
            Some((it.status != "healthy").into()),
        ),
        (
            "table_maintenance_failed",
            "1 if its last OPTIMIZE or VACUUM failed.",
            Some(it.maintenance_error.is_some().into()),
        ),
        ("table_rows", "Rows in its data files, deleted ones included.", Some(it.rows)),
        ("table_deleted_rows", "Rows in its delete files.", Some(it.deleted_rows)),
        ("table_size_bytes", "The size of its current files.", it.bytes),
        ("table_data_files", "Its data files.", Some(it.data_files)),
        ("table_small_files", "Those under a quarter of its target size.", Some(it.small_files)),
        ("table_delete_files", "Its delete files.", Some(it.delete_files)),
        ("table_manifests", "Its current manifests.", Some(it.manifests)),
        ("table_snapshots", "Its snapshots.", Some(it.snapshots)),
    ];
    for (name, help, count) in counts.into_iter().filter(|_| is_available) {
        all.add(name, help, own, count.map(|it| it as f64));
    }
    all.add(
        "table_last_commit_timestamp_seconds",
        "When it last changed.",
        own,
        it.last_commit_at.map(|it| seconds(it.0)),
    );
}

fn pipeline(all: &mut Families, it: &Observed) {
    let name = ("pipeline", it.name.as_str());
    let own = &[name];
    for state in State::ALL {
        all.add(
            "pipeline_state",
            "1 for the state that it is in.",
            &[name, ("state", &state.to_string())],
            f64::from(state == it.state),
        );
    }
    all.add("pipeline_restarts_total", "Restarts after a failure.", own, it.restarts as f64);
    all.add(
        "checkpoints_total",
        "Checkpoints that were completed.",
        own,
        it.checkpoint_sums.0 as f64,
    );
    all.add(
        "checkpoint_seconds_total",
        "Their time, with their commits.",
        own,
        seconds(it.checkpoint_sums.1),
    );
    if let Some(last) = it.checkpoints.last() {
        all.add(
            "checkpoint_last_duration_seconds",
            "The last one's time.",
            own,
            seconds(last.micros),
        );
        all.add(
            "checkpoint_last_timestamp_seconds",
            "When it began.",
            own,
            seconds(last.started_at),
        );
        all.add("checkpoint_state_bytes", "The size of its state.", own, last.state_bytes as f64);
    }
    let mut lags = Vec::new();
    for (connection, health) in &it.health {
        let own = &[name, ("source", connection.as_str())];
        lag(all, own, health.lag_seconds, health.lag_bytes);
        all.add(
            "source_retained_wal_bytes",
            "The log that a database keeps for it.",
            own,
            health.retained_bytes.map(|it| it as f64),
        );
        lags.extend(health.lag_seconds);
    }
    if let Some(metrics) = &it.metrics {
        let totals = metrics.totals;
        all.add(
            "pipeline_rows_read_total",
            "Records read, since it began or was reset.",
            own,
            totals.read as f64,
        );
        all.add(
            "pipeline_rows_written_total",
            "Rows given to its sinks.",
            own,
            totals.written as f64,
        );
        all.add(
            "pipeline_rows_rejected_total",
            "Records rejected, but for late ones.",
            own,
            totals.rejected as f64,
        );
        all.add("pipeline_rows_late_total", "Rows that came late.", own, totals.late as f64);
        all.add("pipeline_workers", "Its workers.", own, metrics.workers as f64);
        let running = metrics.checkpointing_since.map_or(0, |it| Clock::system().now() - it);
        all.add(
            "checkpoint_running_seconds",
            "How long the one under way has taken.",
            own,
            seconds(running),
        );
        for (sink, backlog) in &metrics.backlogs {
            let own = &[name, ("sink", sink.as_str())];
            all.add("sink_backlog_bytes", "What it has yet to send.", own, backlog.bytes as f64);
            all.add("sink_down", "1 if its last attempt failed.", own, f64::from(backlog.is_down));
        }
        for source in &metrics.sources {
            let own = &[name, ("source", source.name.as_str())];
            all.add(
                "source_records_total",
                "Records read in this run.",
                own,
                source.records as f64,
            );
            all.add(
                "source_lag_records",
                "Unread records, estimated from their size.",
                own,
                source.lag_records.map(|it| it as f64),
            );
            all.add(
                "source_watermark_timestamp_seconds",
                "How far its event time has come.",
                own,
                source.watermark.map(seconds),
            );
            lag(all, own, Some(seconds(source.lag)), Some(source.lag_bytes));
            lags.push(seconds(source.lag));
        }
        for operator in &metrics.operators {
            let own = &[name, ("operator", operator.name.as_str())];
            all.add(
                "operator_rows_total",
                "Rows given in this run.",
                own,
                operator.work.rows as f64,
            );
            all.add(
                "operator_busy_seconds_total",
                "Its time, on all workers together.",
                own,
                operator.work.micros as f64 / 1e6,
            );
            all.add("operator_memory_bytes", "Its state in memory.", own, operator.memory as f64);
        }
        let records = metrics.sources.iter().filter_map(|it| it.lag_records).reduce(|a, b| a + b);
        all.add(
            "pipeline_lag_records",
            "Unread records of all its files.",
            own,
            records.map(|it| it as f64),
        );
    }
    all.add(
        "pipeline_lag_seconds",
        "The lag of its slowest source.",
        own,
        lags.into_iter().reduce(f64::max),
    );
}

fn lag(all: &mut Families, source: Labels, seconds: Option<f64>, bytes: Option<u64>) {
    all.add("source_lag_seconds", "How long its oldest unread input has waited.", source, seconds);
    all.add("source_lag_bytes", "Its unread input.", source, bytes.map(|it| it as f64));
}

fn server(all: &mut Families, load: &Load) {
    all.add("queries_running", "Queries that have a turn.", &[], load.running_queries as f64);
    all.add("queries_queued", "Queries that wait for one.", &[], load.queued_queries as f64);
    all.add(
        "query_memory_bytes",
        "What they use of `query.max-memory`.",
        &[],
        load.query_memory as f64,
    );
    all.add("state_memory_bytes", "All pipelines' state in memory.", &[], load.state_memory as f64);
    all.add("maintenance", "1 in maintenance mode.", &[], f64::from(load.is_in_maintenance));
    for (door, outcome, count, seconds) in &load.ended {
        let own = &[("door", *door), ("outcome", *outcome)];
        all.add("queries_total", "Requests that have ended.", own, *count as f64);
        all.add("query_seconds_total", "Their time.", own, *seconds);
    }
    for (job, has_failed) in &load.jobs {
        all.add(
            "job_failed",
            "1 if its last run failed.",
            &[("name", job)],
            f64::from(*has_failed),
        );
    }
}
