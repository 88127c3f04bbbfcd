//! Holds back a watched peer list that looks like an accident.
//!
//! A script that fails can leave a file that parses: `null`, or an error message. Such a list demotes every listed
//! host, and nobody in it answers. So a list that would demote them all is dialled first, and is applied only if a
//! host answers. The watcher asks again for as long as its list is held, which also tells a new leader of it.

use std::collections::{BTreeMap, BTreeSet};

use super::view::TrustView;
use crate::api::Reply;
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId};
use crate::cluster::{NodeKind, deposed};
use crate::io::Io;
use crate::limits;
use crate::model::{Caller, PeerEntry, PeerList, Tier};

/// By the controller that watches each.
#[derive(Default)]
pub(crate) struct PeerFiles(BTreeMap<NodeId, Suspect>);

struct Suspect {
    list: PeerList,
    dialling: Option<Dialling>,
    /// Nobody answered when it was last dialled.
    held: bool,
    /// The operator has applied a list since, which this one must not replace.
    overruled: bool,
}

struct Dialling {
    caller: Caller,
    actor: String,
    undialled: Vec<Addr>,
    deadline: Instant,
}

fn is_host(view: TrustView, key: NodeId) -> bool {
    view.nodes.get(&key).is_none_or(|row| row.kind == NodeKind::Host && !row.revoked)
}

/// Whether the list demotes every listed host, and names no other that is connected.
fn is_suspect(io: &Io, view: TrustView, list: &PeerList) -> bool {
    let hosts = |entries: &mut dyn Iterator<Item = &PeerEntry>| -> BTreeSet<NodeId> {
        entries.filter_map(|entry| view.trust.resolve(entry)).filter(|key| is_host(view, *key)).collect()
    };
    let mut trusted = hosts(&mut view.trust.peers().values());
    trusted.retain(|key| view.nodes.get(key).is_some_and(|row| row.tier > Tier::Discovered));
    let named = hosts(&mut list.entries().iter());
    !list.entries().is_empty()
        && !trusted.is_empty()
        && trusted.is_disjoint(&named)
        && !named.iter().any(|key| io.can_reach(*key))
}

fn held() -> Error {
    ErrorCode::Conflict.with(
        "the watched peer file is held: it would demote every listed host, and nobody in it answers. \
         Mend the file or, if that is meant, run `moorline peers apply` on it",
    )
}

/// A list that is to be applied, for the caller that watches its file.
pub(crate) struct Approved {
    pub caller: Caller,
    pub actor: String,
    pub list: PeerList,
}

impl PeerFiles {
    /// The caller's watched file now has this list.
    pub fn offer(
        &mut self,
        io: &mut Io,
        view: TrustView,
        (caller, actor): (Caller, String),
        list: PeerList,
    ) -> Option<Approved> {
        let before = self.withdraw(io, caller.node).filter(|before| before.list == list);
        if view.trust.knows_file(caller.node, &list) || before.as_ref().is_some_and(|before| before.overruled)
        {
            io.answer(caller, Ok(Reply::Done));
            return None;
        } else if !is_suspect(io, view, &list) {
            return Some(Approved { caller, actor, list });
        }
        let undialled = list.entries().iter().filter_map(PeerEntry::addr).cloned().collect();
        let dialling = Some(Dialling { caller, actor, undialled, deadline: io.now + limits::DIAL_DEADLINE });
        let held = before.is_some_and(|before| before.held);
        self.0.insert(caller.node, Suspect { list, dialling, held, overruled: false });
        None
    }

    fn withdraw(&mut self, io: &mut Io, watcher: NodeId) -> Option<Suspect> {
        let mut suspect = self.0.remove(&watcher)?;
        if let Some(dialling) = suspect.dialling.take() {
            io.answer(dialling.caller, Ok(Reply::Done));
        }
        Some(suspect)
    }

    /// The operator has applied a list by hand.
    pub fn overrule(&mut self, io: &mut Io) {
        for suspect in self.0.values_mut() {
            suspect.overruled = true;
            if let Some(dialling) = suspect.dialling.take() {
                io.answer(dialling.caller, Ok(Reply::Done));
            }
        }
    }

    pub fn on_answered(&mut self, io: &Io, view: TrustView, addr: &Addr, key: NodeId) -> Vec<Approved> {
        if key == io.me || !is_host(view, key) {
            return Vec::new();
        }
        let fits = |entry: &PeerEntry| entry.addr() == Some(addr) && entry.key().is_none_or(|pin| pin == key);
        let vouched =
            |_: &NodeId, one: &mut Suspect| one.dialling.is_some() && one.list.entries().iter().any(fits);
        let approve = |(_, Suspect { list, dialling, .. })| {
            let Dialling { caller, actor, .. } = dialling.expect("it is being dialled");
            Approved { caller, actor, list }
        };
        self.0.extract_if(.., vouched).map(approve).collect()
    }

    pub fn flush(&mut self, io: &mut Io) {
        for suspect in self.0.values_mut() {
            if let Some(dialling) = suspect.dialling.take_if(|dialling| dialling.deadline <= io.now) {
                suspect.held = true;
                io.answer(dialling.caller, Err(held()));
            }
            while io.links.can_dial()
                && let Some(addr) = suspect.dialling.as_mut().and_then(|dialling| dialling.undialled.pop())
            {
                io.links.dial(io.now, addr);
            }
        }
    }

    pub fn problem(&self, watcher: NodeId) -> Option<Error> {
        self.0.get(&watcher).filter(|suspect| suspect.held && !suspect.overruled).map(|_| held())
    }

    pub fn abandon(&mut self, io: &mut Io) {
        for dialling in self.0.values_mut().filter_map(|suspect| suspect.dialling.take()) {
            io.answer(dialling.caller, Err(deposed()));
        }
    }
}
