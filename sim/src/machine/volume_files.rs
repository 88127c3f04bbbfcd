//! The files that real tasks write in simulated volumes. The machines' stores decide where a volume is and who may write, so
//! one temporary directory for each is enough. Only snapshots need copies.

use std::path::{Path, PathBuf};
use std::{fs, io};

use moorline_kernel::model::{Part, VolumeAssignment, VolumeId};
use tempfile::TempDir;

use super::volumes::Deed;

/// It is made when a task first asks.
#[derive(Default)]
pub(crate) struct VolumeFiles(Option<TempDir>);

impl VolumeFiles {
    pub fn dir(&mut self, volume: VolumeId) -> io::Result<PathBuf> {
        let root = match &mut self.0 {
            Some(root) => root,
            none => none.insert(TempDir::new()?),
        };
        let dir = path(root, "volume", volume);
        fs::create_dir_all(&dir).map(|()| dir)
    }

    /// `sender` is the assignment that feeds this one, if any does.
    pub fn follow(
        &self,
        assignment: &VolumeAssignment,
        sender: Option<&VolumeAssignment>,
        deed: &Deed,
    ) -> io::Result<()> {
        let Some(root) = &self.0 else { return Ok(()) };
        let (from, to) = match (deed, sender) {
            (Deed::Captured { volume, .. }, _) => {
                (path(root, "volume", *volume), path(root, "captured", assignment.id))
            }
            (Deed::Stored(snapshot), Some(sender)) => {
                (path(root, "captured", sender.id), path(root, "snapshot", snapshot.slot()))
            }
            (Deed::Filled(_), Some(VolumeAssignment { part: Part::Serve(snapshot, _), .. })) => {
                (path(root, "snapshot", snapshot.slot()), path(root, "volume", assignment.id))
            }
            _ => return Ok(()),
        };
        if to.exists() {
            fs::remove_dir_all(&to)?;
        }
        if from.exists() { copy(&from, &to) } else { Ok(()) }
    }
}

fn path(root: &TempDir, sort: &str, id: VolumeId) -> PathBuf {
    root.path().join(format!("{sort}-{id}"))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
