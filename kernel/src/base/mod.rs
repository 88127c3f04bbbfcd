//! What everything else is made of: time, keys, names, addresses, errors and the encoding.

mod addr;
mod cipher;
pub mod codec;
mod digest;
mod entropy;
mod error;
mod few;
mod hint;
mod identity;
mod name;
mod plain;
mod seal;
mod text;
mod time;
mod timers;
pub mod units;
pub(crate) mod words;

pub use addr::{Addr, DEFAULT_PORT};
pub use cipher::{DataKey, Encrypted, Wrap};
pub use digest::Digest;
pub use entropy::Entropy;
pub use error::{Error, ErrorCode};
pub(crate) use few::Few;
pub(crate) use hint::Hint;
pub use identity::{ClusterId, Identity, NodeId, Signable, Signed, Site};
pub use name::{Name, clip};
pub use plain::Plain;
pub use seal::Sealed;
pub use time::{Instant, Now};
pub(crate) use timers::Timers;
