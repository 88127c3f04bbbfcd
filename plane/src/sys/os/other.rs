//! What the standard library alone can do. Files have the access of the folder that they are in, and there is no
//! admin socket. `unix.rs` says what each of these is for.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
pub(crate) use std::net::TcpStream as BlockingLocalStream;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use tokio::net::{TcpListener as LocalListener, TcpStream as LocalStream};

use super::Owner;
use crate::sys::errors::absent_is_fine;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "that takes a Unix system"))
}

fn since_1970(time: io::Result<SystemTime>) -> Duration {
    time.ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).unwrap_or_default()
}

pub(crate) fn monotonic() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

pub(crate) fn disk_size(_: &Path) -> Option<u64> {
    None
}

pub(crate) fn disk_room(_: &Path) -> Option<u64> {
    None
}

pub(crate) fn allocate(_: &File, _: u64, _: u64) -> io::Result<()> {
    unsupported()
}

pub(crate) fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}

pub(crate) fn descriptor_limit() -> u64 {
    u64::MAX
}

/// A mount is a link here, and no link is followed.
#[derive(Clone, Copy)]
pub(crate) struct Mount;

impl Mount {
    pub fn of(_: &Path) -> io::Result<Self> {
        Ok(Self)
    }

    pub fn check(self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

#[expect(clippy::disallowed_methods, reason = "a mount is a link here, which it does not follow")]
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    absent_is_fine(fs::remove_file(root).or_else(|_| fs::remove_dir_all(root)))
}

pub(crate) fn kill(_: u32) {}

pub(crate) fn private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

pub(crate) fn private_file() -> OpenOptions {
    File::options().write(true).create(true).clone()
}

pub(crate) fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

pub(crate) fn is_executable(_: &Metadata) -> bool {
    true
}

pub(crate) fn is_open_to_others(_: &Metadata) -> bool {
    false
}

pub(crate) fn is_open_to_its_group(_: &Metadata) -> bool {
    false
}

pub(crate) fn owner(_: &Metadata) -> Owner {
    (0, 0)
}

pub(crate) fn hand_over(_: &Path, _: Owner) -> io::Result<()> {
    unsupported()
}

pub(crate) fn symlink(_: impl AsRef<Path>, _: impl AsRef<Path>) -> io::Result<()> {
    unsupported()
}

pub(crate) fn file_id(meta: &Metadata) -> (u64, u64) {
    let created = since_1970(meta.created());
    (created.as_secs(), created.subsec_nanos().into())
}

pub(crate) fn changed(meta: &Metadata) -> (i64, i64) {
    let modified = since_1970(meta.modified());
    (modified.as_secs() as i64, modified.subsec_nanos().into())
}

/// With no processes, nothing of another user's is ever there.
pub(crate) fn open_warily(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// A directory cannot be opened as a file.
pub(crate) fn sync_dir(_: &Path) -> io::Result<()> {
    Ok(())
}

pub(crate) struct DiskSync;

impl DiskSync {
    pub fn begin(_: &Path) -> io::Result<Self> {
        Ok(Self)
    }

    pub fn finish(self) -> io::Result<()> {
        unsupported()
    }
}

pub(crate) fn reset_on_close(_: &tokio::net::TcpStream, _: bool) {}

pub(crate) fn listen_locally(_: &Path, _: &str) -> io::Result<LocalListener> {
    unsupported()
}

pub(crate) fn dial_locally(_: &Path, _: &str) -> io::Result<BlockingLocalStream> {
    unsupported()
}

pub(crate) fn trusted_caller(_: &LocalStream) -> Option<u32> {
    None
}
