//! The `freshet` command. It reads arguments, wires in the connectors, and talks to the terminal.
//! It decides nothing else: every command is a request to `freshet-control`.

mod args;
mod commands;
mod frames;
mod logfmt;
mod logging;
mod manual;
mod mcp;
mod pipeline;
mod remote;
mod report;
mod requests;
mod serve;
mod shell;
mod signals;
mod stream;
mod target;
mod terminal;
mod verdicts;
mod watch;
mod wiring;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use freshet_config::{Config, Entry};
use freshet_console::OutputFormat;
use freshet_control::{
    Freshet, Reply, STACK_BYTES, Script, Storage, explain_denial, owner_of, ownership_warning,
    server_of,
};
use freshet_core::connector::Surroundings;
use freshet_core::time::Clock;
use freshet_core::{Error, ErrorKind, Result, Secrets};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::args::{Cli, ClusterCommand, Command, ConfigCommand};
use crate::target::Target;
use crate::terminal::Terminal;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LOG_LEVEL: &str = "logging.level";
const APPLY_INSTEAD: &str =
    "leave out `--url`, and unset FRESHET_URL; a script runs on a server with `freshet apply`";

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
    match &cli.command {
        Command::Completions { shell } => return manual::completions(*shell),
        Command::Manual { dir } => return manual::pages(dir),
        _ => {}
    }
    let (working_dir, is_server) =
        (std::env::current_dir()?, matches!(cli.command, Command::Serve | Command::Worker));
    let mut config = Config::load(&cli.layers(working_dir.clone()))?;
    // Each step of a test is a run, which would say that it starts, and repeat its warnings.
    if matches!(cli.command, Command::Test(_)) && !config.is_set(LOG_LEVEL) {
        config = config.pinned(LOG_LEVEL, "error", "freshet test")?;
    } else if is_server {
        config = config.on_server()?;
    }
    let logs = logs.insert(logging::start(&config.settings().logging, is_server));
    let mut terminal = Terminal::new(cli.global.format, logs);

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES / 8)
        .build()?;
    // Reads that are still under way have nothing left to give, so the process doesn't wait for them.
    let runtime = std::mem::ManuallyDrop::new(runtime);
    let open_with = |config: &Config| {
        let around = Surroundings::new(
            working_dir.clone(),
            Secrets::from_environment(),
            runtime.handle().clone(),
        );
        let storage = Storage::new(config, &around)?;
        Freshet::new(
            config.clone(),
            around,
            wiring::all(cli.global.format),
            storage,
            Clock::system(),
        )
        .map(|it| it.with_recorder(logs.recorder.clone()))
    };
    let open = || open_with(&config);
    *script = requests::statements(cli)?;
    let data_dir = &config.settings().data_dir;
    let is_served = server_of(data_dir).is_some();
    let needs_server = script
        .as_ref()
        .filter(|_| is_served)
        .map_or(Ok(false), |it| open()?.needs_server(&it.text))?;
    let remote = target::server(cli, needs_server, &config, &runtime)?;
    if is_server || (remote.is_none() && opens_data_dir(&cli.command)) {
        warn_root(data_dir, owner_of(data_dir));
    }
    match (&cli.command, remote) {
        (Command::Config(ConfigCommand::Show), _) => show_config(&config, &mut terminal),
        (Command::Config(ConfigCommand::Schema), _) => {
            terminal.text(&format!("{:#}\n", Config::schema().as_value()))
        }
        (Command::Serve, _) => serve::server(&open, cli.setting_flags(), &runtime)
            .map_err(|it| explain_denial(it, data_dir)),
        (Command::Worker, _) => serve::worker(&|| open_with(&config.as_cluster()?), &runtime),
        (Command::Operator { namespace }, _) => {
            serve::operator(namespace.clone(), &config, &runtime)
        }
        (Command::Cluster(ClusterCommand::Import { from, from_config }), None) => {
            let mut own = cli.layers(working_dir.clone());
            own.environment.retain(|it| !it.0.starts_with("FRESHET__"));
            (own.config, own.config_dir, own.set) = (from_config.clone(), None, Vec::new());
            own.flags = vec![("from".into(), "data-dir".into(), from.to_string_lossy().into())];
            freshet_control::import(
                &open_with(&Config::load(&own)?)?,
                &open_with(&config.as_cluster()?)?,
                &mut terminal,
            )
        }
        (Command::Cluster(ClusterCommand::Status), None) if !config.is_cluster() => {
            Err(Error::invalid("this needs a cluster")
                .with_help("name one of its servers with `--url`, or give its settings"))
        }
        (Command::Restore { file }, None) => {
            freshet_control::restore(&config, file).map(|owner| warn_root(data_dir, owner))
        }
        (Command::Run(args), None) => {
            let (freshet, script) =
                (Arc::new(open()?), script.insert(Script::read(args.file.clone())?));
            pipeline::run(&freshet, args, script, &runtime, &mut terminal)
        }
        (Command::ResetAdminPassword, None) => {
            terminal.text(&(open()?.reset_admin_password()? + "\n"))
        }
        (Command::Run(_), Some(_)) => Err(remote::local_only().with_help(APPLY_INSTEAD)),
        (
            Command::Restore { .. }
            | Command::ResetAdminPassword
            | Command::Cluster(ClusterCommand::Import { .. }),
            Some(_),
        ) => Err(remote::local_only()),
        (Command::Watch(_), _) if cli.global.format == OutputFormat::Csv => {
            Err(Error::invalid("`watch` prints a table or JSON"))
        }
        (Command::Watch(args), Some(remote)) => {
            watch::run(args, &remote, cli.global.format == OutputFormat::Table, &runtime)
        }
        (Command::Mcp, Some(remote)) => mcp::run(&remote, &runtime),
        (Command::Watch(_) | Command::Mcp, None) => Err(Error::invalid("this needs a server")
            .with_help("start one with `freshet serve`, or name one with `--url`")),
        (_, Some(remote)) => requests::ask(
            cli,
            &mut Target::Server(remote),
            script,
            &mut terminal,
            &config,
            &runtime,
        ),
        (_, None) => {
            let freshet = Arc::new(open()?);
            let asked = requests::ask(
                cli,
                &mut Target::here(freshet.clone()),
                script,
                &mut terminal,
                &config,
                &runtime,
            );
            freshet.close_streams();
            freshet.flush_lineage();
            asked
        }
    }
}

/// If no server is asked instead. `restore` makes one, and learns only then whose it is.
fn opens_data_dir(command: &Command) -> bool {
    !matches!(
        command,
        Command::Config(_)
            | Command::Operator { .. }
            | Command::Test(_)
            | Command::Watch(_)
            | Command::Mcp
            | Command::Restore { .. }
    )
}

fn warn_root(data_dir: &Path, owner: Option<u32>) {
    if let Some(warning) = ownership_warning(data_dir, geteuid().as_raw(), owner) {
        tracing::warn!("{warning}");
    }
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
