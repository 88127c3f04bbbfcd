//! Unpacked layers, seen as overlayfs would show them, without mounting them.
//!
//! The system is never left to follow a link: each name is looked at by itself, in directories that were found to be
//! real ones. So no path leads outside, whatever the links say.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use crate::tar::invalid;

/// Says that a directory hides those below it. Overlays are mounted with `userxattr`.
pub(crate) const OPAQUE: &str = "user.overlay.opaque";
/// Links in one path, as Linux has it.
const LINKS: usize = 40;
const LARGEST_READ: u64 = 4 << 20;

/// The roots of the layers, from the top down.
#[derive(Debug)]
pub struct Stack(pub Vec<PathBuf>);

/// A directory of the merged view.
#[derive(Clone)]
pub(crate) struct Dir {
    /// From the root, through no link.
    pub path: PathBuf,
    /// The layers in which it is a real directory, and can be seen.
    pub layers: Vec<usize>,
}

pub(crate) enum Found {
    Nothing,
    Dir(Dir),
    /// With where it really is.
    Other(PathBuf, Metadata),
}

pub(crate) fn is_whiteout(meta: &Metadata) -> bool {
    meta.file_type().is_char_device() && meta.rdev() == 0
}

pub(crate) fn is_opaque(dir: &Path) -> io::Result<bool> {
    Ok(xattr::get(dir, OPAQUE)?.is_some())
}

pub(crate) fn look_at(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

impl Stack {
    /// The bytes of a small plain file. There are none if it is missing.
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Found::Other(real, meta) = self.walk(path.as_ref(), |_, _, found| Ok(found))?
            && meta.is_file()
        {
            File::open(real)?.take(LARGEST_READ).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    pub(crate) fn root(&self) -> Dir {
        Dir { path: PathBuf::new(), layers: (0..self.0.len()).collect() }
    }

    pub(crate) fn child(&self, dir: &Dir, name: &OsStr) -> io::Result<Found> {
        let path = dir.path.join(name);
        let mut layers = Vec::new();
        for &layer in &dir.layers {
            let real = self.0[layer].join(&path);
            match look_at(&real)? {
                None => {}
                Some(meta) if meta.is_dir() => {
                    layers.push(layer);
                    if is_opaque(&real)? {
                        break;
                    }
                }
                Some(meta) if layers.is_empty() && !is_whiteout(&meta) => {
                    return Ok(Found::Other(real, meta));
                }
                Some(_) => break,
            }
        }
        Ok(if layers.is_empty() { Found::Nothing } else { Found::Dir(Dir { path, layers }) })
    }

    /// What is at the path, with every link followed inside the root. `visit` is shown each name that is no link, with
    /// its directory, and may put something else there.
    pub(crate) fn walk(
        &self,
        path: &Path,
        mut visit: impl FnMut(&Dir, &OsStr, Found) -> io::Result<Found>,
    ) -> io::Result<Found> {
        let steps = |path: &Path| {
            let named =
                path.components().filter(|step| matches!(step, Component::Normal(_) | Component::ParentDir));
            Vec::<OsString>::from_iter(named.rev().map(|step| step.as_os_str().to_owned()))
        };
        let mut left = steps(path);
        let mut here = self.root();
        let mut above = Vec::new();
        let mut links = 0;
        while let Some(name) = left.pop() {
            if name == ".." {
                here = above.pop().unwrap_or(here);
                continue;
            }
            match self.child(&here, &name)? {
                Found::Other(real, meta) if meta.is_symlink() => {
                    links += 1;
                    if links > LINKS {
                        return Err(invalid("its links lead in a circle"));
                    }
                    let target = real.read_link()?;
                    if target.is_absolute() {
                        here = self.root();
                        above.clear();
                    }
                    left.extend(steps(&target));
                }
                found => match visit(&here, &name, found)? {
                    Found::Dir(inner) => above.push(std::mem::replace(&mut here, inner)),
                    other if left.is_empty() => return Ok(other),
                    _ => return Ok(Found::Nothing),
                },
            }
        }
        Ok(Found::Dir(here))
    }
}
