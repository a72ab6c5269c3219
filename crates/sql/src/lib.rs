//! Parsing, binding and planning, for both modes.
