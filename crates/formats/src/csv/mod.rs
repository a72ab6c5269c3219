//! CSV as RFC 4180 has it, and as spreadsheets and people write it.
//!
//! `split` knows the syntax, `header` and `sniff` learn a file's dialect and columns from its head,
//! and `decode` puts fields into columns.

mod decode;
mod header;
mod sniff;
mod split;

pub use decode::decode_rows;
pub use header::Header;
pub use split::Row;
