//! Finds the parts of an event, with or without the `schema` and `payload` around it.

use std::ops::Range;

use crate::json::{Problem, Scanner, Syntax};
use crate::value::excerpt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Before,
    After,
}

impl Side {
    pub fn name(self) -> &'static str {
        if self == Self::Before { "before" } else { "after" }
    }
}

/// Where the values of an event lie. One that is `null` counts as missing.
#[derive(Default)]
pub struct Envelope {
    pub before: Option<usize>,
    pub after: Option<usize>,
    pub schema: Option<Range<usize>>,
    op: Option<Range<usize>>,
    is_tombstone: bool,
}

/// Is told of each image as it is met. If it reads the image, it gives the place after it.
pub trait Visit: FnMut(Side, usize) -> Option<usize> {}

impl<F: FnMut(Side, usize) -> Option<usize>> Visit for F {}

impl Envelope {
    /// Checks the event at `at`, and gives the place after it. A schema that is the same as `known`,
    /// as nearly all are, is passed over by one comparison.
    pub fn read(
        scanner: &Scanner,
        at: usize,
        known: &[u8],
        mut visit: impl Visit,
    ) -> Result<(Self, usize), Syntax> {
        let mut envelope = Self::default();
        let end = envelope.level(scanner, at, 0, known, &mut visit)?;
        Ok((envelope, end))
    }

    fn level(
        &mut self,
        scanner: &Scanner,
        at: usize,
        depth: usize,
        known: &[u8],
        visit: &mut impl Visit,
    ) -> Result<usize, Syntax> {
        self.is_tombstone = scanner.text[at.min(scanner.text.len())..].starts_with(b"null");
        match scanner.byte(at) {
            _ if self.is_tombstone => return Ok(at + 4),
            b'{' => {}
            _ => return Problem::Object.at(at),
        }
        let mut scratch = Vec::new();
        scanner.items(at, |at| {
            let (name, start) = scanner.name(at, &mut scratch)?;
            let first = scanner.byte(start);
            let (side, place) = match name {
                b"before" => (Side::Before, &mut self.before),
                b"after" => (Side::After, &mut self.after),
                b"payload" if depth == 0 && matches!(first, b'{' | b'n') => {
                    return self.level(scanner, start, 1, known, visit);
                }
                b"schema" if depth == 0 && first == b'{' => {
                    let end = match !known.is_empty() && scanner.text[start..].starts_with(known) {
                        true => start + known.len(),
                        false => scanner.value(start, 1)?,
                    };
                    self.schema = Some(start..end);
                    return Ok(end);
                }
                _ => {
                    let end = scanner.value(start, depth + 1)?;
                    if name == b"op" {
                        self.op = Some(start..end);
                    }
                    return Ok(end);
                }
            };
            *place = (first != b'n').then_some(start);
            let read = (first == b'{').then(|| visit(side, start)).flatten();
            read.map_or_else(|| scanner.value(start, depth + 1), Ok)
        })
    }

    /// The images that count, `before` and `after`, or why the event can't be applied.
    pub fn images(&self, text: &[u8], is_keyed: bool) -> Result<[Option<usize>; 2], String> {
        let Some(op) = self.op.clone().map(|op| &text[op]) else {
            let why = "the record has no `op`, so it is no Debezium event; plain rows are read with \
                       `format = 'json'`";
            return if self.is_tombstone { Ok([None, None]) } else { Err(why.into()) };
        };
        let needed = |side: Side, image: Option<usize>| match image {
            Some(at) if text[at] == b'{' => Ok(image),
            Some(_) => Err(format!("`{}` is not an object", side.name())),
            None if side == Side::Before && !is_keyed => Err(lacks_old_row("there is no `before`")),
            None => Err(format!("an event with the `op` {} has no `{}`", excerpt(op), side.name())),
        };
        let (before, after) =
            (|| needed(Side::Before, self.before), || needed(Side::After, self.after));
        match op {
            br#""c""# | br#""r""# => Ok([None, after()?]),
            br#""u""# if is_keyed && self.before.is_none() => Ok([None, after()?]),
            br#""u""# => Ok([before()?, after()?]),
            br#""d""# => Ok([before()?, None]),
            // A message that an application wrote to the database's log.
            br#""m""# => Ok([None, None]),
            br#""t""# => Err("a truncate event can't be applied; read the events after it from a \
                              path of their own, with `freshet run --reset`"
                .into()),
            _ => Err(format!("the `op` is {}, and not c, r, u or d", excerpt(op))),
        }
    }
}

#[cold]
pub fn lacks_old_row(what: &str) -> String {
    format!(
        "{what}, and a table without a PRIMARY KEY needs all of the old row; declare its key, or \
         have the database log whole rows (in Postgres, REPLICA IDENTITY FULL)"
    )
}
