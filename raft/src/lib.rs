//! The log port: openraft, as a state machine that does no I/O and reads no clock. Not a stable API.
//!
//! A [`Replica`] is given the time, the kernel's commands and its disk's replies. It gives back events for the
//! kernel and requests for the disk. A real node and the simulator differ only in who supplies those, so every
//! line here, and all of openraft, runs in campaigns.
//!
//! | Module | Job |
//! |---|---|
//! | `executor` | Runs openraft's tasks in a fixed order, on a clock that it is told |
//! | `pace` | Slows that clock for long links and slow disks, which stretches every timeout together |
//! | `storage`, `disk`, `health` | The log's newest entries in memory, one write at a time behind them, and whether that ends |
//! | `machine` | Hands committed entries to the kernel, whose store is the snapshot |
//! | `network`, `inbound`, `message` | Requests to other logs, and theirs |
//! | `leadership` | Who leads, whether anything can be committed, and handing over |
//! | `members` | Steps towards the members that the kernel wants |

#![forbid(unsafe_code)]

mod disk;
mod executor;
mod format;
mod health;
mod inbound;
mod leadership;
mod machine;
mod members;
mod memory;
mod message;
mod network;
mod output;
mod pace;
mod replica;
mod storage;
#[cfg(test)]
mod tests;
mod types;

pub use self::disk::{Change, DiskReply, DiskRequest, Row};
pub use self::format::{Content, Head};
pub use self::memory::MemoryDisk;
pub use self::output::Output;
pub use self::replica::{Replica, Settings};
