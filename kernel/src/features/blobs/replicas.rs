//! One controller's copies of the blobs: it fetches those that its ledger lists, tells the others what it has, and
//! deletes the rest.
//!
//! Its ledger may be behind what it once had, as after a restart. So a copy goes only after it has been unlisted for a
//! while, and only when the ledger is known to be current.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::Blobs;
use crate::base::{Instant, Timers};
use crate::cluster::PING;
use crate::io::Io;
use crate::limits;
use crate::model::{Blob, Version};
use crate::port::{BlobCommand, BlobEvent, Effect, Source};

/// The pause after a fetch that failed, which doubles up to 64 times as long.
const RETRY: Duration = Duration::from_millis(250);

/// How long a copy outlasts its row.
const LINGER: Duration = Duration::from_secs(120);

/// Blobs that one message tells of. The rest wait until these are stored.
const TOLD: usize = 2_048;

#[derive(Default)]
pub(crate) struct BlobReplicas {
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

impl BlobReplicas {
    pub fn new(io: &mut Io, blobs: &Blobs, held: Vec<Blob>) -> Self {
        let mut replicas = Self { held: held.into_iter().collect(), ..Self::default() };
        replicas.review_all(io, blobs);
        replicas
    }

    pub fn review_all(&mut self, io: &mut Io, blobs: &Blobs) {
        let known: Vec<_> = self.held.iter().chain(self.lacking.keys()).copied().collect();
        for blob in known.iter().chain(blobs.keys()) {
            self.review(io, blobs, *blob);
        }
    }

    pub fn review(&mut self, io: &mut Io, blobs: &Blobs, blob: Blob) {
        let listed = blobs.contains_key(&blob);
        let held = self.held.contains(&blob);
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
        self.news.extend((held && blobs.staging().contains(&blob)).then_some(blob));
    }

    fn delete(&mut self, io: &mut Io, blob: Blob) {
        self.held.remove(&blob);
        self.fetching.remove(&blob);
        if self.deleting.insert(blob) {
            io.push(Effect::Blob(BlobCommand::Delete(blob)));
        }
    }

    /// This node is no longer a controller.
    pub fn clear(mut self, io: &mut Io) {
        let all: Vec<_> = self.held.iter().chain(self.lacking.keys()).copied().collect();
        for blob in all {
            self.delete(io, blob);
        }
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

    /// Returns a fetch that has failed, and why.
    pub fn on_event(&mut self, io: &mut Io, blobs: &Blobs, event: BlobEvent) -> Option<(Blob, String)> {
        match event {
            BlobEvent::Held(blob) | BlobEvent::Failed(blob, _) if self.deleting.contains(&blob) => {}
            BlobEvent::Held(blob) => {
                self.fetching.remove(&blob);
                self.held.insert(blob);
                self.review(io, blobs, blob);
            }
            BlobEvent::Gone(blob) => {
                self.deleting.remove(&blob);
                self.held.remove(&blob);
                self.review(io, blobs, blob);
            }
            BlobEvent::Failed(blob, why) => {
                tracing::debug!(%blob, why, "cannot fetch a blob");
                self.fetching.remove(&blob);
                if let Some(failures) = self.lacking.get_mut(&blob) {
                    self.fetches.set_by(blob, io.now + RETRY * (1 << (*failures).min(6)));
                    *failures = failures.saturating_add(1);
                }
                return Some((blob, why));
            }
        }
        None
    }

    /// Another controller has these, so they can be fetched now.
    pub fn on_holding(&mut self, now: Instant, held: &[(Blob, Version)]) {
        for (blob, _) in held.iter().filter(|(blob, _)| self.lacking.contains_key(blob)) {
            self.fetches.set(*blob, now);
        }
    }

    /// Fetches and deletes what is due. Returns the blobs that the other controllers are to be told that this one has.
    /// It `may_delete` only if the ledger has all that was committed a moment ago, and no backup is being made.
    pub fn flush(
        &mut self,
        io: &mut Io,
        blobs: &Blobs,
        may_delete: bool,
        sources: impl Fn(&Io, Blob) -> Vec<Source>,
    ) -> Vec<(Blob, Version)> {
        while self.fetching.len() < limits::BLOB_FETCHES
            && let Some(blob) = self.fetches.pop(io.now)
        {
            if self.fetching.contains(&blob) {
                // The news that it can be had came in the middle of a try, which may yet fail.
                self.lacking.insert(blob, 0);
            } else if !self.deleting.contains(&blob) {
                self.fetching.insert(blob);
                let sources = sources(io, blob);
                io.push(Effect::Blob(BlobCommand::Fetch { blob, sources }));
            }
        }
        while let Some(blob) = self.strays.pop(io.now) {
            match may_delete {
                true => self.delete(io, blob),
                false => self.strays.set(blob, io.now + LINGER / 4),
            }
        }

        let Self { held, news, remind_at, .. } = self;
        if io.now >= *remind_at && !blobs.staging().is_empty() {
            *remind_at = io.now + PING;
            news.extend(blobs.staging().intersection(held).take(TOLD));
        }
        let announced = |blob| Some((blob, blobs.get(&blob)?.announced));
        std::mem::take(news)
            .into_iter()
            .filter(|blob| held.contains(blob))
            .filter_map(announced)
            .take(TOLD)
            .collect()
    }
}
