//! Gives each row the start and the end of its session.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::TimestampMicrosecondType;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_sql::session::sessions;

use super::{Function, Progress};

pub(crate) struct Sessions {
    pub time: usize,
    pub gap: Micros,
    pub max_length: Option<Micros>,
}

impl Function for Sessions {
    fn compute(&self, rows: &RecordBatch, partitions: &[Range<usize>]) -> Result<Vec<ArrayRef>> {
        let times = rows.column(self.time).as_primitive::<TimestampMicrosecondType>();
        let (mut starts, mut ends) = (Vec::new(), Vec::new());
        for partition in partitions {
            for session in sessions(&times.values()[partition.clone()], self.gap, self.max_length) {
                starts.resize(starts.len() + session.rows.len(), session.start);
                ends.resize(starts.len(), session.end);
            }
        }
        let column =
            |edges| TimestampMicrosecondArray::from(edges).with_timezone_opt(times.timezone());
        Ok(vec![Arc::new(column(starts)), Arc::new(column(ends))])
    }

    /// A row at a session's end starts the next, so the session is final once the horizon is there.
    fn advance(
        &self,
        rows: &RecordBatch,
        partitions: &mut [Progress],
        closed: Micros,
    ) -> Result<Vec<ArrayRef>> {
        let ranges: Vec<_> = partitions.iter().map(|it| it.rows.clone()).collect();
        let edges = self.compute(rows, &ranges)?;
        let ends = edges[1].as_primitive::<TimestampMicrosecondType>().values();
        for it in partitions {
            it.ready = it.rows.start + ends[it.rows.clone()].partition_point(|end| *end <= closed);
            it.next = ends[it.ready..it.rows.end].first().map(|end| end - 1);
        }
        Ok(edges)
    }

    /// A row that comes before a session of limited length moves the ends of all that follow it.
    fn delay(&self) -> Micros {
        if self.max_length.is_some() { 0 } else { self.gap - 1 }
    }
}
