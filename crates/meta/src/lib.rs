//! Stored definitions and the record of runs.
