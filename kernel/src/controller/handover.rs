//! A leader that stops in order has another take over first, so that writes pause for a few round trips and not for an
//! election timeout.

use std::time::Duration;

use crate::base::Instant;
use crate::io::Io;
use crate::port::{Effect, LogCommand};

/// A stop waits no longer than this, however slow the disks and links are.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) enum Handover {
    #[default]
    NotAsked,
    Asked {
        until: Instant,
    },
    Done,
}

impl Handover {
    /// Begins it, if there is a leadership to hand over. Says whether the node may stop now.
    pub fn poll(&mut self, io: &mut Io, is_needed: bool) -> bool {
        match *self {
            Self::NotAsked if is_needed => {
                io.push(Effect::Log(LogCommand::HandOver));
                *self = Self::Asked { until: io.now + PATIENCE };
                false
            }
            Self::Asked { until } => until <= io.now,
            Self::NotAsked | Self::Done => true,
        }
    }

    pub fn on_done(&mut self) {
        *self = Self::Done;
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Asked { until } = self { Some(*until) } else { None }
    }
}
