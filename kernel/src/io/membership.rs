//! The latest membership that this node has verified, which decides whom its hosts obey and whether it is
//! a controller itself.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use super::journal::{Journal, read_rows};
use crate::base::{ClusterId, Error, NodeId};
use crate::format::TableId;
use crate::limits;
use crate::model::{Chain, Endorsed, Membership, Version};
use crate::port::Records;

#[derive(Debug, Default, Encode, Decode)]
pub(crate) struct VerifiedMembership {
    /// While it is absent, those that the owner named are the controllers.
    #[n(0)]
    known: Option<(ClusterId, Membership)>,
    /// The membership in which this node agreed to be a controller. A node that has lost its disk has forgotten its
    /// votes along with this, and so must not act as the member that the membership still shows.
    #[n(1)]
    accepted: Option<Version>,
    /// Signed memberships, for a host that still takes this node for a controller, and knows no other address.
    #[n(2)]
    links: BTreeMap<Version, Endorsed>,
}

impl VerifiedMembership {
    pub fn load(records: &Records) -> Result<Self, Error> {
        let stored = read_rows(records, TableId::VerifiedMembership).next().transpose()?;
        Ok(stored.map_or_else(Self::default, |((), membership)| membership))
    }

    fn save(&self, journal: &mut Journal) {
        journal.write(TableId::VerifiedMembership, &(), Some(self));
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.known.as_ref().map(|(cluster, _)| *cluster)
    }

    pub fn membership(&self) -> Option<&Membership> {
        self.known.as_ref().map(|(_, membership)| membership)
    }

    pub fn version(&self) -> Version {
        self.membership().map(|membership| membership.version).unwrap_or_default()
    }

    /// Whether this node is a controller. A `founder` is one that was started as a controller.
    pub fn is_member(&self, me: NodeId, founder: bool) -> bool {
        let Some(membership) = self.membership() else { return founder };
        let mine = self.accepted.or(founder.then(Version::default));
        membership.members.get(&me).is_some_and(|member| Some(member.since) == mine)
    }

    /// Whether it became a controller by invitation.
    pub fn has_joined(&self) -> bool {
        self.accepted.is_some_and(|since| since > Version::default())
    }

    /// This node is one of the founders in `membership`.
    pub fn found(&mut self, journal: &mut Journal, cluster: ClusterId, membership: Membership) {
        self.accepted = Some(membership.version);
        self.known = Some((cluster, membership));
        self.save(journal);
    }

    pub fn accept(&mut self, journal: &mut Journal, member: Version) {
        self.accepted = Some(member);
        self.save(journal);
    }

    /// Takes a membership that needs no proof, unless a later one is known.
    pub fn adopt(&mut self, journal: &mut Journal, cluster: ClusterId, membership: &Membership) {
        if membership.version > self.version() {
            tracing::info!(controllers = membership.members.len(), "the controllers have changed");
            self.known = Some((cluster, membership.clone()));
            self.save(journal);
        }
    }

    /// Follows the chain as far as each membership is signed by a controller of the one before. With no
    /// membership yet, `named` says whose signature can begin it.
    pub fn follow(&mut self, journal: &mut Journal, chain: &Chain, named: impl Fn(NodeId) -> bool) {
        if self.cluster().is_some_and(|cluster| cluster != chain.cluster) {
            return;
        }
        for link in chain.links.iter().take(limits::MEMBERSHIPS) {
            let trusted =
                |signer| self.membership().map_or_else(|| named(signer), |r| r.members.contains_key(&signer));
            let signature =
                link.signatures.iter().find(|(signer, _)| link.version > self.version() && trusted(*signer));
            if let Some(membership) =
                signature.and_then(|(signer, signed)| signed.open(*signer, chain.cluster))
                && membership.version > self.version()
            {
                self.keep([(membership.version, link.clone())]);
                self.adopt(journal, chain.cluster, &membership);
            }
        }
    }

    fn keep(&mut self, links: impl IntoIterator<Item = (Version, Endorsed)>) {
        self.links.extend(links);
        while self.links.len() > limits::MEMBERSHIPS {
            self.links.pop_first();
        }
    }

    /// Takes over the chain from a ledger that is about to be erased.
    pub fn inherit(&mut self, journal: &mut Journal, links: &BTreeMap<Version, Endorsed>) {
        self.keep(links.clone());
        self.save(journal);
    }

    /// What a former controller can tell a host that knows the membership `known`.
    pub fn chain_after(&self, known: Version) -> Option<Chain> {
        let cluster = self.cluster().filter(|_| known < self.version())?;
        Some(Chain::after(cluster, &self.links, known))
    }

    /// The owner has named other controllers, which outranks what was learned from the old ones.
    pub fn reset(&mut self, journal: &mut Journal) {
        *self = Self::default();
        self.save(journal);
    }
}
