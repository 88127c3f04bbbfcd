//! Lists a directory as a manifest. No link is followed.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use moorline_kernel::limits;
use moorline_kernel::model::{Content, Manifest, ManifestEntry, VolumeAssignment};

use parking_lot::Mutex;

use super::meter::Meter;
use super::paths::{about, within};
use super::wire::FRAME;
use crate::sys::os::Mount;

/// Threads that hash one volume, at most.
const HASHERS: usize = 4;

/// Sockets, pipes and devices hold no data, and are left out. A mount is an error: its files are not the volume's to
/// copy, and the work would find an empty directory in their place.
pub(super) fn manifest(root: &Path, assignment: &VolumeAssignment, meter: &Meter) -> io::Result<Manifest> {
    let mut entries = Vec::new();
    let mut weight = 0;
    let mut first_names = BTreeMap::new();
    let mount = Mount::of(root)?;
    let mut pending = vec![Vec::new()];
    while let Some(path) = pending.pop() {
        let full = within(root, &path);
        mount.check(&full)?;
        let meta = fs::symlink_metadata(&full).map_err(about(&full))?;
        let position = entries.len() as u64;
        let content = if meta.is_dir() {
            pending.extend(children(&full, &path).map_err(about(&full))?.into_iter().rev());
            Content::Directory
        } else if meta.is_symlink() {
            Content::Symlink(fs::read_link(&full).map_err(about(&full))?.into_os_string().into_vec())
        } else if !meta.is_file() {
            continue;
        } else if meta.nlink() > 1
            && let first = *first_names.entry((meta.dev(), meta.ino())).or_insert(position)
            && first < position
        {
            Content::HardLink(first)
        } else {
            Content::File { size: meta.len(), digest: [0; 32] }
        };
        let entry = ManifestEntry {
            path,
            mode: meta.mode() & 0o7777,
            owner: (meta.uid(), meta.gid()),
            modified: modified(&meta),
            content,
        };
        weight += entry.weight();
        if weight > limits::MANIFEST_BYTES {
            return Err(io::Error::other(format!("it has too many files to move: over {position}")));
        }
        entries.push(entry);
        meter.add(0)?;
    }
    hash_files(root, &mut entries, meter)?;
    Manifest::new(assignment.id, assignment.fence, entries).map_err(io::Error::other)
}

/// The workload is down meanwhile, so several threads share the work.
fn hash_files(root: &Path, entries: &mut [ManifestEntry], meter: &Meter) -> io::Result<()> {
    let queue = Mutex::new(entries.iter_mut());
    let work = || {
        let mut buffer = vec![0; FRAME];
        let next = || queue.lock().next();
        while let Some(entry) = next() {
            if let Content::File { .. } = entry.content {
                let path = within(root, &entry.path);
                let hasher = open(&path)
                    .and_then(|mut file| digest(&mut file, &mut buffer, meter))
                    .map_err(about(&path))?;
                entry.content = Content::File { size: hasher.count(), digest: hasher.finalize().into() };
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let more = std::thread::available_parallelism().map_or(1, usize::from).min(HASHERS) - 1;
        let helpers: Vec<_> =
            (0..more).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let own = work();
        helpers
            .into_iter()
            .map(|helper| helper.join().expect("hashing does not panic"))
            .fold(own, io::Result::and)
    })
}

/// Fails if anything has been written since the manifest was made. A new file shows in its directory's time.
pub(super) fn check_unchanged(root: &Path, entries: &[ManifestEntry]) -> io::Result<()> {
    let mount = Mount::of(root)?;
    entries.iter().try_for_each(|entry| {
        let path = within(root, &entry.path);
        mount.check(&path)?;
        let meta = fs::symlink_metadata(&path).map_err(about(&path))?;
        let resized = matches!(entry.content, Content::File { size, .. } if size != meta.len());
        match resized || modified(&meta) != entry.modified {
            true => Err(about(&path)(io::Error::other("something else is writing to the volume"))),
            false => Ok(()),
        }
    })
}

/// The paths in a directory whose own is `path`, in order.
pub(super) fn children(dir: &Path, path: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let slash: &[u8] = if path.is_empty() { b"" } else { b"/" };
    let paths = fs::read_dir(dir)?.map(|child| Ok([path, slash, child?.file_name().as_bytes()].concat()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn modified(meta: &Metadata) -> (i64, u32) {
    (meta.mtime(), meta.mtime_nsec() as u32)
}

/// Neither follows a link, nor waits for a pipe that has taken the file's place.
pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// Of the rest of the file.
pub(super) fn digest(file: &mut File, buffer: &mut [u8], meter: &Meter) -> io::Result<blake3::Hasher> {
    let mut hasher = blake3::Hasher::new();
    while let length @ 1.. = file.read(buffer)? {
        hasher.update(&buffer[..length]);
        meter.add(length as u64)?;
    }
    Ok(hasher)
}
