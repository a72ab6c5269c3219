//! From a member's key to its column.
//!
//! A key is remembered as the very bytes between the comma and the value: ` "price": `. If one
//! comparison finds those bytes again, the key is checked, unescaped and looked up all at once. Most
//! files write their keys in the same order every time, so the first one tried is the one that
//! followed the previous key last time. If that is wrong, a hash finds the right one, and only a key
//! that is new to the chunk is really parsed.

use arrow::datatypes::FieldRef;
use hashbrown::{HashMap, HashTable};

use super::scan::{Problem, Scanner, Syntax};
use crate::names::fold;
use crate::vector::{Baseline, Vector, window};

/// How many keys of one object are remembered, besides one for each declared field.
const MAX_OTHER_KEYS: usize = 1024;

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
    /// The value isn't wanted, but it matters whether it is there.
    Count,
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

    /// Lets [`Members::had`] answer for every field.
    pub fn counting_all(mut self) -> Self {
        for key in self.fields.iter_mut().filter(|it| it.action == Action::Skip) {
            key.action = Action::Count;
        }
        self.needed = self.fields.len();
        self
    }

    /// The fields that are read, each with its column.
    pub fn read(&self) -> impl Iterator<Item = (&FieldRef, usize)> {
        self.fields.iter().filter_map(|key| match key.action {
            Action::Read(column) => Some((&key.field, column as usize)),
            _ => None,
        })
    }

    /// Reads from just after a `{` or `,` up to the value, the ordinary way.
    #[inline(never)]
    fn parse(
        &self,
        scanner: &Scanner,
        at: usize,
        scratch: &mut Vec<u8>,
    ) -> Result<(Member, usize), Syntax> {
        let at = scanner.space(at);
        let (name, end) = scanner.name(at, scratch)?;
        let exact = self.exact.get(name);
        let field = match exact {
            None if name.iter().all(|it| it.is_ascii() && !it.is_ascii_uppercase()) => {
                self.folded.get(name)
            }
            None => self
                .folded
                .get(fold(str::from_utf8(name).or(Problem::KeyEncoding.at(at))?).as_bytes()),
            exact => exact,
        };
        let declared = |&field: &u32| Member {
            action: self.fields[field as usize].action,
            field,
            is_exact: exact.is_some(),
        };
        Ok((field.map_or(Member::UNDECLARED, declared), end))
    }
}

/// What a key turned out to be.
#[derive(Clone, Copy)]
pub struct Member {
    pub action: Action,
    /// Meaningless if the action is to skip.
    pub field: u32,
    pub is_exact: bool,
}

impl Member {
    const UNDECLARED: Self = Self { action: Action::Skip, field: 0, is_exact: false };
}

/// A key as it was written.
struct Known {
    /// The first 32 bytes, and a set bit for each that lies past the end.
    start: [u8; 32],
    ignored: u32,
    length: u32,
    /// All the bytes, if there are more than 32.
    whole: Box<[u8]>,
    member: Member,
    /// The key that last came after it.
    next: u32,
    hash: u64,
}

impl Known {
    /// `text` starts at the key, and `start` is its first 32 bytes.
    #[inline(always)]
    fn matches(&self, vector: impl Vector, start: &[u8; 32], text: &[u8]) -> bool {
        vector.same(start, &self.start) | self.ignored == u32::MAX
            && (self.length <= 32 || text.starts_with(&self.whole))
    }
}

/// What has been learned, within one chunk, of the objects at one place in the schema.
pub struct Members<'a> {
    pub keys: &'a Keys,
    known: Vec<Known>,
    by_hash: HashTable<u32>,
    /// The key that last came first.
    first: u32,
    /// Twice the number of objects begun.
    pub stamp: u32,
    /// For each field, the `stamp` of the last object that had it, plus one if spelled exactly.
    pub seen: Vec<u32>,
}

/// How far the keys of one object have been followed: the last key, and the one expected next.
#[derive(Clone, Copy)]
pub struct Trail {
    last: u32,
    expected: u32,
}

/// No key: the start of an object, or one that isn't remembered.
const NONE: u32 = u32::MAX;

impl<'a> Members<'a> {
    pub fn new(keys: &'a Keys) -> Self {
        let seen = vec![0; keys.fields.len()];
        Self { keys, known: Vec::new(), by_hash: HashTable::new(), first: NONE, stamp: 0, seen }
    }

    /// Whether the last object had this field, unless that is skipped.
    pub fn had(&self, field: usize) -> bool {
        self.seen[field] >= self.stamp
    }

    #[inline(always)]
    pub fn begin(&mut self) -> Trail {
        self.stamp += 2;
        Trail { last: NONE, expected: self.first }
    }

    /// Reads from just after a `{` or `,` up to the value, or to more space before it than usual.
    #[inline(always)]
    pub fn read(
        &mut self,
        vector: impl Vector,
        scanner: &Scanner,
        at: usize,
        trail: &mut Trail,
        scratch: &mut Vec<u8>,
    ) -> Result<(Member, usize), Syntax> {
        let known = match (self.known.get(trail.expected as usize), window(scanner.text, at)) {
            (Some(known), Some(start)) if known.matches(vector, start, &scanner.text[at..]) => {
                known
            }
            _ => {
                trail.expected = self.look_up(scanner, at, trail.last, scratch);
                match self.known.get(trail.expected as usize) {
                    Some(known) => known,
                    None => return self.keys.parse(scanner, at, scratch),
                }
            }
        };
        *trail = Trail { last: trail.expected, expected: known.next };
        Ok((known.member, at + known.length as usize))
    }

    /// Finds or learns the key at `at`, and expects it after `last` from now on. It is [`NONE`] if
    /// it is broken, too near the end of the text, or one too many.
    #[inline(never)]
    fn look_up(&mut self, scanner: &Scanner, at: usize, last: u32, scratch: &mut Vec<u8>) -> u32 {
        let Some(start) = window(scanner.text, at) else { return NONE };
        let (hash, text) = (hash(start), &scanner.text[at..]);
        let is_it = |&place: &u32| self.known[place as usize].matches(Baseline, start, text);
        let place = match self.by_hash.find(hash, is_it) {
            Some(&place) => place,
            None if self.known.len() >= self.keys.fields.len() + MAX_OTHER_KEYS => return NONE,
            None => self.learn(scanner, at, start, hash, scratch).unwrap_or(NONE),
        };
        *self.known.get_mut(last as usize).map_or(&mut self.first, |it| &mut it.next) = place;
        place
    }

    #[inline(never)]
    fn learn(
        &mut self,
        scanner: &Scanner,
        at: usize,
        start: &[u8; 32],
        hash: u64,
        scratch: &mut Vec<u8>,
    ) -> Result<u32, Syntax> {
        let (member, end) = self.keys.parse(scanner, at, scratch)?;
        let (place, length) = (self.known.len() as u32, (end - at) as u32);
        if place == 0 {
            self.known.reserve(self.keys.fields.len());
            self.by_hash = HashTable::with_capacity(self.keys.fields.len());
        }
        let ignored = u32::MAX.checked_shl(length).unwrap_or(0);
        let whole = if length > 32 { scanner.text[at..end].into() } else { Box::default() };
        self.known.push(Known { start: *start, ignored, length, whole, member, next: NONE, hash });
        self.by_hash.insert_unique(hash, place, |&it| self.known[it as usize].hash);
        Ok(place)
    }
}

/// Hashes the bytes before the first colon, with no branch on how many they are.
#[inline(always)]
fn hash(start: &[u8; 32]) -> u64 {
    const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
    const MASKS: [[u8; 32]; 2] = [[0xff; 32], [0; 32]];
    let length = Baseline.same(start, &[b':'; 32]).trailing_zeros() as usize;
    let mask = &MASKS.as_flattened()[32 - length..][..32];
    let words = start.as_chunks::<8>().0.iter().zip(mask.as_chunks::<8>().0);
    let sum = words.fold(0_u64, |sum, (word, mask)| {
        (sum.rotate_left(23) ^ (u64::from_le_bytes(*word) & u64::from_le_bytes(*mask)))
            .wrapping_mul(FACTOR)
    });
    sum ^ sum >> 32
}
