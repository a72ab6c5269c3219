//! Object stores that keep what they acknowledge.
