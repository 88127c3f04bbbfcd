//! Calls that have changed the peer list, and now wait, under one deadline, to hear from its peers.

use std::collections::{BTreeMap, BTreeSet};

use super::leader::Leader;
use super::proposals::Scope;
use crate::api::{PeerFailure, Reply, SyncReport, TierChange};
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId};
use crate::io::Io;
use crate::ledger::Caller;
use crate::ledger::Ledger;
use crate::model::{PeerEntry, Selector, Tier};
use crate::{limits, links};

#[derive(Debug, Default)]
pub(super) struct Syncs {
    syncs: Vec<Sync>,
    /// Entries with news.
    touched: BTreeSet<Selector>,
}

#[derive(Debug)]
struct Sync {
    call: Caller,
    deadline: Instant,
    report: SyncReport,
    waiting: BTreeMap<Selector, PeerEntry>,
}

impl Syncs {
    pub fn touch(&mut self, selector: Selector) {
        if !self.syncs.is_empty() {
            self.touched.insert(selector);
        }
    }

    pub fn touch_node(&mut self, ledger: &Ledger, node: NodeId) {
        if !self.syncs.is_empty() {
            self.touched.extend(ledger.entries_of(node).map(PeerEntry::selector));
        }
    }

    /// A first use at `addr` made these changes.
    pub fn note(&mut self, addr: &Addr, changes: &[TierChange]) {
        for sync in
            self.syncs.iter_mut().filter(|sync| sync.waiting.contains_key(&Selector::Addr(addr.clone())))
        {
            sync.report.changes.extend_from_slice(changes);
        }
    }

    /// The list is stored, so each call succeeds; only its dials are cut short.
    pub fn abandon(&mut self, io: &mut Io) {
        let error = ErrorCode::NotLeader.with("the leader changed before this peer answered");
        for mut sync in self.syncs.drain(..) {
            let failed = sync.waiting.values().map(|entry| failure(entry, entry.key(), &error));
            sync.report.failed.extend(failed);
            io.answer(sync.call, Ok(Reply::Synced(sync.report)));
        }
    }
}

fn failure(entry: &PeerEntry, node: Option<NodeId>, error: &Error) -> PeerFailure {
    PeerFailure {
        addr: entry.addr().map(Addr::to_string),
        node,
        code: error.code(),
        message: error.to_string(),
    }
}

/// Advice for an entry that gives the highest tier to whoever answers first.
pub(super) fn warning(ledger: &Ledger, entry: &PeerEntry) -> Option<String> {
    let PeerEntry::FirstUse { addr, tier: Tier::Pinned } = entry else { return None };
    let key = ledger.resolve(entry).map_or_else(|| "KEY".to_owned(), |key| key.to_string());
    Some(format!(
        "{addr} is pinned without a key, so it is trusted on first use. Check the key with `moorline id` on \
         that machine, and write: {addr} pinned {key}"
    ))
}

impl Leader {
    pub fn begin_sync(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        call: Caller,
        scope: Scope,
        report: SyncReport,
    ) {
        let waiting: BTreeMap<_, _> = match scope {
            Scope::All => (*ledger.peers).clone(),
            Scope::One(selector) => {
                ledger.peers.get(&selector).map(|e| (selector, e.clone())).into_iter().collect()
            }
            Scope::None => BTreeMap::new(),
        };
        for (entry, addr) in waiting.values().filter_map(|entry| Some((entry, entry.addr()?))) {
            let key = ledger.resolve(entry);
            if !key
                .is_some_and(|key| io.links.is_connected_at(key, addr) && self.probes.problem(addr).is_none())
            {
                self.probes.ask(io.now, addr);
                // Its owner may have mended it since.
                if let Some(contact) = key.and_then(|key| self.fleet.contacts.get_mut(&key)) {
                    contact.problem = None;
                }
            }
        }
        self.syncs.touched.extend(waiting.keys().cloned());
        self.syncs.syncs.push(Sync { call, deadline: io.now + limits::DIAL_DEADLINE, report, waiting });
    }

    pub fn flush_syncs(&mut self, io: &mut Io, ledger: &Ledger) {
        let touched = std::mem::take(&mut self.syncs.touched);
        for mut sync in std::mem::take(&mut self.syncs.syncs) {
            let late = io.now >= sync.deadline;
            let news: Vec<_> =
                if late { sync.waiting.keys().cloned().collect() } else { touched.iter().cloned().collect() };
            for selector in news {
                let Some(entry) = sync.waiting.get(&selector) else { continue };
                let timeout =
                    || match ledger.resolve(entry) {
                        Some(key) if self.is_learned(io, ledger, key) => Ok(()),
                        _ => Err(ErrorCode::Timeout
                            .with(format!("cannot reach {selector}: {}", links::no_answer()))),
                    };
                let Some(verdict) = self.verdict(io, ledger, entry).or_else(|| late.then(timeout)) else {
                    continue;
                };
                sync.report
                    .failed
                    .extend(verdict.err().map(|error| failure(entry, ledger.resolve(entry), &error)));
                sync.report.warnings.extend(warning(ledger, entry));
                sync.waiting.remove(&selector);
            }
            if sync.waiting.is_empty() {
                for change in &mut sync.report.changes {
                    change.name = ledger.name_of(change.node).to_string();
                }
                let seats = ledger.cluster.membership.seats.keys();
                sync.report.warnings.extend(
                    seats
                        .filter_map(|id| ledger.seat_doubt(*id))
                        .filter(|_| ledger.cluster.membership.seats.len() > 1),
                );
                sync.report.failed.sort_by(|a, b| a.addr.cmp(&b.addr));
                io.answer(sync.call, Ok(Reply::Synced(sync.report)));
            } else {
                self.syncs.syncs.push(sync);
            }
        }
    }

    /// Nothing, while there is more to wait for.
    fn verdict(&self, io: &Io, ledger: &Ledger, entry: &PeerEntry) -> Option<Result<(), Error>> {
        if ledger.peers.get(&entry.selector()) != Some(entry) {
            return Some(Ok(()));
        }
        if entry.addr().is_some_and(|addr| self.probes.is_asked(addr)) {
            return None;
        }
        if let Some(problem) = self.entry_problem(io, ledger, entry) {
            return Some(Err(problem));
        }
        let key = ledger.resolve(entry)?;
        (self.is_learned(io, ledger, key) || (entry.addr().is_none() && !io.can_reach(key))).then_some(Ok(()))
    }

    fn is_learned(&self, io: &Io, ledger: &Ledger, key: NodeId) -> bool {
        let recorded = |facts| ledger.nodes.get(&key).is_some_and(|row| row.facts.as_deref() == facts);
        key == io.me
            || self.fleet.contacts.get(&key).is_some_and(|c| c.is_heard() && recorded(c.facts.as_ref()))
    }

    pub fn entry_problem(&self, io: &Io, ledger: &Ledger, entry: &PeerEntry) -> Option<Error> {
        let key = ledger.resolve(entry);
        let revoked = key.and_then(|key| ledger.check_not_revoked(key).err());
        let dial = entry.addr().and_then(|addr| self.probes.problem(addr));
        if revoked.is_some() && dial.is_none_or(|problem| problem.code() != ErrorCode::KeyMismatch) {
            return revoked;
        }
        let connected = key.is_some_and(|key| io.can_reach(key));
        if let Some(problem) = dial.filter(|problem| !connected || problem.code() == ErrorCode::KeyMismatch) {
            return Some(problem.clone());
        }
        let key = key?;
        let found = self.fleet.contacts.get(&key)?.found_at.is_some();
        let never_met =
            entry.addr().is_none() && !connected && !found && ledger.nodes.get(&key)?.facts.is_none();
        self.fleet.contacts.get(&key)?.problem.clone().or_else(|| {
            let advice = format!("on that machine, run `moorline host --controller {}@ADDRESS`", io.me);
            never_met.then(|| {
                ErrorCode::Unreachable.with(format!("{key} has no address and has not dialled in; {advice}"))
            })
        })
    }
}
