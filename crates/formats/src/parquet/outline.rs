//! A walk over the Thrift (compact protocol) of a footer or a page's header, before the library parses it.
//!
//! The library allocates for whatever size a list claims, and recurses as deep as the schema goes.
//! Running out of memory or stack can't be caught, so both are ruled out here. It reads a field that it
//! knows as what that should be, whatever its head says. So the walk knows the same fields, or else it
//! would take for a text or a number what the library takes for a list.

use self::Shape::{Any, Bool, Byte, Double, Int, List, Schema, Struct, Text};

/// How deep the groups of a schema, and Thrift's own structures, may nest.
const MAX_DEPTH: usize = 64;
/// An item may take one byte in the file, and hundreds in memory.
const MAX_ITEMS: u64 = 1 << 20;
/// The library gives each column a copy of all the names above it.
const MAX_PATH_BYTES: u64 = 256 << 20;
/// What such a copy takes beside its letters.
const NAME_OVERHEAD: u64 = 32;

const LIST: u8 = 9;
const STRUCT: u8 = 12;
/// The ids of two fields of a `SchemaElement`.
const NAME: i64 = 4;
const NUM_CHILDREN: i64 = 5;
/// The ids of two fields of a `PageHeader`, and of one of a `DictionaryPageHeader`.
const UNCOMPRESSED_SIZE: i64 = 2;
const DICTIONARY: i64 = 7;
const NUM_VALUES: i64 = 1;

#[derive(Clone, Copy)]
enum Shape {
    /// The library skips it, by what its head says.
    Any,
    Bool,
    Byte,
    Int,
    Double,
    Text,
    List(&'static Shape),
    /// Its fields, from the id 1 on. A union is one too.
    Struct(&'static [Shape]),
    Schema,
}

// The structures of `parquet.thrift`.
const FILE: Shape = Struct(&[
    Int,
    Schema,
    Int,
    List(&ROW_GROUP),
    List(&PAIR),
    Text,
    List(&Struct(&[EMPTY])),
    CIPHER,
    Text,
]);
const CIPHER: Shape = Struct(&[Struct(&[Text, Text, Bool]); 2]);
const ELEMENT: &[Shape] = &[Int, Int, Int, Text, Int, Int, Int, Int, Int, LOGICAL_TYPE];
const LOGICAL_TYPE: Shape = Struct(&[
    EMPTY,
    EMPTY,
    EMPTY,
    EMPTY,
    Struct(&[Int, Int]),
    EMPTY,
    TIME,
    TIME,
    Any,
    Struct(&[Byte, Bool]),
    EMPTY,
    EMPTY,
    EMPTY,
    EMPTY,
    EMPTY,
    Struct(&[Byte]),
    Struct(&[Text]),
    Struct(&[Text, Int]),
]);
const TIME: Shape = Struct(&[Bool, Struct(&[EMPTY; 3])]);
const ROW_GROUP: Shape =
    Struct(&[List(&CHUNK), Int, Int, List(&Struct(&[Int, Bool, Bool])), Int, Any, Int]);
const CHUNK: Shape = Struct(&[Text, Int, COLUMN, Int, Int, Int, Int, KEY, Text]);
const KEY: Shape = Struct(&[EMPTY, Struct(&[List(&Text), Text])]);
const COLUMN: Shape = Struct(&[
    Int,
    List(&Int),
    Any,
    Int,
    Int,
    Int,
    Int,
    Any,
    Int,
    Int,
    Int,
    Struct(&[Text, Text, Int, Int, Text, Text, Bool, Bool]),
    List(&Struct(&[Int; 3])),
    Int,
    Int,
    Struct(&[Int, List(&Int), List(&Int)]),
    Struct(&[Struct(&[Double; 8]), List(&Int)]),
]);
const PAIR: Shape = Struct(&[Text, Text]);
const EMPTY: Shape = Struct(&[]);

/// Whether every list holds what it claims to, and nothing is too large or nests too deeply.
pub fn is_sound(footer: &[u8]) -> bool {
    Thrift(footer).skip(FILE, STRUCT, 0).is_some()
}

/// The greater of the two numbers in the start of a page's header for which the library allocates unchecked: the page's
/// bytes, and a dictionary's values. Whatever else is wrong with the header is left to the library.
pub(super) fn largest_claim(header: &[u8]) -> u64 {
    let mut largest = 0_u32;
    let mut note = |claim: i64| largest = largest.max(claim as u32);
    _ = Thrift(header).fields(|thrift, id, kind| match id {
        UNCOMPRESSED_SIZE => thrift.signed().map(&mut note),
        DICTIONARY => thrift.fields(|thrift, id, kind| match id {
            NUM_VALUES => thrift.signed().map(&mut note),
            _ => thrift.skip(Any, kind, 0),
        }),
        // Its type, its compressed size and its checksum.
        1 | 3 | 4 => thrift.signed().map(drop),
        _ => thrift.skip(Any, kind, 0),
    });
    largest.into()
}

fn field(fields: &[Shape], id: i64) -> Shape {
    usize::try_from(id - 1).ok().and_then(|it| fields.get(it).copied()).unwrap_or(Any)
}

struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn unsigned(&mut self) -> Option<u64> {
        prost::encoding::decode_varint(&mut self.0).ok()
    }

    fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|it| (it >> 1) as i64 ^ -((it & 1) as i64))
    }

    fn advance(&mut self, bytes: u64) -> Option<()> {
        self.0.split_off(..usize::try_from(bytes).ok()?).map(drop)
    }

    /// Passes a text, and gives its length.
    fn text(&mut self) -> Option<u64> {
        let length = self.unsigned()?;
        self.advance(length).map(|()| length)
    }

    /// The size of a list, and the kind of its items.
    fn list(&mut self) -> Option<(u64, u8)> {
        let head = self.byte()?;
        let size = if head >> 4 == 15 { self.unsigned()? } else { (head >> 4).into() };
        (size <= MAX_ITEMS).then_some((size, head & 15))
    }

    /// Hands each field of a structure to `read`, with its id and kind.
    fn fields(&mut self, mut read: impl FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut id = 0_i64;
        loop {
            let head = self.byte()?;
            id = match (head >> 4, head & 15) {
                (_, 0) => return Some(()),
                (0, _) => self.signed()?,
                (step, _) => id.checked_add(step.into())?,
            };
            // The library cuts an id to 16 bits, and would take a larger one for another field.
            i16::try_from(id).ok()?;
            read(self, id, head & 15)?;
        }
    }

    /// Passes a value whose head says `kind`, if that fits its `shape`.
    fn skip(&mut self, shape: Shape, kind: u8, depth: usize) -> Option<()> {
        match (shape, kind) {
            _ if depth > MAX_DEPTH => None,
            // A boolean is all in its field's head.
            (Any | Bool, 1 | 2) => Some(()),
            (Any | Byte, 3) => self.advance(1),
            (Any | Int, 4..=6) => self.unsigned().map(drop),
            (Any | Double, 7) => self.advance(8),
            (Any | Text, 8) => self.text().map(drop),
            (Any, LIST) => self.skip(List(&Any), kind, depth),
            (Any, STRUCT) => self.skip(EMPTY, kind, depth),
            (List(item), LIST) => match self.list()? {
                // No footer has a list of booleans, and the library would miscount its bytes.
                (1.., 1 | 2) => None,
                (size, kind) => (0..size).try_for_each(|_| self.skip(*item, kind, depth + 1)),
            },
            (Struct(fields), STRUCT) => {
                self.fields(|thrift, id, kind| thrift.skip(field(fields, id), kind, depth + 1))
            }
            (Schema, LIST) => self.schema(),
            _ => None,
        }
    }

    /// The schema is a tree, listed depth first.
    fn schema(&mut self) -> Option<()> {
        let (size, _) = self.list()?;
        // For each open group, its children that are still to come, and the bytes of its path.
        let (mut open, mut all_paths) = (Vec::<(u64, u64)>::new(), 0);
        for _ in 0..size {
            let (mut children, mut path) = (0, NAME_OVERHEAD);
            self.fields(|thrift, id, kind| match id {
                NAME => thrift.text().map(|length| path += length),
                NUM_CHILDREN => u64::try_from(thrift.signed()?).ok().map(|count| children = count),
                _ => thrift.skip(field(ELEMENT, id), kind, 0),
            })?;
            if let Some((left, above)) = open.last_mut() {
                *left -= 1;
                path += *above;
            }
            all_paths += path;
            open.push((children, path));
            while open.pop_if(|it| it.0 == 0).is_some() {}
            (open.len() <= MAX_DEPTH && all_paths <= MAX_PATH_BYTES).then_some(())?;
        }
        open.is_empty().then_some(())
    }
}
