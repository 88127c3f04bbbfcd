//! Signed programs: those that may never run again, and each host's cache of them.

mod cache;
mod state;

pub(crate) use self::cache::PackageCache;
pub use self::state::Packages;
