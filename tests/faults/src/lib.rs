//! Preloaded into a node, and so into its keepers, this makes the files under one directory fail as a test plans,
//! and keeps a copy of each as its last good sync left it. Names in directories count as durable at once.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod plan;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::plan::{Fault, Word};

struct Rig {
    disk: PathBuf,
    control: PathBuf,
    words: &'static [AtomicU64; plan::WORDS],
}

static RIG: LazyLock<Option<Rig>> = LazyLock::new(|| {
    let (disk, control) =
        (std::env::var_os(plan::DISK)?.into(), PathBuf::from(std::env::var_os(plan::CONTROL)?));
    let file = File::options().read(true).write(true).open(control.join(plan::PLAN)).ok()?;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the file has that many words, and the mapping is never undone.
    let words = unsafe {
        let mapped =
            libc::mmap(std::ptr::null_mut(), plan::WORDS * 8, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        (mapped != libc::MAP_FAILED).then(|| &*mapped.cast())?
    };
    Some(Rig { disk, control, words })
});

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Write,
    Sync,
}

fn now_ms() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * 1000 + time.tv_nsec / 1_000_000) as u64
}

fn fail(code: c_int) -> i64 {
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = code };
    -1
}

impl Rig {
    fn word(&self, word: Word) -> &AtomicU64 {
        &self.words[word as usize]
    }

    fn fault(&self) -> Option<Fault> {
        Fault::ALL.into_iter().find(|fault| *fault as u64 == self.word(Word::Fault).load(SeqCst))
    }

    fn lasts(&self) -> bool {
        let began = self.word(Word::Began).load(SeqCst);
        began > 0 && now_ms() < began.saturating_add(self.word(Word::Lasts).load(SeqCst))
    }

    /// Counts the operation, and returns the error that it is to fail with.
    fn strike(&self, operation: Operation) -> Option<c_int> {
        let fault = self.fault().filter(|fault| match fault {
            Fault::Full | Fault::FailedWrites => operation == Operation::Write,
            Fault::FailedSyncs => operation == Operation::Sync,
            Fault::Stall | Fault::PowerCut => true,
        })?;
        if self.word(Word::Count).fetch_add(1, SeqCst) == self.word(Word::At).load(SeqCst) {
            self.word(Word::Began).store(now_ms(), SeqCst);
        }
        match fault {
            _ if !self.lasts() => {}
            Fault::Full => return Some(libc::ENOSPC),
            Fault::FailedWrites | Fault::FailedSyncs => return Some(libc::EIO),
            Fault::Stall => {
                while self.lasts() {
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
            // SAFETY: it only sends a signal.
            Fault::PowerCut => _ = unsafe { libc::raise(libc::SIGKILL) },
        }
        None
    }
}

/// A plain file or a directory on the faulty disk.
struct Tracked {
    rig: &'static Rig,
    /// Opens the same file, even if it has been renamed.
    link: PathBuf,
    shadow: PathBuf,
}

impl Tracked {
    /// Signal handlers write to pipes and sockets, so those are passed over before anything is allocated.
    fn of(fd: c_int) -> Option<Self> {
        // SAFETY: zeros are a valid `stat`, and the pointer is to a local.
        let kind = unsafe {
            let mut stat: libc::stat = std::mem::zeroed();
            libc::fstat(fd, &mut stat);
            stat.st_mode & libc::S_IFMT
        };
        let rig = matches!(kind, libc::S_IFREG | libc::S_IFDIR).then(|| RIG.as_ref())??;
        let link = PathBuf::from(format!("/proc/self/fd/{fd}"));
        fs::read_link(&link).ok().filter(|path| path.starts_with(&rig.disk))?;
        let shadow = rig.control.join(plan::shadow_name(&fs::metadata(&link).ok()?));
        Some(Self { rig, link, shadow })
    }

    /// What a file holds before its first write here is taken to be durable.
    fn begin(&self) {
        if !self.shadow.exists() {
            let draft = self.shadow.with_extension(std::process::id().to_string());
            let _ = fs::copy(&self.link, &draft).and_then(|_| fs::rename(draft, &self.shadow));
        }
    }

    /// `write` is given how many of the bytes to write, and returns how many it did and where they end.
    fn write(&self, length: usize, write: impl FnOnce(usize) -> (i64, i64)) -> isize {
        let error = self.rig.strike(Operation::Write);
        self.begin();
        let (written, end) = write(match error {
            None => length,
            Some(libc::EIO) => length / 2,
            Some(_) => 0,
        });
        if written > 0 {
            let list = File::options().append(true).create(true).open(self.shadow.with_extension("dirty"));
            let _ = list.and_then(|mut list| {
                list.write_all([end - written, written].map(i64::to_ne_bytes).as_flattened())
            });
        }
        error.map_or(written, fail) as isize
    }

    fn sync(&self) -> c_int {
        let (error, list) = (self.rig.strike(Operation::Sync), self.shadow.with_extension("dirty"));
        if error.is_none()
            && let (Ok(file), Ok(shadow)) =
                (File::open(&self.link), File::options().write(true).open(&self.shadow))
        {
            for (offset, length) in plan::ranges(&fs::read(&list).unwrap_or_default()) {
                let mut bytes = vec![0; length as usize];
                let _ = file
                    .read_at(&mut bytes, offset)
                    .and_then(|read| shadow.write_all_at(&bytes[..read], offset));
            }
            let _ = file.metadata().and_then(|meta| shadow.set_len(meta.len()));
        }
        let _ = fs::remove_file(list);
        error.map_or(0, fail) as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize {
    // SAFETY: the caller's arguments are passed on, with no more bytes than it gave.
    let write = |length: usize| unsafe { libc::syscall(libc::SYS_write, fd, bytes, length) };
    // SAFETY: it only asks for the position.
    let position = || unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) };
    match Tracked::of(fd) {
        Some(file) => file.write(length, |length| (write(length), position())),
        None => write(length) as isize,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(fd: c_int, bytes: *const c_void, length: usize, offset: i64) -> isize {
    // SAFETY: as in `write`.
    let write = |length: usize| unsafe { libc::syscall(libc::SYS_pwrite64, fd, bytes, length, offset) };
    match Tracked::of(fd) {
        Some(file) => file.write(length, |length| {
            let written = write(length);
            (written, offset + written)
        }),
        None => write(length) as isize,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ftruncate64(fd: c_int, length: i64) -> c_int {
    let file = Tracked::of(fd);
    let error = file.as_ref().and_then(|file| file.rig.strike(Operation::Write));
    if let Some(file) = file {
        file.begin();
    }
    // SAFETY: it takes no pointer.
    error.map_or_else(|| unsafe { libc::syscall(libc::SYS_ftruncate, fd, length) }, fail) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    static DELAY: LazyLock<Option<u64>> =
        LazyLock::new(|| std::env::var(plan::SLOW_SYNCS).ok()?.parse().ok());
    if let Some(ms) = *DELAY {
        std::thread::sleep(Duration::from_millis(ms));
    }
    // SAFETY: it takes no pointer.
    Tracked::of(fd).map_or_else(|| unsafe { libc::syscall(libc::SYS_fsync, fd) } as c_int, |file| file.sync())
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    fsync(fd)
}

/// The error for a change to the directory that holds `path`.
unsafe fn strike_path(path: *const c_char) -> Option<c_int> {
    // SAFETY: the caller gave a C string.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()));
    RIG.as_ref().filter(|rig| path.starts_with(&rig.disk))?.strike(Operation::Write)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mkdir(path: *const c_char, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        strike_path(path)
            .map_or_else(|| libc::mkdirat(libc::AT_FDCWD, path, mode), |code| fail(code) as c_int)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        strike_path(to).map_or_else(
            || libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to),
            |code| fail(code) as c_int,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut c_void,
    how: *mut c_void,
    run: *mut c_void,
    with: *mut c_void,
) -> c_int {
    type Create = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void, *mut c_void) -> c_int;
    if RIG.as_ref().is_some_and(|rig| rig.word(Word::NoThreads).load(SeqCst) != 0) {
        return libc::EAGAIN;
    }
    // SAFETY: the next library's function of this name has this signature.
    unsafe {
        std::mem::transmute::<*mut c_void, Create>(libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr()))(
            thread, how, run, with,
        )
    }
}
