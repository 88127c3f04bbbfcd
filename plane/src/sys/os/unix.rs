use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
pub(crate) use std::os::unix::fs::symlink;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
pub(crate) use std::os::unix::net::UnixStream as BlockingLocalStream;
use std::path::Path;
use std::time::Duration;

use rustix::time::ClockId;
pub(crate) use tokio::net::{UnixListener as LocalListener, UnixStream as LocalStream};

use super::Owner;

/// A lease must run out while the machine sleeps. The reading is the same in every process of one boot, so a
/// keeper can be handed a deadline as it is.
pub(crate) fn monotonic() -> Duration {
    #[cfg(target_os = "linux")]
    let time = rustix::time::clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = rustix::time::clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The bytes of the file system that holds `file`, if it says.
pub(crate) fn disk_size(file: &Path) -> Option<u64> {
    rustix::fs::statvfs(file)
        .ok()
        .map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize))
        .filter(|size| *size > 0)
}

/// The bytes that this process can still write to the file system that holds `file`, if it says.
pub(crate) fn disk_room(file: &Path) -> Option<u64> {
    const LITTLE: u64 = 4 << 20;
    /// ext4 keeps up to half of this even from root.
    const NOBODYS: u64 = 32 << 20;
    let disk = rustix::fs::statvfs(file).ok().filter(|disk| disk.f_blocks > 0)?;
    let anyones = disk.f_bavail.saturating_mul(disk.f_frsize);
    let roots = disk.f_bfree.saturating_mul(disk.f_frsize).saturating_sub(NOBODYS);
    // Whether the blocks that are kept for root are open to this process shows only in trying.
    let privileged = || {
        let probe = file.with_extension("room");
        let opened = private_file().open(&probe);
        let _ = fs::remove_file(probe);
        opened.and_then(|probe| allocate(&probe, 0, 2 * LITTLE)).is_ok()
    };
    Some(if anyones < LITTLE && roots > 2 * LITTLE && privileged() { roots } else { anyones })
}

/// Gives a file blocks, past its end too, without changing its length.
pub(crate) fn allocate(file: &File, offset: u64, length: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, offset, length)?);
    #[cfg(not(target_os = "linux"))]
    {
        let _ = (file, offset, length);
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// sysinfo's own has no room for a name of the full 64 bytes.
pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The child must not have been reaped, or its id could be another process's.
pub(crate) fn kill(child: u32) {
    if let Some(id) = rustix::process::Pid::from_raw(child as i32) {
        let _ = rustix::process::kill_process(id, rustix::process::Signal::KILL);
    }
}

pub(crate) fn private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

pub(crate) fn is_executable(meta: &Metadata) -> bool {
    meta.mode() & 0o100 != 0
}

pub(crate) fn is_open_to_others(meta: &Metadata) -> bool {
    meta.mode() & 0o077 != 0
}

pub(crate) fn is_open_to_its_group(meta: &Metadata) -> bool {
    meta.mode() & 0o070 != 0
}

pub(crate) fn owner(meta: &Metadata) -> Owner {
    (meta.uid(), meta.gid())
}

/// Differs in a copy of the file.
pub(crate) fn file_id(meta: &Metadata) -> (u64, u64) {
    (meta.dev(), meta.ino())
}

/// Differs after each change to the file.
pub(crate) fn changed(meta: &Metadata) -> (i64, i64) {
    (meta.ctime(), meta.ctime_nsec())
}

/// Opens for reading what another user may have put there: no link is followed, and no pipe is waited for.
pub(crate) fn open_warily(path: &Path) -> io::Result<File> {
    let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    opened.map_err(|error| {
        if error.raw_os_error() == Some(libc::ELOOP) { io::Error::other("it is a link") } else { error }
    })
}

/// Makes the names in a directory durable.
pub(crate) fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// Makes all that was written to a file system durable, which for many files is far quicker than one by one.
#[derive(Debug)]
pub(crate) struct DiskSync(File);

impl DiskSync {
    /// Comes before the writes. A descriptor opened after them misses an error that another's sync has already seen.
    pub fn begin(dir: &Path) -> io::Result<Self> {
        File::open(dir).map(Self)
    }

    pub fn finish(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(&self.0)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        self.0.sync_all()
    }
}

/// Whether closing the socket resets its connection.
pub(crate) fn reset_on_close(socket: &tokio::net::TcpStream, on: bool) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, on.then_some(Duration::ZERO));
}

/// Calls `open` with a path to the socket `name` in `dir` that fits the system's 108 bytes.
pub(crate) fn with_socket_path<T>(
    dir: &Path,
    name: &str,
    open: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let path = dir.join(name);
    if path.as_os_str().len() < 100 || !cfg!(target_os = "linux") {
        return open(&path);
    }
    let dir = File::open(dir)?;
    open(Path::new(&format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())))
}

pub(crate) fn listen_locally(dir: &Path, name: &str) -> io::Result<LocalListener> {
    let listener = with_socket_path(dir, name, |path| LocalListener::bind(path))?;
    set_mode(&dir.join(name), 0o600).map(|()| listener)
}

pub(crate) fn dial_locally(dir: &Path, name: &str) -> io::Result<BlockingLocalStream> {
    with_socket_path(dir, name, |path| BlockingLocalStream::connect(path))
}

/// The caller's user id, if that is this process's or root's.
pub(crate) fn trusted_caller(stream: &LocalStream) -> Option<u32> {
    Some(stream.peer_cred().ok()?.uid())
        .filter(|uid| *uid == 0 || *uid == rustix::process::geteuid().as_raw())
}

/// Leaves the limit as it is if the hard limit is lower.
#[cfg(target_os = "linux")]
pub(crate) fn set_soft_limit(child: rustix::process::Pid, resource: rustix::process::Resource, limit: u64) {
    let inherited = rustix::process::getrlimit(resource);
    let _ = rustix::process::prlimit(
        Some(child),
        resource,
        rustix::process::Rlimit { current: Some(limit), ..inherited },
    );
}
