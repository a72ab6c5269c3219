//! Avro, as version 1.12 of its specification has it.
//!
//! The `apache-avro` crate allocates for any count that it reads, and recurses without a limit, so one bad
//! record could end the process. Hence this reader, in which time and memory are bounded by the output.

mod container;
mod read;
mod schema;
mod write;

pub(super) use self::container::Container;
pub use self::container::columns_of_file;
pub use self::schema::Schema;
pub use self::write::{schema_of, write};

fn unzigzag(number: u64) -> i64 {
    (number >> 1).cast_signed() ^ -(number & 1).cast_signed()
}
