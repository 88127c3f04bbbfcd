//! Replacing and removing files safely.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use moorline_kernel::base::Error;

use super::blocking;
use super::errors::{absent_is_fine, io_error};
use super::os::{self, private_file};

type Remover = Box<dyn Fn(&Path) -> io::Result<()> + Send + Sync>;

/// The ids that containers' users have, where the node is not root. They are the same for every node in this process.
pub(crate) static SUBORDINATES: OnceLock<Subordinates> = OnceLock::new();

pub(crate) struct Subordinates {
    pub uids: Range<u32>,
    pub gids: Range<u32>,
    /// Removes a tree with their authority.
    pub remove: Remover,
}

/// Whether a container has given the file to one of those.
#[cfg(unix)]
pub(crate) fn is_subordinates(meta: &fs::Metadata) -> bool {
    let (uid, gid) = os::owner(meta);
    SUBORDINATES.get().is_some_and(|ids| ids.uids.contains(&uid) || ids.gids.contains(&gid))
}

/// As [`os::remove_tree`], and also where a container has left files under a subordinate id.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    match (os::remove_tree(root), SUBORDINATES.get()) {
        (Err(error), Some(ids)) if error.kind() == io::ErrorKind::PermissionDenied => (ids.remove)(root),
        (result, _) => result,
    }
}

/// Has `fill` write an owner-only draft, and then puts that in place durably, all at once.
pub(crate) fn replace_file(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
    let draft = path.with_added_extension("new");
    let replace = || {
        let file = private_file().truncate(true).open(&draft)?;
        fill(&draft)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        os::sync_dir(path.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new(".")))
    };
    let discard = |_: &io::Error| _ = fs::remove_file(&draft);
    replace().inspect_err(discard).map_err(io_error(format_args!("cannot write {}", path.display())))
}

/// Whether writing the file would destroy something that does not begin with `magic`, such as a key.
pub(crate) fn holds_another_kind(path: &Path, magic: &[u8]) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(magic.len() as u64).read_to_end(&mut start));
    !start.is_empty() && start != magic
}

/// Removes what is in one of the node's folders, which may itself be a mount of the operator's.
pub(crate) fn empty_folder(folder: &Path) -> io::Result<()> {
    absent_is_fine(
        fs::read_dir(folder)
            .and_then(|mut entries| entries.try_for_each(|entry| remove_tree(&entry?.path()))),
    )
}

/// A file that is read and written off the runtime. Tokio's own needs its blocking pool, which can panic.
#[derive(Clone)]
pub(crate) struct AsyncFile(Arc<File>);

impl AsyncFile {
    pub fn new(file: File) -> Self {
        Self(Arc::new(file))
    }

    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = self.0.clone();
        blocking(move || work(&file)).await
    }

    /// Gives the buffer back.
    pub async fn write_all(&self, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        self.with(move |mut file| file.write_all(&bytes).map(|()| bytes)).await
    }

    /// Fills the buffer, and gives it back.
    pub async fn read_exact(&self, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        self.with(move |mut file| file.read_exact(&mut buffer).map(|()| buffer)).await
    }
}
