//! Where volumes lie. All of this blocks, and returns once its work is durable.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::base::Name;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::{Header, Holdings, SnapshotId, VolumeAssignment, VolumeId};
use parking_lot::Mutex;

use super::paths::about;
use super::store::{SnapshotStore, names_in};
use crate::sys::absent_is_fine;
use crate::sys::disk::{is_subordinates, remove_tree};
use crate::sys::os::{Owner, private_dir};

pub(crate) struct VolumeDirs {
    pub state: PathBuf,
    /// The only directory under which others may be adopted.
    pub adopt_under: Option<PathBuf>,
    /// The user and group that processes run as, who own the files.
    pub owner: Option<Owner>,
    stores: Mutex<BTreeMap<(Name, VolumeId), Arc<SnapshotStore>>>,
}

impl VolumeDirs {
    pub fn new(state: PathBuf, adopt_under: Option<PathBuf>, owner: Option<Owner>) -> Self {
        Self { state, adopt_under, owner, stores: Mutex::default() }
    }

    /// An error means that there is no telling what the host has.
    pub fn holdings(&self) -> io::Result<Holdings> {
        let parse =
            |text: &str| text.rsplit_once('.').and_then(|(name, id)| name.parse().ok().zip(id.parse().ok()));
        let mut holdings = Holdings::default();
        for name in names_in(&self.volumes())? {
            let partial = name.strip_suffix(".part");
            if let Some(copy) = parse(partial.unwrap_or(&name)) {
                *holdings.copies.entry(copy).or_default() |= partial.is_none();
            }
        }
        let snapshots = self.state.join("snapshots");
        for (name, lineage) in names_in(&snapshots)?.iter().filter_map(|name| parse(name)) {
            holdings.snapshots.extend(SnapshotStore::new(&snapshots, &name, lineage).list(&name, lineage)?);
        }
        Ok(holdings)
    }

    pub(super) fn volumes(&self) -> PathBuf {
        self.state.join("volumes")
    }

    /// Where the snapshot lies, without a look at the disk.
    pub(super) fn store(&self, SnapshotId { name, lineage, .. }: &SnapshotId) -> Arc<SnapshotStore> {
        let new = || Arc::new(SnapshotStore::new(&self.state.join("snapshots"), name, *lineage));
        self.stores.lock().entry((name.clone(), *lineage)).or_insert_with(new).clone()
    }

    fn path(&self, assignment: &VolumeAssignment, suffix: &str) -> PathBuf {
        self.state.join(format!("volumes/{}.{}{suffix}", assignment.name, assignment.id))
    }

    fn sync(&self) -> io::Result<()> {
        [self.volumes(), self.state.clone()].iter().try_for_each(|dir| crate::sys::os::sync_dir(dir))
    }

    /// Where a whole copy is, without a look at the disk.
    pub(super) fn location(&self, assignment: &VolumeAssignment) -> PathBuf {
        assignment.path.as_ref().map_or_else(|| self.path(assignment, ""), PathBuf::from)
    }

    /// The directory of a whole copy.
    pub(super) fn open(&self, assignment: &VolumeAssignment) -> io::Result<PathBuf> {
        let dir = assignment
            .path
            .as_ref()
            .map_or_else(|| Ok(self.path(assignment, "")), |path| self.adopted(Path::new(path)))?;
        if !fs::symlink_metadata(&dir).is_ok_and(|meta| meta.is_dir() && is_subordinates(&meta)) {
            fs::read_dir(&dir).map_err(about(&dir))?;
        }
        Ok(dir)
    }

    fn adopted(&self, path: &Path) -> io::Result<PathBuf> {
        let refusal = |why: &str| about(path)(io::Error::other(why));
        let outside =
            || refusal("start this host with --adopt-under DIR, for a directory that holds this one");
        let allowed = self.adopt_under.as_ref().ok_or_else(outside)?;
        let real = path.canonicalize().map_err(about(path))?;
        let state = self.state.canonicalize()?;
        if !real.starts_with(allowed.canonicalize().map_err(about(allowed))?) {
            Err(outside())
        } else if real != path {
            // Two volumes could otherwise be one directory.
            Err(refusal(&format!("it leads through a link; adopt {} instead", real.display())))
        } else if real.starts_with(&state) || state.starts_with(&real) {
            Err(refusal("it overlaps the node's state directory"))
        } else {
            Ok(real)
        }
    }

    pub(super) fn create(&self, assignment: &VolumeAssignment) -> io::Result<()> {
        if assignment.path.is_some() {
            return self.open(assignment).map(drop);
        }
        let dir = self.path(assignment, "");
        private_dir(&dir)
            .and_then(|()| self.hand_over(&dir, None))
            .and_then(|()| self.sync())
            .map_err(about(&dir))
    }

    /// Only root can keep the owner that a file `had`, and does so unless processes run as one user.
    pub(super) fn hand_over(&self, path: &Path, had: Option<Owner>) -> io::Result<()> {
        self.owner
            .or(had.filter(|_| rustix::process::geteuid().is_root()))
            .map_or(Ok(()), |owner| crate::sys::os::hand_over(path, owner))
    }

    /// An adopted directory stays. What is half deleted is never where a whole copy would be.
    pub(super) fn delete(&self, assignment: &VolumeAssignment) -> io::Result<()> {
        let part = self.set_aside(assignment)?;
        remove_tree(&part).and_then(|()| self.sync())
    }

    /// The directory of a copy that is not to be trusted. It may not exist yet.
    pub(super) fn set_aside(&self, assignment: &VolumeAssignment) -> io::Result<PathBuf> {
        let whole = self.path(assignment, "");
        let part = self.path(assignment, ".part");
        absent_is_fine(fs::remove_file(self.path(assignment, ".whole")))?;
        if whole.exists() {
            remove_tree(&part).and_then(|()| fs::rename(&whole, &part)).map_err(about(&whole))?;
        }
        self.sync().map(|()| part)
    }

    /// The copy that was set aside is now whole and durable, and matches the header if one was `granted`.
    pub(super) fn accept(&self, assignment: &VolumeAssignment, granted: Option<Header>) -> io::Result<()> {
        fs::rename(self.path(assignment, ".part"), self.path(assignment, ""))?;
        if let Some(header) = granted {
            let mut mark = File::create(self.path(assignment, ".whole"))?;
            mark.write_all(&codec::encode(Kind::Record, &header)).and_then(|()| mark.sync_all())?;
        }
        self.sync()
    }

    pub(super) fn has_whole(&self, assignment: &VolumeAssignment, granted: Option<Header>) -> bool {
        let is_marked = |header| {
            fs::read(self.path(assignment, ".whole"))
                .is_ok_and(|mark| mark == codec::encode(Kind::Record, &header))
        };
        granted.is_none_or(is_marked) && self.open(assignment).is_ok() && self.sync().is_ok()
    }
}
