//! Watches over claims: takes their results, and ends those whose lease has run out.
//!
//! Each heartbeat renews every claim that its host has. No clock on the host is involved: a job that is cut off runs
//! on, and its token holds until the entry that ends its claim is committed. That entry is all that fences it off.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::Span;

use super::fleet::REDIAL;
use super::leader::Leader;
use crate::base::{Instant, NodeId, Timers};
use crate::io::Io;
use crate::ledger::{BlobCommand, ClaimRow, Command, JobCommand, Ledger};
use crate::limits;
use crate::model::{AttemptPhase, Exit, Fence, JobResult, Outcome, Refusal, Retry, Version};
use crate::wire::Activity;

/// Tries that get nowhere, after which a host is taken to have lost the output that it reported.
const FETCHES: u32 = 5;

#[derive(Default)]
pub(super) struct Claims {
    watches: BTreeMap<Fence, Watch>,
    /// Hosts whose claims may have news.
    pub due: BTreeSet<NodeId>,
    /// Hosts with an output on its way to the controllers.
    pub uploading: BTreeSet<NodeId>,
    /// When each host's shortest lease runs out, unless it is heard from meanwhile.
    timers: Timers<NodeId>,
}

struct Watch {
    since: Instant,
    /// A version of the ledger that has it.
    made_by: Version,
    /// What its result waits for, since when.
    lap: Option<(AttemptPhase, Instant, Span)>,
    upload: Option<Duration>,
}

impl Claims {
    pub fn on_claim(&mut self, now: Instant, ledger: &Ledger, fence: Fence, node: NodeId) {
        if ledger.claims.contains_key(&fence) {
            self.watches.entry(fence).or_insert(Watch {
                since: now,
                made_by: ledger.cluster.version,
                lap: None,
                upload: None,
            });
            self.due.insert(node);
        } else {
            self.watches.remove(&fence);
        }
    }

    /// Starts the clock of a result that has just arrived.
    pub fn on_result(&mut self, now: Instant, claim: &ClaimRow, harvest: &JobResult) {
        let lap = if harvest.output.blob().is_some() { AttemptPhase::Upload } else { AttemptPhase::Submit };
        let watch = self.watches.get_mut(&claim.assignment.fence).expect("every claim is watched");
        watch.lap.get_or_insert_with(|| (lap.clone(), now, lap.span(claim.job)));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn len(&self) -> usize {
        self.watches.len() + self.due.len() + self.uploading.len()
    }
}

impl Leader {
    /// Returns the claims that the commands end.
    pub fn plan_claims(&mut self, io: &Io, ledger: &Ledger, commands: &mut Vec<Command>) -> BTreeSet<Fence> {
        self.claims.due.extend(std::iter::from_fn(|| self.claims.timers.pop(io.now)));
        let mut gone = BTreeSet::new();
        while gone.len() < limits::COMMANDS_PER_ENTRY
            && let Some(node) = self.claims.due.pop_first()
        {
            let mut soonest = None;
            for (fence, claim) in ledger.claims_on(node) {
                let expires_at = self.expiry(ledger, claim);
                let ending = self.ending(io.now, ledger, claim, commands);
                match ending
                    .or_else(|| (io.now >= expires_at).then(|| (Outcome::LeaseExpired, JobResult::default())))
                {
                    Some((outcome, harvest)) => {
                        self.reconciler.lines.on_end(io.now, claim.kind, node, &outcome);
                        commands.push(Command::Job(JobCommand::End { fence, outcome, harvest }));
                        gone.insert(fence);
                    }
                    None => soonest = Some(soonest.map_or(expires_at, |at| expires_at.min(at))),
                }
            }
            match soonest {
                Some(at) => self.claims.timers.set(node, at),
                None => self.claims.timers.cancel(&node),
            }
        }
        gone
    }

    /// A leader that is new, or was paused, takes every lease to have just been renewed.
    fn expiry(&self, ledger: &Ledger, claim: &ClaimRow) -> Instant {
        let (contact, watch) =
            (&self.fleet.contacts[&claim.node], &self.claims.watches[&claim.assignment.fence]);
        let heard = contact
            .heard
            .filter(|heard| *heard >= self.fleet.listening_since || ledger.is_revoked(claim.node));
        heard.unwrap_or(self.fleet.listening_since + REDIAL).max(watch.since) + claim.lease
    }

    /// How the claim has ended by its host's word, once that can be committed.
    fn ending(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        claim: &ClaimRow,
        commands: &mut Vec<Command>,
    ) -> Option<(Outcome, JobResult)> {
        let (fence, seen) = (claim.assignment.fence, self.fleet.contacts[&claim.node].seen.as_ref()?);
        let watch = self.claims.watches.get_mut(&fence).expect("every claim is watched");
        let observed = seen.instances.get(&fence).map(|(observed, _)| observed);
        let (outcome, mut harvest) =
            match observed.map(|observed| (&observed.activity, observed.harvest.as_deref())) {
                Some((Activity::Over(outcome), harvest)) => {
                    (outcome.clone(), harvest.cloned().unwrap_or_default())
                }
                // The host has the version that speaks of it, durably, and does not mention it.
                None if seen.stored >= claim.stopping.unwrap_or(watch.made_by) => {
                    (Outcome::Finished(Exit::Lost), JobResult::default())
                }
                Some((Activity::Accepted, _)) if seen.store_failing => {
                    (Outcome::Refused(Refusal::Disk), JobResult::default())
                }
                _ => return None,
            };
        let succeeded =
            claim.stopping.is_none() && matches!(&outcome, Outcome::Finished(exit) if exit.is_success());
        if !succeeded {
            harvest.output = Default::default();
        }
        if let Some(blob) = harvest.output.blob().filter(|blob| ledger.check_stored(*blob).is_err()) {
            let origin = ledger
                .blobs
                .get(&blob)
                .and_then(|row| row.origin)
                .filter(|origin| ledger.current_claim(*origin).is_some());
            let lost =
                self.staging.failure(blob).filter(|(tries, _)| origin == Some(fence) && *tries >= FETCHES);
            if let Some(why) = lost
                .map(|(_, why)| why.to_owned())
                .or(ledger.may_announce(&[blob]).err().map(|error| error.to_string()))
            {
                let exit = Exit::failed(&format!("its output could not be stored: {why}"));
                return Some((
                    Outcome::Finished(exit),
                    JobResult { output: Default::default(), retry: Retry::Passing, ..harvest },
                ));
            }
            // Another claim with the very same output may be offering it already.
            commands.extend(origin.is_none().then_some(Command::Blob(BlobCommand::Offer { blob, fence })));
            self.claims.uploading.insert(claim.node);
            return None;
        }
        if let Some((_, since, _)) = watch.lap.take_if(|(lap, ..)| *lap == AttemptPhase::Upload) {
            (watch.upload, watch.lap) =
                (Some(now - since), Some((AttemptPhase::Submit, now, AttemptPhase::Submit.span(claim.job))));
        }
        watch.upload.into_iter().for_each(|time| _ = harvest.add_phase(AttemptPhase::Upload, time));
        watch.lap.iter().for_each(|(_, since, _)| _ = harvest.add_phase(AttemptPhase::Submit, now - *since));
        Some((outcome, harvest))
    }
}
