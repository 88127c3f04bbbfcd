//! What differs between systems. Outside this module, only processes and volumes are Unix's alone.

#[cfg(not(unix))]
mod other;
#[cfg(unix)]
mod unix;

#[cfg(not(unix))]
pub(crate) use self::other::*;
#[cfg(unix)]
pub(crate) use self::unix::*;

/// A user id and a group id.
pub(crate) type Owner = (u32, u32);
