//! Which of the processes that could hold a key the leader works with. The links tell twins from a reboot;
//! the ledger records the site, so that the choice and its consequences outlast the leader.

use std::time::Duration;

use super::leader::Leader;
use crate::base::{Error, ErrorCode, NodeId, Site};
use crate::io::Io;
use crate::ledger::Ledger;

/// How long a new leader gives the recorded site to connect, before it takes another for a reboot.
const FIRST_CALL: Duration = Duration::from_millis(1500);
/// A conflict that comes back within this time is the same one.
const EPISODE: Duration = Duration::from_secs(60);

impl Leader {
    /// Whether a session may begin now. If not, the host is greeted again once its new site is recorded.
    pub fn may_begin(&mut self, io: &Io, ledger: &Ledger, node: NodeId) -> bool {
        let own = node == io.me;
        let (site, recorded) =
            (if own { Some(io.site) } else { io.links.site(node) }, recorded(ledger, node));
        let moved = recorded.is_some() && site.is_some() && site != recorded;
        if moved && !own && io.now < self.began + FIRST_CALL {
            return false;
        }
        let contact = self.fleet.contacts.get_mut(&node).expect("it was greeted");
        contact.site = site;
        if moved {
            contact.live = None;
            self.fleet.spoke.insert(node);
        }
        !moved
    }

    pub fn is_arriving(&self, ledger: &Ledger, node: NodeId) -> bool {
        let contact = &self.fleet.contacts[&node];
        contact.live.is_none()
            && contact.site.zip(recorded(ledger, node)).is_some_and(|(new, old)| new != old)
    }

    pub fn on_twins(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        let Some(contact) = self.fleet.contacts.get_mut(&node) else { return };
        let recorded = recorded(ledger, node);
        if contact.site.is_none() && recorded.is_some() && io.links.heir(node) == recorded {
            // The copy was only quicker to find this leader.
            return io.links.unseat(node);
        }
        io.links.rebuff(node);
        let known = contact.twins_at.replace(io.now).is_some_and(|last| io.now < last + EPISODE);
        if !known && ledger.nodes.contains_key(&node) {
            self.raise(io, node.to_string(), duplicate(node));
        }
    }
}

pub(super) fn recorded(ledger: &Ledger, node: NodeId) -> Option<Site> {
    ledger.nodes.get(&node)?.site
}

pub(super) fn duplicate(node: NodeId) -> Error {
    ErrorCode::DuplicateIdentity.with(format!(
        "two live nodes have the key {node}, as after cloning a disk. The first keeps its work, and the other \
         gets none and says so in its log. Stop that one, run `moorline id --reset` there, and join it again"
    ))
}
