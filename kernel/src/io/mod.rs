//! The outside world, as the controller and the hosts of one node share it.

mod addresses;
mod handle;
mod journal;
mod links;
mod membership;
mod table;

pub(crate) use self::handle::Local;
pub(crate) use self::journal::{Journal, Ticket, read_rows};
pub(crate) use self::links::{LinkEvent, Links, no_answer};
pub(crate) use self::membership::VerifiedMembership;
pub(crate) use self::table::{RowPage, Rows};
pub use self::table::{Single, Table};

pub(crate) use self::handle::Io;
