//! Rows whose columns are known only once the last has been seen. They wait in a temporary file, so memory grows
//! with the columns alone.
//!
//! ```text
//! row:  length u32 | cells        cell:  column u32 | length u32 | text
//! ```

use std::{
    borrow::Cow,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    ops::Range,
};

use anyhow::{Context, Result};
use ropeway_core::Interner;
use unicode_width::UnicodeWidthStr;

use super::{BUFFER_BYTES, printable};

/// A longer cell is shown whole, and pushes the rest of its own row along rather than widen every row.
const MAX_PADDED_WIDTH: usize = 48;
const GUTTER: usize = 2;
const SPOOL_FAILED: &str = "cannot use a temporary file; set TMPDIR to a directory with room";

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Table,
    Csv,
}

pub struct Grid {
    style: Style,
    names: Interner,
    widths: Vec<usize>,
    row: Vec<u8>,
    spool: BufWriter<File>,
}

impl Grid {
    /// Aligned columns for a person to read.
    pub fn table() -> Result<Self> {
        Self::new(Style::Table)
    }

    pub fn csv() -> Result<Self> {
        Self::new(Style::Csv)
    }

    fn new(style: Style) -> Result<Self> {
        let spool = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile().context(SPOOL_FAILED)?);
        Ok(Self { style, names: Interner::default(), widths: Vec::new(), row: Vec::new(), spool })
    }

    /// The number of the column with this name, which is added on the right if it is new.
    pub fn column(&mut self, name: &str) -> u32 {
        let column = self.names.intern(name);
        if column as usize == self.widths.len() {
            self.widths.push(printable(name).width());
        }
        column
    }

    /// Sets a cell of the current row to text that may come from a device.
    pub fn text(&mut self, column: u32, text: &str) {
        self.trusted(column, self.style.guard(text).as_bytes());
    }

    /// Sets a cell to what ropeway itself wrote, such as a number or a time.
    pub fn trusted(&mut self, column: u32, text: &[u8]) {
        if self.style == Style::Table {
            let width = &mut self.widths[column as usize];
            *width = (*width).max(width_of(text).min(MAX_PADDED_WIDTH));
        }
        self.row.extend_from_slice(&column.to_le_bytes());
        self.row.extend_from_slice(&(text.len() as u32).to_le_bytes());
        self.row.extend_from_slice(text);
    }

    pub fn end_row(&mut self) -> Result<()> {
        self.spool.write_all(&(self.row.len() as u32).to_le_bytes()).context(SPOOL_FAILED)?;
        self.spool.write_all(&self.row).context(SPOOL_FAILED)?;
        self.row.clear();
        Ok(())
    }

    /// Writes the header and every row.
    pub fn write(self, out: &mut impl Write) -> Result<()> {
        let Self { style, names, widths, spool, .. } = self;
        let mut spool = spool.into_inner().context(SPOOL_FAILED)?;
        spool.rewind()?;
        let header: Vec<_> = names.iter().map(|name| style.guard(name)).collect();
        let mut header = header.iter().map(|name| name.as_bytes());
        match style {
            Style::Table => {
                write_aligned(out, &widths, &mut header)?;
                replay(spool, widths.len(), |cells| write_aligned(out, &widths, cells))
            }
            Style::Csv => {
                let mut csv = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(out);
                csv.write_record(header)?;
                replay(spool, widths.len(), |cells| Ok(csv.write_record(cells)?))?;
                Ok(csv.flush()?)
            }
        }
    }
}

impl Style {
    fn guard(self, text: &str) -> Cow<'_, str> {
        match self {
            Self::Table => printable(text),
            Self::Csv if is_formula(text) => format!("'{text}").into(),
            Self::Csv => text.into(),
        }
    }
}

/// Whether a spreadsheet might run it. A signed number that was sent as text is harmless.
fn is_formula(text: &str) -> bool {
    (text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']))
        && !text.parse().is_ok_and(f64::is_finite)
}

type Cells<'a, 'b> = &'a mut dyn Iterator<Item = &'b [u8]>;

fn replay(spool: File, columns: usize, mut write: impl FnMut(Cells<'_, '_>) -> Result<()>) -> Result<()> {
    let mut spool = BufReader::with_capacity(BUFFER_BYTES, spool);
    let mut row = Vec::new();
    let mut cells: Vec<Range<usize>> = vec![0..0; columns];
    while !spool.fill_buf()?.is_empty() {
        row.resize(read_number(&mut spool)?, 0);
        spool.read_exact(&mut row)?;
        cells.fill(0..0);
        let mut rest = &row[..];
        while !rest.is_empty() {
            let (column, length) = (read_number(&mut rest)?, read_number(&mut rest)?);
            let start = row.len() - rest.len();
            cells[column] = start..start + length;
            rest = &rest[length..];
        }
        write(&mut cells.iter().map(|cell| &row[cell.clone()]))?;
    }
    Ok(())
}

fn read_number(input: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

fn write_aligned(out: &mut impl Write, widths: &[usize], cells: Cells<'_, '_>) -> Result<()> {
    const SPACES: [u8; 64] = [b' '; 64];
    // Padding is owed until a cell follows it, so that no line ends in spaces.
    let mut owed = 0;
    for (cell, width) in cells.zip(widths) {
        while owed > 0 && !cell.is_empty() {
            let spaces = owed.min(SPACES.len());
            out.write_all(&SPACES[..spaces])?;
            owed -= spaces;
        }
        out.write_all(cell)?;
        owed += width.saturating_sub(width_of(cell)) + GUTTER;
    }
    Ok(out.write_all(b"\n")?)
}

fn width_of(text: &[u8]) -> usize {
    if text.is_ascii() { text.len() } else { String::from_utf8_lossy(text).width() }
}
