//! The wiring between a leader's parts that read peer files, dial the listed peers, and answer for a sync.

use super::proposals::{Proposals, Waiter};
use crate::api::{Reply, SyncReport};
use crate::base::{Addr, Error, Instant, NodeId};
use crate::cluster::{Fleet, News};
use crate::features::trust::{Approved, PeerFiles, Probes, Scope, Syncs, TrustCommand, TrustView};
use crate::io::Io;
use crate::ledger::Command;
use crate::model::{Caller, PeerList};

#[derive(Default)]
pub(super) struct TrustWork {
    probes: Probes,
    syncs: Syncs,
    peer_files: PeerFiles,
}

impl TrustWork {
    pub fn probes(&self) -> &Probes {
        &self.probes
    }

    pub fn peer_files(&self) -> &PeerFiles {
        &self.peer_files
    }

    pub fn probe_listed(&mut self, io: &mut Io, view: TrustView) {
        self.probes.probe_listed(io, view);
    }

    pub fn probe(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet, node: NodeId) {
        self.probes.probe_node(io, view, fleet, node);
    }

    pub fn on_lost(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet, node: NodeId) {
        self.probes.probe_node(io, view, fleet, node);
        self.syncs.touch_node(view, node);
    }

    pub fn on_news(&mut self, io: &Io, view: TrustView, news: &News) {
        match *news {
            News::SessionBegan(node) => {
                self.probes.on_session(view, node);
                self.syncs.touch_node(view, node);
            }
            News::Changed(node) | News::Problem(node) => self.syncs.touch_node(view, node),
            News::Impersonated(node) => self.probes.seek_original(io, view, node),
            News::Refusal { .. } => {}
        }
    }

    /// A dial has ended.
    pub fn on_answered(
        &mut self,
        io: &mut Io,
        view: TrustView,
        fleet: &mut Fleet,
        proposals: &mut Proposals,
        (addr, result): (Addr, Result<NodeId, Error>),
    ) {
        if let Ok(key) = result {
            for approved in self.peer_files.on_answered(io, view, &addr, key) {
                propose_file(proposals, approved);
            }
        }
        if let Some(command) = self.probes.on_answered(io, view, fleet, addr.clone(), result) {
            proposals.push(None, Command::Trust(command), Waiter::Answer(addr));
        }
    }

    /// What a dial found is in the ledger.
    pub fn on_answer_applied(
        &mut self,
        io: &mut Io,
        view: TrustView,
        fleet: &mut Fleet,
        addr: Addr,
        reply: Result<Reply, Error>,
    ) {
        if let Ok(Reply::Synced(report)) = &reply {
            self.syncs.note(&addr, &report.changes);
        }
        self.probes.on_answer_applied(io, view, fleet, addr, reply);
    }

    pub fn offer_file(
        &mut self,
        io: &mut Io,
        view: TrustView,
        proposals: &mut Proposals,
        asker: (Caller, String),
        list: PeerList,
    ) {
        if let Some(approved) = self.peer_files.offer(io, view, asker, list) {
            propose_file(proposals, approved);
        }
    }

    /// A whole list that an operator gives takes the place of any file that waits.
    pub fn on_command(&mut self, io: &mut Io, command: &TrustCommand) {
        if matches!(command, TrustCommand::SetPeers { .. } | TrustCommand::SetPeersFromFile { .. }) {
            self.peer_files.overrule(io);
        }
    }

    /// The change is in the ledger, and its caller now waits for the dials.
    pub fn begin_sync(
        &mut self,
        io: &mut Io,
        view: TrustView,
        fleet: &mut Fleet,
        (caller, scope): (Caller, Scope),
        report: SyncReport,
    ) {
        self.syncs.begin(io, view, (fleet, &mut self.probes), caller, scope, report);
    }

    pub fn flush(&mut self, io: &mut Io, view: TrustView, fleet: &Fleet) {
        self.probes.flush(io, view, fleet);
        self.syncs.flush(io, view, fleet, &mut self.probes);
        self.peer_files.flush(io);
    }

    pub fn abandon(mut self, io: &mut Io) {
        self.syncs.abandon(io);
        self.peer_files.abandon(io);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.probes.deadline()
    }
}

fn propose_file(proposals: &mut Proposals, Approved { caller, actor, list }: Approved) {
    let command = Command::Trust(TrustCommand::SetPeersFromFile { list, watcher: caller.node });
    proposals.push(Some(actor), command, Waiter::Sync(caller, Scope::All));
}
