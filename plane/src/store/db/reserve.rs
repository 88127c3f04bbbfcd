//! Room on the disk that only one database can use.
//!
//! It is allocated past the end of the database's own file. A separate file that is deleted in need would not do:
//! whatever filled the disk would take its room at once.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::sys::os;

/// redb grows a file by doubling it. Up to this length, the reserve has room for all of that.
const MOST: u64 = 64 << 20;
/// A part of a reserve is better than none, so one that cannot be had at once is taken in steps.
const STEP: u64 = 256 << 10;
/// On a small disk, the least reserve is no more than this part of it.
const SHARE: u64 = 16;

pub(super) struct Reserve {
    file: File,
    path: PathBuf,
    least: u64,
    /// The file has blocks up to here.
    allocated: u64,
    whole: bool,
}

impl Reserve {
    pub fn new(file: File, path: &Path, least: u64) -> Self {
        let least = os::disk_size(path).map_or(least, |size| least.min(size / SHARE));
        Self { file, path: path.to_owned(), least, allocated: 0, whole: true }
    }

    pub fn is_whole(&self) -> bool {
        self.whole
    }

    pub fn top_up(&mut self, length: u64) {
        let wanted = length + length.clamp(self.least, MOST);
        self.whole = true;
        let missing = wanted.saturating_sub(self.allocated).next_multiple_of(STEP);
        if missing > STEP && os::allocate(&self.file, self.allocated, missing).is_ok() {
            self.allocated += missing;
        }
        while self.allocated < wanted {
            match os::allocate(&self.file, self.allocated, STEP) {
                Ok(()) => self.allocated += STEP,
                Err(error) => {
                    // Any other error means that this file system keeps no reserves, or will show in a write.
                    self.whole =
                        !matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
                    return;
                }
            }
        }
    }

    /// Truncating a file frees its reserve too. On a full disk that is lost, unless much more is freed with it.
    pub fn can_spare_its_end(&self, real_length: u64) -> bool {
        real_length > MOST || os::disk_room(&self.path).is_none_or(|room| room > real_length + self.least)
    }

    pub fn on_truncated(&mut self) {
        self.allocated = 0;
    }

    /// The last resort, for a file system that copies on write and so cannot use the room where it is.
    pub fn release(&mut self) -> bool {
        let Ok(length) = self.file.metadata().map(|meta| meta.len()) else { return false };
        let released = self.allocated > length && self.file.set_len(length).is_ok();
        if released {
            self.allocated = length;
            self.whole = false;
        }
        released
    }
}
