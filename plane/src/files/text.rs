//! Bytes as editors save them, turned into text with `\n` line ends, and back.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use moorline_kernel::base::{Error, ErrorCode};

const LARGEST: u64 = 8 << 20;
/// What to tell the user about a line that holds a stray byte.
pub(super) const NOT_TEXT: &str = "this is not valid text; save the file as UTF-8";

/// Whether decoding met bytes here that are not text. UTF-16 without a byte-order mark shows as NULs.
fn has_stray_byte(text: &str) -> bool {
    text.contains([char::REPLACEMENT_CHARACTER, '\0'])
}

/// A text file: UTF-8, unless a byte-order mark says that it is UTF-16.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Text {
    pub path: PathBuf,
    /// Invalid bytes appear as U+FFFD. That is harmless in a comment, and an error anywhere else.
    pub body: String,
    encoding: &'static Encoding,
    has_mark: bool,
    crlf: bool,
    /// Some bytes were invalid, so the body cannot be turned back into them.
    lossy: bool,
}

impl Text {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_up_to(path, LARGEST)
    }

    /// For a file that is parsed at once: as [`read_up_to`](Self::read_up_to), and then [`check`](Self::check).
    pub fn read_valid(path: &Path, largest: u64) -> Result<Self, Error> {
        let text = Self::read_up_to(path, largest)?;
        text.check()?;
        Ok(text)
    }

    pub fn read_up_to(path: &Path, largest: u64) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let problem = match File::open(path).and_then(|file| file.take(largest + 1).read_to_end(&mut bytes)) {
            Ok(length) if length as u64 <= largest => return Ok(Self::decode(path, &bytes)),
            Ok(_) => format!("it is larger than {} MiB", largest >> 20),
            Err(error) => error.to_string(),
        };
        Err(super::invalid(path, problem))
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Self {
        let (raw, encoding, lossy) = UTF_8.decode(bytes);
        // Old DOS editors end a file with Ctrl-Z.
        let body = raw.trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n");
        // Files that were joined end to end have a mark at the start of each part.
        let body = body.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
        Self {
            path: path.to_owned(),
            body,
            encoding,
            has_mark: Encoding::for_bom(bytes).is_some(),
            crlf: raw.contains("\r\n"),
            lossy,
        }
    }

    /// The body, with the encoding and the line ends of the file that it came from. Fails if that file had invalid
    /// bytes, which would be lost.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        if self.lossy {
            return Err(ErrorCode::Conflict.with(format!(
"{} has bytes that are not valid text, which an edit would damage; save it as UTF-8, or edit it by hand", self.path.display())));
        }
        let mark = if self.has_mark { "\u{feff}" } else { "" };
        let raw = mark.to_owned() + &self.body.replace('\n', if self.crlf { "\r\n" } else { "\n" });
        // encoding_rs reads UTF-16, but does not write it.
        Ok(if self.encoding == UTF_16LE {
            raw.encode_utf16().flat_map(u16::to_le_bytes).collect()
        } else if self.encoding == UTF_16BE {
            raw.encode_utf16().flat_map(u16::to_be_bytes).collect()
        } else {
            raw.into_bytes()
        })
    }

    /// Fails, with the line, at the first stray byte outside a comment. One is enough, since the fix is the same for all.
    pub fn check(&self) -> Result<(), Error> {
        match self.content().find(|(_, line)| has_stray_byte(line)) {
            Some((number, _)) => Err(super::invalid(&self.path, format_args!("line {number}: {NOT_TEXT}"))),
            None => Ok(()),
        }
    }

    /// The lines that hold more than a comment, each with its number and without its comment.
    pub fn content(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.body.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
        (1..).zip(lines).filter(|(_, line)| !line.is_empty())
    }
}
