//! Letting hosts in with a token: invitations, the join secret, and other clusters' signing keys.

mod joins;
mod requests;
mod settings;
mod state;

pub(crate) use self::joins::check_proof;
pub(crate) use self::requests::AdmissionCall;
pub use self::settings::Federation;
pub use self::state::{AdmissionCommand, Admissions};
