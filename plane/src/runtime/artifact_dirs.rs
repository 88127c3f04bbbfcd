//! Where a host keeps what instances and claims need, and what claims leave.
//!
//! ```text
//! packages/                the cache
//! claims/FENCE/input       MOORLINE_INPUT
//! claims/FENCE/after/000   MOORLINE_AFTER
//! claims/FENCE/output      MOORLINE_OUTPUT
//! ```

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use moorline_kernel::base::units;
use moorline_kernel::limits;
use moorline_kernel::model::{Blob, Cached, Fence, Payload, Variant};

use crate::blobs;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::os::{self, private_dir, private_file};

/// The folder of a layer's files.
pub(super) const ROOT: &str = "root";

#[derive(Debug)]
pub(crate) struct ArtifactDirs {
    pub state: PathBuf,
    /// Where outputs are read or written, for processes and for runs inside this one.
    pub collects: BlockingPool,
    /// Where packages and inputs are put in place or set aside, in the order in which the kernel asked.
    pub(super) moves: BlockingPool,
}

impl ArtifactDirs {
    pub fn new(state: PathBuf) -> Self {
        Self { state, collects: BlockingPool::default(), moves: BlockingPool::serial() }
    }

    /// Oldest first. This blocks.
    pub fn packages(&self) -> Vec<Cached> {
        blobs::found_in(&self.state.join("packages"))
            .into_iter()
            .map(|(id, bytes)| Cached { id, bytes })
            .collect()
    }

    pub fn package(&self, Cached { id, bytes }: Cached) -> PathBuf {
        self.state.join(format!("packages/{id}-{bytes}"))
    }

    /// The roots of an image's layers, from the top down.
    pub fn layers(&self, variant: &Variant) -> Vec<PathBuf> {
        let mut roots = Vec::from_iter(variant.cached().map(|cached| self.package(cached).join(ROOT)));
        roots.reverse();
        roots
    }

    pub(super) fn claim(&self, fence: Fence) -> PathBuf {
        self.state.join(format!("claims/{fence}"))
    }

    pub fn input(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("input")
    }

    pub fn after(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("after")
    }

    pub fn output(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("output")
    }

    /// A process of another user must not have the node read, for it, a file that it cannot read itself.
    pub fn open_output(&self, fence: Fence) -> io::Result<File> {
        let file = os::open_warily(&self.output(fence))?;
        let meta = file.metadata()?;
        let (owner, _) = os::owner(&fs::metadata(self.claim(fence))?);
        let plain = meta.is_file() && os::owner(&meta).0 == owner;
        plain.then_some(file).ok_or_else(|| io::Error::other("it is not a plain file of the job's own"))
    }

    /// The output of a run inside this process. This blocks.
    pub(super) fn keep_output(&self, fence: Fence, bytes: &[u8]) -> io::Result<Payload> {
        check_size(bytes.len() as u64)?;
        private_dir(&self.claim(fence))?;
        private_file().truncate(true).open(self.output(fence))?.write_all(bytes).map(|()| Payload::of(bytes))
    }

    pub(super) fn read_output(&self, fence: Fence) -> io::Result<Payload> {
        let mut file = match self.open_output(fence) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Payload::default()),
            opened => opened?,
        };
        let size = check_size(file.metadata()?.len())?;
        let mut bytes = Vec::new();
        if size <= limits::INLINE_BYTES as u64 {
            return file.take(size).read_to_end(&mut bytes).map(|_| Payload::Inline(bytes));
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader((&mut file).take(size))?;
        Ok(Payload::Blob(Blob { digest: hasher.finalize().into(), size: hasher.count() }))
    }
}

fn check_size(size: u64) -> io::Result<u64> {
    let too_large = || io::Error::other(format!("it is larger than {}", units::size(limits::BLOB_BYTES)));
    (size <= limits::BLOB_BYTES).then_some(size).ok_or_else(too_large)
}
