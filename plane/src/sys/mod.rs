//! The machine underneath: files, threads, sockets and probes. This imports nothing else from the crate.

pub(crate) mod blocking_pool;
pub(crate) mod disk;
mod errors;
pub(crate) mod key_file;
pub(crate) mod loopback;
pub(crate) mod machine;
pub(crate) mod nvidia;
pub(crate) mod os;
pub(crate) mod state_files;

use moorline_kernel::base::{Error, ErrorCode};

pub(crate) use self::blocking_pool::blocking;
#[cfg(unix)]
pub(crate) use self::errors::step;
pub(crate) use self::errors::{absent_is_fine, io_error, stopped};

pub(crate) fn random() -> Result<[u8; 32], Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| ErrorCode::Io.with(format!("no randomness: {error}")))?;
    Ok(bytes)
}

pub(crate) fn random_number() -> Result<u64, Error> {
    Ok(u64::from_le_bytes(*random()?.first_chunk().expect("there are 32 bytes")))
}

/// A task that ends with its owner.
#[derive(Debug)]
pub(crate) struct Task<T = ()>(pub tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
