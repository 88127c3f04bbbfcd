//! Formats that can grow.
//!
//! Rows, log entries and messages have [`numbered`] fields. A new field is an `Option` with the next number, so a value
//! without it has the bytes that it always had. A [`Level`] says who knows the field: the leader proposes it only once
//! every controller does, and gives it only to a host that does. What release 1 stored is converted by [`release_1`].

pub mod canonical;
mod level;
pub mod numbered;
pub mod release_1;
mod tables;

pub use self::level::Level;
pub use self::tables::TableId;
