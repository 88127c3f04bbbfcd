//! What commands print. Text from users and peers never reaches a terminal as control codes.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use comfy_table::{Table, presets};
use moorline::{Error, ErrorCode};
use serde::Serialize;
use serde_json::json;

use crate::logging::Stderr;
use crate::status_line;

/// In characters.
const WIDEST_COLUMN: usize = 200;

/// Like standard output, it belongs to the whole process.
static STALE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` under `--json`, and otherwise what `text` returns.
    /// A reader that has gone changes neither what the command does nor its exit status.
    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> String) {
        self.print(value, STALE.load(Ordering::Relaxed), text);
    }

    /// For a value that is never [marked](mark_stale), because it is no reading or must be used as it is.
    pub fn show_unmarked(self, value: &impl Serialize, text: impl FnOnce() -> String) {
        self.print(value, false, text);
    }

    /// One item of a stream, which ends once its reader has all that it wants, as with `| head`.
    pub fn stream(self, value: &impl Serialize, text: impl FnOnce() -> String) {
        if !self.print(value, STALE.load(Ordering::Relaxed), text) {
            std::process::exit(0);
        }
    }

    fn print(self, value: &impl Serialize, stale: bool, text: impl FnOnce() -> String) -> bool {
        let line = match self.json {
            true if stale => {
                let mut value = json!(value);
                let rows = match &mut value {
                    serde_json::Value::Array(rows) => &mut rows[..],
                    one => std::slice::from_mut(one),
                };
                for row in rows.iter_mut().filter_map(|row| row.as_object_mut()) {
                    row.insert("stale".into(), true.into());
                }
                value.to_string()
            }
            true => serde_json::to_string(value).expect("our types serialize"),
            false => text(),
        };
        // In JSON, such characters can only be within strings.
        let line =
            if self.json { escaped(&line, |c| format!("\\u{:04x}", u32::from(c))) } else { printable(&line) };
        was_read(status_line::suspend(|| writeln!(io::stdout(), "{line}")))
    }

    pub fn done(self, text: impl Display) {
        self.show(&json!({"ok": true}), || text.to_string());
    }

    pub fn fail(self, error: &Error) -> ExitCode {
        if self.json {
            self.show_unmarked(&json!({"error": error}), String::new);
        } else {
            for line in error.message().lines() {
                note(format_args!("error: {line}"));
            }
        }
        ExitCode::from(if matches!(error.code(), ErrorCode::Invalid | ErrorCode::InvalidFile) {
            2
        } else {
            1
        })
    }
}

/// Warns, and from now on marks every JSON object, or every row, as possibly out of date.
pub fn mark_stale() {
    STALE.store(true, Ordering::Relaxed);
    note("stale: no quorum has confirmed what follows, so it may be out of date");
}

/// Whether standard output still has a reader. If it cannot be written for another reason, the command fails.
pub fn was_read(written: io::Result<()>) -> bool {
    if let Some(error) = written.as_ref().err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        note(format_args!("error: cannot write to standard output: {error}"));
        std::process::exit(1);
    }
    written.is_ok()
}

/// Progress and warnings, on standard error.
pub fn note(text: impl Display) {
    let _ = status_line::suspend(|| Stderr.write_all(printable(&format!("{text}\n")).as_bytes()));
}

pub fn printable(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (c.is_control() && !matches!(c, '\n' | '\t')) {
            shown.push_str(&escape(c))
        } else {
            shown.push(c)
        }
    }
    shown
}

/// One line for each row, in columns that line up on a terminal.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    // The library would wrap a long cell, or widen every row for it. So it lays out a placeholder, which no
    // escaped text can contain, and the cell then overflows in its own row.
    let placeholder = "\0".repeat(WIDEST_COLUMN);
    let mut long_cells = Vec::new();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.map(|cell| {
            // Escaped first, since an escape is wider than its character.
            let cell = printable(&cell.replace(['\n', '\t'], " "));
            if cell.chars().count() <= WIDEST_COLUMN {
                return cell;
            }
            long_cells.push(cell);
            placeholder.clone()
        }));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let mut long_cells = long_cells.iter().map(String::as_str);
    let laid_out = table.trim_fmt();
    laid_out.split(&placeholder).flat_map(|text| [text, long_cells.next().unwrap_or_default()]).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn size(bytes: u64) -> String {
    match bytes >> 30 {
        0 if (1..1 << 20).contains(&bytes) => format!("{} KiB", bytes.div_ceil(1 << 10)),
        0 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// Another cluster chooses its own expiries, and humantime cannot show a year past 9999.
pub fn date(ms: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs((ms / 1000).min(253_402_300_799)))
        .to_string()
}

pub fn file_error(file: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::new(ErrorCode::Io, format!("{}: {error}", file.display()))
}

pub fn io_error(error: io::Error) -> Error {
    Error::new(ErrorCode::Io, error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(rows: &[[&str; 3]]) -> Vec<String> {
        let rows = rows.iter().map(|row| row.map(str::to_owned));
        table(["NAME", "N", "WHY"], rows).split('\n').map(str::to_owned).collect()
    }

    #[test]
    fn columns_are_two_spaces_apart_and_no_line_ends_in_one() {
        assert_eq!(lines(&[]), ["NAME  N  WHY"]);
        assert_eq!(
            lines(&[["a", "100", ""], ["longer", "", "it  waits"]]),
            ["NAME    N    WHY", "a       100", "longer       it  waits"]
        );
    }

    #[test]
    fn wide_and_combining_characters_line_up() {
        assert_eq!(
            lines(&[["東京都", "1", "a"], ["e\u{301}", "🚀", "b"]]),
            ["NAME    N   WHY", "東京都  1   a", "e\u{301}       🚀  b"]
        );
    }

    #[test]
    fn control_characters_are_escaped_and_line_up() {
        assert_eq!(
            lines(&[["\x1b[2J", "\0", "a\nb\tc\r"]]),
            ["NAME       N      WHY", r"\u{1b}[2J  \u{0}  a b c\r"]
        );
    }

    #[test]
    fn a_long_cell_stays_whole_and_overflows_in_its_own_row() {
        let name = "n".repeat(300);
        let why = "word ".repeat(20_000) + "end";
        assert_eq!(
            lines(&[[&name, "1", &why], ["a", "2", "b"]]),
            [format!("{:200}  N  WHY", "NAME"), format!("{name}  1  {why}"), format!("{:200}  2  b", "a")]
        );
    }
}
