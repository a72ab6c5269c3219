//! The narrowest type that holds all the values seen at one place. Where none does, it is text,
//! which loses nothing.

use std::collections::BTreeSet;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use freshet_core::time::{TIMESTAMP, timestamptz};
use hashbrown::HashMap;

use crate::names::fold;
use crate::value::number::{self, Digits};
use crate::value::{Spelling, TimeFormat, time};

/// How many columns and nested fields are inferred.
pub const MAX_COLUMNS: usize = 10_000;

#[derive(Default)]
pub enum Shape {
    /// Only nulls so far.
    #[default]
    Unknown,
    Boolean,
    Integer(Width),
    Float,
    Moment {
        has_time: bool,
        has_offset: bool,
    },
    Time,
    Text,
    List(Box<Shape>),
    Object(Object),
}

/// The least that holds an integer exactly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    Double,
    Bigint,
    Decimal,
}

impl Shape {
    /// Takes in a CSV field, or a JSON value that has no quotes.
    pub fn add_cell(&mut self, text: &[u8], spelling: &Spelling) {
        if matches!(self, Self::Text) {
            return;
        }
        if text.eq_ignore_ascii_case(b"true") || text.eq_ignore_ascii_case(b"false") {
            return self.widen(Self::Boolean);
        }
        let plain = || Self::of_number(&spelling.plain_number(text)?, spelling.point);
        match Self::of_number(text, spelling.point).or_else(plain) {
            Some(shape) => self.widen(shape),
            None => self.add_string(text, spelling),
        }
    }

    pub fn add_string(&mut self, text: &[u8], spelling: &Spelling) {
        let read = |format: &Option<TimeFormat>| match format {
            Some(TimeFormat::Epoch { .. }) => time::standard(text).ok(),
            format => time::moment(text, format.as_ref()).ok(),
        };
        let date = read(&spelling.dates).filter(|it| !it.has_time);
        let timestamp =
            || read(&spelling.timestamps).map(|it| time::Moment { has_time: true, ..it });
        self.widen(match date.or_else(timestamp) {
            Some(time::Moment { has_time, has_offset, .. }) => {
                Self::Moment { has_time, has_offset }
            }
            // `12:30` could as well be a score or a duration.
            None if text.get(5) == Some(&b':') && time::time_of_day(text).is_ok() => Self::Time,
            None => Self::Text,
        });
    }

    fn of_number(text: &[u8], point: u8) -> Option<Self> {
        let Ok(digits) = Digits::parse(text, point) else {
            let names = ["NaN", "inf", "-inf", "Infinity", "-Infinity"];
            return names
                .iter()
                .any(|it| text.eq_ignore_ascii_case(it.as_bytes()))
                .then_some(Self::Float);
        };
        let is_integer = digits.whole.len() + usize::from(digits.negative) == text.len();
        // Codes and telephone numbers only look like numbers.
        if matches!(digits.whole, [b'0', _, ..]) || (text[0] == b'+' && digits.fraction.is_empty())
        {
            return None;
        }
        if !is_integer {
            return number::float::<f64>(text, point).ok().map(|_| Self::Float);
        }
        let value = number::scaled(text, point, 0).ok().filter(|_| digits.whole.len() <= 38)?;
        Some(Self::Integer(match i64::try_from(value) {
            Ok(value) if value.unsigned_abs() <= 1 << 53 => Width::Double,
            Ok(_) => Width::Bigint,
            Err(_) => Width::Decimal,
        }))
    }

    fn widen(&mut self, other: Self) {
        *self = match (std::mem::take(self), other) {
            (Self::Unknown, other) => other,
            (Self::Boolean, Self::Boolean) => Self::Boolean,
            (Self::Time, Self::Time) => Self::Time,
            (Self::Integer(one), Self::Integer(other)) => Self::Integer(one.max(other)),
            (
                Self::Float | Self::Integer(Width::Double),
                Self::Float | Self::Integer(Width::Double),
            ) => Self::Float,
            (
                Self::Moment { has_time, has_offset },
                Self::Moment { has_time: time, has_offset: offset },
            ) => Self::Moment { has_time: has_time || time, has_offset: has_offset || offset },
            _ => Self::Text,
        };
    }

    fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer(Width::Decimal) => DataType::Decimal128(38, 0),
            Self::Integer(_) => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Moment { has_time: false, .. } => DataType::Date32,
            Self::Moment { has_offset: false, .. } => TIMESTAMP,
            Self::Moment { .. } => timestamptz(),
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::List(item) => DataType::new_list(item.data_type(), true),
            Self::Object(object) if object.len() > 0 => DataType::Struct(object.fields()),
            Self::Unknown | Self::Text | Self::Object(_) => DataType::Utf8,
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::List(item) => item.size(),
            Self::Object(object) => object.size(),
            _ => 0,
        }
    }
}

/// Named shapes in the order of their first appearance, each under its first spelling.
#[derive(Default)]
pub struct Object {
    members: Vec<Member>,
    /// By folded name.
    places: HashMap<String, usize>,
}

struct Member {
    name: String,
    shape: Shape,
    /// Words like `NA`, which are NULL if the other values turn out not to be text.
    null_words: BTreeSet<String>,
    /// The shape of its CSV fields if commas are decimal points, and whether one of those commas can't be
    /// separating thousands.
    with_commas: (Shape, bool),
}

impl Object {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// How many members it has, at any depth.
    pub fn size(&self) -> usize {
        self.members.iter().map(|it| 1 + it.shape.size()).sum()
    }

    /// The place of the member called `name`. If it is new, it is counted in `made`.
    pub fn member(&mut self, name: &str, made: &mut usize) -> usize {
        if let Some(&place) = self.places.get(name) {
            return place;
        }
        *self.places.entry(fold(name)).or_insert_with(|| {
            *made += 1;
            self.members.push(Member {
                name: name.into(),
                shape: Shape::Unknown,
                null_words: BTreeSet::new(),
                with_commas: Default::default(),
            });
            self.members.len() - 1
        })
    }

    pub fn shape(&mut self, place: usize) -> &mut Shape {
        &mut self.members[place].shape
    }

    pub fn add_null_word(&mut self, place: usize, word: &[u8]) {
        self.members[place].null_words.insert(String::from_utf8_lossy(word).into());
    }

    pub fn add_cell_with_commas(&mut self, place: usize, text: &[u8], spelling: &Spelling) {
        let (shape, is_plain) = &mut self.members[place].with_commas;
        shape.add_cell(text, spelling);
        *is_plain |= Digits::parse(text, b',').is_ok_and(|it| !matches!(it.fraction.len(), 0 | 3));
    }

    /// Whether some column plainly has decimal commas, and none has decimal points.
    pub fn has_decimal_commas(&self) -> bool {
        let has_points = |it: &Member| {
            matches!(it.shape, Shape::Float) && !matches!(it.with_commas.0, Shape::Float)
        };
        self.members.iter().any(|it| matches!(it.with_commas, (Shape::Float, true)))
            && !self.members.iter().any(has_points)
    }

    pub fn take_decimal_commas(&mut self) {
        self.members.iter_mut().for_each(|it| it.shape = std::mem::take(&mut it.with_commas.0));
    }

    /// The words that stand among values other than text.
    pub fn null_words(&self, with_commas: bool) -> Vec<String> {
        let typed = self.members.iter().filter(|it| {
            let shape = if with_commas { &it.with_commas.0 } else { &it.shape };
            !matches!(shape, Shape::Unknown | Shape::Text)
        });
        let words: BTreeSet<_> = typed.flat_map(|it| &it.null_words).collect();
        words.into_iter().cloned().collect()
    }

    pub fn fields(&self) -> Fields {
        self.members.iter().map(|it| Field::new(&it.name, it.shape.data_type(), true)).collect()
    }
}
