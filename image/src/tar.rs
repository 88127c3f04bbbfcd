//! A tar file, one entry at a time.

use std::io::{self, Read};

use moorline_kernel::limits;
use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, HEADER_SIZE};

/// Reading it gives the bytes of the entry that came last.
pub(crate) struct Tar<R> {
    source: R,
    parser: Parser,
    /// What has been taken from the source, and not used yet.
    ahead: Vec<u8>,
    position: u64,
    unread: u64,
    padding: u64,
}

pub(crate) struct Entry {
    pub kind: EntryType,
    /// Its names from the root down. See [`names`].
    pub path: Vec<Vec<u8>>,
    pub target: Vec<u8>,
    pub size: u64,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub attributes: Attributes,
}

#[derive(Default)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct Attributes {
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub modified: i64,
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The names of a path. A `..` takes back the one before it, and at the root does nothing.
pub(crate) fn names(path: &[u8]) -> Vec<Vec<u8>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            name => names.push(name.to_vec()),
        }
    }
    names
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

impl<R: Read> Tar<R> {
    pub fn new(source: R) -> Self {
        let mut parser =
            Parser::new(Limits { max_path_len: Some(limits::PATH_BYTES as u32), ..Limits::default() });
        // It takes a time before 1970 for an error.
        parser.set_ignore_pax_errors(true);
        Self { source, parser, ahead: Vec::new(), position: 0, unread: 0, padding: 0 }
    }

    /// Where the bytes of the last entry begin, until they are read.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn into_source(self) -> R {
        self.source
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        loop {
            io::copy(self, &mut io::sink())?;
            // Some tools end a file right after its last entry's bytes.
            self.unread = std::mem::take(&mut self.padding);
            if let Err(error) = io::copy(self, &mut io::sink()) {
                return if error.kind() == io::ErrorKind::UnexpectedEof { Ok(None) } else { Err(error) };
            }
            let event = self
                .parser
                .parse(&self.ahead)
                .map_err(|error| invalid(format!("it is no sound tar file: {error}")))?;
            let (consumed, entry) = match event {
                ParseEvent::NeedData { min_bytes } => {
                    // More than is needed, or a long header would be parsed anew for each of its blocks.
                    let more = min_bytes.max(2 * self.ahead.len()) - self.ahead.len();
                    (&mut self.source).take(more as u64).read_to_end(&mut self.ahead)?;
                    if self.ahead.len() >= min_bytes {
                        continue;
                    }
                    let is_over = self.ahead.iter().all(|byte| *byte == 0);
                    return if is_over {
                        Ok(None)
                    } else {
                        Err(invalid("it is no tar file, or is cut short"))
                    };
                }
                ParseEvent::End { .. } => return Ok(None),
                ParseEvent::GlobalExtensions { consumed, .. } => (consumed, None),
                ParseEvent::Entry { consumed, entry } => (consumed, Some(Entry::from(entry))),
                ParseEvent::SparseEntry { .. } => {
                    return Err(invalid("it holds a sparse file; pack it without --sparse"));
                }
            };
            self.ahead.drain(..consumed);
            self.position += consumed as u64;
            if let Some(entry) = entry {
                self.unread = entry.size;
                self.padding = entry.size.wrapping_neg() % HEADER_SIZE as u64;
                return Ok(Some(entry));
            }
        }
    }
}

impl<R: Read> Read for Tar<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.unread.min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let length = match self.ahead.is_empty() {
            true => self.source.read(&mut buffer[..wanted])?,
            false => self.ahead.as_slice().read(&mut buffer[..wanted])?,
        };
        if length == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the tar file is cut short"));
        }
        self.ahead.drain(..length.min(self.ahead.len()));
        self.unread -= length as u64;
        self.position += length as u64;
        Ok(length)
    }
}

impl From<ParsedEntry<'_>> for Entry {
    fn from(entry: ParsedEntry) -> Self {
        let kind = match entry.entry_type {
            EntryType::Regular if entry.path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous => EntryType::Regular,
            kind => kind,
        };
        let has_no_bytes = matches!(
            kind,
            EntryType::Directory
                | EntryType::Link
                | EntryType::Symlink
                | EntryType::Char
                | EntryType::Block
                | EntryType::Fifo
        );
        Self {
            kind,
            path: names(&entry.path),
            target: entry.link_target.unwrap_or_default().into_owned(),
            size: if has_no_bytes { 0 } else { entry.size },
            attributes: Attributes {
                mode: entry.mode & 0o7777,
                uid: entry.uid,
                gid: entry.gid,
                modified: entry.mtime.try_into().unwrap_or(0),
                extended: entry.xattrs.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            },
        }
    }
}
