//! Avro and Protobuf. A record is spelled as JSON by its writer's schema, and then meets the table as
//! any JSON does: by its fields' names, with the same conversions and the same rejects.

pub mod avro;
mod columns;
mod file;
pub mod protobuf;
pub mod spell;

use freshet_core::Result;

pub(crate) use self::file::{Source, converted};

/// The most that one record may take, as it is or as JSON.
const MAX_RECORD_BYTES: usize = 16 << 20;

/// How deep a schema, or a value of a recursive Avro one, may nest.
const MAX_DEPTH: usize = 64;

/// Gives records of another format as JSON.
pub trait Transcoder: Send + Sync {
    /// Appends one value, on one line. An error of the kind `Data` is the record's fault.
    fn json(&self, record: &[u8], out: &mut Vec<u8>) -> Result<()>;
}

/// A message that is only a value, such as `21.5`, for the column of this name.
pub struct Bare(pub String);

impl Transcoder for Bare {
    fn json(&self, record: &[u8], out: &mut Vec<u8>) -> Result<()> {
        out.push(b'{');
        spell::name(&self.0, out);
        spell::text(record, out)?;
        out.push(b'}');
        Ok(())
    }
}
