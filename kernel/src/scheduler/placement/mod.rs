//! Where an instance goes. The engine is a pure function of the hosts that it has been told of, the GPU
//! work that it has placed, and the request.
//!
//! The policy is [`Engine::rate`]: a host is either objected to, or gets a [`Score`]. [`Engine::scan`] rates
//! every host. [`Engine::choose`] finds the same winner through the index in `pool.rs`.

mod ask;
mod clearing;
mod engine;
mod hold;
mod hooks;
mod host;
mod hosts;
mod idle;
mod mix;
mod outlook;
mod pool;
mod rating;
mod room;
mod score;
mod spread;

pub use self::ask::Ask;
pub use self::clearing::Clearing;
pub use self::engine::Engine;
pub use self::hold::Hold;
pub use self::hooks::{Candidate, Hooks};
pub use self::host::Listing;
pub use self::score::{Choice, Objection, Score, Unplaced};
pub use self::spread::Spread;
