//! Batch queries.
