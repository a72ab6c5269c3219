//! JSON, decoded straight into columns under the direction of the schema.
//!
//! `frame` finds the records of a file, `scan` knows the grammar, `keys` predicts and looks up
//! member names, and `decode` puts values into columns.

mod decode;
mod frame;
mod keys;
mod scan;

pub use decode::{Decoder, decode_rows};
pub use frame::{Layout, cut_values};
pub use keys::{Action, Keys, Members};
pub use scan::{Problem, Scanner, Syntax};
