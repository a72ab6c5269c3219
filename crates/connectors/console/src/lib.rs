//! The stdout and blackhole sinks.
