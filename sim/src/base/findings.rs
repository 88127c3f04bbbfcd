//! What a run has found: the coverage that it reached, and the first invariant that broke.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::base::Node;
use crate::base::coverage::{Coverage, Sign};

pub(crate) struct Findings {
    now: Duration,
    /// The machines' names, for messages.
    names: Vec<String>,
    coverage: Coverage,
    violation: Option<Violation>,
    ignoring: bool,
}

/// An invariant that broke.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Violation {
    /// Its name, such as `one-exclusive-owner`.
    pub invariant: String,
    /// When, in virtual time.
    #[serde(skip)]
    pub at: Duration,
    /// The node concerned, if there is one.
    pub node: Option<String>,
    /// What was seen.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        write!(f, "`{}` broke at {:.3}s{node}: {}", self.invariant, self.at.as_secs_f64(), self.message)
    }
}

impl std::error::Error for Violation {}

impl Findings {
    pub fn new() -> Self {
        Self {
            now: Duration::ZERO,
            names: Vec::new(),
            coverage: Coverage::default(),
            violation: None,
            ignoring: false,
        }
    }

    pub fn add_machine(&mut self, name: &str) {
        self.names.push(name.into());
    }

    /// The time with which a violation is stamped.
    pub fn now(&self) -> Duration {
        self.now
    }

    pub(super) fn advance_to(&mut self, now: Duration) {
        self.now = now;
    }

    pub fn hit(&mut self, sign: Sign) {
        self.coverage.hit(sign);
    }

    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    /// Only the first violation is kept, and it ends the run.
    pub fn violate(&mut self, invariant: &str, node: Option<Node>, message: String) {
        if self.ignoring {
            return;
        }
        let node = node.map(|node| self.names[node].clone());
        self.violation.get_or_insert(Violation { invariant: invariant.into(), at: self.now, node, message });
    }

    pub fn violation(&self) -> Option<&Violation> {
        self.violation.as_ref()
    }

    pub fn ignore_violations(&mut self) {
        self.ignoring = true;
    }
}
