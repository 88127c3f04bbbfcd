//! `together_with` after the placement: an instance follows a workload that has gone to another host.

use std::collections::BTreeSet;

use crate::base::{Name, NodeId};
use crate::features::workloads::Phase;
use crate::ledger::Ledger;
use crate::scheduler::placement::Spread;

/// Workloads that are looked at to rule out a circle. One that follows more than this stays where it is.
const REACH: usize = 64;

/// Whether a workload that `name` must be together with runs elsewhere, and is not coming back to `node`.
pub(crate) fn has_left(ledger: &Ledger, name: &Name, company: &[&Spread], node: NodeId) -> bool {
    let left = |(other, spread): (&Name, &&Spread)| {
        !spread.is_on(node)
            && !ledger.reservations.of(node).has(other)
            && ledger.instances.of(other).any(|(_, row)| row.phase == Phase::Active)
    };
    !company.is_empty()
        && followed(ledger, name).iter().zip(company).any(left)
        && !may_follow_itself(ledger, name)
}

fn followed<'a>(ledger: &'a Ledger, name: &Name) -> &'a [Name] {
    ledger.workloads.get(name).map_or(&[], |row| &row.template().placement.together_with)
}

/// Workloads that follow one another in a circle could chase each other for ever.
fn may_follow_itself(ledger: &Ledger, name: &Name) -> bool {
    let mut seen = BTreeSet::new();
    let mut next = Vec::from_iter(followed(ledger, name));
    while let Some(other) = next.pop() {
        if other == name || seen.len() >= REACH {
            return true;
        } else if seen.insert(other) {
            next.extend(followed(ledger, other));
        }
    }
    false
}
