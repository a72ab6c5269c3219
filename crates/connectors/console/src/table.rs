//! An aligned table that can be drawn before its last row is known. The first rows are held back
//! to choose the widths; after that a column only ever widens.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use freshet_core::Result;
use freshet_formats::encode;
use unicode_width::UnicodeWidthStr;

const HELD_ROWS: usize = 2000;
const HELD_BYTES: usize = 1 << 20;
/// A longer value is printed whole, but the other rows aren't padded out to it.
const MAX_WIDTH: usize = 120;

struct Cell {
    text: String,
    width: usize,
}

impl Cell {
    fn new(mut text: String) -> Self {
        if text.contains(is_unsafe) {
            let plain = std::mem::take(&mut text);
            for it in plain.chars() {
                if is_unsafe(it) { text.extend(it.escape_default()) } else { text.push(it) }
            }
        }
        Self { width: text.width(), text }
    }
}

/// Whether a character would break the line, command the terminal, or reorder what is around it.
fn is_unsafe(it: char) -> bool {
    it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Rows as text, column by column.
pub struct Cells(Vec<Vec<Cell>>);

impl Cells {
    pub fn of(rows: &RecordBatch) -> Result<Self> {
        let cell = |text: Option<String>| Cell::new(text.unwrap_or_else(|| "NULL".into()));
        let column = |it| Ok(encode::cells(it)?.into_iter().map(cell).collect());
        rows.columns().iter().map(AsRef::as_ref).map(column).collect::<Result<_>>().map(Self)
    }

    fn rows(&self) -> usize {
        self.0.first().map_or(0, Vec::len)
    }
}

struct Column {
    name: Cell,
    width: usize,
    numeric: bool,
}

pub struct Table {
    columns: Vec<Column>,
    header_drawn: bool,
    held: Vec<Cells>,
    held_rows: usize,
    held_bytes: usize,
}

impl Table {
    pub fn new(schema: &Schema) -> Self {
        let columns = schema.fields().iter().map(|field| {
            let name = Cell::new(field.name().clone());
            Column {
                width: name.width.min(MAX_WIDTH),
                name,
                numeric: field.data_type().is_numeric(),
            }
        });
        let columns = columns.collect();
        Self { columns, header_drawn: false, held: Vec::new(), held_rows: 0, held_bytes: 0 }
    }

    pub fn add(&mut self, cells: Cells, out: &mut Vec<u8>) {
        for (column, cells) in self.columns.iter_mut().zip(&cells.0) {
            for cell in cells {
                column.width = column.width.max(cell.width.min(MAX_WIDTH));
                self.held_bytes += cell.text.len();
            }
        }
        self.held_rows += cells.rows();
        self.held.push(cells);
        if self.header_drawn || self.held_rows >= HELD_ROWS || self.held_bytes >= HELD_BYTES {
            self.draw(out);
        }
    }

    /// Draws the rows that are held.
    pub fn draw(&mut self, out: &mut Vec<u8>) {
        for cells in std::mem::take(&mut self.held) {
            self.draw_header(out);
            for row in 0..cells.rows() {
                self.draw_line(cells.0.iter().map(|column| &column[row]), out);
            }
        }
    }

    pub fn draw_header(&mut self, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.header_drawn, true) || self.columns.is_empty() {
            return;
        }
        self.draw_line(self.columns.iter().map(|it| &it.name), out);
        let rules: Vec<_> = self.columns.iter().map(|it| "-".repeat(it.width)).collect();
        out.extend(rules.join("-+-").bytes().chain([b'\n']));
    }

    fn draw_line<'a>(&self, cells: impl Iterator<Item = &'a Cell>, out: &mut Vec<u8>) {
        for (index, (column, cell)) in self.columns.iter().zip(cells).enumerate() {
            let padding = std::iter::repeat_n(b' ', column.width.saturating_sub(cell.width));
            let is_last = index + 1 == self.columns.len();
            match (column.numeric, is_last) {
                (true, _) => out.extend(padding.chain(cell.text.bytes())),
                (false, false) => out.extend(cell.text.bytes().chain(padding)),
                (false, true) => out.extend(cell.text.bytes()),
            }
            out.extend(if is_last { "\n" } else { " | " }.bytes());
        }
    }
}
