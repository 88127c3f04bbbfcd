//! Remote operators: their keys, their roles, and how long those last.

mod requests;
mod state;

pub(crate) use self::requests::handle;
pub use self::state::{Grant, OperatorCommand, Operators};
