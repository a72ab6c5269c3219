//! A column's *frontier* is a time that no further row's value is below, late rows aside. It starts as
//! a source's watermark, and goes on through windows and event-time operators. An operator on a
//! column that has one can finish its work, and free its state.

use std::sync::Arc;

use freshet_core::time::Micros;
use itertools::Itertools;

use super::stream::ReaderId;
use crate::operators::Context;
use crate::sources::Mark;

/// The start and the end of the earliest window that ends after a time.
pub(super) type FirstOpen = Arc<dyn Fn(Micros) -> (Micros, Micros) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Frontier {
    mark: Arc<dyn Fn(&Context) -> Mark + Send + Sync>,
    sources: Vec<usize>,
    /// Those that must mark late rows, if an operator comes to depend on this frontier.
    pub(super) readers: Vec<ReaderId>,
    /// It moves with watermarks. If not, only the end of some input moves it.
    pub(super) is_timed: bool,
    is_bounded: bool,
    pub(super) column: Column,
}

/// What a column with a frontier holds.
#[derive(Clone)]
pub(super) enum Column {
    EventTime,
    /// An edge of these windows. Their identity ties a row's start to its end.
    Start(FirstOpen),
    End(FirstOpen),
    /// An edge of windows that are not known, or a fixed time from one.
    Edge,
}

impl Frontier {
    pub fn mark(&self, context: &Context) -> Mark {
        (self.mark)(context)
    }

    pub(super) fn watermark(reader: ReaderId, is_bounded: bool) -> Self {
        Self {
            mark: Arc::new(move |context| context.marks[reader.source]),
            sources: vec![reader.source],
            readers: vec![reader],
            is_timed: true,
            is_bounded,
            column: Column::EventTime,
        }
    }

    /// Of any column of bounded input.
    pub(super) fn until_end(sources: Vec<usize>) -> Self {
        let all = sources.clone();
        let mark = move |context: &Context| match all
            .iter()
            .all(|it| matches!(context.marks[*it], Mark::Ended(_)))
        {
            true => Mark::Ended(Micros::MIN),
            false => Mark::Active(Micros::MIN),
        };
        Self {
            mark: Arc::new(mark),
            sources,
            readers: vec![],
            is_timed: false,
            is_bounded: true,
            column: Column::EventTime,
        }
    }

    pub(super) fn is_edge(&self) -> bool {
        !matches!(self.column, Column::EventTime)
    }

    /// Of a column that is `by` this one, which must keep times in order.
    pub(super) fn map(
        &self,
        column: Column,
        by: impl Fn(Micros) -> Micros + Send + Sync + 'static,
    ) -> Self {
        let own = self.mark.clone();
        let by = move |time| if time == Micros::MIN { time } else { by(time) };
        let mark = move |context: &Context| match own(context) {
            Mark::Active(time) => Mark::Active(by(time)),
            Mark::Idle(time) => Mark::Idle(by(time)),
            Mark::Ended(time) => Mark::Ended(by(time)),
        };
        Self { mark: Arc::new(mark), column, ..self.clone() }
    }

    /// Of the edges of the windows that this column's rows are put in.
    pub(super) fn edges(&self, windows: FirstOpen) -> [Self; 2] {
        let (for_start, for_end) = (windows.clone(), windows.clone());
        [
            self.map(Column::Start(windows.clone()), move |time| for_start(time).0),
            self.map(Column::End(windows), move |time| for_end(time).1),
        ]
    }

    /// Of the same column past an operator that has acted up to `horizon`. It is never idle, since
    /// the operator may still hold rows.
    pub(super) fn past(&self, horizon: usize) -> Self {
        let own = self.mark.clone();
        let mark = move |context: &Context| match own(context) {
            Mark::Ended(_) => Mark::Ended(context.closed[horizon]),
            _ => Mark::Active(context.closed[horizon]),
        };
        Self { mark: Arc::new(mark), readers: vec![], ..self.clone() }
    }

    /// Of the column that had the frontier `other`, if that is the start of the windows that end here.
    pub(super) fn start_of(&self, other: &Self) -> Option<Self> {
        let (Column::End(ours), Column::Start(theirs)) = (&self.column, &other.column) else {
            return None;
        };
        let windows = ours.clone();
        Arc::ptr_eq(ours, theirs)
            .then(|| self.map(other.column.clone(), move |end| windows(end - 1).0))
    }

    /// Of a join's two sides. A bounded side is idle only when a run has caught up with it, and the
    /// next run's rows must still find their matches.
    pub(super) fn join(&self, other: &Self) -> Self {
        let holding = |side: &Self| {
            let (own, is_bounded) = (side.mark.clone(), side.is_bounded);
            let mark = move |context: &Context| match own(context) {
                Mark::Idle(time) if is_bounded => Mark::Active(time),
                mark => mark,
            };
            Self { mark: Arc::new(mark), ..side.clone() }
        };
        holding(self).meet(&holding(other))
    }

    /// Of two inputs together. An idle one holds nothing back, but an edge runs ahead of its
    /// watermark, and mustn't pull the other along when both stand still.
    pub(super) fn meet(&self, other: &Self) -> Self {
        let (ours, theirs) = (self.mark.clone(), other.mark.clone());
        let is_plain = !self.is_edge() && !other.is_edge();
        let is_apart = !self.sources.iter().any(|it| other.sources.contains(it));
        let mark = move |context: &Context| match (ours(context), theirs(context)) {
            (a, b) if is_plain => a.meet(b),
            (Mark::Ended(a), Mark::Ended(b)) => Mark::Ended(a.min(b)),
            (Mark::Ended(_), one) | (one, Mark::Ended(_)) => one,
            (Mark::Idle(a), Mark::Idle(b)) => Mark::Idle(a.min(b)),
            (a, b) if is_apart => a.meet(b),
            (a, b) => Mark::Active(a.time().min(b.time())),
        };
        Self {
            mark: Arc::new(mark),
            sources: self.sources.iter().chain(&other.sources).copied().unique().collect(),
            readers: [&self.readers[..], &other.readers].concat(),
            is_timed: self.is_timed && other.is_timed,
            is_bounded: self.is_bounded && other.is_bounded,
            column: if self.is_edge() && other.is_edge() {
                Column::Edge
            } else {
                Column::EventTime
            },
        }
    }
}
