//! How workloads find and reach each other, and the one that may reach them all.

mod directory;
mod host;
mod ingress;

pub(crate) use self::directory::{Directory, ServiceView};
pub(crate) use self::host::Neighbours;
pub use self::ingress::{Designate, Ingress};
