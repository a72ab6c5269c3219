//! A source's stand-in is a folder of JSON files, one for each partition, that grow as the test goes
//! on. Each row is on the line that it has in the test file, so a reject's position leads to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow::datatypes::{Schema, SchemaRef};
use freshet_core::connector::{Connection, Connector, Surroundings, TableRequest};
use freshet_core::options::{self, Options};
use freshet_core::sink::Sink;
use freshet_core::source::{LogColumns, Partition, PartitionReader, ReadRequest, Source, Watcher};
use freshet_core::time::Micros;
use freshet_core::{Error, Result, Span, did_you_mean};
use freshet_sql::parse::{ColumnValue, CreateTable};
use freshet_sql::{Planner, ReadOptions};
use parking_lot::Mutex;

use super::file::{Change, Input, ONLY_PARTITION};
use super::rows;

const CHANGE_FORMAT: &str = "debezium_json";
/// The options of a connection that say what a value means, and not where or how it is stored.
const VALUE_OPTIONS: [&str; 3] = ["timestamp_format", "date_format", "decimal_format"];

pub(crate) struct Sources {
    folder: PathBuf,
    files: Arc<dyn Connection>,
    /// All of the test's, from which partitions and undeclared columns are known ahead.
    inputs: Vec<Input>,
    declared: Mutex<BTreeMap<String, Arc<Table>>>,
    /// How many lines each file has.
    lines: Mutex<BTreeMap<PathBuf, u64>>,
    ends: Ends,
}

/// Whether the input of the current run ends. A script is planned without it, on its sources as they
/// are declared, so that it is refused where `freshet run` would refuse it.
type Ends = Arc<Mutex<Option<bool>>>;

struct Table {
    files: Arc<dyn Connection>,
    /// Of its folder, and of a file with all its rows to infer columns from.
    path: String,
    sample: String,
    has_key: bool,
    has_deletes: bool,
    is_bounded: bool,
    ends: Ends,
    columns: Mutex<Vec<String>>,
}

impl Sources {
    pub(super) fn new(
        folder: PathBuf,
        connector: &dyn Connector,
        around: &Surroundings,
        inputs: Vec<Input>,
    ) -> Result<Self> {
        let around = Surroundings { working_dir: folder.clone(), ..around.clone() };
        let files =
            connector.connect(&Options::from_iter([("root".into(), ".".into())]), &around)?;
        let (declared, lines, ends) = Default::default();
        Ok(Self { folder, files, inputs, declared, lines, ends })
    }

    /// What to bind in place of a declared source with these `options`.
    pub fn replace(
        &self,
        table: &CreateTable,
        mut options: Options,
        has_changes: bool,
    ) -> Result<(CreateTable, Options, Arc<dyn Connection>)> {
        if has_changes {
            options
                .extend([("format".into(), CHANGE_FORMAT.into()), ("follow".into(), true.into())]);
        }
        let (name, mut table) = (table.name.to_string(), table.clone());
        let mut declared = self.declared.lock();
        if !declared.contains_key(&name) {
            let stand_in = self.create(&table, &options, declared.len())?;
            declared.insert(name.clone(), Arc::new(stand_in));
        }
        // A test gives the value of a metadata column as it gives any other.
        if table.columns.iter().any(|it| it.value == ColumnValue::Stored) {
            let typed = table.columns.iter_mut().filter(|it| it.data_type.is_some());
            for column in typed.filter(|it| matches!(it.value, ColumnValue::Metadata(_))) {
                column.value = ColumnValue::Stored;
            }
        }
        let ours = options::schema_of::<ReadOptions>();
        let kept = [options::keys(&ours), VALUE_OPTIONS.to_vec()].concat();
        options.retain(|key, _| kept.contains(&key.as_str()));
        Ok((table, options, declared[&name].clone()))
    }

    fn create(&self, table: &CreateTable, options: &Options, nth: usize) -> Result<Table> {
        let is = |key: &str, value: &str| {
            options
                .get(key)
                .is_some_and(|it| it.to_string().trim_matches('"').eq_ignore_ascii_case(value))
        };
        let stand_in = Table {
            files: self.files.clone(),
            path: format!("source-{nth}"),
            sample: format!("sample-{nth}"),
            has_key: !table.key.is_empty(),
            has_deletes: is("format", CHANGE_FORMAT),
            is_bounded: !is("follow", "true"),
            ends: self.ends.clone(),
            columns: Mutex::default(),
        };
        let (name, folder) = (table.name.to_string(), self.folder.join(&stand_in.path));
        let inputs = || self.inputs.iter().filter(|it| it.source.eq_ignore_ascii_case(&name));
        fs::create_dir_all(&folder)?;
        let unnamed = inputs().next().is_none().then_some(ONLY_PARTITION);
        for partition in inputs().map(|it| it.partition.as_str()).chain(unnamed) {
            File::create(folder.join(partition))?;
        }
        if table.columns.iter().all(|it| it.value != ColumnValue::Stored) {
            let rows = inputs().flat_map(|it| &it.rows.objects);
            let sample: String = rows.map(|it| stand_in.record(Change::Insert, &it.1)).collect();
            if sample.is_empty() {
                let error =
                    Error::invalid(format!("the columns of {name} are inferred, from no row"));
                return Err(error.with_help("declare them, or insert a row in this test"));
            }
            fs::write(self.folder.join(&stand_in.sample), sample)?;
        }
        Ok(stand_in)
    }

    /// Adds rows, as if they had arrived `now`.
    pub(super) fn write(&self, input: &Input, now: Micros) -> Result<()> {
        let (declared, name) = (self.declared.lock(), &input.source);
        let found =
            Planner::position(name, declared.keys()).and_then(|it| declared.values().nth(it));
        let table = found.ok_or_else(|| {
            let all = format!("the sources are {}", itertools::join(declared.keys(), ", "));
            Error::invalid(format!("the script has no source {name}"))
                .with_help(did_you_mean(name, declared.keys()).unwrap_or(all))
        })?;
        if input.change == Change::Update && !table.has_key {
            return Err(Error::invalid(format!("{name} has no PRIMARY KEY to find a row by"))
                .with_help("delete the old row, and insert the new one"));
        }
        if input.change == Change::Delete && !table.has_deletes {
            return Err(Error::invalid(format!("no row of {name} can be deleted"))
                .with_help(format!("that takes `format = '{CHANGE_FORMAT}'`")));
        }
        if let Some((names, span)) = &input.rows.header {
            for column in names {
                rows::column(column, name, &table.columns.lock()).map_err(|it| it.at(*span))?;
            }
        }
        for (line, row) in input.rows.objects.iter().filter(|_| input.rows.header.is_none()) {
            rows::check_keys(row, name, &table.columns.lock()).map_err(|it| {
                it.at(Span { start: (*line, 1), end: (*line, row.chars().count() as u64 + 1) })
            })?;
        }
        let path = self.folder.join(&table.path).join(&input.partition);
        let (mut lines, mut text) = (self.lines.lock(), String::new());
        let last = lines.entry(path.clone()).or_default();
        for (line, row) in &input.rows.objects {
            text.extend((*last + 1..*line).map(|_| '\n'));
            text += &table.record(input.change, row);
            *last = *line;
        }
        File::options().append(true).open(&path)?.write_all(text.as_bytes())?;
        stamp(&path, now)
    }

    /// Says that the partitions, still empty, have been silent from `now` on.
    pub(super) fn begin(&self, now: Micros) -> Result<()> {
        for table in self.declared.lock().values() {
            let mut files = fs::read_dir(self.folder.join(&table.path))?;
            files.try_for_each(|file| stamp(&file?.path(), now))?;
        }
        Ok(())
    }

    /// Does `work` on an input that `ends`, or else stays open.
    pub(super) fn running<T>(&self, ends: bool, work: impl FnOnce() -> T) -> T {
        *self.ends.lock() = Some(ends);
        let result = work();
        *self.ends.lock() = None;
        result
    }
}

/// A file counts as silent from the time at which it was last written.
fn stamp(path: &Path, now: Micros) -> Result<()> {
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(now.max(0).unsigned_abs());
    Ok(File::options().append(true).open(path)?.set_modified(time)?)
}

impl Table {
    fn record(&self, change: Change, row: &str) -> String {
        match change {
            _ if !self.has_deletes => format!("{row}\n"),
            Change::Insert => format!("{{\"op\":\"c\",\"after\":{row}}}\n"),
            Change::Update => format!("{{\"op\":\"u\",\"after\":{row}}}\n"),
            Change::Delete => format!("{{\"op\":\"d\",\"before\":{row}}}\n"),
        }
    }
}

impl Connection for Table {
    fn source(&self, request: &TableRequest) -> Result<Arc<dyn Source>> {
        let open = |path: &str, columns| {
            let mut request = TableRequest { columns, ..request.clone() };
            let format = if self.has_deletes { CHANGE_FORMAT } else { "json" };
            request
                .options
                .extend([("path".into(), path.into()), ("format".into(), format.into())]);
            self.files.source(&request)
        };
        let columns = match &request.columns {
            Some(columns) => columns.clone(),
            None => {
                let sample = open(&self.sample, None)?;
                let (all, added) = (sample.schema(), sample.log_columns().count());
                let stored = all.fields().len() - request.metadata.len() - added;
                Arc::new(Schema::new(all.fields()[..stored].to_vec()))
            }
        };
        *self.columns.lock() = columns.fields().iter().map(|it| it.name().clone()).collect();
        let files = open(&self.path, Some(columns))?;
        Ok(Arc::new(StandIn { files, is_bounded: self.is_bounded, ends: self.ends.clone() }))
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        Err(Error::internal("a source's stand-in can't be written"))
    }
}

/// The files, which end only when the test says so.
struct StandIn {
    files: Arc<dyn Source>,
    is_bounded: bool,
    ends: Ends,
}

impl Source for StandIn {
    fn schema(&self) -> SchemaRef {
        self.files.schema()
    }

    fn log_columns(&self) -> LogColumns {
        self.files.log_columns()
    }

    fn describe(&self) -> String {
        "the rows of a test".into()
    }

    fn is_bounded(&self) -> bool {
        self.ends.lock().unwrap_or(self.is_bounded)
    }

    fn list(&self) -> Result<Vec<Partition>> {
        self.files.list()
    }

    /// Nothing is added during a step.
    fn watch(&self, _: &[Partition], _: Watcher) -> Result<Box<dyn Send>> {
        Ok(Box::new(()))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        self.files.open(partition, request)
    }

    fn still_has(&self, key: &str) -> Result<bool> {
        self.files.still_has(key)
    }
}
