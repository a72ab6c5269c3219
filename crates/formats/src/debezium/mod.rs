//! Debezium's change events, as Kafka Connect writes them in JSON.
//!
//! An event is an *envelope* around up to two *images* of a row: `before`, which goes, and `after`,
//! which comes. Each image becomes one row. `envelope` finds the images, `decode` reads them with the
//! JSON decoder, `coding` knows the values that Debezium spells as numbers or in base64, and
//! `schema` reads the description that may come with each event.

mod coding;
mod decode;
mod envelope;
mod schema;

pub use coding::Coding;
pub use decode::{Images, decode_rows};
pub use envelope::Envelope;
pub use schema::Description;
