//! Makes a volume's manifest, and reads again only the files that may have changed since the last.
//!
//! A file is taken to be the same if its time of change is. That holds only if its next write sets another time, so its
//! digests are remembered only if it had been left alone for a moment, and the disk had been synced since. A write through
//! a mapping sets the time only when it finds its page clean, and on some file systems never.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use moorline_kernel::limits;
use moorline_kernel::model::{Content, Manifest, Segment, VolumeAssignment};
use parking_lot::Mutex;

use super::extents::{next_data, read_part};
use super::meter::Meter;
use super::paths::{Beneath, about_entry, refusal};
use super::walk::{Mark, Walk, Writer};
use crate::sys::os::{DiskSync, open_warily};

/// Threads that hash one volume, at most.
const HASHERS: usize = 4;
/// More than the coarsest clock of a file system's takes to tick.
const SETTLED: Duration = Duration::from_secs(2);

/// What is remembered of one volume.
#[derive(Default)]
pub(super) struct Scanner {
    known: Mutex<HashMap<Mark, Arc<[Segment]>>>,
    times_tell: OnceLock<bool>,
}

pub(super) struct Listing {
    pub manifest: Manifest,
    /// One for each entry.
    marks: Vec<Mark>,
}

impl Scanner {
    pub fn list(
        &self,
        root: &Path,
        assignment: &VolumeAssignment,
        writer: Writer,
        meter: &Meter,
    ) -> io::Result<Listing> {
        let settled = if writer == Writer::Running { self.settle(root) } else { None };
        let Walk { mut entries, marks, .. } = Walk::of(root, writer, meter)?;
        let mut found: Vec<Option<Arc<[Segment]>>> = vec![None; entries.len()];
        let files = entries.iter().zip(&marks).zip(&mut found).filter_map(|((entry, mark), found)| {
            let Content::File { size, .. } = entry.content else { return None };
            Some((&entry.path, size, mark, found))
        });
        let queue = Mutex::new(files);
        in_parallel(|| {
            let mut beneath = Beneath::new(root);
            let mut buffer = Vec::new();
            let next = || queue.lock().next();
            while let Some((path, size, mark, found)) = next() {
                *found = self.known.lock().get(mark).cloned();
                if found.is_none() {
                    let hashed = beneath.entry(path).and_then(|at| open_warily(&at)).and_then(|file| {
                        let segments = hash(&file, size, &mut buffer, meter)?;
                        Ok((segments, Mark::of(&file.metadata()?)))
                    });
                    let Some((segments, after)) = writer.excuse(hashed).map_err(about_entry(path))? else {
                        continue;
                    };
                    if after == *mark && settled.is_some_and(|settled| mark.changed.0 < settled) {
                        self.known.lock().insert(*mark, segments.clone());
                    }
                    *found = Some(segments);
                }
            }
            Ok(())
        })?;

        let mut segments = Vec::new();
        for (entry, own) in entries.iter_mut().zip(found) {
            if let (Content::File { segments: count, .. }, Some(own)) = (&mut entry.content, own) {
                *count = own.len() as u64;
                segments.extend_from_slice(&own);
            }
        }
        if segments.len() > limits::MANIFEST_SEGMENTS {
            return Err(refusal("it is too large to copy, or its files have too many holes"));
        }
        let present: std::collections::HashSet<_> = marks.iter().collect();
        self.known.lock().retain(|mark, _| present.contains(mark));
        let manifest = Manifest::new(assignment.id, assignment.fence, entries, segments).map_err(refusal)?;
        Ok(Listing { manifest, marks })
    }

    /// What was remembered has turned out to be wrong.
    pub fn forget(&self) {
        self.known.lock().clear();
    }

    /// The second before which a file must have last changed, for its next change to show.
    fn settle(&self, root: &Path) -> Option<i64> {
        let settled = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.checked_sub(SETTLED)?;
        // Not each file by itself, which would take the news of a failed write from the workload.
        let sync = || DiskSync::begin(root)?.finish();
        let tells = *self.times_tell.get_or_init(|| times_show_mapped_writes(root, sync).unwrap_or(false));
        (tells && sync().is_ok()).then_some(settled.as_secs() as i64)
    }
}

impl Listing {
    /// Fails if anything has been written since it was made. A new file shows in its directory's time.
    pub fn check_unchanged(&self, root: &Path) -> io::Result<()> {
        let mut beneath = Beneath::new(root);
        for (entry, mark) in self.manifest.entries().iter().zip(&self.marks) {
            let meta = beneath
                .entry(&entry.path)
                .and_then(fs::symlink_metadata)
                .map_err(about_entry(&entry.path))?;
            if Mark::of(&meta) != *mark {
                return Err(about_entry(&entry.path)(io::Error::other(
                    "something else is writing to the volume",
                )));
            }
        }
        Ok(())
    }
}

/// Of its first `size` bytes. Segments begin at whole multiples of their length wherever the holes allow.
fn hash(file: &File, size: u64, buffer: &mut Vec<u8>, meter: &Meter) -> io::Result<Arc<[Segment]>> {
    let mut segments = Vec::new();
    let mut offset = 0;
    while offset < size
        && let Some(data) = next_data(file, offset)?.filter(|data| data.start < size)
    {
        let end = data.end.min(size).min((data.start + 1).next_multiple_of(Segment::BYTES));
        read_part(file, data.start, (end - data.start) as usize, buffer)?;
        if buffer.is_empty() || segments.len() > limits::MANIFEST_SEGMENTS {
            break;
        }
        segments.push(Segment::new(data.start, buffer));
        meter.check()?;
        offset = end;
    }
    Ok(segments.into())
}

fn in_parallel(work: impl Fn() -> io::Result<()> + Sync) -> io::Result<()> {
    std::thread::scope(|scope| {
        let more = std::thread::available_parallelism().map_or(1, usize::from).min(HASHERS) - 1;
        let helpers: Vec<_> =
            (0..more).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, &work).ok()).collect();
        let own = work();
        helpers
            .into_iter()
            .map(|helper| helper.join().expect("hashing does not panic"))
            .fold(own, io::Result::and)
    })
}

/// Tries it, on a file without a name.
#[cfg(target_os = "linux")]
fn times_show_mapped_writes(root: &Path, sync: impl Fn() -> io::Result<()>) -> io::Result<bool> {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    let mut file =
        File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).mode(0o600).open(root)?;
    file.write_all(&[0])?;
    file.sync_all()?;
    // SAFETY: this maps one byte of a file that nothing else can open, at an address that the kernel chooses.
    let page = unsafe {
        libc::mmap(std::ptr::null_mut(), 1, libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    if page == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    let mark = || file.metadata().map(|meta| Mark::of(&meta));
    // A read into the mapping writes to it as a store would, and fails where a store would raise a signal.
    let write = || {
        let zeros = File::open("/dev/zero")?;
        // SAFETY: the byte is mapped, and nothing refers to it.
        let read = unsafe { libc::read(zeros.as_raw_fd(), page, 1) };
        if read == 1 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    let tried = write().and_then(|()| sync()).and_then(|()| {
        let before = mark()?;
        std::thread::sleep(Duration::from_millis(20));
        write()?;
        Ok(mark()? != before)
    });
    // SAFETY: it was mapped above, and is not used again.
    unsafe { libc::munmap(page, 1) };
    tried
}

#[cfg(not(target_os = "linux"))]
fn times_show_mapped_writes(_: &Path, _: impl Fn() -> io::Result<()>) -> io::Result<bool> {
    Ok(false)
}
