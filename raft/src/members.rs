//! Brings the log's members to those that the kernel has asked for, one step at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::port::Members;
use openraft::{AsyncRuntime, ChangeMembers, EmptyNode};

use crate::executor::Executor;
use crate::machine::Raft;
use crate::types::{Membership, Voter};

/// The pause after a step was refused, as it is until the leader's first entry or the last change is committed.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct MemberChanges {
    /// With the term that they were asked for in.
    wanted: Option<(u64, Members)>,
    /// The step under way holds a clone.
    step: Arc<()>,
}

pub(crate) fn voters(ids: &BTreeSet<NodeId>) -> BTreeSet<Voter> {
    ids.iter().map(|id| Voter::from(*id)).collect()
}

impl MemberChanges {
    pub fn want(&mut self, wanted: Option<(u64, Members)>) {
        self.wanted = wanted;
    }

    /// Takes the next step, if this node still leads in that `term`. A node is a learner before it is a voter.
    pub fn flush(&mut self, executor: &Executor, raft: &Raft, term: Option<u64>, membership: &Membership) {
        self.wanted.take_if(|(asked_in, _)| Some(*asked_in) != term);
        let Some((_, wanted)) = self.wanted.as_ref().filter(|_| Arc::strong_count(&self.step) == 1) else {
            return;
        };
        let wanted_voters = voters(&wanted.voters);
        let all = &wanted_voters | &voters(&wanted.learners);
        let present: BTreeSet<_> = membership.nodes().map(|(id, _)| *id).collect();
        let change = if !all.is_subset(&present) {
            ChangeMembers::AddNodes((&all - &present).into_iter().map(|id| (id, EmptyNode {})).collect())
        } else if membership.get_joint_config()[..] != *std::slice::from_ref(&wanted_voters) {
            ChangeMembers::ReplaceAllVoters(wanted_voters)
        } else if present != all {
            ChangeMembers::RemoveNodes(&present - &all)
        } else {
            self.wanted = None;
            return;
        };
        let raft = raft.clone();
        let step = self.step.clone();
        executor.add(async move {
            if raft.change_membership(change, false).await.is_err() {
                Executor::sleep(RETRY).await;
            }
            drop(step);
        });
    }
}
