//! What JSON and CSV files share: compression, encodings, positions, and being cut into chunks.

mod block;
mod chunk;
mod reader;
mod stream;

pub use chunk::{Chunk, Lines, Rows, TextDecoder};
pub use reader::{Framing, TextPosition, TextReader};
pub use stream::{Input, Truncated};

/// The byte-order mark of UTF-8.
pub const BOM: &[u8] = b"\xef\xbb\xbf";

/// What follows the text that is being cut into records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// There is or may be more, and an unfinished record waits for it.
    Open,
    /// There is more, but a record that starts here can't reach it within `max_record_size`.
    Limit,
    Final,
}
