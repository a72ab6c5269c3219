//! `freshet watch`: on a terminal, a table that updates; elsewhere, the rows and then their changes, as JSON.

use std::cmp::Ordering;
use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use comfy_table::{CellAlignment, ContentArrangement, Row as TableRow, Table};
use freshet_client::{Change, Row, Rows, View, ViewBuilder};
use freshet_core::{Error, ErrorKind, Result};
use itertools::Itertools;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::args::WatchArgs;
use crate::remote::Remote;
use crate::signals;

const FRAME: Duration = Duration::from_millis(100);

fn failure(error: freshet_client::Error) -> Error {
    let kind = if matches!(error.status, Some(400 | 404)) {
        ErrorKind::Invalid
    } else {
        ErrorKind::Failed
    };
    Error::new(kind, error.detail).or_help(error.help)
}

fn start<T: Send + Sync + 'static>(mut view: ViewBuilder<T>, args: &WatchArgs) -> Result<View<T>> {
    for condition in &args.conditions {
        let (key, value) = condition.split_once('=').ok_or_else(|| {
            Error::invalid(format!(
                "`{condition}` is no condition, like `region=eu` or `total.gte=10`"
            ))
        })?;
        view.filter(key, value);
    }
    Ok(view.start())
}

pub fn run(args: &WatchArgs, remote: &Remote, wants_table: bool, runtime: &Runtime) -> Result<()> {
    // A wrong URL is told at once. Only later is the server waited for.
    remote.open(remote.request(reqwest::Method::GET, "views"))?;
    let (client, (stop, mut stopped)) =
        (remote.client().map_err(failure)?, mpsc::unbounded_channel());
    let on_signal = stop.clone();
    signals::on_stop(runtime, move || _ = on_signal.send(Ok(())))?;
    let _entered = runtime.enter();
    if wants_table && std::io::stdout().is_terminal() {
        let view = start(
            client.view_with(&args.view, |row| {
                Ok(row.values().map(|it| Value::of(it.1)).collect_vec())
            }),
            args,
        )?;
        return runtime.block_on(async {
            tokio::select! {
                ended = show(&view, args) => ended,
                error = view.failed() => Err(failure(error)),
                _ = stopped.recv() => Ok(()),
            }
        });
    }
    if args.sort.is_some() {
        return Err(Error::invalid(
            "--sort is for the table on a terminal; changes come in their own order",
        ));
    }
    let json = |row: &Row| {
        Ok(row
            .values()
            .map(|(name, value)| format!("{}:{value}", serde_json::json!(name)))
            .join(","))
    };
    let mut view = client.view_with(&args.view, json);
    view.on_change(move |all| print(all).unwrap_or_else(|it| _ = stop.send(Err(it))));
    let view = start(view, args)?;
    runtime.block_on(async {
        tokio::select! {
            error = view.failed() => Err(failure(error)),
            ended = stopped.recv() => ended.unwrap_or(Ok(())),
        }
    })
}

fn print(changes: &[Change<String>]) -> Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    for change in changes {
        if let Change::Delete(old) | Change::Update { old, .. } = change {
            writeln!(out, r#"{{{old},"_op":"delete"}}"#)?;
        }
        if let Change::Insert(new) | Change::Update { new, .. } = change {
            writeln!(out, r#"{{{new},"_op":"insert"}}"#)?;
        }
    }
    Ok(out.flush()?)
}

/// A cell, as it is shown and sorted.
struct Value {
    text: String,
    number: Option<f64>,
}

impl Value {
    fn of(json: &str) -> Self {
        let text = serde_json::from_str(json).unwrap_or(if json == "null" {
            "NULL".into()
        } else {
            json.to_owned()
        });
        let shown =
            |it: char| if it.is_control() { it.escape_default().to_string() } else { it.into() };
        Self { text: text.chars().map(shown).collect(), number: json.parse().ok() }
    }

    fn compare(&self, other: &Self) -> Ordering {
        self.number
            .partial_cmp(&other.number)
            .unwrap_or(Ordering::Equal)
            .then_with(|| self.text.cmp(&other.text))
    }
}

/// The first so many rows, by a column or else by the key.
fn table(
    rows: &Rows<Vec<Value>>,
    sort: Option<&str>,
    (height, width): (usize, u16),
) -> Result<String> {
    let names = || rows.columns().iter().map(|it| it.name.as_str());
    let find = |name: &str| {
        let missing = || {
            Error::invalid(format!("--sort: the view has no column `{name}`"))
                .or_help(freshet_core::did_you_mean(name, names()))
        };
        names().position(|it| it == name).ok_or_else(missing)
    };
    let first = sort.map(|it| it.strip_prefix('-').map_or((it, false), |it| (it, true)));
    let by = first.into_iter().chain(
        rows.key().into_iter().flatten().map(String::as_str).chain(names()).map(|it| (it, false)),
    );
    let by: Vec<_> =
        by.map(|(name, is_descending)| find(name).map(|it| (it, is_descending))).try_collect()?;
    let compare = |a: &&Arc<Vec<Value>>, b: &&Arc<Vec<Value>>| {
        let orders = by.iter().map(|(column, is_descending)| {
            if *is_descending {
                b[*column].compare(&a[*column])
            } else {
                a[*column].compare(&b[*column])
            }
        });
        orders.into_iter().find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    };
    let (mut table, top) = (Table::new(), rows.iter().k_smallest_by(height, compare).collect_vec());
    table.load_preset("     -+ |          ").set_content_arrangement(ContentArrangement::Dynamic);
    table
        .set_width(width)
        .set_header(names().map(|it| Value::of(&serde_json::json!(it).to_string()).text));
    for row in &top {
        table.add_row(TableRow::from(row.iter().map(|it| &it.text)).max_height(1).clone());
    }
    for (nth, column) in table.column_iter_mut().enumerate() {
        if top.iter().any(|it| it[nth].number.is_some()) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    Ok(table.to_string())
}

async fn show(view: &View<Vec<Value>>, args: &WatchArgs) -> Result<()> {
    let mut shown = None;
    loop {
        // A terminal that was never given a size has 0 of each.
        let size = rustix::termios::tcgetwinsize(std::io::stdout())
            .ok()
            .map(|it| (it.ws_row, it.ws_col))
            .filter(|it| it.0 > 0 && it.1 > 0)
            .unwrap_or((24, 80));
        let (started, position) =
            (std::time::Instant::now(), view.read().position().map(String::from));
        let state = match view.error() {
            Some(error) => format!("stale: {}", error.detail),
            None if position.is_none() => "loading".into(),
            None => if view.is_stale() { "stale" } else { "current" }.into(),
        };
        let now = Some((position, state.clone(), size));
        if now != shown {
            let (rows, height) = (view.read(), usize::from(size.0).saturating_sub(5));
            let table = if rows.position().is_some() {
                table(&rows, args.sort.as_deref(), (height, size.1))?
            } else {
                String::new()
            };
            let frame = format!("{}: {} rows, {state}\n\n{table}\n", args.view, rows.len());
            drop(rows);
            // From the top left, with the rest of each line and of the screen cleared.
            write!(std::io::stdout(), "\x1b[H{}\x1b[J", frame.replace('\n', "\x1b[K\n"))
                .and_then(|()| std::io::stdout().flush())?;
            shown = now;
        }
        tokio::time::sleep(FRAME.max(4 * started.elapsed())).await;
    }
}
