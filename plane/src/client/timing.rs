use std::time::Duration;

use moorline_kernel::model::{self, MoveAfter};
use serde::{Serialize, Serializer};

/// How patient a cluster is with silent hosts. A workload can set its own values.
///
/// By default a replica moves after 4 s, and a lease lasts 15 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing(pub(crate) model::Timing);

impl Default for Timing {
    fn default() -> Self {
        Self(model::Timing::DEFAULT)
    }
}

impl Timing {
    /// For cellular, satellite and weak wireless links: two minutes for both.
    pub fn poor_links() -> Self {
        Self(model::Timing::POOR_LINKS)
    }

    /// How long a host may be silent before its replicas are replaced, from 1 s; `None` is never.
    #[must_use]
    pub fn with_move_after(self, silence: impl Into<Option<Duration>>) -> Self {
        Self(model::Timing { move_after: move_after(silence.into()), ..self.0 })
    }

    /// The lease of exclusive instances that are placed from now on, from 1 s.
    #[must_use]
    pub fn with_lease(self, lease: Duration) -> Self {
        Self(model::Timing { lease, ..self.0 })
    }

    /// How long a host may be silent; `None` is for ever.
    pub fn move_after(&self) -> Option<Duration> {
        if let MoveAfter::Silence(silence) = self.0.move_after { Some(silence) } else { None }
    }

    /// The lease of exclusive instances and of claims.
    pub fn lease(&self) -> Duration {
        self.0.lease
    }
}

pub(crate) fn move_after(silence: Option<Duration>) -> MoveAfter {
    silence.map_or(MoveAfter::Never, MoveAfter::Silence)
}

/// As the keys `move_after` and `lease` of a workload file.
impl Serialize for Timing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let lease = moorline_kernel::base::units::duration(self.0.lease);
        serde_json::json!({"move_after": self.0.move_after.to_string(), "lease": lease}).serialize(serializer)
    }
}
