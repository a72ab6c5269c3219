//! Which folder a row goes to, in Hive's layout: `region=eu/ts_day=2026-03-01/`.

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, take, take_record_batch};
use arrow::datatypes::{DataType, Date32Type, Schema, TimeUnit, TimestampMicrosecondType};
use arrow::row::{RowConverter, SortField};
use chrono::DateTime;
use freshet_core::time::Micros;
use freshet_core::{Error, Result, did_you_mean};
use freshet_formats::encode;
use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use xxhash_rust::xxh3::xxh3_64;

const HOUR: Micros = 3_600_000_000;
/// Each with a length of time within which its value stays the same, and its spelling.
const TRANSFORMS: [(&str, Micros, &str); 4] = [
    ("hour", HOUR, "%Y-%m-%d-%H"),
    ("day", 24 * HOUR, "%Y-%m-%d"),
    ("month", 24 * HOUR, "%Y-%m"),
    ("year", 24 * HOUR, "%Y"),
];
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
/// File systems take 255.
const MAX_NAME_BYTES: usize = 240;
/// A dot is among them, so that no folder looks hidden, or like a file.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub struct Folders(Vec<Level>);

struct Level {
    name: String,
    column: usize,
    time: Option<(Micros, &'static str)>,
}

impl Folders {
    pub fn new(columns: &Schema, by: &[(&str, &str)]) -> Result<Self> {
        let level = |&(transform, name): &(&str, &str)| {
            let Some((column, field)) = columns.column_with_name(name) else {
                let help = did_you_mean(name, columns.fields().iter().map(|it| it.name()));
                return Err(Error::invalid(format!("there is no column `{name}` to partition by"))
                    .or_help(help));
            };
            let is_time = matches!(field.data_type(), DataType::Timestamp(..) | DataType::Date32);
            match TRANSFORMS.iter().find(|it| it.0 == transform) {
                Some(&(_, step, spelling)) if is_time => Ok(Level {
                    name: format!("{name}_{transform}"),
                    column,
                    time: Some((step, spelling)),
                }),
                None if transform == "identity" && !field.data_type().is_nested() => {
                    Ok(Level { name: name.into(), column, time: None })
                }
                _ => Err(Error::invalid(format!(
                    "files can't be partitioned by `{name}` in this way"
                ))
                .with_help("name a plain column, or `hour`, `day`, `month` or `year` of a time")),
            }
        };
        let levels = by.iter().map(level).collect::<Result<Vec<_>>>()?;
        let clashes = |(nth, it): &(usize, &Level)| {
            levels[..*nth].iter().any(|other| other.name == it.name)
                || (it.time.is_some() && columns.index_of(&it.name).is_ok())
        };
        match levels.iter().enumerate().find(clashes) {
            Some((_, it)) => Err(Error::invalid(format!(
                "readers would find `{}` twice, in the folders' names or the columns",
                it.name
            ))),
            None => Ok(Self(levels)),
        }
    }

    /// The rows by folder. A folder may come more than once.
    pub fn split(&self, rows: &RecordBatch) -> Result<Vec<(String, RecordBatch)>> {
        if self.0.is_empty() {
            return Ok(vec![(String::new(), rows.clone())]);
        }
        let keys = self.0.iter().map(|it| it.keys(rows)).collect::<Result<Vec<_>>>()?;
        let fields = keys.iter().map(|it| SortField::new(it.data_type().clone())).collect();
        let encoded = RowConverter::new(fields)?.convert_columns(&keys)?;
        let mut groups = IndexMap::<_, Vec<u32>>::new();
        encoded.iter().zip(0..).for_each(|(key, row)| groups.entry(key).or_default().push(row));
        let firsts = UInt32Array::from_iter_values(groups.values().map(|it| it[0]));
        let mut folders = vec![String::new(); groups.len()];
        for (level, keys) in self.0.iter().zip(&keys) {
            let values = level.spell(&take(keys, &firsts, None)?)?;
            folders
                .iter_mut()
                .zip(values)
                .for_each(|(folder, it)| *folder += &name_of(&level.name, it.as_deref()));
        }
        let own = |(folder, own): (String, Vec<u32>)| match own.len() == rows.num_rows() {
            true => Ok((folder, rows.clone())),
            false => Ok((folder, take_record_batch(rows, &UInt32Array::from(own))?)),
        };
        folders.into_iter().zip(groups.into_values()).map(own).collect()
    }
}

impl Level {
    fn keys(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        let column = rows.column(self.column);
        let Some((step, _)) = self.time else { return Ok(column.clone()) };
        if let Some(days) = column.as_primitive_opt::<Date32Type>() {
            return Ok(std::sync::Arc::new(days.unary::<_, TimestampMicrosecondType>(|it| {
                step.saturating_mul(i64::from(it) * (24 * HOUR / step))
            })));
        }
        let times = cast(column, &DataType::Timestamp(TimeUnit::Microsecond, None))?;
        let times = times.as_primitive::<TimestampMicrosecondType>();
        Ok(std::sync::Arc::new(
            times.unary::<_, TimestampMicrosecondType>(|it| it.saturating_sub(it.rem_euclid(step))),
        ))
    }

    fn spell(&self, keys: &ArrayRef) -> Result<Vec<Option<String>>> {
        let Some((_, spelling)) = self.time else { return encode::cells(keys) };
        let spell = |it: Option<Micros>| {
            Some(DateTime::from_timestamp_micros(it?)?.format(spelling).to_string())
        };
        Ok(keys.as_primitive::<TimestampMicrosecondType>().iter().map(spell).collect())
    }
}

/// One that is too long ends in a hash.
fn name_of(level: &str, value: Option<&str>) -> String {
    let [level, value] = [level, value.unwrap_or(NULL)].map(|it| utf8_percent_encode(it, ESCAPED));
    let name = format!("{level}={value}");
    if name.len() <= MAX_NAME_BYTES {
        return name + "/";
    }
    let kept = &name[..MAX_NAME_BYTES - 20];
    let kept = &kept[..kept.rfind('%').filter(|it| it + 3 > kept.len()).unwrap_or(kept.len())];
    format!("{kept}-{:016x}/", xxh3_64(name.as_bytes()))
}
