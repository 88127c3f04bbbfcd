//! Carrying a call to the shard that owns its key, and the answer back. What a shard does with it is in `runtime/actor`.

mod error;
mod frames;
mod links;
mod router;
mod routes;
mod shards;

pub use self::error::CallError;
pub(crate) use self::frames::{Answer, MESSAGE_BYTES, too_long};
pub(crate) use self::router::{Message, Router};
pub(crate) use self::routes::Origin;
pub(crate) use self::shards::{Delivery, Shards};
