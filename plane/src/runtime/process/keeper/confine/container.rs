//! The file system as a container sees it: its image's layers under one that it writes to, with its own directories
//! mounted in them.
//!
//! The image decides where its links lead. So everything is attached from inside the new root, where a link cannot lead
//! out, and `/proc`, which has links that could, comes last.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{chroot, fchdir};

use super::devices;
use super::mounts::{self, Mount, READ_ONLY, SETTINGS, STAGE, attach, tree};
use crate::runtime::process::keeper::launch_spec::{Bind, BindKind, Container, Hook, Ids, Walls};
use crate::sys::{absent_is_fine, step};

/// What uid 0 could read the host's secrets or its hardware's through, without any capability.
const MASKED: [&str; 6] = [
    "/proc/acpi",
    "/proc/keys",
    "/proc/scsi",
    "/proc/timer_list",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const OWN: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;

pub(super) fn arrange(container: &Container, walls: &Walls, workdir: &Path) -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let mut provided = BTreeMap::from([("/sys".into(), tree("/sys".as_ref(), READ_ONLY)?)]);
    mounts::plan_devices(&devices::allowed(&Walls::default()), &mut provided)?;
    mounts::plan_proc_and_shared_memory(walls, &mut provided);
    let proc = provided.remove(Path::new("/proc")).expect("it has just been planned");
    let mut binds = BTreeMap::new();
    for bind in &container.binds {
        binds.insert(&bind.target, (bind, detach(bind).map_err(step(bind.source.display()))?));
    }
    mount_layers(&container.layers, &container.scratch, container.ids).map_err(step("mounting its image"))?;

    let host_root = File::open("/")?;
    chroot(STAGE)?;
    std::env::set_current_dir("/")?;
    for dir in container.directories.iter().filter(|dir| !dir.exists()) {
        fs::create_dir_all(dir)
            .and_then(|()| give(dir, container.user, 0o755, container.ids))
            .map_err(step(format_args!("making {}", dir.display())))?;
    }
    for (path, to) in &container.links {
        link(path, to).map_err(step(format_args!("placing {}", path.display())))?;
    }
    for dir in ["/proc", "/sys", "/dev"].map(Path::new).into_iter().filter(|dir| dir.is_symlink()) {
        fs::remove_file(dir)?;
    }
    for (path, mount) in &provided {
        attach(mount, path).map_err(step(format_args!("mounting {}", path.display())))?;
    }
    for (path, (bind, mount)) in &binds {
        attach_bind(container, bind, mount).map_err(step(format_args!("mounting {}", path.display())))?;
    }
    fs::create_dir_all(workdir).map_err(step("making its working directory"))?;
    attach(&proc, "/proc".as_ref()).map_err(step("mounting /proc"))?;
    if container.ids == Ids::Root {
        guard_the_machine()?;
    }

    fchdir(&host_root)?;
    chroot(".")?;
    for hook in &container.hooks {
        run_hook(hook, &container.scratch)
            .map_err(step(format_args!("running the CDI hook {}", hook.path)))?;
    }
    std::env::set_current_dir(STAGE)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(mount::unmount(".", UnmountFlags::DETACH)?)
}

/// Whether layers can be mounted here. It writes to no disk.
pub(crate) fn try_overlay() -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let stage = Path::new(STAGE);
    attach(&Mount::Cover("700"), stage)?;
    fs::create_dir(stage.join("layer"))?;
    mount_layers(&[stage.join("layer")], stage, Ids::One)
}

fn mount_layers(layers: &[PathBuf], scratch: &Path, ids: Ids) -> io::Result<()> {
    let [upper, work] = ["upper", "work"].map(|name| scratch.join(name));
    fs::create_dir(&upper)?;
    fs::create_dir(&work)?;
    let root = fs::metadata(&layers[0])?;
    give(&upper, (root.uid(), root.gid()), root.mode(), ids)?;
    // Descriptors keep the options short, and free of anything that would need quoting.
    let opened = layers.iter().chain([&upper, &work]).map(File::open).collect::<io::Result<Vec<_>>>()?;
    let paths = Vec::from_iter(opened.iter().map(|dir| format!("/proc/self/fd/{}", dir.as_raw_fd())));
    let [lower @ .., upper, work] = &paths[..] else { unreachable!("there are those two") };
    // What it writes there is never read after a crash, so nothing needs to be synced.
    let options = format!("lowerdir={},upperdir={upper},workdir={work},userxattr,volatile", lower.join(":"));
    Ok(mount::mount("overlay", STAGE, "overlay", MountFlags::NODEV, CString::new(options)?.as_c_str())?)
}

fn detach(bind: &Bind) -> io::Result<Mount> {
    match bind.kind {
        // A vendor's files name libraries and devices by their links.
        BindKind::ReadOnly | BindKind::Device => tree(&bind.source.canonicalize()?, READ_ONLY),
        BindKind::Writable => tree(&bind.source.canonicalize()?, OWN),
        BindKind::Volume | BindKind::Cache | BindKind::Claim => tree(&bind.source, OWN),
    }
}

fn link(path: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    absent_is_fine(fs::remove_file(path))?;
    symlink(to, path)
}

fn attach_bind(container: &Container, bind: &Bind, mount: &Mount) -> io::Result<()> {
    let &Container { user, ids, .. } = container;
    let target = &bind.target;
    if matches!(bind.kind, BindKind::Volume) && target.is_file() {
        return Err(io::Error::other("the image has a file there"));
    }
    let in_the_image = fs::metadata(target).ok().map(|meta| ((meta.uid(), meta.gid()), meta.mode()));
    attach(mount, target)?;
    match bind.kind {
        BindKind::Volume if fs::read_dir(target)?.next().is_none() => {
            let (owner, mode) = in_the_image.unwrap_or((user, 0o755));
            give(target, owner, mode, ids)
        }
        BindKind::Cache => give(target, user, 0o755, ids),
        BindKind::Claim => give_all(target, user, ids),
        BindKind::Volume | BindKind::ReadOnly | BindKind::Writable | BindKind::Device => Ok(()),
    }
}

fn give(path: &Path, (uid, gid): (u32, u32), mode: u32, ids: Ids) -> io::Result<()> {
    if ids != Ids::One {
        lchown(path, Some(uid), Some(gid))?;
    }
    fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))
}

/// The node has just made all of it. Others may read it, since the node has to, and the entry point may change user.
fn give_all(dir: &Path, user: (u32, u32), ids: Ids) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => give_all(&entry.path(), user, ids)?,
            kind if kind.is_file() => give(&entry.path(), user, 0o644, ids)?,
            _ => {}
        }
    }
    give(dir, user, 0o755, ids)
}

fn guard_the_machine() -> io::Result<()> {
    for path in SETTINGS.map(Path::new).into_iter().filter(|path| path.exists()) {
        attach(&tree(path, READ_ONLY)?, path)?;
    }
    for path in MASKED.map(Path::new).into_iter().filter(|path| path.exists()) {
        let cover = if path.is_dir() { Mount::Cover("0") } else { tree("/dev/null".as_ref(), READ_ONLY)? };
        attach(&cover, path)?;
    }
    Ok(())
}

/// A hook finds the root as it would under an OCI runtime: by the state on its standard input, and the bundle there.
fn run_hook(Hook { path, args, env }: &Hook, bundle: &Path) -> io::Result<()> {
    let config = serde_json::json!({"ociVersion": "1.0.2", "root": {"path": STAGE}});
    fs::write(bundle.join("config.json"), config.to_string())?;
    let state = serde_json::json!({
        "ociVersion": "1.0.2",
        "id": "moorline",
        "status": "creating",
        "pid": std::process::id(),
        "bundle": bundle.to_string_lossy(),
    });
    let (input, mut feed) = io::pipe()?;
    feed.write_all(state.to_string().as_bytes())?;
    drop(feed);
    let mut command = Command::new(path);
    command.arg0(args.first().unwrap_or(path)).args(args.iter().skip(1));
    command.env_clear().envs(env.iter().filter_map(|variable| variable.split_once('=')));
    let status = command.stdin(Stdio::from(input)).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("{status}; see the log"))) }
}
