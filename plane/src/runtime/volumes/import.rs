//! Unpacks a tar file into a new directory. As with any arriving volume, only directories and plain files are made until
//! all of it has been read, so no name leads through a link, or out.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use moorline_kernel::limits;
use moorline_kernel::model::{Content, ManifestEntry, Segment};
use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, HEADER_SIZE, PAX_MTIME, PaxExtensions, SparseEntry};

use super::attributes::{ACL, Attributes, DEFAULT_ACL, LABEL};
use super::export::SECOND;
use super::meter::Meter;
use super::paths::{about_entry, joined, refusal, split, within};
use super::room::{PER_FILE, check_room};
use crate::sys::os::private_dir;

/// Runs of data in one sparse file.
const RUNS: usize = 1 << 20;

/// Returns the entries, for the tree to be finished by.
pub(super) fn unpack(tar: &mut dyn Read, root: &Path, meter: &Meter) -> io::Result<Vec<ManifestEntry>> {
    private_dir(root)?;
    let mut unpacker = Unpacker { root, meter, entries: Vec::new(), positions: HashMap::new(), weight: 0 };
    unpacker.add(unnamed_directory(Vec::new()))?;
    let mut parser = Parser::new(Limits {
        max_path_len: Some(limits::PATH_BYTES as u32),
        max_sparse_entries: RUNS,
        ..Limits::default()
    });
    // It takes a time before 1970 for an error, and `describe` reads those itself.
    parser.set_ignore_pax_errors(true);
    let mut input = Vec::new();
    let mut is_first = true;
    loop {
        let event = parser.parse(&input).map_err(|error| {
            if is_first { not_tar() } else { refusal(format_args!("the tar file is damaged: {error}")) }
        })?;
        let (consumed, entry, stored, runs) = match event {
            ParseEvent::NeedData { min_bytes } => {
                // More than is needed, or a long header would be parsed anew for each of its blocks.
                tar.take((min_bytes.max(2 * input.len()) - input.len()) as u64).read_to_end(&mut input)?;
                if input.len() < min_bytes {
                    return Err(if is_first && input.len() < HEADER_SIZE { not_tar() } else { cut_short() });
                }
                continue;
            }
            ParseEvent::End { .. } => return Ok(unpacker.entries),
            ParseEvent::GlobalExtensions { consumed, .. } => (consumed, None, 0, Vec::new()),
            ParseEvent::Entry { consumed, entry } => {
                let whole = vec![SparseEntry { offset: 0, length: entry.size }];
                (
                    consumed,
                    Some(unpacker.describe(&entry, entry.size).map_err(about_entry(&entry.path))?),
                    entry.size,
                    whole,
                )
            }
            ParseEvent::SparseEntry { consumed, entry, sparse_map, real_size } => (
                consumed,
                Some(unpacker.describe(&entry, real_size).map_err(about_entry(&entry.path))?),
                entry.size,
                sparse_map,
            ),
        };
        is_first = false;
        let mut ahead = &input[consumed..];
        let padded = stored.checked_next_multiple_of(HEADER_SIZE as u64).ok_or_else(cut_short)?;
        let mut body = (&mut ahead).chain(&mut *tar).take(padded);
        if let Some(entry) = entry {
            let path = entry.path.clone();
            unpacker.make(entry, &runs, &mut (&mut body).take(stored)).map_err(about_entry(&path))?;
        }
        io::copy(&mut body, &mut io::sink())?;
        input = ahead.to_vec();
    }
}

fn not_tar() -> io::Error {
    refusal("it is not a tar file; if it is compressed, unpack it with gunzip, zstd -d or xz -d first")
}

fn cut_short() -> io::Error {
    refusal("the tar file is cut short")
}

struct Unpacker<'a> {
    root: &'a Path,
    meter: &'a Meter,
    entries: Vec<ManifestEntry>,
    positions: HashMap<Vec<u8>, usize>,
    weight: usize,
}

impl Unpacker<'_> {
    fn describe(&self, entry: &ParsedEntry, size: u64) -> io::Result<ManifestEntry> {
        let target = entry.link_target.as_deref().unwrap_or_default();
        let content = match entry.entry_type {
            EntryType::Directory => Content::Directory,
            EntryType::Regular if entry.path.ends_with(b"/") => Content::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GnuSparse => {
                Content::File { size, segments: 0 }
            }
            EntryType::Symlink => Content::Symlink(target.to_vec()),
            EntryType::Fifo => Content::Fifo,
            EntryType::Link => {
                match self.positions.get(&normal(target)?).map(|at| (*at, &self.entries[*at].content)) {
                    Some((_, Content::HardLink(first))) => Content::HardLink(*first),
                    Some((_, Content::Directory)) | None => {
                        return Err(refusal("it is a hard link to no file that came before"));
                    }
                    Some((at, _)) => Content::HardLink(at as u64),
                }
            }
            EntryType::Char | EntryType::Block => return Err(refusal("a volume cannot hold a device")),
            _ => {
                return Err(refusal(
                    "it is no file; make the tar file without increments, labels or volumes",
                ));
            }
        };
        let named = entry.xattrs.iter().filter(|(name, _)| **name != *LABEL);
        let unescaped = |name: &[u8]| {
            str::from_utf8(name)
                .map_or(name.to_vec(), |name| name.replace("%3D", "=").replace("%25", "%").into())
        };
        let attributes: Attributes = named.map(|(name, value)| (unescaped(name), value.to_vec())).collect();
        let mut modified = (entry.mtime.min(i64::MAX as u64) as i64, 0);
        for record in PaxExtensions::new(entry.pax.unwrap_or_default()).flatten() {
            let (key, value) = (record.key().unwrap_or_default(), record.value().unwrap_or_default());
            // Any ACL that says more than the mode does has a mask.
            let lacks_acl = match key {
                "SCHILY.acl.access" => value.contains("mask") && !attributes.contains_key(ACL),
                "SCHILY.acl.default" => !value.trim().is_empty() && !attributes.contains_key(DEFAULT_ACL),
                _ => false,
            };
            if lacks_acl {
                return Err(refusal(
                    "its ACL is there only as text; make the file with GNU tar and --xattrs",
                ));
            } else if key == PAX_MTIME {
                modified = time(value).ok_or_else(|| refusal("its time cannot be read"))?;
            }
        }
        let owner = u32::try_from(entry.uid)
            .ok()
            .zip(u32::try_from(entry.gid).ok())
            .ok_or_else(|| refusal("its owner's number is too high"))?;

        Ok(ManifestEntry {
            path: normal(&entry.path)?,
            mode: entry.mode & 0o7777,
            owner,
            modified,
            attributes,
            content,
        })
    }

    fn make(&mut self, entry: ManifestEntry, runs: &[SparseEntry], data: &mut impl Read) -> io::Result<()> {
        if let Some(at) = self.positions.get(&entry.path) {
            // That is how tar stores a file that it was given twice.
            if entry.content == Content::HardLink(*at as u64) {
                return Ok(());
            }
            if (&self.entries[*at].content, &entry.content) != (&Content::Directory, &Content::Directory) {
                return Err(refusal("the tar file has it twice"));
            }
            self.entries[*at] = entry;
            return Ok(());
        }
        self.make_parents(&entry.path)?;
        let path = within(self.root, &entry.path);
        match entry.content {
            Content::Directory => fs::create_dir(&path)?,
            Content::File { size, .. } => self.fill(&File::create_new(&path)?, size, runs, data)?,
            _ => {}
        }
        self.add(entry)
    }

    fn make_parents(&mut self, path: &[u8]) -> io::Result<()> {
        let mut missing = Vec::new();
        let mut parent = split(path).0;
        while !self.positions.contains_key(parent) {
            missing.push(parent);
            parent = split(parent).0;
        }
        if self.entries[self.positions[parent]].content != Content::Directory {
            return Err(refusal("it leads through a link, or a file"));
        }
        for dir in missing.into_iter().rev() {
            fs::create_dir(within(self.root, dir))?;
            self.add(unnamed_directory(dir.to_vec()))?;
        }
        Ok(())
    }

    fn fill(&self, file: &File, size: u64, runs: &[SparseEntry], data: &mut impl Read) -> io::Result<()> {
        check_room(self.root, runs.iter().fold(PER_FILE, |sum, run| sum.saturating_add(run.length)))?;
        let mut buffer = Vec::new();
        for run in runs {
            let end = run
                .offset
                .checked_add(run.length)
                .filter(|end| *end <= size)
                .ok_or_else(|| refusal("its data lies beyond its end"))?;
            for offset in (run.offset..end).step_by(Segment::BYTES as usize) {
                buffer.resize((end - offset).min(Segment::BYTES) as usize, 0);
                data.read_exact(&mut buffer).map_err(|error| {
                    if error.kind() == io::ErrorKind::UnexpectedEof { cut_short() } else { error }
                })?;
                file.write_all_at(&buffer, offset)?;
                self.meter.add(buffer.len() as u64);
                self.meter.check()?;
            }
        }
        file.set_len(size)
    }

    fn add(&mut self, entry: ManifestEntry) -> io::Result<()> {
        self.weight += entry.weight();
        if self.weight > limits::MANIFEST_BYTES {
            return Err(refusal(format_args!(
                "a volume cannot have so many files: over {}",
                self.entries.len()
            )));
        }
        self.positions.insert(entry.path.clone(), self.entries.len());
        self.entries.push(entry);
        self.meter.check()
    }
}

/// Seconds since 1970 with a fraction, as whole seconds and nanoseconds after those.
fn time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let time: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some((time.div_euclid(SECOND).try_into().ok()?, time.rem_euclid(SECOND) as u32))
}

/// One that the tar file has no entry for. It is made as a new volume's is.
fn unnamed_directory(path: Vec<u8>) -> ManifestEntry {
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let modified = ((crate::sys::machine::now().wall_ms / 1000) as i64, 0);
    let mode = if path.is_empty() { 0o700 } else { 0o755 };
    ManifestEntry { path, mode, owner, modified, attributes: Attributes::new(), content: Content::Directory }
}

/// A leading `/` is dropped, as tar itself drops it.
fn normal(path: &[u8]) -> io::Result<Vec<u8>> {
    let mut names = path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    names.try_fold(Vec::new(), |dir, name| {
        if name == b".." { Err(refusal("it leads out of the volume")) } else { Ok(joined(&dir, name)) }
    })
}
