//! Finishes a tree that has only its directories and its files' data, with all else that its entries say.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use moorline_kernel::model::{Content, ManifestEntry};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::attributes;
use super::dirs::VolumeDirs;
use super::meter::Meter;
use super::paths::{about_entry, refusal, within};
use crate::sys::disk::remove_tree;

/// Sorts of entry that are tried out. A further one shows its trouble in the last step.
const SAMPLES: usize = 256;

/// Links come only now, so that no path has led through one. A directory is stamped after all that is in it.
pub(super) fn finish(
    dirs: &VolumeDirs,
    root: &Path,
    entries: &[ManifestEntry],
    meter: &Meter,
) -> io::Result<()> {
    for entry in entries {
        let path = within(root, &entry.path);
        let made = match entry.content {
            Content::HardLink(first) => fs::hard_link(within(root, &entries[first as usize].path), &path),
            Content::Directory | Content::File { .. } => Ok(()),
            _ => make(&path, &entry.content),
        };
        made.map_err(about_entry(&entry.path))?;
    }
    for entry in entries.iter().rev().filter(|entry| !matches!(entry.content, Content::HardLink(_))) {
        stamp(dirs, &within(root, &entry.path), entry).map_err(about_entry(&entry.path))?;
        meter.check()?;
    }
    Ok(())
}

/// Refuses entries that this host cannot keep as they are. It makes the most demanding of each sort at `probe`, and
/// looks at what the file system has made of that.
pub(super) fn check_fit(dirs: &VolumeDirs, probe: &Path, entries: &[ManifestEntry]) -> io::Result<()> {
    let mut samples = BTreeMap::new();
    for entry in entries.iter().filter(|entry| !matches!(entry.content, Content::HardLink(_))) {
        let kind = [Content::Directory, Content::Fifo, Content::Socket]
            .iter()
            .position(|kind| *kind == entry.content);
        let is_link = matches!(entry.content, Content::Symlink(_));
        let sample = samples
            .entry((kind, is_link, entry.mode & 0o7000, entry.owner, Vec::from_iter(entry.attributes.keys())))
            .or_insert(entry);
        if entry.attribute_bytes() > sample.attribute_bytes() {
            *sample = entry;
        }
    }
    for entry in samples.into_values().take(SAMPLES) {
        let tried = remove_tree(probe).and_then(|()| make(probe, &entry.content)).and_then(|()| {
            stamp(dirs, probe, entry)?;
            let mode = fs::symlink_metadata(probe)?.mode() & 0o7777;
            match entry.content {
                Content::Symlink(_) => Ok(()),
                _ if mode != entry.mode => {
                    Err(io::Error::other(format!("its mode {:o} would become {mode:o}", entry.mode)))
                }
                _ => Ok(()),
            }
        });
        remove_tree(probe)?;
        tried.map_err(|error| {
            about_entry(&entry.path)(refusal(format_args!("it cannot be kept here: {error}")))
        })?;
    }
    Ok(())
}

fn make(path: &Path, content: &Content) -> io::Result<()> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    let made = match content {
        Content::Directory => return fs::create_dir(path),
        Content::File { .. } | Content::HardLink(_) => return File::create_new(path).map(drop),
        Content::Symlink(target) => return std::os::unix::fs::symlink(OsStr::from_bytes(target), path),
        // SAFETY: the name is a live string that ends in a NUL.
        Content::Fifo => unsafe { libc::mkfifo(name.as_ptr(), 0o600) },
        // SAFETY: as above.
        Content::Socket => unsafe { libc::mknod(name.as_ptr(), libc::S_IFSOCK | 0o600, 0) },
    };
    if made == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A change of owner clears the set-user-id bit and the capabilities, so it comes first.
fn stamp(dirs: &VolumeDirs, path: &Path, entry: &ManifestEntry) -> io::Result<()> {
    if dirs.owner.is_some()
        && let Some(name) = entry.attributes.keys().find(|name| attributes::is_privileged(name))
    {
        let name = OsStr::from_bytes(name).display();
        return Err(refusal(format_args!(
            "its attribute {name} could give work more than the user of --run-as has"
        )));
    }
    dirs.hand_over(path, Some(entry.owner))?;
    attributes::write(path, &entry.attributes)?;
    if !matches!(entry.content, Content::Symlink(_)) {
        fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
    }
    let time = Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
