//! The target's side of a copy. Whatever an earlier try left is kept if it matches the manifest, so a copy goes on
//! from the byte at which it broke off.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use moorline_kernel::model::{Content, Header, Manifest, ManifestEntry, PageReader, VolumeAssignment};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::dirs::VolumeDirs;
use super::lend::Want;
use super::meter::Meter;
use super::paths::{about, within};
use super::scan;
use super::wire::{FRAME, Wire};
use crate::sys::disk::remove_tree;
use crate::sys::os::{DiskSync, Mount, private_dir};

/// Wants in one value.
const WANTS: usize = 8192;
/// Bytes of one file after which the disk is set to work on them.
const WRITE_BACK: u64 = 2 << 20;

pub(super) fn copy(
    mut wire: Wire,
    volume_dirs: &VolumeDirs,
    assignment: &VolumeAssignment,
    header: Header,
    meter: &Meter,
) -> io::Result<()> {
    let mut pages = PageReader::new(header);
    while !pages.is_complete() {
        pages.add(wire.receive()?).map_err(io::Error::other)?;
    }
    let manifest = pages.finish().map_err(io::Error::other)?;

    let root = volume_dirs.set_aside(assignment)?;
    let sync = DiskSync::begin(&volume_dirs.state.join("volumes"))?;
    let mut copy = Copy { root: &root, entries: manifest.entries(), meter, buffer: vec![0; FRAME] };
    private_dir(&root).and_then(|()| copy.prune(&manifest))?;
    let wants = copy.wants()?;
    wants.chunks(WANTS).chain([&[][..]]).try_for_each(|some| wire.send(&some))?;
    wire.flush()?;

    // A file that was resumed may differ for what was here, which is no fault of the source's.
    let mut differing = None;
    let mut source_is_sound = true;
    for (at, offset) in wants {
        let path = within(&root, &copy.entries[at as usize].path);
        if !copy.fill(&mut wire, &path, (at, offset)).map_err(about(&path))? {
            fs::remove_file(&path)?;
            differing = Some(path);
            source_is_sound = source_is_sound && offset > 0;
        }
    }
    wire.receive::<()>()?;
    let told = wire.send(&source_is_sound).and_then(|()| wire.flush());
    if let Some(path) = differing {
        // The source closes the stream once it has heard.
        let _ = told.and_then(|()| wire.read(&mut [0]));
        return Err(about(&path)(io::Error::other("a file differs from its digest")));
    }

    copy.finish(volume_dirs)?;
    // What a failed sync left reads back whole and is not on the disk, so no later try may build on it.
    sync.finish().inspect_err(|_| _ = remove_tree(&root))?;
    volume_dirs.accept(assignment, header)
}

/// Sets the disk to work on what is new, and frees the memory of what it has finished. So the last sync, on which
/// durability rests, has little to do, and a large file keeps using the same few pages of the cache.
fn write_behind(file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    #[cfg(not(target_os = "linux"))]
    let _ = file;
}

struct Copy<'a> {
    root: &'a Path,
    entries: &'a [ManifestEntry],
    meter: &'a Meter,
    buffer: Vec<u8>,
}

impl Copy<'_> {
    /// Leaves only directories and plain files that the manifest has as such, so no later path meets a link.
    fn prune(&self, manifest: &Manifest) -> io::Result<()> {
        let listed: BTreeMap<&[u8], _> =
            manifest.entries().iter().map(|entry| (&entry.path[..], &entry.content)).collect();
        let mount = Mount::around(self.root)?;
        let mut pending = vec![Vec::new()];
        while let Some(path) = pending.pop() {
            let full = within(self.root, &path);
            mount.check(&full)?;
            let mut tidy = || match (listed.get(&path[..]), fs::symlink_metadata(&full)?) {
                (Some(Content::Directory), meta) if meta.is_dir() => {
                    fs::set_permissions(&full, Permissions::from_mode(0o700))?;
                    scan::children(&full, &path).map(|children| pending.extend(children))
                }
                (Some(Content::File { size, .. }), meta)
                    if meta.is_file() && meta.nlink() == 1 && meta.len() <= *size =>
                {
                    fs::set_permissions(&full, Permissions::from_mode(0o600))
                }
                (_, meta) if meta.is_dir() => remove_tree(&full),
                _ => fs::remove_file(&full),
            };
            tidy().map_err(about(&full)).and_then(|()| self.meter.add(0))?;
        }
        Ok(())
    }

    /// Makes the directories, and finds what the files lack.
    fn wants(&mut self) -> io::Result<Vec<Want>> {
        let mut wants = Vec::new();
        for (at, entry) in (0..).zip(self.entries) {
            let path = within(self.root, &entry.path);
            match (&entry.content, fs::symlink_metadata(&path).map(|meta| meta.len())) {
                (Content::Directory, Err(_)) => private_dir(&path).map_err(about(&path))?,
                (Content::File { size, digest }, Ok(length)) if length == *size => {
                    let found = scan::digest(&mut scan::open(&path)?, &mut self.buffer, self.meter)?;
                    if found.finalize() != *digest {
                        fs::remove_file(&path)?;
                        wants.push((at, 0));
                    }
                }
                (Content::File { .. }, length) => wants.push((at, length.unwrap_or(0))),
                _ => {}
            }
        }
        Ok(wants)
    }

    /// Says whether the whole file then matches its digest.
    fn fill(&mut self, wire: &mut Wire, path: &Path, (at, offset): Want) -> io::Result<bool> {
        let Content::File { size, digest } = self.entries[at as usize].content else { return Ok(true) };
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)?;
        let mut hasher = scan::digest(&mut file, &mut self.buffer, self.meter)?;
        let mut left = size - offset;
        let mut unsynced = 0;
        while left > 0 {
            let arrived = wire.fill_buf()?;
            let piece = &arrived[..left.min(arrived.len() as u64) as usize];
            hasher.update(piece);
            file.write_all(piece)?;
            let length = piece.len() as u64;
            wire.consume(length as usize);
            self.meter.add(length)?;
            left -= length;
            unsynced += length;
            if unsynced >= WRITE_BACK {
                write_behind(&file);
                unsynced = 0;
            }
        }
        Ok(hasher.finalize() == digest)
    }

    /// Makes the links, and then sets modes and times, of a directory after all that is in it.
    fn finish(&self, volume_dirs: &VolumeDirs) -> io::Result<()> {
        for entry in self.entries {
            let path = within(self.root, &entry.path);
            let linked = match &entry.content {
                Content::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(target), &path),
                Content::HardLink(first) => {
                    fs::hard_link(within(self.root, &self.entries[*first as usize].path), &path)
                }
                Content::Directory | Content::File { .. } => Ok(()),
            };
            linked.map_err(about(&path))?;
        }
        for entry in self.entries.iter().rev() {
            let path = within(self.root, &entry.path);
            let time = Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1.into() };
            let stamp = || {
                volume_dirs.hand_over(&path, Some(entry.owner))?;
                // No host is trusted to plant a program that runs as someone else.
                let mode =
                    if entry.content == Content::Directory { entry.mode } else { entry.mode & !0o6000 };
                if !matches!(entry.content, Content::Symlink(_)) {
                    fs::set_permissions(&path, Permissions::from_mode(mode))?;
                }
                let times = Timestamps { last_access: time, last_modification: time };
                Ok(rustix::fs::utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
            };
            stamp().map_err(about(&path)).and_then(|()| self.meter.add(0))?;
        }
        Ok(())
    }
}
