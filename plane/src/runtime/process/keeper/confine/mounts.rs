//! The file system as a process sees it: read-only, with the state directory covered, and its own directories put back
//! where they were. Under `strict` it is a new root with only the system's directories.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::paths::Paths;
use crate::runtime::process::keeper::launch_spec::{Account, Program, Walls};
use crate::sys::step;

const SYSTEM: [&str; 11] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/sys",
    "/nix/store",
    "/gnu/store",
];
/// What uid 0 could change the whole machine through, without any capability.
pub(super) const SETTINGS: [&str; 5] =
    ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"];
/// Where a new root is put together. Any directory would do.
pub(super) const STAGE: &str = "/proc/fs";

pub(super) const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;

/// What goes at a path. A map of these has each directory before what is in it.
pub(super) enum Mount {
    Tree {
        tree: OwnedFd,
        is_dir: bool,
    },
    /// An empty directory with this mode, which ends up read-only.
    Cover(&'static str),
    Fresh {
        kind: &'static str,
        flags: MountFlags,
        options: String,
    },
    Link(PathBuf),
}

pub(super) fn arrange(program: &Program, walls: &Walls, paths: &Paths) -> io::Result<()> {
    // What the host mounts later arrives writable, so it arrives only if Landlock forbids the writing.
    let later = if walls.layers.landlock > 0 {
        MountPropagationFlags::DOWNSTREAM
    } else {
        MountPropagationFlags::PRIVATE
    };
    mount::mount_change("/", later | MountPropagationFlags::REC)?;
    let plan = plan(program, walls, paths)?;
    let root = Path::new(if walls.strict { STAGE } else { "/" });
    let under_root = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    if !walls.strict {
        restrict(&open(root)?, READ_ONLY, true)?;
    }
    let mut covers = Vec::new();
    for (path, mount) in &plan {
        let target = under_root(path);
        if paths.hidden.iter().any(|hidden| path.starts_with(hidden) && path != hidden) {
            // The way to its own can be passed through, and not listed.
            DirBuilder::new().recursive(true).mode(0o111).create(target.parent().unwrap_or(root))?;
        }
        attach(mount, &target).map_err(step(format_args!("mounting {}", path.display())))?;
        if let Mount::Cover(_) = mount {
            covers.push(open(&target)?);
        }
    }
    if let Some(account) = program.account.as_ref().filter(|account| !account.listed) {
        list_account(account, program, &under_root(walls.state.as_ref()), root)
            .map_err(step("naming its user"))?;
    }
    for cover in covers {
        restrict(&cover, READ_ONLY, false)?;
    }
    if program.uid() == 0 {
        for path in SETTINGS.map(|path| under_root(path.as_ref())).iter().filter(|path| path.exists()) {
            attach(&tree(path, READ_ONLY)?, path)?;
        }
    }
    if walls.strict {
        std::env::set_current_dir(root)?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
    }
    Ok(())
}

/// Of two mounts for one path, the later here counts.
fn plan(program: &Program, walls: &Walls, paths: &Paths) -> io::Result<BTreeMap<PathBuf, Mount>> {
    let mut plan = BTreeMap::new();
    if walls.strict {
        plan.insert("/".into(), Mount::Cover("755"));
        for path in SYSTEM.map(PathBuf::from) {
            if let Ok(target) = path.read_link() {
                plan.insert(path, Mount::Link(target));
            } else if path.exists() {
                plan.insert(path.clone(), tree(&path, READ_ONLY)?);
            }
        }
    }
    plan_proc_and_shared_memory(walls, &mut plan);
    if let Some(devices) = &paths.devices {
        plan_devices(devices, &mut plan)?;
    }
    if let Some(tmp) = &walls.tmp {
        plan.insert("/tmp".into(), tree(tmp.as_ref(), libc::MOUNT_ATTR_NOSUID)?);
    }
    // A directory that its user cannot pass through shows it nothing anyway, and would keep it from its own.
    let barriers = paths.hidden.iter().filter_map(|path| barrier_above(path, program.account.as_ref()?));
    let sockets = walls.socket.iter().map(PathBuf::from);
    for path in barriers.chain(paths.exits.iter().cloned()).chain(paths.hidden.iter().cloned()).chain(sockets)
    {
        let cover = if path.is_dir() { Mount::Cover("111") } else { tree("/dev/null".as_ref(), READ_ONLY)? };
        plan.entry(path).or_insert(cover);
    }
    for (all, attributes) in [(&paths.readable, READ_ONLY), (&paths.writable, libc::MOUNT_ATTR_NOSUID)] {
        for path in all {
            plan.insert(path.clone(), tree(path, attributes)?);
        }
    }
    if !walls.strict && plan.contains_key(Path::new("/")) {
        return Err(io::Error::other(
            "all of / cannot be `writable`; name its directories, or choose isolation = \"none\"",
        ));
    }
    Ok(plan)
}

pub(super) fn plan_proc_and_shared_memory(walls: &Walls, plan: &mut BTreeMap<PathBuf, Mount>) {
    let inert = MountFlags::NOSUID | MountFlags::NODEV;
    plan.insert(
        "/proc".into(),
        Mount::Fresh { kind: "proc", flags: inert | MountFlags::NOEXEC, options: String::new() },
    );
    let size = walls.shared_memory.map_or("25%".into(), |bytes| bytes.to_string());
    plan.insert(
        "/dev/shm".into(),
        Mount::Fresh { kind: "tmpfs", flags: inert, options: format!("mode=1777,size={size}") },
    );
}

pub(super) fn plan_devices(devices: &[PathBuf], plan: &mut BTreeMap<PathBuf, Mount>) -> io::Result<()> {
    plan.insert("/dev".into(), Mount::Cover("755"));
    for device in devices {
        plan.insert(device.clone(), tree(device, READ_ONLY)?);
    }
    let options = "newinstance,ptmxmode=0666".into();
    plan.insert("/dev/pts".into(), Mount::Fresh { kind: "devpts", flags: MountFlags::NOSUID, options });
    for (name, target) in [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ] {
        plan.insert(Path::new("/dev").join(name), Mount::Link(target.into()));
    }
    Ok(())
}

/// The topmost directory above `path` that the account may not pass through.
fn barrier_above(path: &Path, account: &Account) -> Option<PathBuf> {
    let bars = |meta: Metadata| {
        let bit = match () {
            _ if meta.uid() == account.uid => 0o100,
            _ if account.groups.contains(&meta.gid()) => 0o010,
            _ => 0o001,
        };
        meta.mode() & bit == 0
    };
    path.ancestors().skip(1).filter(|dir| dir.metadata().is_ok_and(bars)).last().map(Path::to_owned)
}

/// No link is followed, so a path that was checked cannot be made to lead elsewhere.
fn open(path: &Path) -> io::Result<File> {
    let opened = rustix::fs::openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    opened.map(File::from).map_err(io::Error::from).map_err(step(path.display()))
}

/// A copy of the mounts at `path`, which nothing done to the originals afterwards affects.
pub(super) fn tree(path: &Path, attributes: u64) -> io::Result<Mount> {
    let source = open(path)?;
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(&source, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?;
    restrict(&tree, attributes, true)?;
    Ok(Mount::Tree { tree, is_dir: source.metadata()?.is_dir() })
}

fn restrict(mount: &impl AsFd, attributes: u64, recursive: bool) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: attributes, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let mount = mount.as_fd().as_raw_fd();
    // SAFETY: the pointers are to an empty string, and to a struct of that size.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &change, size_of_val(&change))
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes the target if it is missing, as it is inside a cover.
pub(super) fn attach(mount: &Mount, target: &Path) -> io::Result<()> {
    let is_dir = !matches!(mount, Mount::Link(_) | Mount::Tree { is_dir: false, .. });
    fs::create_dir_all(if is_dir { target } else { target.parent().unwrap_or(target) })?;
    let fresh = |kind: &str, flags, options: &str| {
        io::Result::Ok(mount::mount(kind, target, kind, flags, CString::new(options)?.as_c_str())?)
    };
    match mount {
        Mount::Tree { tree, is_dir } => {
            if !is_dir && !target.exists() {
                File::create_new(target)?;
            }
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            Ok(mount::move_mount(tree, "", CWD, target, flags)?)
        }
        Mount::Cover(mode) => fresh("tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &format!("mode={mode}")),
        Mount::Fresh { kind, flags, options } => fresh(kind, *flags, options),
        Mount::Link(to) => std::os::unix::fs::symlink(to, target),
    }
}

/// PostgreSQL, ssh and others refuse a uid that has no name. The longer lists are kept in `cover`.
fn list_account(account: &Account, program: &Program, cover: &Path, root: &Path) -> io::Result<()> {
    let Account { name, uid, gid, shell, .. } = account;
    let home = program.home.display();
    let lines =
        [("passwd", format!("{name}:x:{uid}:{gid}::{home}:{shell}")), ("group", format!("{name}:x:{gid}:"))];
    for (list, line) in lines {
        let path = root.join("etc").join(list);
        let Ok(known) = fs::read(&path) else { continue };
        fs::write(cover.join(list), [known.trim_ascii_end(), b"\n", line.as_bytes(), b"\n"].concat())?;
        attach(&tree(&cover.join(list), READ_ONLY)?, &path)?;
    }
    Ok(())
}
