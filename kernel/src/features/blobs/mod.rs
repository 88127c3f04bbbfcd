//! Packages, inputs and outputs, which the controllers store beside the ledger.

mod images;
mod replicas;
mod staging;
mod state;
mod swarms;

pub(crate) use self::replicas::BlobReplicas;
pub(crate) use self::staging::{BlobView, Staging};
pub(crate) use self::state::templates_in_use;
pub use self::state::{BlobCommand, Blobs};
pub(crate) use self::swarms::Swarms;
