//! The logs, under a clock that the tests move.

mod bench;
mod cleaning;
mod damage;
mod shared;
mod writing;
