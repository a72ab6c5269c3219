//! The crate as its callers see it. Rows are compared as JSON text, which spells values exactly.

mod csv_files;
mod debezium;
mod encoding;
mod framing;
mod inference;
mod json_files;
mod oracles;
mod parquet_files;
mod table;
mod values;
