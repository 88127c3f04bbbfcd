//! Users' secrets: who may have each, and their way from the operator to one instance.

mod host;
mod leader;
mod state;

pub(crate) use self::host::SecretRequests;
pub(crate) use self::leader::Keyholder;
pub use self::state::{RotationCommand, SecretCommand, SecretStore, SecretWrite, Slot};
