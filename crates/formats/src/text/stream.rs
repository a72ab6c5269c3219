//! A file's bytes as UTF-8 text: decompressed and transcoded as their first bytes say.

use std::io::{self, BufReader, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use freshet_core::{Error, Result};

use crate::options::Settings;
use crate::{Format, TextDecoder, binary};

/// The raw file, from its start. Seeks only go to offsets that were already read, in this run or
/// an earlier one.
pub trait Input: Read + Seek + Send {}

impl<T: Read + Seek + Send> Input for T {}

/// How much is read to learn what a file is. A small file is then read whole, at once.
const HEAD: usize = 8 << 10;
const COMPRESSED_READ: usize = 64 << 10;
/// How much a stream may expand to, whatever its ratio.
const FREE_EXPANSION: u64 = 128 << 20;
/// A zstd frame may ask for a window of up to 128 MiB, as the `zstd` command allows.
const ZSTD_WINDOW_LOG: u32 = 27;

enum Source {
    Plain(Box<dyn Input>),
    Converted(Box<dyn Read + Send>),
}

impl Read for Source {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(input) => input.read(out),
            Self::Converted(text) => text.read(out),
        }
    }
}

pub struct Stream {
    source: Source,
    /// Text that was read from `source`, of which the first `taken` bytes were handed out.
    ahead: Vec<u8>,
    taken: usize,
    growing: bool,
    has_ended: bool,
    is_cut_short: bool,
}

impl Stream {
    pub fn open(input: Box<dyn Input>, decoder: &TextDecoder, growing: bool) -> Result<Self> {
        let (source, settings) = (Source::Plain(input), &decoder.settings);
        let mut stream = Self {
            source,
            ahead: Vec::new(),
            taken: 0,
            growing,
            has_ended: false,
            is_cut_short: false,
        };
        if let Some(codec) = Codec::of(stream.peek(HEAD)?) {
            stream = stream.through(|raw| Ok(Box::new(codec.expand(raw, settings)?)))?;
        }
        let convert = |stream: Self, source| {
            stream.through(|raw| Ok(binary::converted(source, raw, growing)))
        };
        match (settings.format, &settings.message) {
            (Format::Avro, _) => return convert(stream, binary::Source::Avro),
            (_, Some(message)) => {
                return convert(stream, binary::Source::Protobuf(message.clone()));
            }
            _ => {}
        }
        let head = stream.peek(HEAD)?;
        if let Some(what) = foreign(head) {
            let format = settings.format;
            return Err(Error::data(format!("this is {what}, not {format} text"))
                .with_help("text is read plain, or compressed once with gzip or zstd"));
        }
        let encoding = Encoding::for_bom(head).map(|(marked, _)| marked).or(settings.encoding);
        let stream = match encoding.filter(|it| *it != encoding_rs::UTF_8) {
            None => stream,
            encoding => stream.through(|raw| {
                Ok(Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).build(raw)))
            })?,
        };
        if settings.format != Format::Raw {
            return Ok(stream);
        }
        let column =
            decoder.columns.as_ref().and_then(|it| Some(it.fields().first()?.name().clone()));
        convert(stream, binary::Source::Lines(column.unwrap_or("value".into())))
    }

    fn through(
        self,
        convert: impl FnOnce(Box<dyn Read + Send>) -> Result<Box<dyn Read + Send>>,
    ) -> Result<Self> {
        let head = Cursor::new(self.ahead);
        let raw: Box<dyn Read + Send> = match self.has_ended {
            true => Box::new(head),
            false => Box::new(head.chain(self.source)),
        };
        Ok(Self {
            source: Source::Converted(convert(raw)?),
            ahead: Vec::new(),
            has_ended: false,
            ..self
        })
    }

    /// The first `length` bytes or more, or all that there are. Only for use before any are read.
    pub fn peek(&mut self, length: usize) -> Result<&[u8]> {
        let mut ahead = std::mem::take(&mut self.ahead);
        let mut filled = ahead.len();
        while filled < length && !self.has_ended {
            ahead.resize(length, 0);
            filled += self.pull(&mut ahead[filled..])?;
        }
        ahead.truncate(filled);
        self.ahead = ahead;
        Ok(&self.ahead)
    }

    /// Moves from the start to `offset`.
    pub fn skip(&mut self, offset: u64) -> Result<()> {
        let mut left = offset.saturating_sub(self.ahead.len() as u64);
        self.taken = (offset - left) as usize;
        if let (Source::Plain(input), 2.., false) = (&mut self.source, left, self.has_ended) {
            // Reading the byte before the offset proves that the file reaches it.
            input.seek(SeekFrom::Start(offset - 1))?;
            left = 1;
        }
        let mut waste = vec![0; left.min(COMPRESSED_READ as u64) as usize];
        while left > 0 {
            let length = left.min(waste.len() as u64) as usize;
            match self.pull(&mut waste[..length])? {
                0 => {
                    return Err(Error::data(format!(
                        "the file ends before byte {offset}, up to which it was read"
                    )));
                }
                count => left -= count as u64,
            }
        }
        Ok(())
    }

    pub fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let count = (&self.ahead[self.taken..]).read(out)?;
        self.taken += count;
        if count > 0 { Ok(count) } else { self.pull(out) }
    }

    /// Takes back the last bytes that were read.
    pub fn unread(&mut self, tail: &[u8]) {
        if self.taken < self.ahead.len() {
            self.taken -= tail.len();
        } else {
            (self.ahead, self.taken) = (tail.to_vec(), 0);
        }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.source, Source::Plain(_))
    }

    /// Whether the source has given its last byte. Some may not have been read from here yet.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    fn pull(&mut self, out: &mut [u8]) -> Result<usize> {
        while !self.has_ended {
            match self.source.read(out) {
                Ok(0) => self.has_ended = true,
                Ok(count) => return Ok(count),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.get_ref().is_some_and(|it| it.is::<Truncated>()) => {
                    if !self.growing {
                        return Err(Error::data(error));
                    }
                    (self.has_ended, self.is_cut_short) = (true, true);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(0)
    }
}

/// What a file is, if it is plainly something that we don't read as text.
fn foreign(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [b'P', b'K', 3, 4, ..] => "a zip archive or a workbook",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => "compressed with bzip2",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz",
        [0x04, 0x22, 0x4d, 0x18, ..] => "compressed with lz4",
        [b'P', b'A', b'R', b'1', 0x15, ..] => "a Parquet file",
        [b'O', b'b', b'j', 1, ..] => "an Avro file",
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32",
        _ if head
            .get(257..263)
            .is_some_and(|it| it == b"ustar\0" || (it == b"ustar " && head[99] == 0)) =>
        {
            "a tar archive"
        }
        _ => return Codec::of(head).map(|_| "compressed twice"),
    })
}

#[derive(Clone, Copy, Debug)]
enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A frame, or a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    fn expand(self, raw: Box<dyn Read + Send>, settings: &Settings) -> Result<Expander> {
        let consumed = Arc::new(AtomicU64::new(0));
        let raw =
            BufReader::with_capacity(COMPRESSED_READ, Counted { raw, consumed: consumed.clone() });
        let text: Box<dyn Read + Send> = match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(raw)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(raw)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        };
        let ratio = settings.max_compression_ratio.into();
        Ok(Expander { codec: self, text, consumed, ratio, allowance: FREE_EXPANSION })
    }
}

/// The compressed bytes. Their errors are wrapped, to tell them from the decompressor's own.
struct Counted {
    raw: Box<dyn Read + Send>,
    consumed: Arc<AtomicU64>,
}

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.raw.read(out).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            _ => Error::from(error).into(),
        })?;
        self.consumed.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

/// Each compressed byte allows `ratio` bytes of text. Only so much allowance can be saved up, so a
/// bomb is caught as quickly at the end of a large file as at its start.
struct Expander {
    codec: Codec,
    text: Box<dyn Read + Send>,
    consumed: Arc<AtomicU64>,
    ratio: u64,
    allowance: u64,
}

impl Read for Expander {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (codec, ratio) = (self.codec.name(), self.ratio);
        let count = self.text.read(out).map_err(|error| match error.kind() {
            _ if error.get_ref().is_some_and(|it| it.is::<Error>()) => error,
            ErrorKind::Interrupted => error,
            ErrorKind::UnexpectedEof => io::Error::other(Truncated(codec)),
            _ => Error::data(format!("the {codec} data can't be decompressed: {error}")).into(),
        })?;
        let earned = self.consumed.swap(0, Relaxed).saturating_mul(ratio);
        let most = FREE_EXPANSION + COMPRESSED_READ as u64 * ratio;
        let left =
            self.allowance.saturating_add(earned).checked_sub(count as u64).ok_or_else(|| {
                Error::data(format!(
                    "the {codec} data expands more than {ratio} times, like a compression bomb"
                ))
                .with_help("if the file is sound, raise `max_compression_ratio`")
            })?;
        self.allowance = left.min(most);
        Ok(count)
    }
}

#[derive(Debug)]
pub struct Truncated(pub &'static str);

impl std::fmt::Display for Truncated {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the file is truncated: its {} data ends in the middle", self.0)
    }
}

impl std::error::Error for Truncated {}
