//! A run as data: a setup, and actions at given times.

mod action;
mod batch;
mod deployment;
mod file;
pub(crate) mod generator;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::action::parse_entry;
pub use self::action::{Action, Aim, DiskFault, RuntimeFault};
pub use self::batch::{Batch, Conduct};
pub(crate) use self::batch::{PACKAGE_BYTES, code_id, set_code, signer};
pub use self::deployment::{Behaviour, Deployment};

/// A setup, and what is done to it when. Its text form is what `moorline sim replay` reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub(crate) setup: Setup,
    pub(crate) steps: Vec<(Duration, Action)>,
}

/// The machines of a simulation. Every controller is a host too, and each host has four cores and 8 GiB.
/// Those with an odd number also have two GPUs of 12 GiB.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Setup {
    pub(crate) seed: u64,
    pub(crate) controllers: usize,
    pub(crate) hosts: usize,
    /// Hosts that dial their controllers.
    #[serde(default)]
    pub(crate) dial_out: Vec<String>,
    /// Hosts that dial their controllers, and cannot be dialled.
    #[serde(default)]
    pub(crate) dial_only: Vec<String>,
    /// Whether there is an `x0`.
    #[serde(default)]
    pub(crate) stranger: bool,
    /// Whether a node that is looked for by its key is found.
    #[serde(default)]
    pub(crate) discovery: bool,
    /// Whether the machines form the cluster themselves, from a list of the controllers and a secret.
    #[serde(default)]
    pub(crate) members: bool,
}

impl Setup {
    /// One controller and no other host. The seed decides keys, delays and every other chance.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            controllers: 1,
            hosts: 0,
            dial_out: Vec::new(),
            dial_only: Vec::new(),
            stranger: false,
            discovery: false,
            members: false,
        }
    }

    /// The number of controllers, named `c0` on.
    pub fn controllers(self, controllers: usize) -> Self {
        Self { controllers: controllers.max(1), ..self }
    }

    /// The number of other hosts, named `h0` on.
    pub fn hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    /// Puts a host behind NAT: it dials its controllers, and cannot be dialled.
    pub fn dial_only(mut self, host: &str) -> Self {
        self.dial_only.push(host.into());
        self
    }

    /// Adds `x0`, a host that obeys the controllers and that `trust_all` leaves out.
    pub fn stranger(self) -> Self {
        Self { stranger: true, ..self }
    }

    /// Has a node that is looked for by its key be found, as by mDNS or Kademlia.
    pub fn discovery(self) -> Self {
        Self { discovery: true, ..self }
    }

    /// Has the machines form the cluster themselves, as [`Node::member`](moorline::Node::member) does. The controllers are the listed
    /// ones, and `x0` has a wrong secret.
    pub fn members(self) -> Self {
        Self { members: true, ..self }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let numbered = |letter: char, count| (0..count).map(move |number| format!("{letter}{number}"));
        numbered('c', self.controllers)
            .chain(numbered('h', self.hosts))
            .chain(numbered('x', self.stranger.into()))
            .collect()
    }
}

impl Scenario {
    /// A scenario with no actions.
    pub fn new(setup: Setup) -> Self {
        Self { setup, steps: Vec::new() }
    }

    /// Adds an action, after any others at the same time. Times count in milliseconds.
    #[must_use]
    pub fn at(mut self, time: Duration, action: Action) -> Self {
        self.push(time, action);
        self
    }

    fn push(&mut self, time: Duration, action: Action) {
        let time = Duration::from_millis(time.as_millis() as u64);
        self.steps.insert(self.steps.partition_point(|(at, _)| *at <= time), (time, action));
    }
}
