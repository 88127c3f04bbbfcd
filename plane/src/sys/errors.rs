//! Errors that many parts make, or pass over.

use std::io;

use moorline_kernel::base::{Error, ErrorCode};

pub(crate) fn stopped() -> Error {
    ErrorCode::NotRunning.with("the node has stopped")
}

pub(crate) fn io_error(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| ErrorCode::Io.with(format!("{what}: {error}"))
}

pub(crate) fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Says what was being done, and keeps the error's kind.
#[cfg(unix)]
pub(crate) fn step(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}
