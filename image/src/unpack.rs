//! Unpacks a layer into a directory that overlayfs can put on top of those below it.
//!
//! A layer is a change to what is below, so a path of it may lead through a link there, and a directory that it does
//! not list keeps its owner and mode. Nobody else writes to the directory meanwhile, and each path is resolved by
//! [`Stack`], so nothing is written outside it. Devices are left out, since a container has its host's.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use moorline_kernel::base::clip;
use moorline_kernel::model::Layer;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use tar_core::EntryType;

use crate::layer::{self, ENTRY_BYTES};
use crate::stack::{Dir, Found, OPAQUE, Stack, is_opaque, is_whiteout, look_at};
use crate::tar::{Attributes, Entry, invalid, names};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";

/// Whether files get the owners that the layer gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    AsGiven,
    /// The process has no other ids to give.
    Own,
}

struct Unpacker {
    /// The new layer is the first.
    stack: Stack,
    owners: Owners,
    room: Cell<u64>,
}

/// Makes `root`, and fills it. `below` is from the top down. If this fails, what it has left is not to be used.
pub fn unpack(
    blob: impl Read,
    layer: &Layer,
    root: &Path,
    below: &[PathBuf],
    owners: Owners,
) -> io::Result<()> {
    let stack = Stack([&[root.to_owned()], below].concat());
    let unpacker = Unpacker { stack, owners, room: Cell::new(layer.bytes) };
    fs::create_dir(root)?;
    unpacker.stamp(root, &below.first().map_or(Ok(plain_directory()), |top| attributes_of(top))?)?;
    // Headers and padding take less than an entry is counted as, and a file may end in a long run of zeros.
    let mut tar = layer::open(blob, layer.bytes.saturating_mul(2).saturating_add(1 << 20))?;
    let mut last_parent = None;
    while let Some(entry) = tar.next_entry()? {
        unpacker.apply(&entry, &mut tar, &mut last_parent).map_err(|error| {
            let path = clip(&String::from_utf8_lossy(&entry.path.join(&b'/')), 100);
            io::Error::new(error.kind(), format!("`/{path}`: {error}"))
        })?;
    }
    if tar.into_source().finish()? != layer.diff_id {
        return Err(invalid("its files do not match their digest"));
    }
    Ok(())
}

fn plain_directory() -> Attributes {
    Attributes { mode: 0o755, ..Attributes::default() }
}

/// The others would be the host's labels, or instructions to overlayfs.
fn is_kept(name: &[u8]) -> bool {
    (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
        || name.starts_with(b"system.posix_acl_")
        || name == b"security.capability"
}

fn attributes_of(dir: &Path) -> io::Result<Attributes> {
    let meta = fs::symlink_metadata(dir)?;
    let mut extended = Vec::new();
    for name in xattr::list(dir)? {
        extended.extend(xattr::get(dir, &name)?.map(|value| (name.into_vec(), value)));
    }
    let (uid, gid) = (meta.uid().into(), meta.gid().into());
    Ok(Attributes { mode: meta.mode() & 0o7777, uid, gid, modified: meta.mtime(), extended })
}

fn joined(names: &[Vec<u8>]) -> PathBuf {
    OsString::from_vec(names.join(&b'/')).into()
}

fn set_time(path: &Path, seconds: i64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Changes what is in a directory, and not its time.
fn within<T>(dir: &Path, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let modified = fs::symlink_metadata(dir)?.mtime();
    let changed = change()?;
    set_time(dir, modified).map(|()| changed)
}

fn remove(path: &Path, meta: &Metadata) -> io::Result<()> {
    if meta.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// A whiteout with nothing below it would be listed, so those in the directory go.
fn make_opaque(dir: &Path) -> io::Result<()> {
    let mut left = vec![dir.to_owned()];
    while let Some(next) = left.pop() {
        if is_opaque(&next)? {
            continue;
        }
        for entry in fs::read_dir(&next)? {
            let path = entry?.path();
            match fs::symlink_metadata(&path)? {
                meta if meta.is_dir() => left.push(path),
                meta if is_whiteout(&meta) => within(&next, || fs::remove_file(path))?,
                _ => {}
            }
        }
    }
    xattr::set(dir, OPAQUE, b"y")
}

impl Unpacker {
    /// Where something of the new layer is.
    fn real(&self, path: &Path) -> PathBuf {
        self.stack.0[0].join(path)
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        let left = self.room.get().checked_sub(bytes);
        left.map(|left| self.room.set(left)).ok_or_else(|| invalid("the layer unpacks to more than it says"))
    }

    /// `last_parent` spares the walk for the next entry of the same directory.
    fn apply(
        &self,
        entry: &Entry,
        bytes: &mut impl Read,
        last_parent: &mut Option<(PathBuf, Dir)>,
    ) -> io::Result<()> {
        self.spend(layer::bytes_of(entry))?;
        let Some((name, parents)) = entry.path.split_last() else {
            return match entry.kind {
                EntryType::Directory => self.stamp(&self.stack.0[0], &entry.attributes),
                _ => Err(invalid("the root must be a directory")),
            };
        };
        let parents = joined(parents);
        let parent = match last_parent.take().filter(|(path, _)| *path == parents) {
            Some((_, known)) => known,
            None => self.directory(&parents)?,
        };
        let real = self.real(&parent.path);
        match name.strip_prefix(WHITEOUT) {
            _ if name == OPAQUE_WHITEOUT => return within(&real, || self.hide_all(&parent)),
            Some(b"" | b"." | b"..") => return Err(invalid("it is a whiteout of no name")),
            Some(hidden) => within(&real, || self.hide(&parent, OsStr::from_bytes(hidden)))?,
            None => within(&real, || self.create(&real.join(OsStr::from_bytes(name)), entry, bytes))?,
        }
        *last_parent = Some((parents, parent));
        Ok(())
    }

    /// The directory at a path, which is made in the new layer with all that leads to it.
    fn directory(&self, path: &Path) -> io::Result<Dir> {
        let found = self.stack.walk(path, |parent, name, found| {
            let attributes = match &found {
                Found::Dir(dir) if dir.layers[0] == 0 => return Ok(found),
                Found::Dir(dir) => attributes_of(&self.stack.0[dir.layers[0]].join(&dir.path))?,
                Found::Nothing => plain_directory(),
                Found::Other(..) => return Ok(found),
            };
            self.spend(ENTRY_BYTES)?;
            let real = self.real(&parent.path);
            within(&real, || self.make_directory(&real.join(name), &attributes))?;
            self.stack.child(parent, name)
        })?;
        if let Found::Dir(dir) = found { Ok(dir) } else { Err(io::ErrorKind::NotADirectory.into()) }
    }

    fn make_directory(&self, path: &Path, attributes: &Attributes) -> io::Result<()> {
        match look_at(path)? {
            None => fs::create_dir(path)?,
            Some(meta) if meta.is_dir() => {
                for name in xattr::list(path)?.filter(|name| is_kept(name.as_bytes())) {
                    xattr::remove(path, name)?;
                }
            }
            // That hid what is below, and so must this.
            Some(_) => {
                fs::remove_file(path).and_then(|()| fs::create_dir(path)).and_then(|()| make_opaque(path))?
            }
        }
        self.stamp(path, attributes)
    }

    fn create(&self, path: &Path, entry: &Entry, bytes: &mut impl Read) -> io::Result<()> {
        let clear = || look_at(path)?.map_or(Ok(()), |meta| remove(path, &meta));
        match entry.kind {
            EntryType::Directory => return self.make_directory(path, &entry.attributes),
            EntryType::Char | EntryType::Block => return Ok(()),
            EntryType::Link => {
                let original = self.original(&entry.target)?;
                return if original == path {
                    Ok(())
                } else {
                    clear().and_then(|()| fs::hard_link(original, path))
                };
            }
            EntryType::Regular => {
                clear()?;
                let mut file =
                    io::BufWriter::with_capacity(entry.size.min(128 << 10) as usize, File::create_new(path)?);
                io::copy(bytes, &mut file)?;
                file.flush()?;
            }
            EntryType::Symlink => {
                clear().and_then(|()| std::os::unix::fs::symlink(OsStr::from_bytes(&entry.target), path))?
            }
            EntryType::Fifo => {
                clear()?;
                rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RUSR, 0)?;
            }
            _ => return Err(invalid("it is no file, directory or link")),
        }
        self.stamp(path, &entry.attributes)
    }

    /// Where the file is that a hard link names. It may be in a layer below.
    fn original(&self, target: &[u8]) -> io::Result<PathBuf> {
        if let Some((name, parents)) = names(target).split_last()
            && let Found::Dir(dir) = self.stack.walk(&joined(parents), |_, _, found| Ok(found))?
            && let Found::Other(real, _) = self.stack.child(&dir, OsStr::from_bytes(name))?
        {
            return Ok(real);
        }
        Err(invalid("it is a hard link to no file that came before"))
    }

    /// A whiteout hides only what is below, and nothing of its own layer.
    fn hide(&self, parent: &Dir, name: &OsStr) -> io::Result<()> {
        let path = self.real(&parent.path).join(name);
        match (look_at(&path)?, self.stack.child(parent, name)?) {
            (Some(own), _) if own.is_dir() => make_opaque(&path),
            (Some(_), _) | (None, Found::Nothing) => Ok(()),
            (None, _) => Ok(rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0)?),
        }
    }

    fn hide_all(&self, dir: &Dir) -> io::Result<()> {
        if dir.path != Path::new("") {
            return make_opaque(&self.real(&dir.path));
        }
        // No root is opaque to overlayfs.
        for root in &self.stack.0[1..] {
            for entry in fs::read_dir(root)? {
                self.hide(dir, &entry?.file_name())?;
            }
        }
        Ok(())
    }

    /// A change of owner clears the set-user-id bit and the capabilities, so it comes first.
    fn stamp(&self, path: &Path, attributes: &Attributes) -> io::Result<()> {
        let Attributes { mode, uid, gid, modified, extended } = attributes;
        if self.owners == Owners::AsGiven {
            let beyond =
                || invalid(format!("its owner {uid}:{gid} is beyond the ids that this host can give"));
            let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or_else(beyond);
            std::os::unix::fs::lchown(path, Some(id(*uid)?), Some(id(*gid)?)).map_err(|error| {
                if error.kind() == io::ErrorKind::InvalidInput { beyond() } else { error }
            })?;
        }
        let kind = fs::symlink_metadata(path)?.file_type();
        if !kind.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(*mode))?;
        }
        for (name, value) in
            extended.iter().filter(|(name, _)| is_kept(name) && (kind.is_file() || kind.is_dir()))
        {
            // An access list or a capability may name ids that are not there.
            if self.owners == Owners::AsGiven || name.starts_with(b"user.") {
                xattr::set(path, OsStr::from_bytes(name), value)?;
            }
        }
        set_time(path, *modified)
    }
}
