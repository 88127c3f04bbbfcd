//! Gives a workload's directories to the user that it now runs as. All of this blocks.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, Uid};

use super::accounts::OWN_UIDS;
use crate::sys::os::{self, Mount, Owner};

/// Makes `to` the owner of `root` and of all in it that was its owner's. Other users' files stay theirs.
///
/// Without `to`, the process runs as root and unconfined, and what was taken is given back. Where that
/// may not be root's, its first owner is noted in the file `before`, so that a rollback finds a volume as it left it.
pub(super) fn transfer(root: &Path, to: Option<Owner>, before: Option<&Path>) -> io::Result<()> {
    let from = os::owner(&root.symlink_metadata()?);
    let noted = || {
        let text = std::fs::read_to_string(before?).ok()?;
        text.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()))
    };
    let noted = noted();
    let is_named = |(uid, _): Owner| uid != 0 && !OWN_UIDS.contains(&uid);
    match (to, before) {
        (Some(to), _) if to.0 == from.0 => Ok(()),
        (Some(to), Some(note)) if noted.is_none() && (is_named(from) || is_named(to)) => {
            let (uid, gid) = if is_named(from) { from } else { (0, 0) };
            os::private_dir(note.parent().expect("it is in the state directory"))?;
            std::fs::write(note, format!("{uid}:{gid}"))?;
            change_owner(root, from, to)
        }
        (Some(to), _) => change_owner(root, from, to),
        (None, Some(note)) if let Some(to) = noted => {
            change_owner(root, from, to).and_then(|()| std::fs::remove_file(note))
        }
        (None, _) if OWN_UIDS.contains(&from.0) => change_owner(root, from, (0, 0)),
        (None, _) => Ok(()),
    }
}

fn change_owner(root: &Path, from: Owner, to: Owner) -> io::Result<()> {
    let mount = Mount::of(root)?;
    if mount != Mount::around(root)? {
        return Ok(());
    }
    let mut open = vec![listing(rustix::fs::CWD, &CString::new(root.as_os_str().as_encoded_bytes())?)?];
    while let Some((dir, names)) = open.last_mut() {
        let Some(name) = names.pop() else {
            open.pop();
            continue;
        };
        let stat = match rustix::fs::statat(&*dir, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(rustix::io::Errno::NOENT) => continue,
            stat => stat?,
        };
        if Mount::at(dir.as_fd(), &name)? != mount {
            continue;
        } else if stat.st_uid == from.0 {
            let group = (stat.st_gid == from.1).then(|| Gid::from_raw(to.1));
            rustix::fs::chownat(&*dir, &name, Some(Uid::from_raw(to.0)), group, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            let inner = listing(dir.as_fd(), &name)?;
            open.push(inner);
        }
    }
    // Last, so that a change that was cut short is begun again.
    os::hand_over(root, to)
}

/// No link is followed.
fn listing(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<(OwnedFd, Vec<CString>)> {
    let dir = rustix::fs::openat(
        parent,
        name,
        OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut names = Vec::new();
    for entry in Dir::read_from(&dir)? {
        names.push(entry?.file_name().to_owned());
    }
    names.retain(|name| ![c".", c".."].contains(&name.as_c_str()));
    Ok((dir, names))
}
