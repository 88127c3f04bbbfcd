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
pub(crate) mod text;
pub(crate) mod token;
pub(crate) mod units;
mod workload_file;

pub use bundle::read_bundle;
pub use job_file::{read_job_file, read_jobs};
pub use peer_file::read_peers;
pub use units::{parse_duration, parse_lifetime, parse_size};
pub use workload_file::{Contents, read_workloads};
