//! What the logs of one epoch have told their kernels, taken together, and the invariants of the log's own contract.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::port::Members;

use crate::base::Node;
use crate::base::findings::Findings;

/// Of two leaders in one term, the one with the greater key is the later.
pub(super) type Leadership = (u64, NodeId);

#[derive(Default)]
pub(super) struct History {
    entries: BTreeMap<u64, Vec<u8>>,
    /// The members as last committed, and the index of that entry.
    members: (u64, Members),
    latest: Option<Leadership>,
    /// When each proposal was made that has not been committed.
    proposed: BTreeMap<[u8; 32], Duration>,
    /// The confirmations that were asked for under a leadership that was over already.
    too_late: Vec<(Node, u64)>,
}

impl History {
    pub fn add_founder(&mut self, id: NodeId) {
        self.members.1.voters.insert(id);
    }

    pub fn entry(&self, index: u64) -> &[u8] {
        &self.entries[&index]
    }

    pub fn after(&self, index: u64) -> impl Iterator<Item = (&u64, &Vec<u8>)> {
        self.entries.range((Bound::Excluded(index), Bound::Unbounded))
    }

    pub fn last_index(&self) -> u64 {
        self.entries.last_key_value().map_or(0, |(index, _)| *index)
    }

    pub fn members(&self) -> &Members {
        &self.members.1
    }

    pub fn members_index(&self) -> u64 {
        self.members.0
    }

    /// Returns the members before, if these are news.
    pub fn on_members(&mut self, index: u64, members: &Members) -> Option<Members> {
        (index > self.members.0).then(|| std::mem::replace(&mut self.members, (index, members.clone())).1)
    }

    /// Returns the leadership before, if this one is later than any.
    pub fn on_leading(&mut self, leadership: Leadership) -> Option<Option<Leadership>> {
        (Some(leadership) > self.latest).then(|| self.latest.replace(leadership))
    }

    pub fn on_proposal(&mut self, now: Duration, bytes: &[u8]) {
        self.proposed.entry(blake3::hash(bytes).into()).or_insert(now);
    }

    /// A node whose ledger has reached `applied` is given an entry. If it is the first, returns when that was proposed.
    pub fn on_committed(
        &mut self,
        findings: &mut Findings,
        (node, applied): (Node, u64),
        index: u64,
        bytes: &[u8],
    ) -> Option<Duration> {
        let mut violate = |why| findings.violate("acknowledged-changes-survive", Some(node), why);
        if let Some((skipped, _)) = self.after(applied).next().filter(|(next, _)| **next < index) {
            violate(format!("it was given entry {index}, and never {skipped}"));
        }
        if index <= self.last_index() {
            if self.entries.get(&index).is_none_or(|known| known != bytes) {
                violate(format!("its entry {index} is not the one that was committed"));
            }
            return None;
        }
        self.entries.insert(index, bytes.to_vec());
        Some(self.proposed.remove(blake3::hash(bytes).as_bytes()).unwrap_or(findings.now()))
    }

    pub fn on_confirm(&mut self, node: Node, leadership: Leadership, id: u64) {
        if Some(leadership) < self.latest {
            self.too_late.push((node, id));
        }
    }

    pub fn on_confirmed(&mut self, findings: &mut Findings, node: Node, id: u64, leading: bool) {
        let was_too_late = self.too_late.extract_if(.., |asked| *asked == (node, id)).count() > 0;
        if was_too_late && leading {
            findings.violate(
                "deposed-leaders-know-it",
                Some(node),
                "it was confirmed after another had begun to lead".into(),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use moorline_kernel::base::Identity;

    use super::*;

    fn broken(act: impl FnOnce(&mut History, &mut Findings)) -> Option<String> {
        let mut history = History::default();
        let mut findings = Findings::new();
        findings.add_machine("c0");
        history.on_committed(&mut findings, (0, 0), 2, b"a");
        history.on_committed(&mut findings, (0, 2), 4, b"b");
        act(&mut history, &mut findings);
        findings.violation().map(|violation| violation.invariant.clone())
    }

    #[test]
    fn an_entry_that_differs_or_is_skipped_or_is_extra_is_caught() {
        let given = |applied, index, bytes| {
            broken(|history, findings| _ = history.on_committed(findings, (0, applied), index, bytes))
        };
        assert_eq!(given(2, 4, b"b"), None);
        for found in [given(0, 2, b"c"), given(0, 4, b"b"), given(2, 3, b"c")] {
            assert_eq!(found.unwrap(), "acknowledged-changes-survive");
        }
    }

    #[test]
    fn a_deposed_leader_that_is_confirmed_is_caught() {
        let id = Identity::from_secret(&[1; 32]).id();
        let found = broken(|history, findings| {
            history.on_leading((2, id));
            history.on_confirm(0, (1, id), 7);
            history.on_confirmed(findings, 0, 7, true);
        });
        assert_eq!(found.unwrap(), "deposed-leaders-know-it");
    }
}
