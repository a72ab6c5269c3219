//! Files as a source, local or on S3.
