//! The local log, under a clock that the tests move.

mod bench;
mod cleaning;
mod damage;
mod writing;
