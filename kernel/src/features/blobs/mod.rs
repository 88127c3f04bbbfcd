//! Packages, inputs and outputs, which the controllers store beside the ledger.

mod replicas;
mod staging;
mod state;

pub(crate) use self::replicas::BlobReplicas;
pub(crate) use self::staging::{BlobView, Staging};
pub(crate) use self::state::packages_in_use;
pub use self::state::{BlobCommand, Blobs};
