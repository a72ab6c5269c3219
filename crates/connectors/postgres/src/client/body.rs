//! Reads the fields of a message from the server. Running out of bytes is an error, never a panic.

use freshet_core::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Body<'a>(pub &'a [u8]);

#[cold]
pub(crate) fn malformed() -> Error {
    Error::failed("the server sent a message that doesn't follow Postgres's protocol")
}

impl<'a> Body<'a> {
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn i16(&mut self) -> Result<i16> {
        self.array().map(i16::from_be_bytes)
    }

    #[inline]
    pub fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn i64(&mut self) -> Result<i64> {
        self.array().map(i64::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A length and that many bytes. A negative length stands for NULL.
    #[inline]
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        usize::try_from(self.i32()?).ok().map(|len| self.bytes(len)).transpose()
    }

    /// Text up to a zero byte.
    pub fn text(&mut self) -> Result<String> {
        let text = self.bytes(memchr::memchr(0, self.0).ok_or_else(malformed)?)?;
        self.u8().map(|_| String::from_utf8_lossy(text).into_owned())
    }
}
