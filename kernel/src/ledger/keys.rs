//! What can befall a node's key: it is revoked, or it turns up at another site.

use super::{Cause, Ledger, NodeKind, NodeRow, Phase, Step};
use crate::base::{Error, ErrorCode, Name, NodeId, Site};
use crate::model::{Fence, Outcome, Tier};

impl Ledger {
    pub fn is_revoked(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|row| row.revoked)
    }

    pub(crate) fn check_not_revoked(&self, node: NodeId) -> Result<(), Error> {
        if self.is_revoked(node) { Err(revoked(node)) } else { Ok(()) }
    }

    /// The row stays, under a name that nobody wants, so that nothing can make the key known afresh.
    pub(super) fn revoke(&mut self, step: &mut Step, node: NodeId) -> Result<(), Error> {
        let name = self.name_of(node);
        match self.nodes.get(&node) {
            Some(row) if row.revoked => return Ok(()),
            Some(row) if row.kind == NodeKind::Controller => {
                return Err(ErrorCode::Conflict.with(format!(
                    "{name} is a controller; run `moorline controllers remove {name}` first"
                )));
            }
            Some(row) if row.kind != NodeKind::Host => {
                return Err(ErrorCode::Conflict
                    .with(format!("{name} is a Seed, whose key is its controller's; demote it instead")));
            }
            row => self.check_room(usize::from(row.is_none()), 0)?,
        }
        // The keys of a former controller's Seeds follow from its own.
        let owned = |(_, row): &(&NodeId, &NodeRow)| {
            !row.revoked && matches!(row.kind, NodeKind::Seed { owner, .. } if owner == node)
        };
        for key in self.nodes.iter().filter(owned).map(|(id, _)| *id).chain([node]).collect::<Vec<_>>() {
            self.shut_out(step, key);
        }
        Ok(())
    }

    fn shut_out(&mut self, step: &mut Step, node: NodeId) {
        let name = self.name_of(node);
        self.note_revocation(step, node);
        self.set_tier(step, node, Tier::Discovered);
        let row = self.node_mut(step, node);
        (row.revoked, row.invited, row.hold, row.unsurveyed) = (true, false, None, false);
        self.rename(step, node, &Name::lossy(&format!("revoked.{name}")));
        self.record(step, "revoke", &node.to_string(), format!("the key of {name}"));

        // Its word no longer counts. Exclusive work has to wait for its lease; the rest can be written off.
        for (fence, exclusive) in self.unended_on(node) {
            self.retract(step, fence, Cause::Revoked, Cause::Revoked);
            if !exclusive {
                self.end_instance(step, fence, Outcome::Stopped);
            }
        }

        self.abandon_volumes(step, node);
        // A successor that came first had to take a suffix.
        let heir = self.nodes.iter().find(|(_, row)| {
            row.tier > Tier::Discovered && row.facts.as_ref().is_some_and(|facts| facts.name == name)
        });
        if let Some((&heir, _)) = heir {
            self.rename(step, heir, &name);
        }
    }

    /// The machine has rebooted, or this is a copy of it. In the second case the original may be running
    /// its exclusive instances still, whatever the copy says, so only their leases can end them.
    pub(super) fn arrive(
        &mut self,
        step: &mut Step,
        node: NodeId,
        site: Site,
        vouched: bool,
    ) -> Result<(), Error> {
        self.known(node)?;
        if self.node_mut(step, node).site.replace(site).is_none_or(|old| old == site) || vouched {
            return Ok(());
        }
        let since = self.cluster.version;
        for (fence, _) in self.unended_on(node).into_iter().filter(|(_, exclusive)| *exclusive) {
            self.instances.get_mut(&fence).expect("it is indexed").phase =
                Phase::Stopping { since, cause: Cause::Displaced };
            self.changed_instance(step, fence, "retract", format!("fence {fence}: {}", Cause::Displaced));
        }
        Ok(())
    }

    /// Each with whether it is exclusive.
    pub(super) fn unended_on(&self, node: NodeId) -> Vec<(Fence, bool)> {
        self.instances_on(node)
            .filter(|(_, row)| !row.is_ended())
            .map(|(fence, row)| (fence, row.lease.is_some()))
            .collect()
    }
}

pub(crate) fn revoked(node: NodeId) -> Error {
    ErrorCode::Revoked.with(format!(
        "the key {node} was revoked; to use that machine again, run `moorline id --reset` there, and join anew"
    ))
}
