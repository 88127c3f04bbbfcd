//! Lists what is in a volume, without reading its files. No link is followed.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use moorline_kernel::limits;
use moorline_kernel::model::{Content, ManifestEntry};

use super::attributes;
use super::meter::Meter;
use super::paths::{Beneath, about_entry, joined, refusal};
use crate::sys::disk::is_subordinates;
use crate::sys::os::Mount;

/// What tells that a file is the same as it was. Any change of it, or of its attributes, sets `changed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Mark {
    inode: (u64, u64),
    size: u64,
    modified: (i64, i64),
    pub changed: (i64, i64),
}

impl Mark {
    pub fn of(meta: &Metadata) -> Self {
        Self {
            inode: (meta.dev(), meta.ino()),
            size: meta.len(),
            modified: (meta.mtime(), meta.mtime_nsec()),
            changed: (meta.ctime(), meta.ctime_nsec()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    /// What vanishes meanwhile is left out.
    Running,
    Still,
}

impl Writer {
    /// Passes over an error that only shows that the writer has been at work.
    pub fn excuse<T>(self, result: io::Result<T>) -> io::Result<Option<T>> {
        let overtaken = |error: &io::Error| {
            matches!(
                error.raw_os_error(),
                Some(
                    libc::ENOENT
                        | libc::ENOTDIR
                        | libc::ELOOP
                        | libc::EINVAL
                        | libc::ENXIO
                        | libc::EISDIR
                        | libc::ESPIPE
                )
            )
        };
        match result {
            Err(error) if self == Self::Running && overtaken(&error) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// The files have no segments yet.
#[derive(Default)]
pub(super) struct Walk {
    pub entries: Vec<ManifestEntry>,
    pub marks: Vec<Mark>,
    /// Roughly, of data.
    pub bytes: u64,
    /// The position of each file that has several names.
    first_names: BTreeMap<(u64, u64), u64>,
}

impl Walk {
    pub fn of(root: &Path, writer: Writer, meter: &Meter) -> io::Result<Self> {
        let mut walk = Self::default();
        let mut weight = 0;
        let mut beneath = Beneath::new(root);
        check_owner(&fs::symlink_metadata(root)?)?;
        let mount = Mount::of(root)?;
        let mut pending = vec![Vec::new()];
        while let Some(path) = pending.pop() {
            let Some((entry, meta, children)) =
                writer.excuse(walk.look_at(&mut beneath, mount, &path)).map_err(about_entry(&path))?
            else {
                continue;
            };
            weight += entry.weight();
            if weight > limits::MANIFEST_BYTES {
                return Err(refusal(format_args!(
                    "it has too many files to copy: over {}",
                    walk.entries.len()
                )));
            }
            if !meta.is_dir() && meta.nlink() > 1 {
                walk.first_names.entry((meta.dev(), meta.ino())).or_insert(walk.entries.len() as u64);
            }
            if let Content::File { size, .. } = entry.content {
                walk.bytes += size.min(meta.blocks() * 512);
            }
            walk.entries.push(entry);
            walk.marks.push(Mark::of(&meta));
            pending.extend(children.into_iter().rev());
            meter.check()?;
        }
        Ok(walk)
    }

    /// A mount's files are not the volume's to copy, and the work would find an empty directory in their place.
    fn look_at(
        &self,
        beneath: &mut Beneath,
        mount: Mount,
        path: &[u8],
    ) -> io::Result<(ManifestEntry, Metadata, Vec<Vec<u8>>)> {
        let at = beneath.entry(path)?;
        let meta = fs::symlink_metadata(&at)?;
        check_owner(&meta)?;
        let kind = meta.file_type();
        let content = match self.first_names.get(&(meta.dev(), meta.ino())) {
            _ if Mount::of(&at)? != mount => {
                return Err(refusal("a file system is mounted there; unmount it"));
            }
            _ if path.len() > limits::PATH_BYTES => {
                return Err(refusal(format_args!("a path can have {} bytes", limits::PATH_BYTES)));
            }
            _ if kind.is_dir() => Content::Directory,
            Some(first) => Content::HardLink(*first),
            None if kind.is_file() => Content::File { size: meta.len(), segments: 0 },
            None if kind.is_symlink() => Content::Symlink(fs::read_link(&at)?.into_os_string().into_vec()),
            None if kind.is_fifo() => Content::Fifo,
            None if kind.is_socket() => Content::Socket,
            None => return Err(refusal("a device belongs to its machine, and cannot be copied")),
        };
        let attributes =
            if let Content::HardLink(_) = content { BTreeMap::new() } else { attributes::read(&at)? };
        let modified = (meta.mtime(), meta.mtime_nsec() as u32);
        let entry = ManifestEntry {
            path: path.to_vec(),
            mode: meta.mode() & 0o7777,
            owner: (meta.uid(), meta.gid()),
            modified,
            attributes,
            content,
        };
        if entry.attribute_bytes() > limits::ATTRIBUTE_BYTES {
            return Err(refusal(format_args!(
                "its extended attributes have over {} bytes",
                limits::ATTRIBUTE_BYTES
            )));
        }
        let children = if kind.is_dir() { children(&beneath.dir(path)?, path)? } else { Vec::new() };
        Ok((entry, meta, children))
    }
}

/// The node could not read all of such files, and their copies would have another owner.
fn check_owner(meta: &Metadata) -> io::Result<()> {
    match is_subordinates(meta) {
        true => Err(refusal(
            "a container's user owns it, under a subordinate id; only a node that is root can copy such files",
        )),
        false => Ok(()),
    }
}

/// The paths in a directory whose own is `path`, in order.
pub(super) fn children(dir: &Path, path: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let paths = fs::read_dir(dir)?.map(|child| Ok(joined(path, child?.file_name().as_bytes())));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
