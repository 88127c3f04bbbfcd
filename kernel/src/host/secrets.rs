//! A host asks for the secrets of each instance that names any, and keeps them sealed until that is over.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Host;
use super::instance::{Instance, State, Want};
use crate::base::{Instant, clip};
use crate::io::Io;
use crate::limits;
use crate::model::{AttemptPhase, Fence, Outcome, Refusal, SealedSecrets, Secrets};
use crate::wire::{Session, ToController};

/// The least time before the same is asked for again.
const ASK_AGAIN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Asking {
    /// Some of these may have ceased to wait.
    pub waiting: BTreeSet<Fence>,
    again_at: Instant,
}

impl Asking {
    pub fn is_due(&self, now: Instant) -> bool {
        !self.waiting.is_empty() && now >= self.again_at
    }
}

impl Instance {
    pub fn lacks_secrets(&self) -> bool {
        let names_some = self.assignment().is_some_and(|assignment| !assignment.template.secrets.is_empty());
        names_some && self.stored.secrets.is_none() && self.stored.want == Want::Run
    }
}

impl Host {
    pub(super) fn await_secrets(&mut self, io: &Io, fence: Fence) {
        self.instances.get_mut(&fence).expect("the caller found it").begin_lap(io.now, AttemptPhase::Secret);
        if self.asking.waiting.insert(fence) {
            self.asking.again_at = io.now;
        }
    }

    /// What to send with the next heartbeat.
    pub(super) fn secrets_needed(&mut self, io: &Io, session: Session) -> Option<ToController> {
        let Asking { waiting, again_at } = &mut self.asking;
        waiting.retain(|fence| self.instances.get(fence).is_some_and(|instance| instance.lacks_secrets()));
        if waiting.is_empty() || io.now < *again_at {
            return None;
        }
        *again_at = io.now + ASK_AGAIN;
        Some(ToController::NeedSecrets { session, fences: waiting.iter().copied().collect() })
    }

    pub(super) fn on_secrets(&mut self, io: &mut Io, grants: Vec<(Fence, Result<SealedSecrets, String>)>) {
        for (fence, grant) in grants {
            let waits = |instance: &&mut Box<Instance>| {
                instance.lacks_secrets() && matches!(instance.state, State::Idle { .. })
            };
            let Some(instance) = self.instances.get_mut(&fence).filter(waits) else { continue };
            match grant {
                Ok(sealed) if sealed.open(&self.identity, fence).is_some() => {
                    instance.stored.secrets = Some(sealed);
                    // Whatever has started can start again after a reboot, with no leader in reach. A claim cannot.
                    if !instance.stored.job {
                        instance.save(io, self.id);
                        instance.accepted = instance.written;
                    }
                }
                Ok(_) => continue,
                Err(why) => {
                    self.end(io, fence, Outcome::Refused(Refusal::Withheld(clip(&why, limits::TEXT_BYTES))))
                }
            }
            // The answer may have been cut short, so the rest are asked for at once.
            self.asking.again_at = io.now;
            self.advance(io, fence);
        }
    }

    pub(super) fn open_secrets(&self, instance: &Instance) -> Secrets {
        instance
            .stored
            .secrets
            .as_ref()
            .and_then(|sealed| sealed.open(&self.identity, instance.fence))
            .unwrap_or_default()
    }
}
