//! What commands print. Text from devices stays text, in a terminal and in a spreadsheet.

mod grid;
mod readings;

use std::{
    borrow::Cow,
    fmt::{self, Write as _},
    fs::File,
    io::{self, BufWriter, IsTerminal, Write},
    path::Path,
};

use anyhow::{Context, Result};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

pub use self::{
    grid::Grid,
    readings::{Format, ReadingsWriter},
};

const BUFFER_BYTES: usize = 64 << 10;

/// Standard output or a file. The caller flushes it.
pub type Output = BufWriter<Box<dyn Write>>;

pub fn stdout() -> Output {
    let out: Box<dyn Write> =
        if io::stdout().is_terminal() { Box::new(Terminal { line: Vec::new() }) } else { Box::new(Pipe) };
    BufWriter::with_capacity(BUFFER_BYTES, out)
}

pub fn file_or_stdout(path: Option<&Path>) -> Result<Output> {
    let Some(path) = path.filter(|&path| path != "-") else { return Ok(stdout()) };
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(BufWriter::with_capacity(BUFFER_BYTES, Box::new(file)))
}

/// Writes `text` and a line end to standard output.
pub fn print(text: impl fmt::Display) -> Result<()> {
    let mut out = stdout();
    writeln!(out, "{text}")?;
    Ok(out.flush()?)
}

/// Writes to standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn note(text: impl fmt::Display) {
    for line in text.to_string().lines() {
        let _ = writeln!(io::stderr(), "{}", printable(line));
    }
}

/// Logs to standard error from `level` up, unless `RUST_LOG` says otherwise.
pub fn start_logging(level: LevelFilter) {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().with_default_directive(level.into()).from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// Escapes whatever could move a terminal's cursor or reorder its text, as JSON would, so that JSON stays valid.
pub fn printable(text: &str) -> Cow<'_, str> {
    let unsafe_to_show = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(unsafe_to_show) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        let _ = match c {
            '\n' => shown.write_str("\\n"),
            '\r' => shown.write_str("\\r"),
            '\t' => shown.write_str("\\t"),
            c if unsafe_to_show(c) => write!(shown, "\\u{:04x}", u32::from(c)),
            c => shown.write_char(c),
        };
    }
    shown.into()
}

/// Standard output, where a reader that has seen enough, as `head` does, ends the command quietly.
struct Pipe;

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).inspect_err(exit_if_closed)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().inspect_err(exit_if_closed)
    }
}

fn exit_if_closed(error: &io::Error) {
    if error.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(0);
    }
}

/// Standard output, one [`printable`] line at a time.
struct Terminal {
    line: Vec<u8>,
}

impl Write for Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if let Some(line) = self.line.strip_suffix(b"\n") {
                writeln!(Pipe, "{}", printable(&String::from_utf8_lossy(line)))?;
                self.line.clear();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Pipe.flush()
    }
}
