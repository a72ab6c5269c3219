//! Walks over a request before it is decoded, since `kafka-protocol` allocates for whatever count it reads.
//!
//! From its *flexible* version on, a request's lengths are varints, one too high, and each struct ends in
//! tagged fields.

use bytes::Buf;

/// In all the arrays of one request. Each takes about 100 bytes once it is decoded.
const MAX_ITEMS: usize = 250_000;

pub enum Field {
    Fixed(usize),
    Text,
    Blob,
    Structs(&'static [Field]),
    Array(&'static Field),
    Since(i16, &'static Field),
    Until(i16, &'static Field),
}

struct Walk<'a> {
    rest: &'a [u8],
    version: i16,
    is_flexible: bool,
    items: usize,
}

/// Whether all that a request's lengths and counts promise is there.
pub fn fits(request: &[u8], body: &[Field], version: i16, is_flexible: bool) -> bool {
    // The client's id is never flexible.
    let mut walk = Walk { rest: request, version, is_flexible: false, items: 0 };
    walk.fields(&[Field::Fixed(8), Field::Text])
        .and_then(|()| {
            walk.is_flexible = is_flexible;
            walk.fields(&[])?;
            walk.fields(body)
        })
        .is_some()
}

impl Walk<'_> {
    fn fields(&mut self, fields: &[Field]) -> Option<()> {
        fields.iter().try_for_each(|it| self.field(it))?;
        let tags = if self.is_flexible { self.varint()? } else { 0 };
        self.repeat(tags, |it| {
            it.varint().and_then(|_tag| it.varint()).and_then(|length| it.skip(length))
        })
    }

    fn field(&mut self, field: &Field) -> Option<()> {
        match *field {
            Field::Fixed(length) => self.skip(length),
            Field::Text => self.length(2).and_then(|it| self.skip(it)),
            Field::Blob => self.length(4).and_then(|it| self.skip(it)),
            Field::Structs(fields) => {
                self.length(4).and_then(|it| self.repeat(it, |it| it.fields(fields)))
            }
            Field::Array(item) => {
                self.length(4).and_then(|it| self.repeat(it, |it| it.field(item)))
            }
            Field::Since(first, field) if self.version >= first => self.field(field),
            Field::Until(last, field) if self.version <= last => self.field(field),
            Field::Since(..) | Field::Until(..) => Some(()),
        }
    }

    fn repeat(&mut self, count: usize, item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.items = self.items.checked_add(count).filter(|it| *it <= MAX_ITEMS)?;
        (0..count).try_for_each(|_| item(self))
    }

    fn skip(&mut self, length: usize) -> Option<()> {
        self.rest.split_off(..length).map(drop)
    }

    /// That of a null is 0.
    fn length(&mut self, width: usize) -> Option<usize> {
        if self.is_flexible {
            return Some(self.varint()?.saturating_sub(1));
        }
        let length = if width == 2 {
            self.rest.try_get_i16().map(i32::from)
        } else {
            self.rest.try_get_i32()
        };
        Some(length.ok()?.max(0) as usize)
    }

    fn varint(&mut self) -> Option<usize> {
        let mut number = 0;
        for shift in (0..32).step_by(7) {
            let byte = *self.rest.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(number).ok().map(|it| it as usize);
            }
        }
        None
    }
}
