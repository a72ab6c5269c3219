//! Runs one function for Freshet, which is at the other end of standard input. It needs only the standard library, so that a
//! function builds in a second.
//!
//! A request is the number of rows, and then for each argument its length and its values. A value is 0 for NULL, or 1 and then
//! its bytes; a text's or a list's begin with its length. The types `S` below stand for SQL's.

#![allow(dead_code)]

use std::fmt::Display;
use std::io::{Read, Write};
use std::marker::PhantomData;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::sync::Mutex;
use std::time::Duration;

pub struct Text;
pub struct Bytes;
pub struct List<S>(PhantomData<S>);

pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    fn take<const N: usize>(&mut self) -> [u8; N] {
        let (own, rest) = self.0.split_first_chunk().unwrap();
        self.0 = rest;
        *own
    }

    #[inline]
    fn is_there(&mut self) -> bool {
        self.take() == [1]
    }

    #[inline]
    fn count(&mut self) -> usize {
        u32::from_le_bytes(self.take()) as usize
    }

    #[inline]
    fn bytes(&mut self) -> &'a [u8] {
        let length = self.count();
        let (own, rest) = self.0.split_at(length);
        self.0 = rest;
        own
    }

    pub fn column(&mut self) -> Self {
        Self(self.bytes())
    }
}

pub trait Argument<'a, S>: Sized {
    /// `None` for a NULL that it can't hold.
    fn read(input: &mut Input<'a>) -> Option<Self>;
}

pub trait Returned<S> {
    fn write(self, out: &mut Vec<u8>) -> Result<(), String>;
}

macro_rules! numbers {
    ($($type:ty)*) => {$(
        impl Argument<'_, $type> for $type {
            #[inline]
            fn read(input: &mut Input) -> Option<Self> {
                input.is_there().then(|| Self::from_le_bytes(input.take()))
            }
        }

        impl Returned<$type> for $type {
            #[inline]
            fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
                out.push(1);
                out.extend_from_slice(&self.to_le_bytes());
                Ok(())
            }
        }
    )*};
}
numbers!(i8 i16 i32 i64 i128 u8 u16 u32 u64 f32 f64);

macro_rules! strings {
    ($($sql:ty: $type:ty = $read:expr,)*) => {$(
        impl<'a> Argument<'a, $sql> for $type {
            #[inline]
            fn read(input: &mut Input<'a>) -> Option<Self> {
                input.is_there().then(|| ($read)(input.bytes()))
            }
        }

        impl<'a> Returned<$sql> for $type {
            #[inline]
            fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
                out.push(1);
                out.extend_from_slice(&length(self.len())?);
                out.extend_from_slice(self.as_ref());
                Ok(())
            }
        }
    )*};
}
strings! {
    Text: &'a str = |it| std::str::from_utf8(it).unwrap(),
    Text: String = |it: &[u8]| String::from_utf8(it.into()).unwrap(),
    Bytes: &'a [u8] = |it| it,
    Bytes: Vec<u8> = Vec::from,
}

fn length(length: usize) -> Result<[u8; 4], String> {
    u32::try_from(length).map(u32::to_le_bytes).map_err(|_| "its result is too long".into())
}

impl Argument<'_, bool> for bool {
    fn read(input: &mut Input) -> Option<Self> {
        input.is_there().then(|| input.take() == [1])
    }
}

impl Returned<bool> for bool {
    fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
        out.extend([1, self.into()]);
        Ok(())
    }
}

impl<'a, S, T: Argument<'a, S>> Argument<'a, S> for Option<T> {
    #[inline]
    fn read(input: &mut Input<'a>) -> Option<Self> {
        Some(T::read(input))
    }
}

impl<S, T: Returned<S>> Returned<S> for Option<T> {
    #[inline]
    fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
        let Some(value) = self else {
            out.push(0);
            return Ok(());
        };
        value.write(out)
    }
}

impl<S, T: Returned<S>, E: Display> Returned<S> for Result<T, E> {
    #[inline]
    fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
        self.map_err(|it| it.to_string())?.write(out)
    }
}

impl<'a, S, T: Argument<'a, S>> Argument<'a, List<S>> for Vec<T> {
    fn read(input: &mut Input<'a>) -> Option<Self> {
        let count = input.is_there().then(|| input.count())?;
        let items = Vec::from_iter((0..count).filter_map(|_| T::read(input)));
        (items.len() == count).then_some(items)
    }
}

impl<S, T: Returned<S>> Returned<List<S>> for Vec<T> {
    fn write(self, out: &mut Vec<u8>) -> Result<(), String> {
        out.push(1);
        out.extend_from_slice(&length(self.len())?);
        self.into_iter().try_for_each(|it| it.write(out))
    }
}

static PANIC: Mutex<String> = Mutex::new(String::new());

pub fn serve(compute: impl Fn(usize, Input, &mut Vec<u8>) -> Result<(), String>) {
    set_hook(Box::new(|panic| {
        let payload = panic.payload();
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        *PANIC.lock().unwrap() = match panic.location().filter(|it| it.file() == "main.rs") {
            Some(place) => format!("line {}: {text}", place.line()),
            None => text.into(),
        };
    }));
    // SAFETY: standard input is open, and nothing else here reads it.
    let mut line = unsafe { UnixStream::from_raw_fd(0) };
    line.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
    let (mut size, mut request, mut reply) = ([0; 8], Vec::new(), Vec::new());
    while line.read_exact(&mut size).is_ok() {
        request.resize(u64::from_le_bytes(size) as usize, 0);
        line.read_exact(&mut request).unwrap();
        reply.resize(8, 0);
        // An empty request is a greeting.
        let mut input = Input(&request);
        let run = || if input.0.is_empty() { Ok(()) } else { compute(input.count(), input, &mut reply) };
        let done = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(PANIC.lock().unwrap().clone()));
        if let Err(error) = &done {
            reply.splice(8.., error.bytes());
        }
        reply.push(done.is_err().into());
        let size = reply.len() as u64 - 8;
        reply[..8].copy_from_slice(&size.to_le_bytes());
        line.write_all(&reply).unwrap();
    }
}
