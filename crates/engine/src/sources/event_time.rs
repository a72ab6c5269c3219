//! Watermarks, and which rows are late.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::{AsArray, TimestampMicrosecondArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::max;
use freshet_core::Result;
use freshet_core::source::Order;
use freshet_core::time::{Micros, display};
use freshet_eval::{Reason, Rejects, Rows};
use serde::{Deserialize, Serialize};

/// How far an input has come in event time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mark {
    /// It holds event time back to here.
    Active(Micros),
    /// It got this far, and holds nothing back.
    Idle(Micros),
    Ended(Micros),
}

impl Mark {
    pub fn time(self) -> Micros {
        let (Self::Active(time) | Self::Idle(time) | Self::Ended(time)) = self;
        time
    }

    /// The mark of two inputs together: the least that is active, or else the greatest.
    pub fn meet(self, other: Self) -> Self {
        match (self, other) {
            (Self::Active(a), Self::Active(b)) => Self::Active(a.min(b)),
            (active @ Self::Active(_), _) | (_, active @ Self::Active(_)) => active,
            (Self::Ended(a), Self::Ended(b)) => Self::Ended(a.max(b)),
            (a, b) => Self::Idle(a.time().max(b.time())),
        }
    }
}

/// A block's place in the order of its partition.
pub(super) struct Ticket {
    pub partition: usize,
    /// The greatest time up to the block before, once that is known.
    pub before: Arc<OnceLock<Micros>>,
    pub own: Arc<OnceLock<Micros>>,
}

impl Ticket {
    /// The block before was cut earlier and is as large, so this is rarely more than a moment.
    pub fn wait(&self, is_aborted: impl Fn() -> bool) -> Option<Micros> {
        for attempt in 0.. {
            match self.before.get() {
                Some(time) => return Some(*time),
                None if is_aborted() => break,
                None if attempt < 1_000 => std::thread::yield_now(),
                None => std::thread::sleep(Duration::from_micros(100)),
            }
        }
        None
    }
}

pub(super) fn times(rows: &Rows, column: usize) -> &TimestampMicrosecondArray {
    rows.batch.column(column).as_primitive()
}

/// The rows that aren't before `from`.
pub(super) fn since(rows: Rows, column: usize, from: Option<Micros>) -> Result<Rows> {
    let Some(from) = from else { return Ok(rows) };
    let keep = times(&rows, column).iter().map(|it| it.is_none_or(|it| it >= from)).collect();
    rows.filter(keep)
}

/// A block's rows, less those from the future.
pub(super) struct Judged {
    pub rows: Rows,
    column: usize,
    /// No row moves event time past its own.
    arrivals: Option<Vec<Micros>>,
    pub max_time: Micros,
}

impl Judged {
    pub fn new(rows: Rows, column: usize, horizon: Micros, rejects: &mut Rejects) -> Result<Self> {
        let max_time = max(times(&rows, column)).unwrap_or(Micros::MIN);
        if max_time <= horizon {
            let arrivals = rows.arrivals();
            let capped = |arrivals: &Vec<Micros>| {
                let each = times(&rows, column)
                    .iter()
                    .zip(arrivals)
                    .filter_map(|(time, it)| Some(time?.min(*it)));
                each.max().unwrap_or(Micros::MIN)
            };
            let max_time = arrivals.as_ref().map_or(max_time, capped);
            return Ok(Self { rows, column, arrivals, max_time });
        }
        let keep: BooleanBuffer =
            times(&rows, column).iter().map(|it| it.is_none_or(|it| it <= horizon)).collect();
        for row in (!&keep).set_indices() {
            let time = display(times(&rows, column).value(row));
            let error = format!("its time is {time}, further ahead of the clock than `max_future`");
            rejects.row(&rows, row, Reason::Future, error)?;
        }
        Self::new(rows.filter(keep)?, column, horizon, rejects)
    }

    /// Rejects and lists the rows behind the watermark, which the rows before each one set.
    pub fn late(
        &self,
        mut max_time: Micros,
        delay: Micros,
        order: Order,
        rejects: &mut Rejects,
    ) -> Result<Vec<usize>> {
        let mut late = Vec::new();
        for (row, time) in times(&self.rows, self.column).iter().enumerate() {
            let Some(time) = time else { continue };
            let watermark = max_time.saturating_sub(delay);
            if time < watermark {
                late.push((row, time, watermark));
            }
            if order == Order::Kept {
                max_time =
                    max_time.max(self.arrivals.as_ref().map_or(time, |it| time.min(it[row])));
            }
        }
        let reject = |(row, time, watermark)| {
            let error = format!(
                "its time is {}, and the watermark was at {}",
                display(time),
                display(watermark)
            );
            rejects.row(&self.rows, row, Reason::Late, error).map(|()| row)
        };
        late.into_iter().map(reject).collect()
    }
}
