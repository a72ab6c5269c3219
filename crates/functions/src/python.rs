//! A function in Python. `host.py` is greeted with its code, and then exchanges Arrow streams.

use std::process::Command;

use arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use arrow::buffer::Buffer;
use arrow::datatypes::DataType;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use freshet_core::{Error, Result, Span};

use crate::{Code, process};

pub const HELP: &str = "`python.path` must name the executable of a Python 3 that has PyArrow";

/// With its greeting: a line of JSON, and then a stream that has the result's type.
pub fn command(interpreter: &str, code: &Code) -> Result<(Command, Vec<u8>)> {
    let mut command = Command::new(interpreter);
    process::isolate(&mut command, &[]);
    // Their pools would reserve much of what it may take, and there is a process for each thread already.
    command.envs([
        ("ARROW_DEFAULT_MEMORY_POOL", "system"),
        ("OPENBLAS_NUM_THREADS", "1"),
        ("OMP_NUM_THREADS", "1"),
    ]);
    command.args([
        "-u",
        "-c",
        "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv.pop())",
        include_str!("../hosts/host.py"),
    ]);
    let mut greeting = serde_json::to_vec(code).map_err(Error::internal)?;
    greeting.push(b'\n');
    greeting.extend(encode(&crate::batch(&[new_empty_array(&code.returns)], 0)?)?);
    Ok((command, greeting))
}

/// Of a line's number and a message. The line is 0 if the fault is at none, and `-` if PyArrow is missing.
pub fn load_error(text: &str) -> Error {
    let (line, message) = text.split_once(' ').unwrap_or_default();
    match line.parse() {
        Ok(0) => Error::invalid(message),
        Ok(line) => Error::invalid(message).at(Span { start: (line, 1), end: (line, 2) }),
        Err(_) => Error::failed(message).with_help(HELP),
    }
}

pub fn encode(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?)
}

pub fn decode(reply: Vec<u8>, wanted: &DataType) -> Result<ArrayRef> {
    let rows = StreamDecoder::new().decode(&mut Buffer::from_vec(reply))?;
    let results = rows
        .and_then(|it| it.columns().first().cloned())
        .filter(|it| it.data_type().equals_datatype(wanted));
    // PyArrow may name a list's items otherwise.
    Ok(arrow::compute::cast(
        &results.ok_or_else(|| Error::data("its reply is of another type"))?,
        wanted,
    )?)
}
