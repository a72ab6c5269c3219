//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use freshet_config::Layers;
use freshet_console::OutputFormat;

/// Streaming SQL from files and Postgres into Iceberg tables, exactly once.
#[derive(Parser)]
#[command(name = "freshet", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The folder for the lake, checkpoints and stored definitions [default: ./.freshet]
    #[arg(long, global = true, value_name = "DIR")]
    pub data_dir: Option<String>,
    /// A file of settings: TOML, YAML or JSON
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A folder of such files, read in alphabetical order
    #[arg(long, global = true, value_name = "DIR")]
    pub config_dir: Option<PathBuf>,
    /// One setting; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// How results are printed: table, json or csv
    #[arg(long, global = true, default_value = "table")]
    pub format: OutputFormat,
    #[arg(long, global = true, env = "FRESHET_URL", hide = true)]
    pub url: Option<String>,
    #[arg(long, global = true, hide = true)]
    pub token: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a script as a streaming pipeline; run again, it resumes
    Run(RunArgs),
    /// Run statements once, as batch queries; with no FILE and no -e, open a shell
    Sql {
        /// A script; what it declares lasts until its end
        file: Option<PathBuf>,
        /// Statements to run; what they declare is stored
        #[arg(
            short,
            long,
            value_name = "SQL",
            conflicts_with = "file",
            allow_hyphen_values = true
        )]
        execute: Vec<String>,
    },
    /// Check a script and print its streaming plan, touching nothing
    Explain { file: PathBuf },
    /// Test scripts on the rows that test files give, touching no real data
    Test(TestArgs),
    /// Compare a pipeline's mirrored tables with the database's, while writes go on
    Verify {
        /// The pipeline's name, or its script
        pipeline: String,
        /// Only these tables [default: all]
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
    },
    /// Look at, steer, reset or drop the pipelines of the data directory
    #[command(subcommand)]
    Pipeline(PipelineCommand),
    /// Look at the settings
    #[command(subcommand)]
    Config(ConfigCommand),
    #[command(hide = true, aliases = ["worker", "apply"])]
    Serve(Ignored),
}

#[derive(Args)]
pub struct RunArgs {
    pub file: PathBuf,
    /// The pipeline's name [default: the file's stem]
    #[arg(long)]
    pub name: Option<String>,
    /// The number of workers [default: the cores]
    #[arg(long, value_name = "N")]
    pub parallelism: Option<String>,
    /// Stop once everything that existed at the start is committed, leaving windows open
    #[arg(long)]
    pub until_caught_up: bool,
    /// Start over, replacing the tables that this pipeline created
    #[arg(long)]
    pub reset: bool,
    /// With --reset: keep every table as it is, and drop only the state
    #[arg(long, requires = "reset")]
    pub keep_rows: bool,
}

#[derive(Args)]
pub struct TestArgs {
    /// Test files, or folders to search for *.test
    #[arg(default_value = ".", value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Run only the tests whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub filter: String,
}

#[derive(Subcommand)]
pub enum PipelineCommand {
    /// List the pipelines
    List,
    /// Show all that is known of one
    Status { name: String },
    /// Make its next run start over, and replace the tables that it created
    Reset {
        name: String,
        /// Keep every table as it is, and drop only the state
        #[arg(long)]
        keep_rows: bool,
    },
    /// Drop its replication slot, delete its checkpoints and forget it; its tables stay
    Drop {
        name: String,
        /// Go on even if its slot can't be dropped
        #[arg(long)]
        force: bool,
    },
    /// Show where each of its mirrored tables stands
    Tables { name: String },
    /// Stop applying changes to some of its mirrored tables
    Pause(TableArgs),
    /// Go on applying them
    Resume(TableArgs),
    /// Copy some of its mirrored tables anew
    Recopy(TableArgs),
    #[command(hide = true, aliases = ["stop", "start", "rescale", "rollback", "replay"])]
    Logs(Ignored),
}

#[derive(Args)]
pub struct TableArgs {
    pub name: String,
    #[arg(required = true, value_name = "TABLE")]
    pub tables: Vec<String>,
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Show each setting in force, with its origin
    Show,
    /// Print the JSON Schema of a settings file
    Schema,
}

/// The arguments of a command that is only there to be refused by name.
#[derive(Args)]
pub struct Ignored {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    _rest: Vec<String>,
}

impl Cli {
    pub fn layers(&self, working_dir: PathBuf) -> Layers {
        let parallelism = match &self.command {
            Command::Run(run) => run.parallelism.as_ref(),
            _ => None,
        };
        let flags = [
            ("--data-dir", "data-dir", self.global.data_dir.as_ref()),
            ("--parallelism", "pipeline.parallelism", parallelism),
        ];
        let text = |it: std::ffi::OsString| it.into_string().ok();
        Layers {
            config_dir: self.global.config_dir.clone(),
            config: self.global.config.clone(),
            environment: std::env::vars_os()
                .filter_map(|(key, value)| text(key).zip(text(value)))
                .collect(),
            set: self.global.set.clone(),
            flags: flags
                .into_iter()
                .filter_map(|(flag, key, value)| Some((flag.into(), key.into(), value?.clone())))
                .collect(),
            working_dir,
        }
    }
}

/// Parses the process's arguments, or exits with the usage.
pub fn parse() -> Cli {
    let mut cli = Cli::parse();
    // Of a global option that is given both before and after the command, clap keeps only the
    // later values.
    let args: Vec<String> =
        std::env::args_os().map(|it| it.to_string_lossy().into_owned()).collect();
    let values = args.windows(2).filter_map(|pair| match pair[0].as_str() {
        "--set" => Some(pair[1].as_str()),
        _ => pair[1].strip_prefix("--set="),
    });
    cli.global.set = values.map(str::to_owned).collect();
    cli
}
