//! The snapshots that a host keeps of one volume. They share every segment that they have in common.
//!
//! ```text
//! snapshots/NAME.LINEAGE/NUMBER        a snapshot's manifest: its header, and then its pages
//! snapshots/NAME.LINEAGE/data/AB/...   a segment, named by its digest
//! ```
//!
//! A manifest is written once all its segments are durable, and is deleted before any of them is.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::base::{Name, clip};
use moorline_kernel::model::{Header, Manifest, Segment, SnapshotId, Taken, VolumeId};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;

use super::extents::write_behind;
use super::fetch::{Sink, read_manifest};
use super::meter::Meter;
use super::paths::{about, refusal};
use super::protocol::Delta;
use super::room::{PER_FILE, check_room};
use crate::sys::absent_is_fine;
use crate::sys::disk::{remove_tree, replace_file};
use crate::sys::os::{DiskSync, private_dir, private_file, sync_dir};

/// How long a segment that was found whole is taken to be so. A new snapshot then reads it again before it relies on it.
const TRUSTED_FOR: Duration = Duration::from_secs(24 * 3600);

pub(super) struct SnapshotStore {
    dir: PathBuf,
    /// The segments that have been found whole since that instant. Whoever adds or deletes anything holds this.
    sound: Mutex<(Instant, HashSet<[u8; 32]>)>,
}

impl SnapshotStore {
    pub fn new(snapshots: &Path, name: &Name, lineage: VolumeId) -> Self {
        Self {
            dir: snapshots.join(format!("{name}.{lineage}")),
            sound: Mutex::new((Instant::now(), HashSet::new())),
        }
    }

    fn segment_path(&self, digest: &[u8; 32]) -> PathBuf {
        let name = hex::encode(digest);
        self.dir.join("data").join(&name[..2]).join(&name[2..])
    }

    /// Oldest first.
    fn numbers(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::from_iter(names_in(&self.dir)?.iter().filter_map(|name| name.parse().ok()));
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// A manifest that cannot be read is listed too, with no bytes.
    pub fn list(&self, name: &Name, lineage: VolumeId) -> io::Result<Vec<(SnapshotId, Taken)>> {
        let one = |number: u64| {
            let mut file = File::open(self.dir.join(number.to_string()))?;
            let time = file.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
            let bytes = next_value(&mut file).map_or(0, |header: Header| header.bytes);
            Ok((
                SnapshotId { name: name.clone(), number, lineage },
                Taken { time_ms: time.as_millis() as u64, bytes },
            ))
        };
        self.numbers()?.into_iter().map(one).collect()
    }

    pub fn manifest(&self, number: u64) -> io::Result<Manifest> {
        let path = self.dir.join(number.to_string());
        let read = || {
            let mut file = BufReader::new(File::open(&path)?);
            read_manifest(next_value(&mut file)?, || next_value(&mut file))
        };
        read().map_err(|error| damage(&path, error))
    }

    /// Replaces `bytes` with the segment's.
    pub fn read(&self, segment: &Segment, bytes: &mut Vec<u8>) -> io::Result<()> {
        let path = self.segment_path(&segment.digest);
        bytes.clear();
        File::open(&path)
            .and_then(|file| file.take(Segment::BYTES).read_to_end(bytes))
            .map_err(|error| damage(&path, error))?;
        if Segment::new(segment.offset, bytes) != *segment {
            return Err(damage(&path, io::Error::other("it differs from its digest")));
        }
        Ok(())
    }

    pub fn begin(&self) -> io::Result<NewSnapshot<'_>> {
        let mut sound = self.sound.lock();
        if sound.0.elapsed() > TRUSTED_FOR {
            *sound = (Instant::now(), HashSet::new());
        }
        private_dir(&self.dir.join("data"))?;
        let newest = self.numbers()?.pop().and_then(|number| self.manifest(number).ok());
        let places =
            newest.iter().flat_map(Manifest::with_segments).filter(|(_, segments)| !segments.is_empty());
        let before = places
            .map(|(entry, segments)| {
                (entry.path.clone(), segments.iter().map(|one| (one.offset, *one)).collect())
            })
            .collect();
        Ok(NewSnapshot { store: self, sync: DiskSync::begin(&self.dir)?, sound, before, buffer: Vec::new() })
    }

    pub fn discard(&self, number: u64) -> io::Result<()> {
        let mut sound = self.sound.lock();
        absent_is_fine(
            fs::remove_file(self.dir.join(number.to_string())).and_then(|()| sync_dir(&self.dir)),
        )?;
        self.sweep(&mut sound.1)
    }

    /// Deletes the segments that no manifest names. With a manifest that cannot be read, there is no telling.
    fn sweep(&self, sound: &mut HashSet<[u8; 32]>) -> io::Result<()> {
        let numbers = self.numbers()?;
        let mut named = HashSet::new();
        for number in &numbers {
            match self.manifest(*number) {
                Ok(manifest) => named.extend(manifest.segments().iter().map(|segment| segment.digest)),
                Err(error) => {
                    tracing::warn!(%error, "no room is given back until that snapshot is removed");
                    return Ok(());
                }
            }
        }
        sound.retain(|digest| named.contains(digest));
        if numbers.is_empty() {
            return remove_tree(&self.dir);
        }
        let data = self.dir.join("data");
        for first in names_in(&data)? {
            for rest in names_in(&data.join(&first))? {
                let mut digest = [0; 32];
                if hex::decode_to_slice(format!("{first}{rest}"), &mut digest).is_err()
                    || !named.contains(&digest)
                {
                    fs::remove_file(data.join(&first).join(rest))?;
                }
            }
        }
        Ok(())
    }
}

/// A snapshot in the making. Nothing else changes the store meanwhile.
pub(super) struct NewSnapshot<'a> {
    store: &'a SnapshotStore,
    sync: DiskSync,
    sound: MutexGuard<'a, (Instant, HashSet<[u8; 32]>)>,
    /// The last segment that was seen at each path and offset.
    before: HashMap<Vec<u8>, HashMap<u64, Segment>>,
    buffer: Vec<u8>,
}

impl NewSnapshot<'_> {
    /// It has all the manifest's segments.
    pub fn commit(mut self, number: u64, manifest: &Manifest) -> io::Result<()> {
        self.sync()?;
        let write = |draft: &Path| {
            let mut file = BufWriter::new(File::create(draft)?);
            file.write_all(&codec::encode(Kind::Record, &manifest.header()))?;
            manifest.pages().try_for_each(|page| file.write_all(&codec::encode(Kind::Record, &page)))?;
            file.flush()
        };
        replace_file(&self.store.dir.join(number.to_string()), write).map_err(io::Error::other)?;
        self.store.sweep(&mut self.sound.1)
    }

    fn note(&mut self, path: &[u8], segment: Segment) {
        self.sound.1.insert(segment.digest);
        self.before.entry(path.to_vec()).or_default().insert(segment.offset, segment);
    }
}

impl Sink for NewSnapshot<'_> {
    fn prepare(&mut self, manifest: &Manifest, _: &Meter) -> io::Result<()> {
        let is_there =
            |digest: &[u8; 32]| self.sound.1.contains(digest) || self.store.segment_path(digest).exists();
        let new: HashMap<_, _> = manifest
            .segments()
            .iter()
            .filter(|one| !is_there(&one.digest))
            .map(|one| (one.digest, one.length))
            .collect();
        check_room(
            &self.store.dir,
            new.into_values().map(|length| u64::from(length).next_multiple_of(PER_FILE)).sum(),
        )
    }

    fn has(&mut self, path: &[u8], segment: &Segment) -> bool {
        let has =
            self.sound.1.contains(&segment.digest) || self.store.read(segment, &mut self.buffer).is_ok();
        if has {
            self.note(path, *segment);
        }
        has
    }

    fn basis(&mut self, path: &[u8], segment: &Segment, bytes: &mut Vec<u8>) -> io::Result<()> {
        let before = self.before.get(path).and_then(|segments| segments.get(&segment.offset));
        let is_sound = before.is_some_and(|before| self.store.read(before, bytes).is_ok());
        bytes.truncate(if is_sound { segment.length as usize } else { 0 });
        Ok(())
    }

    /// A file that is there already is damaged, and is replaced all at once, since a snapshot may be reading it.
    fn put(&mut self, path: &[u8], segment: Segment, bytes: &[u8], _: Delta) -> io::Result<()> {
        if !self.sound.1.contains(&segment.digest) {
            let file = self.store.segment_path(&segment.digest);
            let draft = file.with_extension("new");
            let write = || {
                private_dir(file.parent().expect("it is in the store"))?;
                let mut opened = private_file().truncate(true).open(&draft)?;
                opened.write_all(bytes)?;
                if bytes.len() as u64 == Segment::BYTES {
                    write_behind(&opened);
                }
                fs::rename(&draft, &file)
            };
            check_room(&self.store.dir, bytes.len() as u64).and_then(|()| write().map_err(about(&file)))?;
        }
        self.note(path, segment);
        Ok(())
    }

    /// What a failed sync left reads back whole and is not on the disk, so no later try may build on it.
    fn sync(&mut self) -> io::Result<()> {
        self.sync.finish().inspect_err(|_| _ = self.store.sweep(&mut self.sound.1))
    }
}

/// A directory that is not there has none.
pub(super) fn names_in(dir: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .map_err(about(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect(),
    }
}

fn next_value<T: DeserializeOwned>(file: &mut impl Read) -> io::Result<T> {
    codec::decode(Kind::Record, &codec::read_envelope(Kind::Record, file, 1 << 20)?).map_err(io::Error::other)
}

/// Only a want of descriptors or of memory says nothing about the file.
fn damage(path: &Path, error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => error,
        _ => refusal(format_args!(
            "the snapshot is damaged: {}: {}",
            clip(&error.to_string(), 100),
            path.display()
        )),
    }
}
