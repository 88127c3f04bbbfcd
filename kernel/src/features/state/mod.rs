//! Small durable state for tasks and actors, encrypted under the data key.
//!
//! Only a replica's newest instance reaches its state. An exclusive replica is placed again only after its last instance
//! has ended in the ledger, so a new owner reads all that the old one was ever told is written, and the old one writes
//! nothing after that.

mod owner;
mod requests;
mod store;

pub(crate) use self::owner::Owners;
pub(crate) use self::requests::StateCall;
pub use self::store::{StateCommand, StateStore};
