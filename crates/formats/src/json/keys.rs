//! From a member's key to its column.
//!
//! Most files write their keys in the same order every time. So after each key we remember which
//! came next, as the very bytes between the comma and the value: ` "price": `. If one comparison
//! finds those bytes again, the key is checked, unescaped and looked up all at once. A wrong guess
//! costs only the ordinary lookup, and is corrected for the next time.

use arrow::datatypes::FieldRef;
use hashbrown::HashMap;

use super::scan::{Problem, Scanner, Syntax};
use crate::names::fold;
use crate::vector::{Vector, window};

/// How many undeclared keys of one object are remembered.
const MAX_UNDECLARED: usize = 1024;

/// The fields of a table or a struct.
#[derive(Debug, Default)]
pub struct Keys {
    pub fields: Vec<Key>,
    /// How many fields are read or NOT NULL, and so must be accounted for in each object.
    pub needed: usize,
    exact: HashMap<Box<[u8]>, u32>,
    folded: HashMap<Box<[u8]>, u32>,
}

#[derive(Debug)]
pub struct Key {
    pub field: FieldRef,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Skip,
    /// The value isn't wanted, but must be there.
    Require,
    /// Append the value to this column.
    Read(u32),
}

impl Keys {
    pub fn new(fields: &[FieldRef], column_of: impl Fn(usize) -> Option<usize>) -> Self {
        let mut keys = Self::default();
        for (at, field) in fields.iter().enumerate() {
            let action = match column_of(at) {
                Some(column) => Action::Read(column as u32),
                None if field.is_nullable() => Action::Skip,
                None => Action::Require,
            };
            keys.needed += usize::from(action != Action::Skip);
            keys.fields.push(Key { field: field.clone(), action });
            keys.exact.entry(field.name().as_bytes().into()).or_insert(at as u32);
            keys.folded.entry(fold(field.name()).as_bytes().into()).or_insert(at as u32);
        }
        keys
    }

    /// The field that `name` stands for, and whether it is spelled exactly so.
    #[inline]
    fn find(&self, name: &[u8]) -> Result<Option<(u32, bool)>, std::str::Utf8Error> {
        if let Some(&field) = self.exact.get(name) {
            return Ok(Some((field, true)));
        }
        let field = match name.iter().all(|it| it.is_ascii() && !it.is_ascii_uppercase()) {
            true => self.folded.get(name),
            false => self.folded.get(fold(str::from_utf8(name)?).as_bytes()),
        };
        Ok(field.map(|&field| (field, false)))
    }
}

/// What a key turned out to be.
#[derive(Clone, Copy)]
pub struct Member {
    pub action: Action,
    pub is_exact: bool,
    /// The guess for the key after it. That of field `n` is `n + 1`; 0 is for an object's first.
    pub next: u32,
}

impl Member {
    pub fn field(self) -> usize {
        self.next as usize - 1
    }
}

#[derive(Clone)]
struct Guess {
    /// The first 32 bytes, of which the last `32 - length` don't count.
    start: [u8; 32],
    /// Set bits for those that don't.
    ignored: u32,
    /// Zero until something has been learned.
    length: u32,
    /// All the bytes, if there are more than 32.
    whole: Vec<u8>,
    member: Member,
    /// The guess to go on with if an undeclared key comes here; 0 until one has.
    undeclared: u32,
}

impl Guess {
    const NONE: Self = Self {
        start: [0; 32],
        ignored: 0,
        length: 0,
        whole: Vec::new(),
        member: Member { action: Action::Skip, is_exact: false, next: 0 },
        undeclared: 0,
    };
}

/// What has been learned, within one chunk, of the objects at one place in the schema.
pub struct Members<'a> {
    pub keys: &'a Keys,
    guesses: Vec<Guess>,
    /// Twice the number of objects begun.
    pub stamp: u32,
    /// For each field, the `stamp` of the last object that had it, plus one if spelled exactly.
    pub seen: Vec<u32>,
}

impl<'a> Members<'a> {
    pub fn new(keys: &'a Keys) -> Self {
        Self { keys, guesses: Vec::new(), stamp: 0, seen: vec![0; keys.fields.len()] }
    }

    /// Reads from just after a `{` or `,` up to the value.
    #[inline(always)]
    pub fn read(
        &mut self,
        vector: impl Vector,
        scanner: Scanner,
        at: usize,
        guess: u32,
        scratch: &mut Vec<u8>,
    ) -> Result<(Member, usize), Syntax> {
        if let (Some(known), Some(bytes)) =
            (self.guesses.get(guess as usize), window(scanner.text, at))
            && vector.same(bytes, &known.start) | known.ignored == u32::MAX
            && (known.length.wrapping_sub(1) < 32 || Self::is_long_match(known, scanner.text, at))
        {
            return Ok((known.member, scanner.space(at + known.length as usize)));
        }
        self.learn(scanner, at, guess as usize, scratch)
    }

    /// Whether a guess too long for one comparison is right.
    #[inline(never)]
    fn is_long_match(known: &Guess, text: &[u8], at: usize) -> bool {
        known.length > 0 && text[at..].starts_with(&known.whole)
    }

    #[inline(never)]
    fn learn(
        &mut self,
        scanner: Scanner,
        at: usize,
        guess: usize,
        scratch: &mut Vec<u8>,
    ) -> Result<(Member, usize), Syntax> {
        let declared = self.keys.fields.len() + 1;
        if self.guesses.is_empty() {
            self.guesses.resize(declared, Guess::NONE);
        }
        let start = scanner.space(at);
        let (name, value) = scanner.name(start, scratch)?;
        let member = match self.keys.find(name).or(Problem::KeyEncoding.at(start))? {
            Some((field, is_exact)) => Member {
                action: self.keys.fields[field as usize].action,
                is_exact,
                next: field + 1,
            },
            None => {
                if self.guesses[guess].undeclared == 0
                    && self.guesses.len() < declared + MAX_UNDECLARED
                {
                    self.guesses[guess].undeclared = self.guesses.len() as u32;
                    self.guesses.push(Guess::NONE);
                }
                Member {
                    action: Action::Skip,
                    is_exact: false,
                    next: self.guesses[guess].undeclared,
                }
            }
        };
        if let Some(bytes) = window(scanner.text, at) {
            let (known, length) = (&mut self.guesses[guess], (value - at) as u32);
            known.start = *bytes;
            known.ignored = u32::MAX.checked_shl(length).unwrap_or(0);
            known.length = length;
            known.member = member;
            if length > 32 {
                scanner.text[at..value].clone_into(&mut known.whole);
            }
        }
        Ok((member, value))
    }
}
