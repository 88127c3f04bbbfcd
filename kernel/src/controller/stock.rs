//! One controller's copies of the blobs: it fetches those that its ledger lists, tells the others what it has, and
//! deletes the rest.
//!
//! Its ledger may be behind what it once had, as after a restart. So a copy goes only after it has been unlisted for a
//! while, and only when the ledger is known to be current.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fellows::PING;
use super::{Controller, Role};
use crate::base::{Instant, NodeId, Timers};
use crate::io::Io;
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Blob, Version};
use crate::port::{BlobCommand, BlobEvent, Effect, Source};
use crate::wire::ToPeerController;

/// The pause after a fetch that failed, which doubles up to 64 times as long.
const RETRY: Duration = Duration::from_millis(250);
/// How long a copy outlasts its row.
const LINGER: Duration = Duration::from_secs(120);
/// Blobs that one message tells of. The rest wait until these are stored.
const TOLD: usize = 2_048;

#[derive(Default)]
pub(super) struct Stock {
    held: BTreeSet<Blob>,
    /// Each with its failed fetches in a row.
    lacking: BTreeMap<Blob, u32>,
    fetches: Timers<Blob>,
    fetching: BTreeSet<Blob>,
    strays: Timers<Blob>,
    /// Until the store says that it is gone, any other word about it is from before.
    deleting: BTreeSet<Blob>,
    /// It has these, and has yet to say so.
    news: BTreeSet<Blob>,
    remind_at: Instant,
}

impl Stock {
    pub fn new(io: &mut Io, ledger: &Ledger, held: Vec<Blob>) -> Self {
        let mut stock = Self { held: held.into_iter().collect(), ..Self::default() };
        stock.review_all(io, ledger);
        stock
    }

    pub fn review_all(&mut self, io: &mut Io, ledger: &Ledger) {
        let known: Vec<_> = self.held.iter().chain(self.lacking.keys()).copied().collect();
        known.iter().chain(ledger.blobs.keys()).for_each(|blob| self.review(io, ledger, *blob));
    }

    pub fn review(&mut self, io: &mut Io, ledger: &Ledger, blob: Blob) {
        let (listed, held) = (ledger.blobs.contains_key(&blob), self.held.contains(&blob));
        if listed && !held {
            self.lacking.insert(blob, 0);
            self.fetches.set(blob, io.now);
        } else if self.lacking.remove(&blob).is_some() {
            self.fetches.cancel(&blob);
            if !held {
                self.delete(io, blob);
            }
        }
        match held && !listed {
            true => self.strays.set_by(blob, io.now + LINGER),
            false => self.strays.cancel(&blob),
        }
        self.news.extend((held && ledger.staging.contains(&blob)).then_some(blob));
    }

    fn delete(&mut self, io: &mut Io, blob: Blob) {
        self.held.remove(&blob);
        self.fetching.remove(&blob);
        if self.deleting.insert(blob) {
            io.effects.push_back(Effect::Blob(BlobCommand::Delete(blob)));
        }
    }

    /// This node is no longer a controller.
    pub fn clear(mut self, io: &mut Io) {
        let all: Vec<_> = self.held.iter().chain(self.lacking.keys()).copied().collect();
        all.into_iter().for_each(|blob| self.delete(io, blob));
    }

    pub fn lacking(&self) -> u64 {
        self.lacking.len() as u64
    }

    pub fn deadline(&self) -> Option<Instant> {
        let fetch = self.fetches.next().filter(|_| self.fetching.len() < limits::BLOB_FETCHES);
        fetch.into_iter().chain(self.strays.next()).min()
    }

    pub fn len(&self) -> usize {
        self.held.len() + self.lacking.len() + self.deleting.len()
    }
}

impl Controller {
    pub fn on_blob(&mut self, io: &mut Io, event: BlobEvent) {
        let stock = &mut self.stock;
        match event {
            BlobEvent::Held(blob) | BlobEvent::Failed(blob, _) if stock.deleting.contains(&blob) => {}
            BlobEvent::Held(blob) => {
                stock.fetching.remove(&blob);
                stock.held.insert(blob);
                stock.review(io, &self.ledger, blob);
            }
            BlobEvent::Gone(blob) => {
                stock.deleting.remove(&blob);
                stock.held.remove(&blob);
                stock.review(io, &self.ledger, blob);
            }
            BlobEvent::Failed(blob, why) => {
                tracing::debug!(%blob, why, "cannot fetch a blob");
                stock.fetching.remove(&blob);
                if let Some(failures) = stock.lacking.get_mut(&blob) {
                    stock.fetches.set_by(blob, io.now + RETRY * (1 << (*failures).min(6)));
                    *failures = failures.saturating_add(1);
                }
                self.with_leader(|leader, ledger| leader.on_fetch_failed(ledger, blob, why));
            }
        }
    }

    pub(super) fn on_holding(&mut self, io: &Io, from: NodeId, held: &[(Blob, Version)]) {
        let Stock { lacking, fetches, .. } = &mut self.stock;
        held.iter()
            .filter(|(blob, _)| lacking.contains_key(blob))
            .for_each(|(blob, _)| fetches.set(*blob, io.now));
        self.with_leader(|leader, ledger| leader.staging.on_holding(ledger, from, held));
    }

    pub(super) fn flush_stock(&mut self, io: &mut Io) {
        while self.stock.fetching.len() < limits::BLOB_FETCHES
            && let Some(blob) = self.stock.fetches.pop(io.now)
        {
            if self.stock.fetching.contains(&blob) {
                // The news that it can be had came in the middle of a try, which may yet fail.
                self.stock.lacking.insert(blob, 0);
            } else if !self.stock.deleting.contains(&blob) {
                self.stock.fetching.insert(blob);
                let sources = self.sources(io, blob);
                io.effects.push_back(Effect::Blob(BlobCommand::Fetch { blob, sources }));
            }
        }
        while let Some(blob) = self.stock.strays.pop(io.now) {
            match self.is_current(io) {
                true => self.stock.delete(io, blob),
                false => self.stock.strays.set(blob, io.now + LINGER / 4),
            }
        }

        let Stock { held, news, remind_at, .. } = &mut self.stock;
        if io.now >= *remind_at && !self.ledger.staging.is_empty() {
            *remind_at = io.now + PING;
            news.extend(self.ledger.staging.intersection(held).take(TOLD));
        }
        let announced = |blob| Some((blob, self.ledger.blobs.get(&blob)?.announced));
        let news: Vec<_> = std::mem::take(news)
            .into_iter()
            .filter(|blob| held.contains(blob))
            .filter_map(announced)
            .take(TOLD)
            .collect();
        if !news.is_empty() {
            self.with_leader(|leader, ledger| leader.staging.on_holding(ledger, io.me, &news));
            self.others(io)
                .into_iter()
                .for_each(|other| self.tell(io, other, ToPeerController::Holding(news.clone())));
        }
        let lacking = self.stock.lacking();
        self.with_leader(|leader, _| leader.lacking = lacking);
    }

    /// Only the leader fetches from a host, which may have a slow link. The others fetch from it, or from each other.
    fn sources(&self, io: &Io, blob: Blob) -> Vec<Source> {
        let mut fellows: Vec<_> =
            self.others(io).into_iter().filter(|other| io.links.is_connected(*other)).collect();
        let mut host = None;
        match &self.role {
            Role::Leading(leader) => {
                let claim =
                    self.ledger.blobs.get(&blob).and_then(|row| self.ledger.current_claim(row.origin?));
                host = claim.map(|claim| {
                    let node = self.ledger.machine_of(claim.node);
                    Source {
                        node,
                        addrs: leader.addresses(io, &self.ledger, node),
                        fence: Some(claim.assignment.fence),
                    }
                });
            }
            Role::Following { leader } => fellows.sort_by_key(|other| Some(*other) != *leader),
            Role::TakingOver { .. } => {}
        }
        host.into_iter()
            .chain(fellows.into_iter().map(|node| Source { node, addrs: Vec::new(), fence: None }))
            .collect()
    }

    /// Whether the ledger has all that was committed a moment ago.
    fn is_current(&self, io: &Io) -> bool {
        match &self.role {
            Role::Leading(_) => true,
            Role::Following { leader: Some(leader) } => {
                self.fellows.heard.get(leader).is_some_and(|(at, ping)| {
                    io.now < *at + PING * 4
                        && ping.applied.is_some_and(|applied| applied <= self.ledger.cluster.version)
                })
            }
            Role::Following { leader: None } | Role::TakingOver { .. } => false,
        }
    }
}
