//! Conditions that a source may use to read fewer rows. The query still applies them itself.

use arrow::array::ArrayRef;

#[derive(Clone, Debug)]
pub enum Condition {
    /// A column of the source's schema, against one value of its type that isn't NULL.
    Compare(usize, Comparison, ArrayRef),
    IsNull(usize),
    IsNotNull(usize),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}
