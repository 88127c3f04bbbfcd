//! The files that users write: peer lists, workloads, jobs and a node's settings.

mod bundle;
mod document;
mod job_file;
mod normal_form;
pub(crate) mod peer_edit;
pub(crate) mod peer_file;
mod placement;
mod reader;
pub(crate) mod settings_file;
mod syntax;
pub(crate) mod text;
pub(crate) mod token;
pub(crate) mod units;
mod workload_file;

use std::fmt::Display;
use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode};

pub use bundle::read_bundle;
pub use job_file::{JobFile, read_jobs};
pub use peer_file::read_peers;
pub use units::{parse_duration, parse_lifetime, parse_size};
pub use workload_file::read_workloads;

/// The error for a file that the user named, and that cannot be read or used.
pub(crate) fn invalid(path: &Path, why: impl Display) -> Error {
    ErrorCode::InvalidFile.with(format!("{}: {why}", path.display()))
}
