//! The leader's own dials: to learn who is at a listed address, and to reach hosts that it has lost.

use std::collections::{BTreeMap, VecDeque};

use super::leader::Leader;
use super::proposals::Origin;
use crate::api::Reply;
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId, Timers};
use crate::io::Io;
use crate::ledger::{Command, Ledger, NodeKind, TrustCommand};
use crate::model::{PeerEntry, Selector, Tier};

#[derive(Debug, Default)]
pub(super) struct Probes {
    probes: BTreeMap<Addr, Probe>,
    timers: Timers<Addr>,
    /// Due, and waiting for room under the limit on dials.
    queue: VecDeque<Addr>,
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
        (probe.asked, probe.failing_since) = (true, None);
        self.timers.set(addr.clone(), now);
    }

    /// The node works again, so its next outage starts a new backoff.
    pub fn on_session(&mut self, ledger: &Ledger, node: NodeId) {
        let last = ledger.nodes.get(&node).and_then(|row| row.addr.as_ref());
        for addr in ledger.entries_of(node).filter_map(PeerEntry::addr).chain(last) {
            if let Some(probe) = self.probes.get_mut(addr) {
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
}

fn listed<'a>(ledger: &'a Ledger, addr: &Addr) -> Option<&'a PeerEntry> {
    ledger.peers.get(&Selector::Addr(addr.clone()))
}

impl Leader {
    pub fn probe_listed(&mut self, io: &mut Io, ledger: &Ledger) {
        for addr in ledger.peers.values().filter_map(PeerEntry::addr) {
            self.probes.schedule(io, addr);
        }
        // The rest are looked at once more, and dropped unless a node is still sought there.
        for addr in self.probes.probes.keys().filter(|addr| listed(ledger, addr).is_none()) {
            self.probes.timers.set_by(addr.clone(), io.now);
        }
    }

    /// Looks for a known node wherever it might be, unless it is connected.
    pub fn probe_node(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        if io.can_reach(node) {
            return;
        }
        io.links.seek(
            node,
            ledger
                .nodes
                .get(&node)
                .is_some_and(|row| row.tier > Tier::Discovered && !matches!(row.kind, NodeKind::Seed { .. })),
        );
        for addr in ledger.entries_of(node).filter_map(PeerEntry::addr) {
            self.probes.schedule(io, addr);
        }
        for addr in self.haunts(ledger, node).cloned().collect::<Vec<_>>() {
            self.probes.schedule(io, &addr).target = Some(node);
        }
    }

    /// Where a node that matters was last met. A demoted host matters while it holds instances, and one
    /// that was retired as lost has to be told if it returns.
    fn haunts<'a>(&'a self, ledger: &'a Ledger, node: NodeId) -> impl Iterator<Item = &'a Addr> {
        let row = ledger.nodes.get(&node).filter(|row| {
            row.tier > Tier::Discovered
                || ledger.instances_on(node).next().is_some()
                || ledger.retirements.get(&node).is_some_and(|record| record.lost)
        });
        let found = self.fleet.contacts.get(&node).and_then(|contact| contact.found_at.as_ref());
        row.into_iter().flat_map(move |row| row.addr.iter().chain(found))
    }

    /// The lost node that a dial to `addr` might find.
    fn sought(&self, io: &Io, ledger: &Ledger, addr: &Addr) -> Option<NodeId> {
        let target = self.probes.probes.get(addr)?.target?;
        (!io.can_reach(target) && self.haunts(ledger, target).any(|haunt| haunt == addr)).then_some(target)
    }

    fn is_needed(&self, io: &Io, ledger: &Ledger, addr: &Addr) -> bool {
        let unmet =
            |entry| self.probes.is_asked(addr) || ledger.resolve(entry).is_none_or(|key| !io.can_reach(key));
        listed(ledger, addr).is_some_and(unmet) || self.sought(io, ledger, addr).is_some()
    }

    pub fn flush_probes(&mut self, io: &mut Io, ledger: &Ledger) {
        while let Some(addr) = self.probes.timers.pop(io.now) {
            let needed = self.is_needed(io, ledger, &addr);
            let Some(probe) = self.probes.probes.get_mut(&addr).filter(|probe| !probe.busy) else { continue };
            if needed {
                probe.busy = true;
                self.probes.queue.push_back(addr);
            } else if listed(ledger, &addr).is_some() {
                probe.failing_since = None;
            } else {
                self.probes.probes.remove(&addr);
            }
        }
        while io.links.can_dial()
            && let Some(addr) = self.probes.queue.pop_front()
        {
            io.links.dial(io.now, addr);
        }
    }

    pub fn on_answered(&mut self, io: &mut Io, ledger: &Ledger, addr: Addr, result: Result<NodeId, Error>) {
        if let Ok(key) = result {
            self.peer_files.on_answered(io, ledger, &mut self.proposals, &addr, key);
        }
        if !self.probes.probes.get(&addr).is_some_and(|probe| probe.busy) {
            return;
        }
        let key = match result {
            Ok(key) => key,
            Err(error) => {
                let problem = error.code().with(format!("cannot reach {addr}: {error}"));
                return self.finish_probe(io, addr, Some(problem));
            }
        };
        if let Err(problem) = ledger.check_not_revoked(key) {
            self.greet(io, ledger, key);
            return self.finish_probe(io, addr, Some(problem));
        }
        let entry = listed(ledger, &addr);
        let expected = entry.and_then(|entry| ledger.resolve(entry));
        let recorded = ledger.nodes.get(&key).is_some_and(|row| row.addr.as_ref() == Some(&addr));
        if entry.is_some() && expected.is_none_or(|expected| expected == key && !recorded) {
            // Nothing rests on this answer until the ledger has it.
            let command = Command::Trust(TrustCommand::Answered { addr: addr.clone(), key });
            return self.proposals.push(None, command, Origin::Answer(addr));
        }
        // Trust belongs to the key, so a known node is welcome wherever it turns up.
        if !ledger.nodes.contains_key(&key) {
            if self.fleet.contacts.get(&key).is_none_or(|contact| !contact.is_heard()) {
                io.links.disconnect(key);
            }
        } else if key != io.me && self.fleet.contacts.get(&key).is_none_or(|contact| !contact.is_heard()) {
            self.greet(io, ledger, key);
        }
        // Two hosts may have swapped addresses, so the lost one is looked for where this one was.
        if expected.is_some_and(|expected| !io.can_reach(expected)) {
            for former in ledger.entries_of(key).filter_map(PeerEntry::addr).filter(|former| **former != addr)
            {
                self.probes.ask(io.now, former);
            }
        }
        let problem = entry
            .zip(expected.filter(|expected| *expected != key))
            .map(|(entry, expected)| mismatch(entry, &addr, expected, key));
        self.finish_probe(io, addr, problem);
    }

    pub fn on_answer_applied(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        addr: Addr,
        reply: Result<Reply, Error>,
    ) {
        if let Ok(Reply::Synced(report)) = &reply {
            self.syncs.note(&addr, &report.changes);
        }
        let answered = |key: &NodeId| *key == io.me || io.links.is_connected_at(*key, &addr);
        if reply.is_ok() && self.probes.is_asked(&addr) && !ledger.bindings.get(&addr).is_some_and(answered) {
            // The list changed under the answer, so it says nothing about the entry as it is now.
            self.probes.probes.get_mut(&addr).expect("it is asked").busy = false;
            return self.probes.timers.set(addr, io.now);
        }
        self.finish_probe(io, addr, reply.err());
    }

    fn finish_probe(&mut self, io: &mut Io, addr: Addr, problem: Option<Error>) {
        let probe = self.probes.schedule(io, &addr);
        (probe.busy, probe.asked) = (false, false);
        let old = std::mem::replace(&mut probe.problem, problem.clone());
        if let Some(problem) = problem.filter(|new| old.is_none_or(|old| old.code() != new.code())) {
            match problem.code() {
                ErrorCode::KeyMismatch => self.raise(io, addr.to_string(), problem),
                _ => tracing::info!(%addr, "{problem}"),
            }
        }
        self.syncs.touch(Selector::Addr(addr));
    }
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
