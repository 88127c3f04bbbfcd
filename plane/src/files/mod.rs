//! Reading the files that users write: text, TOML and JSON with line numbers, units, and the peer file.
//!
//! The keys of workloads, jobs and settings are declared beside their builders, and are read with [`reader`].

pub(crate) mod backup_file;
mod bundle;
pub(crate) mod document;
pub(crate) mod env_file;
pub(crate) mod item;
pub(crate) mod key;
pub(crate) mod peer_edit;
pub(crate) mod peer_file;
pub(crate) mod peer_watch;
pub(crate) mod reader;
pub(crate) mod shape;
mod syntax;
pub(crate) mod text;
pub(crate) mod token;
pub(crate) mod units;

use std::fmt::Display;
use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode};

pub use bundle::read_bundle;
pub use units::{parse_duration, parse_lifetime, parse_size};

/// The error for a file that the user named, and that cannot be read or used.
pub(crate) fn invalid(path: &Path, why: impl Display) -> Error {
    ErrorCode::InvalidFile.with(format!("{}: {why}", path.display()))
}
