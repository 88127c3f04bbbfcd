//! Bytes as editors save them, turned into text with `\n` line ends, and back.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use moorline_kernel::base::Error;

const LARGEST: u64 = 8 << 20;
/// A byte that is not UTF-8 is read as this private-use character plus the byte, so that an edit can
/// write it back.
const STAND_INS: u32 = 0x10_fe00;

fn stand_in(byte: u8) -> char {
    char::from_u32(STAND_INS + u32::from(byte)).expect("the last plane is whole")
}

fn stood_for(c: char) -> Option<u8> {
    u32::from(c).checked_sub(STAND_INS)?.try_into().ok()
}

/// Whether this part of a body came from bytes that were not valid.
pub(crate) fn is_garbled(text: &str) -> bool {
    text.chars().any(|c| c == char::REPLACEMENT_CHARACTER || stood_for(c).is_some())
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Text {
    pub path: PathBuf,
    /// Bytes that were not valid appear as stand-ins. That is harmless in a comment, and an error in a value.
    pub body: String,
    encoding: Encoding,
    marked: bool,
    crlf: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Utf8,
    Utf16 { big_endian: bool },
}

impl Text {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_up_to(path, LARGEST)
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
        // Without a mark, the zero half of the first character gives UTF-16 away.
        let encoding = match bytes {
            [0xff, 0xfe, ..] | [1..=127, 0, ..] => Encoding::Utf16 { big_endian: false },
            [0xfe, 0xff, ..] | [0, 1..=127, ..] => Encoding::Utf16 { big_endian: true },
            _ => Encoding::Utf8,
        };
        let raw = match encoding {
            Encoding::Utf8 => bytes
                .utf8_chunks()
                .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().copied().map(stand_in)))
                .collect(),
            Encoding::Utf16 { big_endian } => {
                let unit = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
                String::from_utf16_lossy(
                    &bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>(),
                )
            }
        };
        // Files that were joined end to end have a mark at the start of each part.
        let body = raw
            .trim_start_matches('\u{feff}')
            .trim_end_matches('\u{1a}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let body = body.replace("\n\u{feff}", "\n");
        Self {
            path: path.to_owned(),
            body,
            encoding,
            marked: raw.starts_with('\u{feff}'),
            crlf: raw.contains("\r\n"),
        }
    }

    /// The bytes of the body, in the manner of the file that it came from.
    pub fn encode(&self) -> Vec<u8> {
        let mark = if self.marked { "\u{feff}" } else { "" };
        let raw = mark.to_owned() + &self.body.replace('\n', if self.crlf { "\r\n" } else { "\n" });
        match self.encoding {
            Encoding::Utf8 => raw.chars().fold(Vec::new(), |mut bytes, c| {
                match stood_for(c) {
                    Some(byte) => bytes.push(byte),
                    None => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                }
                bytes
            }),
            Encoding::Utf16 { big_endian } => raw
                .encode_utf16()
                .flat_map(if big_endian { u16::to_be_bytes } else { u16::to_le_bytes })
                .collect(),
        }
    }

    /// The lines that hold more than a comment, each with its number and without its comment.
    pub fn content(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.body.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
        (1..).zip(lines).filter(|(_, line)| !line.is_empty())
    }
}
