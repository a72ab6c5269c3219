//! What a query's condition says of the partitions, offsets and timestamps that it needs.

use std::ops::RangeInclusive;

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use freshet_core::condition::{Comparison, Condition};
use freshet_log::{Millis, Offset};

use crate::columns::{Columns, Metadata};

const PRUNED: [Metadata; 3] = [Metadata::Partition, Metadata::Offset, Metadata::Timestamp];

/// The least and the greatest value.
type Span = (i64, i64);

/// A span for each of [`PRUNED`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bounds([Span; 3]);

impl Bounds {
    pub const ALL: Self = Self([(i64::MIN, i64::MAX); 3]);

    pub fn of(condition: &Condition, columns: &Columns) -> Self {
        let join = |all: &[Condition], how: fn(Span, Span) -> Span| {
            let both = |a: Self, b: Self| Self(std::array::from_fn(|it| how(a.0[it], b.0[it])));
            all.iter().map(|it| Self::of(it, columns)).reduce(both)
        };
        let bounds = match condition {
            Condition::All(all) => join(all, |a, b| (a.0.max(b.0), a.1.min(b.1))),
            Condition::Any(all) => join(all, |a, b| (a.0.min(b.0), a.1.max(b.1))),
            Condition::Compare(column, how, value) => {
                let nth = PRUNED.iter().position(|it| Some(*it) == columns.metadata(*column));
                nth.and_then(|nth| {
                    Self::compared(
                        nth,
                        *how,
                        cast(value, &DataType::Int64)
                            .ok()?
                            .as_primitive::<Int64Type>()
                            .iter()
                            .next()??,
                    )
                })
            }
            Condition::IsNull(_) | Condition::IsNotNull(_) => None,
        };
        bounds.unwrap_or(Self::ALL)
    }

    fn compared(nth: usize, how: Comparison, value: i64) -> Option<Self> {
        let mut bounds = Self::ALL;
        bounds.0[nth] = match how {
            Comparison::Equal => (value, value),
            Comparison::NotEqual => return None,
            Comparison::Less => (i64::MIN, value.saturating_sub(1)),
            Comparison::LessOrEqual => (i64::MIN, value),
            Comparison::Greater => (value.saturating_add(1), i64::MAX),
            Comparison::GreaterOrEqual => (value, i64::MAX),
        };
        Some(bounds)
    }

    pub fn has_partition(&self, partition: u32) -> bool {
        (self.0[0].0..=self.0[0].1).contains(&partition.into())
    }

    pub fn offsets(&self) -> std::ops::Range<Offset> {
        self.0[1].0..self.0[1].1.saturating_add(1)
    }

    pub fn times(&self) -> RangeInclusive<Millis> {
        self.0[2].0.div_euclid(1000)..=self.0[2].1.div_euclid(1000)
    }
}
