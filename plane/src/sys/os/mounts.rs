//! Keeping to one mount. Work can mount a share or a data disk inside a directory that Moorline made, and what is on
//! it is not Moorline's to delete, copy or hand over.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

use super::Owner;
use crate::sys::errors::absent_is_fine;

/// Tells one mount from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mount(u64);

impl Mount {
    /// The mount of the directory that holds `path`.
    pub fn around(path: &Path) -> io::Result<Self> {
        Self::of(&parent(path).join("."))
    }

    /// A link at the end of the path is not followed.
    pub fn of(path: &Path) -> io::Result<Self> {
        Self::at(CWD, &CString::new(path.as_os_str().as_bytes())?)
    }

    /// Fails if `path` is on another mount.
    pub fn check(self, path: &Path) -> io::Result<()> {
        if Self::of(path)? == self { Ok(()) } else { Err(mounted_on(path)) }
    }

    /// A bind mount has the device number of its source, so only the mount's own id will do.
    #[cfg(target_os = "linux")]
    pub fn at(dir: BorrowedFd<'_>, name: &CStr) -> io::Result<Self> {
        use std::os::fd::AsRawFd;

        use rustix::fs::StatxFlags;

        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        if let Ok(found) = rustix::fs::statx(dir, name, flags, StatxFlags::MNT_ID)
            && found.stx_mask & StatxFlags::MNT_ID.bits() != 0
        {
            return Ok(Self(found.stx_mnt_id));
        }
        // Before Linux 5.8.
        let opened =
            rustix::fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let info =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", opened.as_raw_fd())).unwrap_or_default();
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        id.map(Self).ok_or_else(|| io::Error::other("cannot tell which file system it is on"))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn at(dir: BorrowedFd<'_>, name: &CStr) -> io::Result<Self> {
        Ok(Self(rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_dev as u64))
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."))
}

fn mounted_on(path: &Path) -> io::Error {
    io::Error::new(
        io::ErrorKind::CrossesDevices,
        format!("a file system is mounted on {}; unmount it", path.display()),
    )
}

/// Changes the owner of `path`, unless something is mounted there. A link is not followed.
pub(crate) fn hand_over(path: &Path, (uid, gid): Owner) -> io::Result<()> {
    if Mount::of(path)? != Mount::around(path)? {
        return Ok(());
    }
    std::os::unix::fs::lchown(path, Some(uid), Some(gid))
}

/// Removes a file or a tree, even one in which a tool has left read-only directories. No link is followed. A mount
/// is left as it is, with the directories that lead to it, and is reported once all else has gone.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    let name = CString::new(root.file_name().ok_or(io::ErrorKind::InvalidInput)?.as_bytes())?;
    let dir = match rustix::fs::open(parent(root), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        opened => opened?,
    };
    let mount = Mount::at(dir.as_fd(), c".")?;
    let mut walk = Removal { mount, dir, path: parent(root).into(), names: vec![name], above: Vec::new() };
    let mut outcome = Ok(());
    loop {
        let step = match walk.names.pop() {
            Some(name) => walk.remove(name),
            None if walk.above.is_empty() => return outcome,
            None => walk.leave()?,
        };
        outcome = outcome.and(absent_is_fine(step));
    }
}

/// The removal of a tree. It holds one directory open, however deep the tree is.
struct Removal {
    mount: Mount,
    dir: OwnedFd,
    path: PathBuf,
    /// What is left to remove in `dir`.
    names: Vec<CString>,
    above: Vec<Level>,
}

struct Level {
    inode: u64,
    /// The entry that leads down.
    entered: CString,
    names: Vec<CString>,
}

fn open_dir(dir: &OwnedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

impl Removal {
    /// Unlinks the entry or, if it is a directory, goes into it.
    fn remove(&mut self, name: CString) -> io::Result<()> {
        let Err(refusal) = rustix::fs::unlinkat(&self.dir, &name, AtFlags::empty()) else { return Ok(()) };
        let path = self.path.join(std::ffi::OsStr::from_bytes(name.as_bytes()));
        if Mount::at(self.dir.as_fd(), &name)? != self.mount {
            return Err(mounted_on(&path));
        }
        let inner = match open_dir(&self.dir, &name) {
            Err(Errno::NOTDIR | Errno::LOOP) => return Err(refusal.into()),
            Err(Errno::ACCESS) => {
                rustix::fs::chmodat(&self.dir, &name, Mode::RWXU, AtFlags::empty())?;
                open_dir(&self.dir, &name)?
            }
            opened => opened?,
        };
        let _ = rustix::fs::fchmod(&inner, Mode::RWXU);
        // Something may have been mounted since the first look.
        if Mount::at(inner.as_fd(), c".")? != self.mount {
            return Err(mounted_on(&path));
        }
        let mut names = Vec::new();
        for entry in Dir::read_from(&inner)? {
            names.push(entry?.file_name().to_owned());
        }
        names.retain(|name| ![c".", c".."].contains(&name.as_c_str()));
        let inode = rustix::fs::fstat(&self.dir)?.st_ino;
        self.above.push(Level { inode, entered: name, names: std::mem::replace(&mut self.names, names) });
        self.dir = inner;
        self.path = path;
        Ok(())
    }

    /// Goes up, and removes the directory that it was in. The outer error means that it has lost its way.
    fn leave(&mut self) -> io::Result<io::Result<()>> {
        let Level { inode, entered, names } = self.above.pop().expect("it has gone down");
        self.dir = open_dir(&self.dir, c"..")?;
        if rustix::fs::fstat(&self.dir)?.st_ino != inode || Mount::at(self.dir.as_fd(), c".")? != self.mount {
            return Err(io::Error::other(format!(
                "{} was moved while it was being removed",
                self.path.display()
            )));
        }
        self.names = names;
        self.path.pop();
        Ok(rustix::fs::unlinkat(&self.dir, &entered, AtFlags::REMOVEDIR).map_err(Into::into))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_tree_goes_however_deep_and_locked_it_is_and_no_link_is_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().join("root");
        let outside = scratch.path().join("outside");
        for dir in [root.join("locked"), outside.clone()] {
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join("file"), "x").unwrap();
        }
        std::os::unix::fs::symlink(&outside, root.join("link")).unwrap();
        crate::sys::os::set_mode(&root.join("locked"), 0).unwrap();
        // Deeper than a path can name, and than a process may have descriptors by default.
        let mut dir = OwnedFd::from(fs::File::open(&root).unwrap());
        for _ in 0..3000 {
            rustix::fs::mkdirat(&dir, "deep", Mode::RWXU).unwrap();
            dir = open_dir(&dir, c"deep").unwrap();
        }
        remove_tree(&root).unwrap();
        assert!(!root.exists() && outside.join("file").exists());
        remove_tree(&root.join("absent")).unwrap();
    }
}
