//! The `timestamp_format` and `date_format` options.

use chrono::format::{Item, Numeric, Parsed, StrftimeItems};
use chrono::{DateTime, Datelike, NaiveTime};

use super::Unfit;
use super::number::Digits;
use super::time::{self, DAY, Moment};

/// The years 1 to 9999. An epoch number beyond them is in another unit than was said.
const PLAUSIBLE: std::ops::Range<i64> = -719_162 * DAY..2_932_897 * DAY;

#[derive(Clone, Debug)]
pub enum TimeFormat {
    /// A number, which is in microseconds once multiplied by 10^`scale`.
    Epoch {
        scale: i8,
    },
    Pattern(Vec<Item<'static>>),
}

impl TimeFormat {
    pub fn new(text: &str) -> Result<Self, String> {
        let units = [("seconds", 6), ("millis", 3), ("micros", 0), ("nanos", -3)];
        if let Some((_, scale)) = units.iter().find(|it| text.strip_prefix("epoch_") == Some(it.0))
        {
            return Ok(Self::Epoch { scale: *scale });
        }
        if text.contains("%Z") {
            return Err("%Z can't be read, as a zone's abbreviation is ambiguous; use %z".into());
        }
        let wrong = || {
            format!(
                "`{text}` is neither a strftime pattern with a whole date, like %d/%m/%Y %H:%M:%S, \
                 nor epoch_seconds, epoch_millis, epoch_micros or epoch_nanos"
            )
        };
        let items =
            |pattern: &str| StrftimeItems::new(pattern).parse_to_owned().map_err(|_| wrong());
        // To chrono, `%f` counts nanoseconds, so that `.5` would be five of them. `%#z` also takes Z.
        let pattern = text.replace(".%f", "%.f");
        if pattern.contains("%f") {
            return Err("%f must follow a point; otherwise use %3f, %6f or %9f".into());
        }
        let format = Self::Pattern(items(&pattern.replace("%z", "%#z"))?);
        // A pattern that can't read what it writes would reject every record.
        let mut sample = String::new();
        let written =
            DateTime::UNIX_EPOCH.format_with_items(items(&pattern)?.iter()).write_to(&mut sample);
        match written.ok().and_then(|()| format.apply(sample.as_bytes()).ok()) {
            Some(_) => Ok(format),
            None => Err(wrong()),
        }
    }

    /// A format holds for a whole table, so the spellings that need none are still read, unless
    /// the format starts with the year as they do and might disagree with them.
    pub fn read(&self, text: &[u8]) -> Result<Moment, Unfit> {
        self.apply(text).or_else(|unfit| match self {
            Self::Pattern(items) if items.first().is_some_and(is_year) && !is_year_month(items) => {
                Err(unfit)
            }
            _ => time::standard(text).map_err(|_| unfit),
        })
    }

    fn apply(&self, text: &[u8]) -> Result<Moment, Unfit> {
        match self {
            Self::Epoch { scale } => {
                let digits = Digits::parse(text, b'.').map_err(|_| Unfit::OffFormat)?;
                let micros = i64::try_from(digits.floor(*scale)?.0).ok();
                let micros = micros.filter(|it| PLAUSIBLE.contains(it)).ok_or(Unfit::OffFormat)?;
                Ok(Moment { micros, has_time: true, has_offset: false })
            }
            Self::Pattern(items) => follow(items, text).ok_or(Unfit::OffFormat),
        }
    }
}

fn is_year(item: &Item) -> bool {
    matches!(item, Item::Numeric(Numeric::Year, _))
}

/// Whether the second number of a pattern is the month.
fn is_year_month(items: &[Item]) -> bool {
    let mut numbers = items.iter().filter(|it| matches!(it, Item::Numeric(..)));
    matches!(numbers.nth(1), Some(Item::Numeric(Numeric::Month, _)))
}

fn follow(items: &[Item], text: &[u8]) -> Option<Moment> {
    let text = str::from_utf8(text).ok()?;
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text, items.iter()).ok()?;
    let has_time =
        parsed.hour_mod_12().or(parsed.minute()).is_some() || parsed.timestamp().is_some();
    if parsed.hour_mod_12().is_some() && parsed.minute().is_none() {
        parsed.set_minute(0).ok()?;
    }
    let local = match has_time {
        true => parsed.to_naive_datetime_with_offset(parsed.offset().unwrap_or(0)).ok()?,
        false => parsed.to_naive_date().ok()?.and_time(NaiveTime::MIN),
    };
    // chrono's `%Y` takes `24` for the year 24.
    if local.year() < 1000 && !text.contains(&format!("{:04}", local.year())) {
        return None;
    }
    let offset = i64::from(parsed.offset().unwrap_or(0)) * time::SECOND;
    let micros = local.and_utc().timestamp_micros() - offset;
    Some(Moment { micros, has_time, has_offset: parsed.offset().is_some() })
}
