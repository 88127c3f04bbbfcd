//! What differs between systems. Outside this module, only processes and volumes are Unix's alone.

#[cfg(unix)]
mod mounts;
#[cfg(not(unix))]
mod other;
#[cfg(unix)]
mod unix;

#[cfg(not(unix))]
pub(crate) use self::other::*;
#[cfg(unix)]
pub(crate) use self::{mounts::*, unix::*};

/// A user id and a group id.
pub(crate) type Owner = (u32, u32);
