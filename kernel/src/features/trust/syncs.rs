//! Calls that have changed the peer list, and now wait, under one deadline, to hear from its peers.

use std::collections::{BTreeMap, BTreeSet};

use super::probes::Probes;
use super::view::TrustView;
use crate::api::{PeerFailure, Reply, SyncReport, TierChange};
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId};
use crate::cluster::Fleet;
use crate::io::{Io, no_answer};
use crate::limits;
use crate::model::{Caller, PeerEntry, PeerList, Selector, Tier};

#[derive(Debug, Default)]
pub(crate) struct Syncs {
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

/// The entries that a call waits for.
#[derive(Debug)]
pub(crate) enum Scope {
    All,
    One(Selector),
    None,
}

impl Syncs {
    pub fn touch_node(&mut self, view: TrustView, node: NodeId) {
        if !self.syncs.is_empty() {
            self.touched.extend(view.trust.entries_of(node).map(PeerEntry::selector));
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

    pub fn begin(
        &mut self,
        io: &mut Io,
        view: TrustView,
        (fleet, probes): (&mut Fleet, &mut Probes),
        call: Caller,
        scope: Scope,
        report: SyncReport,
    ) {
        let waiting: BTreeMap<_, _> = match scope {
            Scope::All => view.trust.peers().clone(),
            Scope::One(selector) => {
                view.trust.peers().get(&selector).map(|e| (selector, e.clone())).into_iter().collect()
            }
            Scope::None => BTreeMap::new(),
        };
        for (entry, addr) in waiting.values().filter_map(|entry| Some((entry, entry.addr()?))) {
            let key = view.trust.resolve(entry);
            if !key.is_some_and(|key| io.links.is_connected_at(key, addr) && probes.problem(addr).is_none()) {
                probes.ask(io.now, addr);
                if let Some(key) = key {
                    fleet.forget_problem(key);
                }
            }
        }
        self.touched.extend(waiting.keys().cloned());
        self.syncs.push(Sync { call, deadline: io.now + limits::DIAL_DEADLINE, report, waiting });
    }

    pub fn flush(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet, probes: &mut Probes) {
        let mut touched = std::mem::take(&mut self.touched);
        touched.extend(probes.take_finished().into_iter().map(Selector::Addr));
        for mut sync in std::mem::take(&mut self.syncs) {
            let late = io.now >= sync.deadline;
            let news: Vec<_> =
                if late { sync.waiting.keys().cloned().collect() } else { touched.iter().cloned().collect() };
            for selector in news {
                let Some(entry) = sync.waiting.get(&selector) else { continue };
                let timeout = || match view.trust.resolve(entry) {
                    Some(key) if is_learned(io, view, fleet, key) => Ok(()),
                    _ => Err(ErrorCode::Timeout.with(format!("cannot reach {selector}: {}", no_answer()))),
                };
                let Some(verdict) = verdict(io, view, fleet, probes, entry).or_else(|| late.then(timeout))
                else {
                    continue;
                };
                sync.report
                    .failed
                    .extend(verdict.err().map(|error| failure(entry, view.trust.resolve(entry), &error)));
                sync.report.warnings.extend(warning(view, entry));
                sync.waiting.remove(&selector);
            }
            if sync.waiting.is_empty() {
                for change in &mut sync.report.changes {
                    change.name = view.nodes.name_of(change.node).to_string();
                }
                let members = view.core.controllers.membership.members.keys();
                sync.report.warnings.extend(
                    members
                        .filter_map(|id| view.trust.doubt_about_controller(view.core, *id))
                        .filter(|_| view.core.controllers.membership.members.len() > 1),
                );
                sync.report.failed.sort_by(|a, b| a.addr.cmp(&b.addr));
                io.answer(sync.call, Ok(Reply::Synced(sync.report)));
            } else {
                self.syncs.push(sync);
            }
        }
    }
}

/// Nothing, while there is more to wait for.
fn verdict(
    io: &Io,
    view: TrustView,
    fleet: &Fleet,
    probes: &Probes,
    entry: &PeerEntry,
) -> Option<Result<(), Error>> {
    if view.trust.peers().get(&entry.selector()) != Some(entry) {
        return Some(Ok(()));
    }
    if entry.addr().is_some_and(|addr| probes.is_asked(addr)) {
        return None;
    }
    if let Some(problem) = probes.entry_problem(io, view, fleet, entry) {
        return Some(Err(problem));
    }
    let key = view.trust.resolve(entry)?;
    (is_learned(io, view, fleet, key) || (entry.addr().is_none() && !io.can_reach(key))).then_some(Ok(()))
}

fn is_learned(io: &Io, view: TrustView, fleet: &Fleet, key: NodeId) -> bool {
    let recorded = |facts| view.nodes.get(&key).is_some_and(|row| row.facts.as_deref() == facts);
    key == io.me || fleet.get(&key).is_some_and(|c| c.is_heard() && recorded(c.facts.as_deref()))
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
fn warning(view: TrustView, entry: &PeerEntry) -> Option<String> {
    let PeerEntry::FirstUse { addr, tier: Tier::Pinned } = entry else { return None };
    let key = view.trust.resolve(entry).map_or_else(|| "KEY".to_owned(), |key| key.to_string());
    Some(format!(
        "{addr} is pinned without a key, so it is trusted on first use. Check the key with `moorline id` on \
         that machine, and write: {addr} pinned {key}"
    ))
}

impl TrustView<'_> {
    /// What a sync would do before any dial.
    pub fn preview(self, list: &PeerList, keep: Vec<Addr>, prune_invited: bool) -> SyncReport {
        SyncReport {
            changes: self.trust.preview_sync(
                self.nodes,
                list.entries(),
                &keep.into_iter().collect(),
                prune_invited,
            ),
            failed: Vec::new(),
            warnings: list.entries().iter().filter_map(|entry| warning(self, entry)).collect(),
        }
    }
}
