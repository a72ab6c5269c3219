//! Compares rows in the form of [`freshet_state::ByteRows`], cell by cell, so that no sort key is stored beside them.
//!
//! Equal cells have equal bytes, and NULL comes first. Nothing here panics on bytes that are no row, since a client
//! sends some back for its next page.

use std::cmp::Ordering;

use arrow::datatypes::DataType;

pub const NULL: &[u8] = &[0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    Signed(usize),
    Unsigned(usize),
    Float(usize),
    /// Text and binary; and nested values, whose order means nothing.
    Bytes,
}

/// A place between rows: just before all that begin with these cells or, if the flag is set, just after them.
pub type Cut<'a> = (&'a [u8], bool);

/// A cut that owns its cells.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edge {
    pub cells: Vec<u8>,
    pub is_after: bool,
}

impl Edge {
    pub fn before(cells: impl Into<Vec<u8>>) -> Self {
        Self { cells: cells.into(), is_after: false }
    }

    pub fn after(cells: impl Into<Vec<u8>>) -> Self {
        Self { cells: cells.into(), is_after: true }
    }

    pub fn cut(&self) -> Cut<'_> {
        (&self.cells, self.is_after)
    }
}

impl Kind {
    pub fn of(data_type: &DataType) -> Self {
        match data_type.primitive_width() {
            Some(width) if data_type.is_floating() => Self::Float(width),
            Some(width) if data_type.is_unsigned_integer() => Self::Unsigned(width),
            Some(width) => Self::Signed(width),
            None if *data_type == DataType::Boolean => Self::Boolean,
            None => Self::Bytes,
        }
    }

    /// Takes a cell off the front of a row, and gives it whole and as its value alone.
    #[inline]
    fn take<'a>(self, row: &mut &'a [u8]) -> (&'a [u8], &'a [u8]) {
        let (head, length) = match (self, row.first()) {
            (_, None) => (0, 0),
            (_, Some(0)) => (1, 0),
            (Self::Boolean, _) => (0, 1),
            (Self::Signed(width) | Self::Unsigned(width) | Self::Float(width), _) => (1, width),
            (Self::Bytes, Some(short @ ..0x80)) => (1, usize::from(*short) - 1),
            (Self::Bytes, _) => {
                let head = row.iter().take(5).position(|it| *it < 0x80).map_or(1, |it| it + 1);
                let tag = row[..head].iter().rfold(0, |sum, it| sum << 7 | usize::from(it & 0x7f));
                (head, tag.saturating_sub(1))
            }
        };
        let cell;
        (cell, *row) = row.split_at((head + length).min(row.len()));
        (cell, &cell[head..])
    }

    #[inline]
    pub fn cell<'a>(self, row: &mut &'a [u8]) -> &'a [u8] {
        self.take(row).0
    }

    /// Takes a cell off each.
    #[inline]
    fn compare(self, a: &mut &[u8], b: &mut &[u8]) -> Ordering {
        let ((whole_a, a), (whole_b, b)) = (self.take(a), self.take(b));
        if whole_a == NULL || whole_b == NULL {
            return (whole_a != NULL).cmp(&(whole_b != NULL));
        }
        let from_the_top = || a.iter().rev().cmp(b.iter().rev());
        let signs = || [a, b].map(|it| it.last().is_some_and(|it| *it >= 0x80));
        match self {
            Self::Signed(4) if let (Ok(a), Ok(b)) = (a.try_into(), b.try_into()) => {
                i32::from_le_bytes(a).cmp(&i32::from_le_bytes(b))
            }
            Self::Signed(8) if let (Ok(a), Ok(b)) = (a.try_into(), b.try_into()) => {
                i64::from_le_bytes(a).cmp(&i64::from_le_bytes(b))
            }
            Self::Float(_) if signs() == [true, true] => from_the_top().reverse(),
            Self::Signed(_) | Self::Float(_) => signs()[1].cmp(&signs()[0]).then_with(from_the_top),
            Self::Unsigned(_) => from_the_top(),
            Self::Boolean | Self::Bytes => a.cmp(b),
        }
    }
}

/// The kinds of a row's cells.
#[derive(Clone, Copy)]
pub struct Order<'a>(pub &'a [Kind]);

impl Order<'_> {
    /// By the cells that both have.
    #[inline]
    pub fn compare(self, mut a: &[u8], mut b: &[u8]) -> Ordering {
        for kind in self.0 {
            if a.is_empty() || b.is_empty() {
                break;
            }
            match kind.compare(&mut a, &mut b) {
                Ordering::Equal => {}
                other => return other,
            }
        }
        Ordering::Equal
    }

    #[inline]
    pub fn is_past(self, row: &[u8], (cells, is_after): Cut) -> bool {
        self.compare(row, cells)
            .then(if is_after { Ordering::Less } else { Ordering::Greater })
            .is_gt()
    }

    #[inline]
    pub fn compare_cuts(self, a: Cut, b: Cut) -> Ordering {
        let side = |is_after| if is_after { Ordering::Greater } else { Ordering::Less };
        self.compare(a.0, b.0).then_with(|| match a.0.len().cmp(&b.0.len()) {
            Ordering::Less => side(a.1),
            Ordering::Equal => a.1.cmp(&b.1),
            Ordering::Greater => side(b.1).reverse(),
        })
    }

    /// The fewest cells of `row` that tell it from the one `before` it.
    pub fn separator<'r>(self, mut before: &[u8], row: &'r [u8]) -> &'r [u8] {
        let mut rest = row;
        _ = self.0.iter().any(|kind| kind.cell(&mut before) != kind.cell(&mut rest));
        &row[..row.len() - rest.len()]
    }

    /// The first so many cells of `row`.
    pub fn prefix(self, row: &[u8], cells: usize) -> &[u8] {
        &row[..self.cells(row).take(cells).map(<[u8]>::len).sum()]
    }

    pub fn cells(self, mut row: &[u8]) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(move |kind| kind.cell(&mut row))
    }
}
