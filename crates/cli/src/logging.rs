//! Logs go to standard error, as text, JSON or logfmt, and keep out of the progress bar's way.

use std::io::{IsTerminal, Write};

use freshet_config::{LogFormat, LogLevel, LoggingSettings};
use freshet_control::Recorder;
use indicatif::MultiProgress;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use crate::logfmt::Tidy;

pub struct Logs {
    /// A program reads them, so summaries and errors must be log lines too.
    pub is_structured: bool,
    pub bars: MultiProgress,
    pub recorder: Recorder,
    /// Dropping it writes the lines that are still waiting.
    _queue: Option<WorkerGuard>,
}

#[derive(Clone)]
struct AboveBars(MultiProgress);

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.suspend(|| std::io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The target of the summary and the final error, which no level holds back.
pub const OUTCOME: &str = "outcome";

/// On a server, each line of a pipeline or a job says whose it is.
pub fn start(settings: &LoggingSettings, is_server: bool) -> Logs {
    let bars = MultiProgress::new();
    let stderr = AboveBars(bars.clone());
    let (writer, queue) = if settings.nonblocking {
        let (writer, queue) = NonBlockingBuilder::default()
            .buffered_lines_limit(settings.buffered_lines_limit)
            .finish(stderr);
        (BoxMakeWriter::new(writer), Some(queue))
    } else {
        (BoxMakeWriter::new(move || stderr.clone()), None)
    };
    let (file, line) = (settings.enable_file_name, settings.enable_file_line);
    let text = fmt::layer()
        .log_internal_errors(false)
        .with_target(false)
        .with_file(file)
        .with_line_number(line);
    let layer = match settings.format {
        LogFormat::Plaintext => text.with_ansi(has_colour()).with_writer(writer).boxed(),
        LogFormat::Json => text.json().flatten_event(true).with_writer(writer).boxed(),
        LogFormat::Logfmt => {
            let logfmt = tracing_logfmt::builder().with_target(false).with_location(file || line);
            let logfmt = logfmt.layer().map_event_format(Tidy);
            logfmt.log_internal_errors(false).with_writer(writer).boxed()
        }
    };
    let level = match settings.level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // Libraries are left out: their lines may hold signed requests.
    let ours = Targets::new().with_target("freshet", level).with_target(OUTCOME, LevelFilter::INFO);
    let (layer, recorder) =
        (layer.with_filter(filter_fn(move |it| is_server || it.is_event())), Recorder::default());
    tracing_subscriber::registry().with(layer).with(recorder.clone()).with(ours).init();
    Logs { is_structured: settings.format != LogFormat::Plaintext, bars, recorder, _queue: queue }
}

pub fn has_colour() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}
