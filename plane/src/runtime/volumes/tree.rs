//! A volume that is arriving. Until it is finished it has only directories and plain files, which only the node can reach.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::model::{Content, Manifest, ManifestEntry, Segment, VolumeAssignment};

use super::dirs::VolumeDirs;
use super::extents::{next_data, punch, read_part, write_behind};
use super::fetch::Sink;
use super::meter::Meter;
use super::paths::{about_entry, within};
use super::protocol::Delta;
use super::room::{PER_FILE, check_room};
use super::{stamp, walk};
use crate::sys::disk::remove_tree;
use crate::sys::os::{DiskSync, Mount, private_dir};

/// Bytes after which the disk is set to work on a file, and its room is looked at.
const WRITE_BACK: usize = 2 << 20;

pub(super) struct Tree {
    dirs: Arc<VolumeDirs>,
    root: PathBuf,
    sync: DiskSync,
    /// The segments that each file is known to have, by offset.
    known: HashMap<Vec<u8>, BTreeMap<u64, Segment>>,
    open: Option<(Vec<u8>, File)>,
    unsynced: usize,
}

impl Tree {
    /// Goes on from whatever copy the host has, which then no longer counts as whole.
    pub fn open(dirs: Arc<VolumeDirs>, assignment: &VolumeAssignment) -> io::Result<Self> {
        let root = dirs.set_aside(assignment)?;
        Ok(Self {
            sync: DiskSync::begin(&dirs.volumes())?,
            dirs,
            root,
            known: HashMap::new(),
            open: None,
            unsynced: 0,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns once the tree is as the entries say, and is durable.
    pub fn finish(mut self, entries: &[ManifestEntry], meter: &Meter) -> io::Result<()> {
        self.open = None;
        stamp::finish(&self.dirs, &self.root, entries, meter)?;
        self.sync()
    }

    /// Leaves only directories and plain files that the manifest has as such, so no later path meets a link. Returns
    /// the size of each of those files, and the bytes that it takes.
    fn prune(&self, manifest: &Manifest, meter: &Meter) -> io::Result<HashMap<Vec<u8>, (u64, u64)>> {
        let listed: HashMap<&[u8], _> =
            manifest.entries().iter().map(|entry| (&entry.path[..], &entry.content)).collect();
        let mount = Mount::around(&self.root)?;
        let mut files = HashMap::new();
        let mut pending = vec![Vec::new()];
        while let Some(path) = pending.pop() {
            let full = within(&self.root, &path);
            mount.check(&full)?;
            let meta = fs::symlink_metadata(&full)?;
            let own = |mode| {
                if meta.mode() & 0o7777 == mode {
                    Ok(())
                } else {
                    fs::set_permissions(&full, Permissions::from_mode(mode))
                }
            };
            let tidied = match listed.get(&path[..]) {
                Some(Content::Directory) if meta.is_dir() => own(0o700)
                    .and_then(|()| walk::children(&full, &path))
                    .map(|children| pending.extend(children)),
                Some(Content::File { .. }) if meta.is_file() && meta.nlink() == 1 => {
                    files.insert(path.clone(), (meta.len(), meta.blocks() * 512));
                    own(0o600)
                }
                _ => remove_tree(&full),
            };
            tidied.map_err(about_entry(&path))?;
            meter.check()?;
        }
        Ok(files)
    }

    fn file(&mut self, path: &[u8]) -> io::Result<&File> {
        let file = match self.open.take().filter(|(open, _)| open == path) {
            Some((_, file)) => file,
            None => File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(within(&self.root, path))?,
        };
        Ok(&self.open.insert((path.to_vec(), file)).1)
    }

    /// Gives the file its size, and holes wherever it has no segment.
    fn shape(&mut self, path: &[u8], size: u64, segments: &[Segment]) -> io::Result<()> {
        let file = self.file(path)?;
        file.set_len(size)?;
        let ends = [0].into_iter().chain(segments.iter().map(Segment::end));
        let starts = segments.iter().map(|segment| segment.offset).chain([size]);
        for hole in ends.zip(starts).map(|(start, end)| start..end).filter(|hole| !hole.is_empty()) {
            if next_data(file, hole.start)?.is_some_and(|data| data.start < hole.end)
                && punch(file, hole).is_err()
            {
                file.set_len(0).and_then(|()| file.set_len(size))?;
                self.known.remove(path);
                break;
            }
        }
        Ok(())
    }
}

impl Sink for Tree {
    fn prepare(&mut self, manifest: &Manifest, meter: &Meter) -> io::Result<()> {
        self.open = None;
        private_dir(&self.root)?;
        let there = self.prune(manifest, meter)?;
        self.known.retain(|path, _| there.contains_key(path));
        let lacking = |(entry, segments): (&ManifestEntry, &[Segment])| {
            let data: u64 = segments.iter().map(|segment| u64::from(segment.length)).sum();
            there.get(&entry.path).map_or(data + PER_FILE, |(_, taken)| data.saturating_sub(*taken))
        };
        check_room(&self.root, manifest.with_segments().map(lacking).sum())?;
        stamp::check_fit(&self.dirs, &self.root.with_extension("probe"), manifest.entries())?;

        for (entry, segments) in manifest.with_segments() {
            let path = &entry.path;
            match entry.content {
                Content::Directory => private_dir(&within(&self.root, path)).map_err(about_entry(path))?,
                Content::File { size, .. } => {
                    let known = self.known.remove(path);
                    let same_size = there.get(path).is_some_and(|(length, _)| *length == size);
                    let is_shaped =
                        same_size && known.as_ref().is_some_and(|known| known.values().eq(segments));
                    let mut known = known.unwrap_or_default();
                    known.retain(|offset, old| {
                        segments
                            .binary_search_by_key(offset, |new| new.offset)
                            .is_ok_and(|at| segments[at] == *old)
                    });
                    self.known.insert(path.clone(), known);
                    if !is_shaped {
                        self.shape(path, size, segments).map_err(about_entry(path))?;
                    }
                }
                _ => {}
            }
            meter.check()?;
        }
        Ok(())
    }

    fn has(&mut self, path: &[u8], segment: &Segment) -> bool {
        self.known.get(path).is_some_and(|known| known.get(&segment.offset) == Some(segment))
    }

    /// A hole is no basis, or zeros that the sender has on its disk would be a hole here.
    fn basis(&mut self, path: &[u8], segment: &Segment, bytes: &mut Vec<u8>) -> io::Result<()> {
        let file = self.file(path)?;
        let data = next_data(file, segment.offset)?.filter(|data| data.start == segment.offset);
        read_part(
            file,
            segment.offset,
            data.map_or(0, |data| data.end.min(segment.end()) - data.start) as usize,
            bytes,
        )
    }

    fn put(&mut self, path: &[u8], segment: Segment, bytes: &[u8], delta: Delta) -> io::Result<()> {
        for run in delta.runs() {
            self.unsynced += run.len();
            self.file(path)?
                .write_all_at(&bytes[run.clone()], segment.offset + run.start as u64)
                .map_err(about_entry(path))?;
        }
        self.known.entry(path.to_vec()).or_default().insert(segment.offset, segment);
        if self.unsynced >= WRITE_BACK {
            self.unsynced = 0;
            write_behind(self.file(path)?);
            check_room(&self.root, 1)?;
        }
        Ok(())
    }

    /// What a failed sync left reads back whole and is not on the disk, so no later try may build on it.
    fn sync(&mut self) -> io::Result<()> {
        self.sync.finish().inspect_err(|_| {
            self.known.clear();
            let _ = remove_tree(&self.root);
        })
    }
}
