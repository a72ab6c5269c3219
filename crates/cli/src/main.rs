//! The `freshet` command. It reads arguments, wires in the connectors, and talks to the terminal.
//! It decides nothing else: every command is a request to `freshet-control`.

mod args;
mod logging;
mod report;
mod shell;
mod terminal;
mod verdicts;

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use freshet_config::{Config, Entry};
use freshet_console::{Blackhole, Stdout};
use freshet_control::{
    Freshet, Monitor, Principal, Reply, Request, Run, Script, Session, Start, Steering, Storage,
    Wiring,
};
use freshet_core::connector::Surroundings;
use freshet_core::time::Clock;
use freshet_core::{Error, ErrorKind, Result, Secrets};
use freshet_files::{FileConnector, S3Connector};
use freshet_postgres::PostgresConnector;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::args::{Cli, Command, ConfigCommand, PipelineCommand, RunArgs, TableArgs};
use crate::terminal::Terminal;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Planning recurses as deep as a statement may be. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;
const LOG_LEVEL: &str = "logging.level";

fn main() -> ExitCode {
    let cli = args::parse();
    // The usual soft limit of 1,024 open files is only there for programs that use `select`.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // Every thread's panic is caught, and reported as an error or as a reject.
    std::panic::set_hook(Box::new(|panic| tracing::debug!(%panic, "caught a panic")));

    let (mut script, mut logs) = (None, None);
    let result = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, || run(&cli, &mut script, &mut logs))?;
        thread.join().unwrap_or_else(|panic| Err(Error::panicked(&*panic)))
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.kind() == ErrorKind::Closed {
        return ExitCode::SUCCESS;
    }
    report::error(&error, script.as_ref(), logs.as_ref().is_some_and(|it| it.is_structured));
    ExitCode::from(if error.kind() == ErrorKind::Invalid { 2 } else { 1 })
}

/// Leaves in `script` the one that an error would point into.
fn run(cli: &Cli, script: &mut Option<Script>, logs: &mut Option<logging::Logs>) -> Result<()> {
    if cli.global.url.as_ref().is_some_and(|it| !it.is_empty()) || cli.global.token.is_some() {
        return Err(no_server("--url, --token and FRESHET_URL"));
    }
    let working_dir = std::env::current_dir()?;
    let mut config = Config::load(&cli.layers(working_dir.clone()))?;
    // Each step of a test is a run, which would say that it starts, and repeat its warnings.
    let is_unset = |it: &Entry| it.key == LOG_LEVEL && it.origin == "default";
    if matches!(cli.command, Command::Test(_)) && config.entries().iter().any(is_unset) {
        config = config.pinned(LOG_LEVEL, "error", "freshet test")?;
    }
    let mut terminal =
        Terminal::new(cli.global.format, logs.insert(logging::start(&config.settings().logging)));

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES / 8)
        .build()?;
    // Reads that are still under way have nothing left to give, so the process doesn't wait for them.
    let runtime = std::mem::ManuallyDrop::new(runtime);
    let around = Surroundings {
        working_dir,
        secrets: Secrets::from_environment(),
        runtime: runtime.handle().clone(),
    };
    let wiring = Wiring {
        connectors: vec![
            Arc::new(FileConnector),
            Arc::new(S3Connector),
            Arc::new(PostgresConnector),
        ],
        outlets: vec![
            ("stdout", Arc::new(Stdout::new(cli.global.format))),
            ("blackhole", Arc::new(Blackhole)),
        ],
    };
    let storage = Storage::new(&config, &around)?;
    let freshet = Freshet::new(config.clone(), around, wiring, storage, Clock::system())?;
    let mut session = Session::new(&freshet, Principal::Local);
    let cancel = CancellationToken::new();

    let request = match &cli.command {
        Command::Run(args) => Request::Run(pipeline(
            args,
            script.insert(Script::read(args.file.clone())?),
            &runtime,
            &mut terminal,
        )?),
        Command::Explain { file } => Request::Explain(script.insert(Script::read(file.clone())?)),
        Command::Test(args) => {
            return verdicts::run(args, cli.global.format, &mut session, &mut terminal);
        }
        Command::Sql { file: Some(file), .. } => {
            Request::Sql { script: script.insert(Script::read(file.clone())?), cancel }
        }
        Command::Sql { execute, .. } if execute.is_empty() && std::io::stdin().is_terminal() => {
            return shell::run(&mut session, &mut terminal, &config.settings().data_dir, &runtime);
        }
        Command::Sql { execute, .. } => {
            let text = if execute.is_empty() {
                Script::read_text(std::io::stdin())?
            } else {
                execute.join("\n;\n")
            };
            Request::Sql { script: script.insert(Script { text, file: None }), cancel }
        }
        Command::Pipeline(PipelineCommand::List) => Request::ListPipelines,
        Command::Pipeline(PipelineCommand::Status { name }) => {
            terminal.is_upright = true;
            Request::PipelineStatus(name)
        }
        Command::Pipeline(PipelineCommand::Reset { name, keep_rows }) => {
            Request::ResetPipeline { name, keep_rows: *keep_rows }
        }
        Command::Pipeline(PipelineCommand::Drop { name, force }) => {
            Request::DropPipeline { name, force: *force }
        }
        Command::Pipeline(PipelineCommand::Tables { name }) => Request::PipelineTables(name),
        Command::Pipeline(PipelineCommand::Pause(args)) => steer(args, Steering::Pause),
        Command::Pipeline(PipelineCommand::Resume(args)) => steer(args, Steering::Resume),
        Command::Pipeline(PipelineCommand::Recopy(args)) => steer(args, Steering::Recopy),
        Command::Verify { pipeline, tables } => {
            let script = Some(Path::new(pipeline)).filter(|it| it.is_file());
            let stem = script.and_then(|it| it.file_stem()?.to_str());
            Request::Verify { pipeline: stem.unwrap_or(pipeline), tables }
        }
        Command::Pipeline(PipelineCommand::Logs(_)) => {
            return Err(no_server("pipeline logs, stop, start, rescale, rollback and replay"));
        }
        Command::Config(ConfigCommand::Show) => return show_config(&config, &mut terminal),
        Command::Config(ConfigCommand::Schema) => {
            return terminal.text(&format!("{:#}\n", Config::schema().as_value()));
        }
        Command::Serve(_) => return Err(no_server("serve, worker and apply")),
    };
    session.execute(request, &mut terminal)
}

fn steer(TableArgs { name, tables }: &TableArgs, how: Steering) -> Request<'_> {
    Request::SteerTables { pipeline: name, tables, how }
}

fn no_server(what: &str) -> Error {
    Error::invalid(format!("{what} belong to the server, which is not built yet"))
}

/// The first SIGINT or SIGTERM asks for a last checkpoint. A second ends the process at once, which
/// loses nothing either.
fn pipeline<'a>(
    args: &RunArgs,
    script: &'a Script,
    runtime: &tokio::runtime::Runtime,
    terminal: &mut Terminal,
) -> Result<Run<'a>> {
    let (monitor, _inside) = (Monitor::default(), runtime.enter());
    let (mut interrupts, mut terminations) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stopping = monitor.clone();
    runtime.spawn(async move {
        loop {
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
            if stopping.is_stopping() {
                std::process::exit(130);
            }
            tracing::info!("stopping after a last checkpoint");
            stopping.stop();
        }
    });
    let name = args.name.clone().or_else(|| script.name()).unwrap_or_default();
    terminal.pipeline = Some((name.clone(), monitor.clone()));
    let start = if args.reset { Start::Reset { keep_rows: args.keep_rows } } else { Start::Resume };
    Ok(Run { script, name, start, until_caught_up: args.until_caught_up, monitor })
}

fn show_config(config: &Config, terminal: &mut Terminal) -> Result<()> {
    let entries = config.entries();
    let column = |get: fn(&Entry) -> &str| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(entries.iter().map(get)))
    };
    let columns = [
        ("key", column(|it| &it.key)),
        ("value", column(|it| &it.value)),
        ("origin", column(|it| &it.origin)),
    ];
    let rows = RecordBatch::try_from_iter(columns)?;
    terminal.rows(rows.schema(), &mut std::iter::once(Ok(rows)))
}
