//! Protobuf messages, by their descriptors.

mod read;
mod schema;

use prost_reflect::MessageDescriptor;

pub use self::schema::Proto;

/// One type of message.
#[derive(Clone, Debug, PartialEq)]
pub struct Message(MessageDescriptor);
