//! The kernel from outside, message by message and byte by byte.

mod bench;
mod calls;
mod entries;
mod formats;
mod golden;
mod leases;
mod listing;
mod packages;
mod placement;
mod principals;
mod protocol;
mod roles;
mod rules;
mod snapshots;

use moorline_kernel::base::{Identity, Name};
use moorline_kernel::model::{Facts, Gpu, Resources, RuntimeKind};

fn key(number: u8) -> Identity {
    Identity::from_secret(&[number; 32])
}

fn facts() -> Facts {
    Facts {
        gpus: vec![Gpu { id: Name::lossy("GPU-1"), model: "A10".into(), memory: 24 << 30 }],
        probed: ["os".into()].into(),
        capacity: Resources { cpu_millis: 1000, memory: 1 << 30, custom: [(Name::lossy("slots"), 2)].into() },
        runtimes: [RuntimeKind::Process].into(),
        labels: [("zone".into(), "a".into())].into(),
        ..Facts::new(Name::lossy("edge"), Name::lossy("linux"), Name::lossy("arm"))
    }
}
