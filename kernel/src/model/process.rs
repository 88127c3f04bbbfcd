//! What only a process has: its confinement, its limits, its config files and how it is signalled.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Confinement, Container, Signal, Target};
use crate::limits;

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct ProcessSettings {
    #[n(0)]
    pub confinement: Confinement,
    #[n(1)]
    pub limits: Limits,
    #[n(2)]
    pub stop_signal: Signal,
    /// By their paths in the working directory. A container's may be absolute.
    #[n(3)]
    pub files: BTreeMap<String, ConfigFile>,
    /// The arguments are a whole command, which runs in place of the package's or the image's entry point.
    #[n(4)]
    pub own_command: bool,
    #[n(5)]
    pub container: Option<Box<Container>>,
}

/// Beside that of memory, which release 1 had already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Limits {
    #[n(0)]
    pub cpu_millis: Option<u64>,
    /// Processes and threads.
    #[n(1)]
    pub pids: Option<u64>,
    #[n(2)]
    pub disk: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct ConfigFile {
    #[n(0)]
    pub text: String,
    /// Its placeholders expand.
    #[n(1)]
    pub template: bool,
    /// With a signal, new text reaches the instances that run. Without one, it starts a rollout.
    #[n(2)]
    pub on_change: Option<Signal>,
}

/// The addresses of each target's ready instances, as `host:port`.
pub type Backends = BTreeMap<Target, Vec<String>>;

/// What an instance uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Consumption {
    /// Of processor time, in its present run.
    #[n(0)]
    pub cpu_ms: u64,
    /// Thousandths of a core, lately.
    #[n(1)]
    pub cpu_millis: u64,
    #[n(2)]
    pub memory: u64,
}

impl ProcessSettings {
    /// Those of what release 1 stored.
    pub(super) const UNCONFINED: &Self = &Self {
        confinement: Confinement::NONE,
        limits: Limits { cpu_millis: None, pids: None, disk: None },
        stop_signal: Signal::Term,
        files: BTreeMap::new(),
        own_command: false,
        container: None,
    };

    /// The bytes of the files whose text can change under a running instance.
    pub(super) fn reloadable_bytes(&self) -> usize {
        self.files.values().filter(|file| file.on_change.is_some()).map(|file| file.text.len()).sum()
    }

    /// Text that can change in place counts as the most that it may be, so that a host's account of it never changes.
    pub(super) fn weight(&self) -> usize {
        let (reloaded, fixed): (Vec<_>, Vec<_>) =
            self.files.values().partition(|file| file.on_change.is_some());
        self.confinement.weight()
            + self.container.as_ref().map_or(0, |container| container.weight())
            + self.files.keys().map(|path| path.len() + 16).sum::<usize>()
            + fixed.iter().map(|file| file.text.len()).sum::<usize>()
            + if reloaded.is_empty() { 0 } else { limits::RELOADABLE_BYTES }
    }

    pub(super) fn clear_reloadable_text(&mut self) {
        for file in self.files.values_mut().filter(|file| file.on_change.is_some()) {
            file.text.clear();
        }
    }
}
