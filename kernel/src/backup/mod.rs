//! Backups, and bringing a cluster back when its quorum is gone for good.

mod file;
mod lookout;
mod recovery;
mod release_1;

pub use self::file::{Backup, OnData, Writer};
pub use self::lookout::Lookout;
pub use self::recovery::Recovery;
