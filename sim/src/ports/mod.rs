//! The ports that machines share, and a read-only view of everything that is simulated.

pub(crate) mod log;
pub(crate) mod network;
pub(crate) mod scene;
