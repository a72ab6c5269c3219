//! Results go to standard output; progress and the closing summary to standard error.

use std::io::Write;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use comfy_table::{ContentArrangement, Table, presets};
use freshet_console::{OutputFormat, Printer};
use freshet_control::{Ending, Monitor, Reply, Totals};
use freshet_core::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::logging::{Logs, OUTCOME};
use crate::report::printable;

const REDRAW: Duration = Duration::from_millis(200);

pub struct Terminal {
    format: OutputFormat,
    is_structured: bool,
    is_resumed: bool,
    bars: MultiProgress,
    bar: Option<ProgressBar>,
    pub started: Instant,
    /// The one that is being run.
    pub pipeline: Option<(String, Monitor)>,
    /// A table of one row is shown with a line for each column.
    pub is_upright: bool,
}

impl Terminal {
    pub fn new(format: OutputFormat, logs: &Logs) -> Self {
        Self {
            format,
            is_structured: logs.is_structured,
            bars: logs.bars.clone(),
            is_resumed: false,
            bar: None,
            started: Instant::now(),
            pipeline: None,
            is_upright: false,
        }
    }

    /// The last line of a command that went well.
    pub fn conclude(&self, outcome: &str) {
        let seconds = self.started.elapsed().as_secs_f64();
        if self.is_structured {
            tracing::info!(target: OUTCOME, seconds, "{outcome}");
        } else {
            let _ = writeln!(std::io::stderr(), "{outcome} in {seconds:.2}s");
        }
    }
}

impl Reply for Terminal {
    fn rows(
        &mut self,
        schema: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        if std::mem::take(&mut self.is_upright)
            && self.format == OutputFormat::Table
            && let Some(row) = batches.next()
        {
            return self.text(&upright(&row?)?);
        }
        let mut printer = Printer::new(self.format, schema, std::io::stdout());
        for batch in batches {
            printer.write(&batch?)?;
        }
        printer.finish()
    }

    fn text(&mut self, text: &str) -> Result<()> {
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }

    fn notice(&mut self, text: &str) {
        match self.is_structured {
            true => tracing::info!(target: OUTCOME, "{text}"),
            false => _ = writeln!(std::io::stderr(), "{}", printable(text)),
        }
    }

    fn starting(&mut self, is_resumed: bool, prints: bool) {
        self.is_resumed = is_resumed;
        let shares_screen = prints && std::io::IsTerminal::is_terminal(&std::io::stdout());
        let Some((_, monitor)) = self.pipeline.clone() else { return };
        if shares_screen || self.is_structured || self.bars.is_hidden() {
            return;
        }
        let style =
            ProgressStyle::with_template("{bar:24} {bytes}/{total_bytes} {elapsed}  {wide_msg}");
        let bar = self
            .bars
            .add(ProgressBar::new(0).with_style(style.unwrap_or(ProgressStyle::default_bar())));
        self.bar = Some(bar.clone());
        std::thread::spawn(move || {
            while !bar.is_finished() {
                let progress = monitor.progress();
                bar.update(|state| {
                    state.set_len(progress.bytes_known);
                    state.set_pos(progress.bytes_read);
                });
                bar.set_message(counts(progress.totals));
                std::thread::sleep(REDRAW);
            }
        });
    }

    fn summary(&mut self, totals: Totals, ending: Option<Ending>) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
        let pipeline = self.pipeline.as_ref().map(|(name, _)| name.as_str());
        let outcome = match ending {
            Some(Ending::Finished) => "finished",
            Some(Ending::CaughtUp) => "caught up",
            Some(Ending::Stopped) => "stopped",
            None if pipeline.is_some() => "ended early",
            None => "done",
        };
        let seconds = self.started.elapsed().as_secs_f64();
        if self.is_structured {
            let Totals { read, written, rejected, late } = totals;
            tracing::info!(target: OUTCOME, pipeline, read, written, rejected, late, seconds, "{outcome}");
            return;
        }
        let who = pipeline.map(|name| format!("{name} ")).unwrap_or_default();
        let mut text = format!("{who}{outcome} in {seconds:.2}s: {}\n", counts(totals));
        if ending == Some(Ending::Finished) && self.is_resumed && totals.read == 0 {
            text += "There was nothing new to read. To start over, add --reset.\n";
        }
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

fn counts(Totals { read, written, rejected, late }: Totals) -> String {
    format!("{read} rows read, {written} written, {rejected} rejected, {late} late")
}

fn upright(row: &RecordBatch) -> Result<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic);
    for (field, column) in row.schema_ref().fields().iter().zip(row.columns()) {
        let value = freshet_formats::encode::cells(column)?.pop().flatten();
        table.add_rows(value.map(|value| [field.name().clone(), printable(&value)]));
    }
    Ok(table.trim_fmt() + "\n")
}
