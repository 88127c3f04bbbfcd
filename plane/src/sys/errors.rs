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
