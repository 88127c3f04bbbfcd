//! Replacing and removing files safely.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use moorline_kernel::base::Error;

use crate::os::{self, private_file};
use crate::ports::io_error;

pub(crate) fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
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
    replace().map_err(io_error(format_args!("cannot write {}", path.display())))
}

/// Whether writing the file would destroy something that does not begin with `magic`, such as a key.
pub(crate) fn holds_another_kind(path: &Path, magic: &[u8]) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path)
        .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, magic.len() as u64), &mut start));
    !start.is_empty() && start != magic
}

/// Removes a tree, even one in which a tool has left read-only directories.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    if absent_is_fine(fs::remove_dir_all(root)).is_ok() {
        return Ok(());
    }
    let mut dirs = vec![root.to_owned()];
    while let Some(dir) = dirs.pop() {
        let _ = os::set_mode(&dir, 0o700);
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        dirs.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    absent_is_fine(fs::remove_dir_all(root))
}
