//! The leader's own dials: to learn who is at a listed address, and to reach hosts that it has lost.

use std::collections::{BTreeMap, VecDeque};

use super::state::TrustCommand;
use super::view::TrustView;
use crate::api::{PeerInfo, Reply};
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId, Timers};
use crate::cluster::{Fleet, NodeKind};
use crate::io::Io;
use crate::model::{PeerEntry, Selector, Tier};

#[derive(Debug, Default)]
pub(crate) struct Probes {
    probes: BTreeMap<Addr, Probe>,
    timers: Timers<Addr>,
    /// Due, and waiting for room under the limit on dials.
    queue: VecDeque<Addr>,
    /// Those that have had an outcome since the syncs last looked.
    finished: Vec<Addr>,
}

#[derive(Debug, Default)]
struct Probe {
    /// Who is looked for, if the address is not listed.
    target: Option<NodeId>,
    /// Queued, being dialled, or waiting for its binding.
    busy: bool,
    /// A sync waits to hear who is there now.
    asked: bool,
    failing_since: Option<Instant>,
    problem: Option<Error>,
    /// The key that last answered.
    answered: Option<NodeId>,
}

impl Probe {
    fn seeks_another(&self, view: TrustView, addr: &Addr, node: NodeId) -> bool {
        let expected = listed(view, addr).and_then(|entry| view.trust.resolve(entry));
        expected.into_iter().chain(self.target).any(|wanted| wanted != node)
    }
}

impl Probes {
    pub fn problem(&self, addr: &Addr) -> Option<&Error> {
        self.probes.get(addr)?.problem.as_ref()
    }

    pub fn is_asked(&self, addr: &Addr) -> bool {
        self.probes.get(addr).is_some_and(|probe| probe.asked)
    }

    /// Dials now, even if the key is connected some other way.
    pub fn ask(&mut self, now: Instant, addr: &Addr) {
        let probe = self.probes.entry(addr.clone()).or_default();
        probe.asked = true;
        probe.failing_since = None;
        self.timers.set(addr.clone(), now);
    }

    pub(super) fn take_finished(&mut self) -> Vec<Addr> {
        std::mem::take(&mut self.finished)
    }

    /// A copy of the node is connected, so nothing else would look for the original.
    pub fn seek_original(&mut self, io: &Io, view: TrustView, node: NodeId) {
        for addr in view
            .trust
            .entries_of(node)
            .filter_map(PeerEntry::addr)
            .filter(|addr| !io.links.is_connected_at(node, addr))
        {
            self.ask(io.now, addr);
        }
    }

    /// The node works again, so its next outage starts a new backoff. The search for one that it has replaced does not.
    pub fn on_session(&mut self, view: TrustView, node: NodeId) {
        let last = view.nodes.get(&node).and_then(|row| row.addr.as_ref());
        for addr in view.trust.entries_of(node).filter_map(PeerEntry::addr).chain(last) {
            if let Some(probe) = self.probes.get_mut(addr)
                && !probe.seeks_another(view, addr, node)
            {
                probe.failing_since = None;
            }
        }
    }

    fn schedule(&mut self, io: &mut Io, addr: &Addr) -> &mut Probe {
        let known = self.probes.contains_key(addr);
        let probe = self.probes.entry(addr.clone()).or_default();
        let since = *probe.failing_since.get_or_insert(io.now);
        self.timers
            .set_by(addr.clone(), if known { io.now + io.entropy.backoff(io.now - since) } else { io.now });
        probe
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn len(&self) -> usize {
        self.probes.len()
    }

    pub fn probe_listed(&mut self, io: &mut Io, view: TrustView) {
        for addr in view.trust.peers().values().filter_map(PeerEntry::addr) {
            self.schedule(io, addr);
        }
        // The rest are looked at once more, and dropped unless a node is still sought there.
        for addr in self.probes.keys().filter(|addr| listed(view, addr).is_none()) {
            self.timers.set_by(addr.clone(), io.now);
        }
    }

    /// Looks for a known node wherever it might be, unless it is connected.
    pub fn probe_node(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet, node: NodeId) {
        if io.can_reach(node) {
            return;
        }
        io.links.seek(
            node,
            view.nodes
                .get(&node)
                .is_some_and(|row| row.tier > Tier::Discovered && !matches!(row.kind, NodeKind::Seed { .. })),
        );
        for addr in view.trust.entries_of(node).filter_map(PeerEntry::addr) {
            self.schedule(io, addr);
        }
        for addr in last_addresses(view, fleet, node).cloned().collect::<Vec<_>>() {
            self.schedule(io, &addr).target = Some(node);
        }
    }

    /// The lost node that a dial to `addr` might find.
    fn sought(&self, io: &Io, view: TrustView, fleet: &Fleet, addr: &Addr) -> Option<NodeId> {
        let target = self.probes.get(addr)?.target?;
        (!io.can_reach(target) && last_addresses(view, fleet, target).any(|last| last == addr))
            .then_some(target)
    }

    fn is_needed(&self, io: &Io, view: TrustView, fleet: &Fleet, addr: &Addr) -> bool {
        let unmet =
            |entry| self.is_asked(addr) || view.trust.resolve(entry).is_none_or(|key| !io.can_reach(key));
        listed(view, addr).is_some_and(unmet) || self.sought(io, view, fleet, addr).is_some()
    }

    pub fn flush(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet) {
        while let Some(addr) = self.timers.pop(io.now) {
            let needed = self.is_needed(io, view, fleet, &addr);
            let Some(probe) = self.probes.get_mut(&addr).filter(|probe| !probe.busy) else { continue };
            if needed {
                probe.busy = true;
                self.queue.push_back(addr);
            } else if listed(view, &addr).is_some() {
                probe.failing_since = None;
            } else {
                self.probes.remove(&addr);
            }
        }
        while io.links.can_dial()
            && let Some(addr) = self.queue.pop_front()
        {
            io.links.dial(io.now, addr);
        }
    }

    /// Returns a command if the ledger has to have the answer first. Its result is owed to `on_answer_applied`.
    pub fn on_answered(
        &mut self,
        io: &mut Io,
        view: TrustView,
        fleet: &mut Fleet,
        addr: Addr,
        result: Result<NodeId, Error>,
    ) -> Option<TrustCommand> {
        if !self.probes.get(&addr).is_some_and(|probe| probe.busy) {
            return None;
        }
        let key = match result {
            Ok(key) => key,
            Err(error) => {
                let problem = error.code().with(format!("cannot reach {addr}: {error}"));
                self.finish(io, fleet, addr, Some(problem));
                return None;
            }
        };
        self.probes.get_mut(&addr).expect("it is busy").answered = Some(key);
        if let Err(problem) = view.nodes.check_not_revoked(key) {
            fleet.greet(io, view.core, key);
            self.finish(io, fleet, addr, Some(problem));
            return None;
        }
        let entry = listed(view, &addr);
        let expected = entry.and_then(|entry| view.trust.resolve(entry));
        let recorded = view.nodes.get(&key).is_some_and(|row| row.addr.as_ref() == Some(&addr));
        if entry.is_some() && expected.is_none_or(|expected| expected == key && !recorded) {
            // Nothing rests on this answer until the ledger has it.
            return Some(TrustCommand::Answered { addr, key });
        }
        if fleet.get(&key).is_some_and(|contact| contact.is_heard()) {
            // Each further connection would begin a new session, and in time push out one that carries streams.
            if self.probes[&addr].seeks_another(view, &addr, key) {
                io.links.close_repeat(key, &addr);
            }
        } else if !view.nodes.contains_key(&key) {
            io.links.disconnect(key);
        } else if key != io.me {
            // Trust belongs to the key, so a known node is welcome wherever it turns up.
            fleet.greet(io, view.core, key);
        }
        // Two hosts may have swapped addresses, so the lost one is looked for where this one was.
        if expected.is_some_and(|expected| !io.can_reach(expected)) {
            for former in
                view.trust.entries_of(key).filter_map(PeerEntry::addr).filter(|former| **former != addr)
            {
                self.ask(io.now, former);
            }
        }
        let problem = entry
            .zip(expected.filter(|expected| *expected != key))
            .map(|(entry, expected)| mismatch(entry, &addr, expected, key));
        self.finish(io, fleet, addr, problem);
        None
    }

    pub fn on_answer_applied(
        &mut self,
        io: &mut Io,
        view: TrustView,
        fleet: &mut Fleet,
        addr: Addr,
        reply: Result<Reply, Error>,
    ) {
        let answered = |key: &NodeId| *key == io.me || io.links.is_connected_at(*key, &addr);
        if reply.is_ok() && self.is_asked(&addr) && !view.trust.bindings().get(&addr).is_some_and(answered) {
            // The list changed under the answer, so it says nothing about the entry as it is now.
            self.probes.get_mut(&addr).expect("it is asked").busy = false;
            return self.timers.set(addr, io.now);
        }
        self.finish(io, fleet, addr, reply.err());
    }

    fn finish(&mut self, io: &mut Io, fleet: &mut Fleet, addr: Addr, problem: Option<Error>) {
        let probe = self.schedule(io, &addr);
        probe.busy = false;
        probe.asked = false;
        let old = std::mem::replace(&mut probe.problem, problem.clone());
        if let Some(problem) = problem.filter(|new| old.is_none_or(|old| old.code() != new.code())) {
            match problem.code() {
                ErrorCode::KeyMismatch => fleet.raise(addr.to_string(), problem),
                _ => tracing::info!(%addr, "{problem}"),
            }
        }
        self.finished.push(addr);
    }

    /// What is wrong with an entry of the peer list, or with the node that it stands for.
    pub fn entry_problem(&self, io: &Io, view: TrustView, fleet: &Fleet, entry: &PeerEntry) -> Option<Error> {
        let key = view.trust.resolve(entry);
        let revoked = key.and_then(|key| view.nodes.check_not_revoked(key).err());
        let dial = entry.addr().and_then(|addr| self.problem(addr));
        if revoked.is_some() && dial.is_none_or(|problem| problem.code() != ErrorCode::KeyMismatch) {
            return revoked;
        }
        let connected = key.is_some_and(|key| io.can_reach(key));
        if let Some(problem) = dial.filter(|problem| !connected || problem.code() == ErrorCode::KeyMismatch) {
            return Some(problem.clone());
        }
        let key = key?;
        let found = fleet.get(&key)?.found_at.is_some();
        let never_met =
            entry.addr().is_none() && !connected && !found && view.nodes.get(&key)?.facts.is_none();
        fleet.get(&key)?.problem.clone().or_else(|| {
            let advice = format!("on that machine, run `moorline host --controller {}@ADDRESS`", io.me);
            never_met.then(|| {
                ErrorCode::Unreachable.with(format!("{key} has no address and has not dialled in; {advice}"))
            })
        })
    }

    pub fn peer_infos(&self, io: &Io, view: TrustView, fleet: &Fleet) -> Vec<PeerInfo> {
        let info = |entry: &PeerEntry| PeerInfo {
            addr: entry.addr().map(Addr::to_string),
            tier: entry.tier(),
            key: entry.key(),
            node: view.trust.resolve(entry),
            invited: false,
            problem: self.entry_problem(io, view, fleet, entry),
            answered: entry
                .addr()
                .and_then(|addr| self.probes.get(addr))
                .filter(|probe| {
                    probe.problem.as_ref().is_some_and(|problem| problem.code() == ErrorCode::KeyMismatch)
                })
                .and_then(|probe| probe.answered),
        };
        let invited = |node: NodeId| PeerInfo {
            addr: None,
            tier: view.nodes[&node].tier,
            key: Some(node),
            node: Some(node),
            invited: true,
            answered: None,
            problem: None,
        };
        view.trust.peers().values().map(info).chain(view.nodes.invited().map(invited)).collect()
    }
}

fn listed<'a>(view: TrustView<'a>, addr: &Addr) -> Option<&'a PeerEntry> {
    view.trust.peers().get(&Selector::Addr(addr.clone()))
}

/// Where a node that matters was last met. A demoted host matters while it holds instances, and one
/// that was retired as lost has to be told if it returns.
fn last_addresses<'a>(view: TrustView<'a>, fleet: &'a Fleet, node: NodeId) -> impl Iterator<Item = &'a Addr> {
    let row = view.nodes.get(&node).filter(|row| {
        row.tier > Tier::Discovered
            || view.instances.on(node).next().is_some()
            || view.retirements.get(&node).is_some_and(|record| record.lost)
    });
    let found = fleet.get(&node).and_then(|contact| contact.found_at.as_ref());
    row.into_iter().flat_map(move |row| row.addr.iter().chain(found))
}

fn mismatch(entry: &PeerEntry, addr: &Addr, expected: NodeId, found: NodeId) -> Error {
    let (how, fix) = match entry.key() {
        Some(_) => ("pinned", "write the new key in the peer list".to_owned()),
        None => ("bound", format!("run `moorline peers forget {addr}`, or pin the new key")),
    };
    ErrorCode::KeyMismatch.with(format!(
        "{addr} is {how} to {expected}, but {found} answered. If the machine was replaced, {fix}"
    ))
}
