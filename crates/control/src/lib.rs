//! The entry function and the life of a pipeline.
