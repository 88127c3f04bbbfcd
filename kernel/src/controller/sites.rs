//! Which of the processes that could hold a key the leader works with. The links tell twins from a reboot;
//! the ledger records the site, so that the choice and its consequences outlast the leader.

use std::time::Duration;

use super::fleet::Contact;
use super::leader::Leader;
use crate::base::{Error, ErrorCode, Instant, NodeId, Site};
use crate::io::Io;
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{PeerEntry, Presence};

/// How long a new leader gives the recorded site to connect, before it takes another for a reboot.
const FIRST_CALL: Duration = Duration::from_millis(1500);
/// A conflict that comes back within this time is the same one. A known twin waits as long to take over.
const EPISODE: Duration = Duration::from_secs(60);

impl Leader {
    /// Whether the node has turned up at another site than the recorded one, and must not be greeted yet.
    pub fn holds_off(&mut self, io: &Io, ledger: &Ledger, node: NodeId) -> bool {
        let (contact, site) = (&self.fleet.contacts[&node], io.links.site(node));
        let Some(row) = ledger.nodes.get(&node).filter(|row| row.site.is_some()) else { return false };
        if contact.live.is_none() && contact.site.is_some_and(|arriving| Some(arriving) != row.site) {
            return true;
        }
        if site.is_none() || site == row.site {
            return false;
        }
        let grace = if let Presence::Restarting { grace } = row.presence { grace } else { Duration::ZERO };
        let twin =
            contact.twin.is_some_and(|(twin, at)| Some(twin) == site && io.now < at + EPISODE.max(grace));
        if twin {
            // The key is connected, so nothing else would look for the original.
            let addrs = ledger.entries_of(node).filter_map(PeerEntry::addr);
            addrs
                .filter(|addr| !io.links.is_connected_at(node, addr))
                .for_each(|addr| self.probes.ask(io.now, addr));
        }
        twin || io.now < self.began + FIRST_CALL
    }

    /// Whether a session may begin now. If not, the host is greeted again once its new site is recorded.
    pub fn may_begin(&mut self, io: &Io, ledger: &Ledger, node: NodeId) -> bool {
        if self.holds_off(io, ledger, node) {
            return false;
        }
        let contact = self.fleet.contacts.get_mut(&node).expect("it was greeted");
        contact.site = if node == io.me { Some(io.site) } else { io.links.site(node) };
        let moved = contact.site.zip(recorded(ledger, node)).is_some_and(|(new, old)| new != old);
        if moved {
            contact.live = None;
            self.fleet.spoke.insert(node);
        }
        !moved
    }

    pub fn on_twins(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        let (Some(contact), Some(heir)) = (self.fleet.contacts.get_mut(&node), io.links.heir(node)) else {
            return;
        };
        let seated = io.links.site(node);
        let known_twin = contact.twin.is_some_and(|(twin, _)| Some(twin) == seated);
        if contact.site != seated && (known_twin || recorded(ledger, node) == Some(heir)) {
            // The copy was only quicker to find this leader, or was there while the original restarted.
            return io.links.unseat(node);
        }
        io.links.rebuff(node);
        let known = contact.twin.replace((heir, io.now)).is_some_and(|(_, last)| io.now < last + EPISODE);
        if !known && ledger.nodes.contains_key(&node) {
            self.raise(io, node.to_string(), duplicate(node));
        }
    }
}

pub(super) fn recorded(ledger: &Ledger, node: NodeId) -> Option<Site> {
    ledger.nodes.get(&node)?.site
}

/// It is shown for a little longer than it was seen, since a twin that is turned away connects afresh.
pub(super) fn conflict(now: Instant, node: NodeId, contact: &Contact) -> Option<Error> {
    contact.twin.filter(|(_, at)| now < *at + limits::HEARTBEAT * 3).map(|_| duplicate(node))
}

fn duplicate(node: NodeId) -> Error {
    ErrorCode::DuplicateIdentity.with(format!(
        "two live nodes have the key {node}, as after cloning a disk. The first keeps its work, and the other \
         gets none and says so in its log. Stop that one, run `moorline id --reset` there, and join it again"
    ))
}
