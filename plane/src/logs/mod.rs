//! An instance's output: where it is kept, how it is cut into lines, and passing those on.

pub(crate) mod files;
mod lines;
mod memory;
mod shipper;
mod sink;

pub(crate) use self::lines::{Line, Lines};
pub(crate) use self::memory::MemoryLog;
pub(crate) use self::shipper::{Shipper, Source};
pub(crate) use self::sink::Sink;
