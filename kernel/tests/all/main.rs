//! The kernel from outside, message by message and byte by byte.

mod golden;
mod protocol;
mod snapshots;

use moorline_kernel::base::{Identity, Name};
use moorline_kernel::model::{Facts, Resources, RuntimeKind};

fn key(number: u8) -> Identity {
    Identity::from_secret(&[number; 32])
}

fn facts() -> Facts {
    Facts {
        name: Name::lossy("edge"),
        os: Name::lossy("linux"),
        arch: Name::lossy("arm"),
        capacity: Resources { cpu_millis: 1000, memory: 1 << 30, custom: [(Name::lossy("slots"), 2)].into() },
        runtimes: [RuntimeKind::Process].into(),
        labels: [("zone".into(), "a".into())].into(),
    }
}
