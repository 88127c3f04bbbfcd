//! Container images for [Moorline](https://docs.rs/moorline): their names, registries, archives and layers.
//!
//! Everything here blocks, and none of it decides what runs. Use it through `moorline`, with the `images` feature.

pub mod archive;
pub mod cdi;
pub mod documents;
pub mod layer;
mod login;
mod reference;
mod registry;
#[cfg(target_os = "linux")]
pub mod stack;
mod tar;
#[cfg(target_os = "linux")]
pub mod unpack;
pub mod users;

pub use self::login::Login;
pub use self::reference::Reference;
pub use self::registry::Registry;
