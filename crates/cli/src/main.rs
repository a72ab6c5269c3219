//! The `freshet` command. It reads arguments, wires in the connectors, and talks to the terminal.
//! It decides nothing else: every command is a request to `freshet-control`.

mod args;
mod commands;
mod logging;
mod manual;
mod mcp;
mod remote;
mod report;
mod serve;
mod shell;
mod signals;
mod stream;
mod terminal;
mod verdicts;
mod watch;

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use freshet_config::{Config, Entry};
use freshet_console::{Blackhole, OutputFormat, Stdout};
use freshet_control::{
    Freshet, Monitor, Principal, Reply, Request, Run, STACK_BYTES, Script, Session, Start, Storage,
    Wiring, server_of,
};
use freshet_core::connector::Surroundings;
use freshet_core::time::Clock;
use freshet_core::{Error, ErrorKind, Result, Secrets};
use freshet_files::{BucketConnector, FileConnector};
use freshet_generator::GeneratorConnector;
use freshet_postgres::PostgresConnector;
use freshet_server::Admin;
use freshet_sql::command::{self, PipelineAction, Reset};
use freshet_topics::KafkaConnector;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use crate::args::{
    Cli, ClusterCommand, Command, ConfigCommand, Global, JobCommand, PipelineCommand, RunArgs,
    StreamCommand,
};
use crate::remote::Remote;
use crate::terminal::Terminal;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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

/// Where requests go.
enum Target {
    Here(Box<Session>),
    Server(Remote),
}

impl Target {
    fn execute(&mut self, request: Request, reply: &mut dyn Reply) -> Result<()> {
        match self {
            Self::Here(session) => session.execute(request, reply),
            Self::Server(remote) => remote.execute(request, reply),
        }
    }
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
        Freshet::new(config.clone(), around, wiring(cli), storage, Clock::system())
            .map(|it| it.with_recorder(logs.recorder.clone()))
    };
    let open = || open_with(&config);
    let here = |freshet| Target::Here(Box::new(Session::new(freshet, Principal::Local, "cli")));
    *script = statements(cli)?;
    let is_served = server_of(&config.settings().data_dir).is_some();
    let needs_server = script
        .as_ref()
        .filter(|_| is_served)
        .map_or(Ok(false), |it| open()?.needs_server(&it.text))?;
    match (&cli.command, remote(cli, needs_server, &config, &runtime)?) {
        (Command::Config(ConfigCommand::Show), _) => show_config(&config, &mut terminal),
        (Command::Config(ConfigCommand::Schema), _) => {
            terminal.text(&format!("{:#}\n", Config::schema().as_value()))
        }
        (Command::Serve, _) => serve::server(&open, cli.setting_flags(), &runtime),
        (Command::Worker, _) => serve::worker(&|| open_with(&config.as_cluster()?), &runtime),
        (Command::Operator { namespace }, _) => {
            let _admin =
                config.is_set("admin.http-port").then(|| Admin::start(&config)).transpose()?;
            let stop = CancellationToken::new();
            signals::on_stop(&runtime, {
                let stop = stop.clone();
                move || stop.cancel()
            })?;
            runtime
                .block_on(stop.run_until_cancelled(freshet_operator::run(namespace.clone())))
                .unwrap_or(Ok(()))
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
        (Command::Restore { file }, None) => freshet_control::restore(&config, file),
        (Command::Run(args), None) => {
            let (freshet, script) =
                (Arc::new(open()?), script.insert(Script::read(args.file.clone())?));
            let run = pipeline(&freshet, args, script, &runtime, &mut terminal)?;
            let ended = here(freshet.clone()).execute(Request::Run(run), &mut terminal);
            freshet.flush_logs();
            freshet.close_streams();
            ended
        }
        (Command::ResetAdminPassword, None) => {
            terminal.text(&(open()?.reset_admin_password()? + "\n"))
        }
        (
            Command::Restore { .. }
            | Command::Run(_)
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
        (_, Some(remote)) => {
            ask(cli, &mut Target::Server(remote), script, &mut terminal, &config, &runtime)
        }
        (_, None) => {
            let freshet = Arc::new(open()?);
            let asked =
                ask(cli, &mut here(freshet.clone()), script, &mut terminal, &config, &runtime);
            freshet.close_streams();
            freshet.flush_lineage();
            asked
        }
    }
}

/// Those of `freshet sql`, unless it is a shell.
fn statements(cli: &Cli) -> Result<Option<Script>> {
    Ok(match &cli.command {
        Command::Sql { file: Some(file), .. } => Some(Script::read(file.clone())?),
        Command::Sql { execute, .. } if !execute.is_empty() => {
            Some(Script::new(execute.join("\n;\n"), None))
        }
        Command::Sql { .. } if !std::io::stdin().is_terminal() => {
            Some(Script::new(Script::read_text(std::io::stdin())?, None))
        }
        Command::Stream(StreamCommand::List) => Some(Script::new("SHOW STREAMS", None)),
        Command::Cluster(ClusterCommand::Status) => {
            Some(Script::new("SELECT * FROM system.workers", None))
        }
        _ => None,
    })
}

fn wiring(cli: &Cli) -> Wiring {
    Wiring {
        connectors: vec![
            Arc::new(FileConnector),
            Arc::new(BucketConnector::S3),
            Arc::new(BucketConnector::Gcs),
            Arc::new(BucketConnector::Azure),
            Arc::new(PostgresConnector),
            Arc::new(KafkaConnector),
            Arc::new(freshet_mqtt::MQTT),
            Arc::new(freshet_nats::NATS),
            Arc::new(freshet_opcua::OPCUA),
            Arc::new(freshet_clickhouse::CLICKHOUSE),
            Arc::new(freshet_redis::REDIS),
            Arc::new(freshet_http::HTTP),
            Arc::new(freshet_kinesis::KINESIS),
            Arc::new(freshet_opensearch::OPENSEARCH),
            Arc::new(freshet_opensearch::ELASTICSEARCH),
            Arc::new(freshet_archive::ArchiveConnector),
            Arc::new(GeneratorConnector),
        ],
        outlets: vec![
            ("stdout", Arc::new(Stdout::new(cli.global.format))),
            ("blackhole", Arc::new(Blackhole)),
        ],
        replicas: Some(freshet_nats::replicas),
    }
}

/// The server that is named or, for what a server looks after, the one on the data directory.
fn remote(
    cli: &Cli,
    needs_server: bool,
    config: &Config,
    runtime: &Runtime,
) -> Result<Option<Remote>> {
    let (Global { url, token, .. }, settings) = (&cli.global, config.settings());
    let is_its_business = needs_server
        || matches!(
            cli.command,
            Command::Apply(_)
                | Command::Job(_)
                | Command::Pipeline(_)
                | Command::Verify { .. }
                | Command::Stream(_)
                | Command::Watch(_)
                | Command::Mcp
        );
    let (url, token) = match (url.clone().filter(|it| !it.is_empty()), token.clone()) {
        // It touches no real data, here or there.
        _ if matches!(cli.command, Command::Test(_)) => return Ok(None),
        (Some(url), token) => (url, token),
        (None, token)
            if let Some(url) = server_of(&settings.data_dir).filter(|_| is_its_business) =>
        {
            let own =
                settings.api.api_key.as_ref().and_then(|it| config.reveal("api.api-key", it).ok());
            (url, token.or(own))
        }
        (None, _) => return Ok(None),
    };
    Remote::new(&url, token, &cli.global, runtime.handle().clone()).map(Some)
}

fn ask(
    cli: &Cli,
    target: &mut Target,
    script: &mut Option<Script>,
    terminal: &mut Terminal,
    config: &Config,
    runtime: &Runtime,
) -> Result<()> {
    let cancel = CancellationToken::new();
    let sql = |script| Request::Sql { script, parameters: &[], cancel: cancel.clone() };
    let request = match &cli.command {
        Command::Explain { file } => Request::Explain(script.insert(Script::read(file.clone())?)),
        Command::Test(args) => return verdicts::run(args, cli.global.format, target, terminal),
        Command::Sql { .. } | Command::Stream(StreamCommand::List) | Command::Cluster(_) => {
            match script {
                Some(script) => sql(script),
                None => return shell::run(target, terminal, &config.settings().data_dir, runtime),
            }
        }
        Command::Stream(StreamCommand::Produce(args)) => {
            return stream::produce(args, target, runtime, terminal);
        }
        Command::Stream(StreamCommand::Tail(args)) => return stream::tail(args, target, runtime),
        Command::Pipeline(command) => {
            terminal.is_upright = matches!(command, PipelineCommand::Status { .. });
            Request::Command(commands::pipeline(command, script)?, cancel)
        }
        Command::Job(command) => {
            terminal.is_upright = matches!(command, JobCommand::Status { .. });
            Request::Command(commands::job(command, script)?, cancel)
        }
        Command::Verify { pipeline, tables } => {
            let file = Some(Path::new(pipeline)).filter(|it| it.is_file());
            let name = file.and_then(|it| it.file_stem()?.to_str()).unwrap_or(pipeline);
            Request::Command(
                command::Command::Pipeline(name.into(), PipelineAction::Verify(tables.clone())),
                cancel,
            )
        }
        Command::Apply(args) => {
            let apply = commands::apply(args)?;
            // An error in one file begins with its name.
            let is_blamed = |error: &Error, it: &Script| {
                it.file
                    .as_ref()
                    .is_some_and(|it| error.to_string().starts_with(&format!("{}: ", it.display())))
            };
            let applied = target.execute(Request::Apply(&apply), terminal);
            return applied.inspect_err(|error| {
                *script = apply.files.into_iter().find(|it| is_blamed(error, it))
            });
        }
        Command::Backup { file } => Request::Backup(file),
        _ => return Err(Error::internal("this command is no request")),
    };
    target.execute(request, terminal)
}

fn pipeline<'a>(
    freshet: &Arc<Freshet>,
    args: &RunArgs,
    script: &'a Script,
    runtime: &Runtime,
    terminal: &mut Terminal,
) -> Result<Run<'a>> {
    let (monitor, reset) =
        (Monitor::default(), Reset { keep_rows: args.keep_rows, from: args.from.clone() });
    let start = if args.reset { freshet.start_of(&reset)? } else { Start::Resume };
    let admin = freshet
        .config()
        .is_set("admin.http-port")
        .then(|| Admin::start(freshet.config()))
        .transpose()?;
    if let Some(admin) = &admin {
        admin.show(freshet.clone());
        freshet.watch()?;
    }
    let stopping = monitor.clone();
    signals::on_stop(runtime, move || {
        tracing::info!("stopping after a last checkpoint");
        admin.iter().for_each(Admin::stopping);
        stopping.stop();
    })?;
    freshet.keep_logs();
    let name = args.name.clone().or_else(|| script.name()).unwrap_or_default();
    terminal.pipeline = Some((name.clone(), monitor.clone()));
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
