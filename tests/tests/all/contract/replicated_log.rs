//! The log on three nodes. The test carries their messages, as their kernels would.

use std::time::Duration;

use futures::future::select_all;
use moorline::NodeId;
use moorline_kernel::model::Version;
use moorline_kernel::port::{Input, LogCommand, LogEvent, Members};

use super::{Machine, Rig, on_both};

on_both!(
    three_logs_keep_one_order_across_the_loss_of_their_leader,
    a_leader_without_a_quorum_commits_and_confirms_nothing,
    a_log_that_lacks_compacted_entries_goes_on_from_its_store,
    a_leader_can_be_removed,
);

struct Group(Vec<Member>);

struct Member {
    machine: Machine,
    term: Option<u64>,
    members: Members,
    entries: Vec<(u64, Vec<u8>)>,
    others: Vec<LogEvent>,
}

impl Group {
    async fn found(rig: &Rig) -> Self {
        let mut group = Self(Vec::new());
        group.open(rig, "c").await;
        group
    }

    async fn of_three(rig: &Rig) -> Self {
        let mut group = Self::found(rig).await;
        for name in ["h1", "h2"] {
            group
                .open(rig, name)
                .await
                .submit(LogCommand::Open { applied: Version::default(), founders: Default::default() });
            group.add_the_last_member().await;
        }
        group
    }

    async fn open(&mut self, rig: &Rig, name: &str) -> &mut dyn moorline::ports::Port<LogCommand> {
        let (machine, (term, members, entries, others)) = (rig.open(name).await, Default::default());
        self.0.push(Member { machine, term, members, entries, others });
        &mut *self.0.last_mut().unwrap().machine.log
    }

    fn ids(&self) -> Vec<NodeId> {
        self.0.iter().map(|member| member.machine.id).collect()
    }

    /// Carries messages until `done`, or for at most `limit`. Says whether it was done.
    async fn run(&mut self, limit: Duration, done: impl Fn(&[Member]) -> bool) -> bool {
        let carry = async {
            while !done(&self.0) {
                let (input, at, _) =
                    select_all(self.0.iter_mut().map(|m| Box::pin(m.machine.inputs.next()))).await;
                let (Some(Input::Log(event)), member) = (input, &mut self.0[at]) else { continue };
                match event {
                    LogEvent::Leading { term } => member.term = Some(term),
                    LogEvent::Following { .. } => member.term = None,
                    LogEvent::Members(members) => member.members = members,
                    LogEvent::Committed { index, bytes } => member.entries.push((index, bytes)),
                    LogEvent::Send { to, bytes } => {
                        let from = member.machine.id;
                        if let Some(to) = self.0.iter_mut().find(|member| member.machine.id == to) {
                            to.machine.log.submit(LogCommand::Receive { from, bytes });
                        }
                    }
                    other => member.others.push(other),
                }
            }
        };
        tokio::time::timeout(limit, carry).await.is_ok()
    }

    async fn until(&mut self, what: &str, done: impl Fn(&[Member]) -> bool) {
        assert!(self.run(Duration::from_secs(60), done).await, "gave up waiting for {what}");
    }

    async fn leader(&mut self) -> (usize, u64) {
        self.until("a leader", |all| all.iter().any(|member| member.term.is_some())).await;
        self.0
            .iter()
            .enumerate()
            .filter_map(|(at, member)| Some((at, member.term?)))
            .max_by_key(|(_, term)| *term)
            .unwrap()
    }

    async fn set_members(&mut self, voters: &[NodeId], learners: &[NodeId]) {
        let members = Members {
            voters: voters.iter().copied().collect(),
            learners: learners.iter().copied().collect(),
        };
        for _ in 0..30 {
            let (leader, term) = self.leader().await;
            self.0[leader].machine.log.submit(LogCommand::SetMembers { term, members: members.clone() });
            if self
                .run(Duration::from_secs(2), |all| all.iter().any(|member| member.members == members))
                .await
            {
                return;
            }
        }
        panic!("the members never became {members:?}");
    }

    async fn add_the_last_member(&mut self) {
        let ids = self.ids();
        let (old, new) = ids.split_at(ids.len() - 1);
        self.set_members(old, new).await;
        self.set_members(&ids, &[]).await;
    }

    /// Proposes until every log has it. A proposal may be lost, as in an election on a busy machine.
    async fn commit(&mut self, bytes: Vec<u8>) {
        for _ in 0..30 {
            let (leader, _) = self.leader().await;
            self.0[leader].machine.log.submit(LogCommand::Propose(bytes.clone()));
            let has = |member: &Member| member.entries.last().is_some_and(|entry| entry.1 == bytes);
            if self.run(Duration::from_secs(2), |all| all.iter().all(has)).await {
                return;
            }
        }
        panic!("it was never committed");
    }
}

async fn three_logs_keep_one_order_across_the_loss_of_their_leader(rig: &Rig) {
    let mut group = Group::of_three(rig).await;
    for number in 0..10 {
        group.commit(vec![number; 1 + usize::from(number) * 100_000]).await;
    }
    let (leader, term) = group.leader().await;
    let Member { machine, entries, .. } = group.0.remove(leader);
    machine.close().await;
    group.commit(vec![99]).await;
    assert!(group.leader().await.1 > term);
    assert!(group.0[0].entries == group.0[1].entries && group.0[0].entries.starts_with(&entries));

    group.open(rig, ["c", "h1", "h2"][leader]).await;
    group.until("it to catch up", |all| all[2].entries == all[0].entries).await;
}

async fn a_leader_without_a_quorum_commits_and_confirms_nothing(rig: &Rig) {
    let mut group = Group::of_three(rig).await;
    group.commit(vec![1]).await;
    let (leader, term) = group.leader().await;
    group.0.swap(0, leader);
    for (id, leading) in [(1, true), (2, false)] {
        group.0.pop().unwrap().machine.close().await;
        group.0[0].machine.log.submit(LogCommand::Confirm { id, term });
        group.until("an answer", |all| !all[0].others.is_empty()).await;
        assert_eq!(group.0[0].others.pop(), Some(LogEvent::Confirmed { id, leading }));
    }
    group.0[0].machine.log.submit(LogCommand::Propose(vec![2]));
    assert!(
        !group.run(Duration::from_secs(1), |all| all[0].entries.iter().any(|entry| entry.1 == [2])).await
    );
}

async fn a_log_that_lacks_compacted_entries_goes_on_from_its_store(rig: &Rig) {
    let mut group = Group::found(rig).await;
    for number in 0..600u32 {
        group.commit(number.to_le_bytes().to_vec()).await;
    }
    let index = group.0[0].entries.last().unwrap().0;
    group.0[0].machine.log.submit(LogCommand::Compact { index });
    group.run(Duration::from_millis(500), |_| false).await;
    group
        .open(rig, "h1")
        .await
        .submit(LogCommand::Open { applied: Version::default(), founders: Default::default() });
    let ids = group.ids();
    group.set_members(&ids[..1], &ids[1..]).await;
    group.until("it to find itself behind", |all| all[1].others.contains(&LogEvent::Behind)).await;
    assert_eq!(group.0[1].entries, []);

    group.0[1].machine.log.submit(LogCommand::Compact { index });
    group.commit(vec![1]).await;
    assert!(group.0[1].entries.iter().all(|entry| entry.0 > index));
}

async fn a_leader_can_be_removed(rig: &Rig) {
    let mut group = Group::of_three(rig).await;
    let ((leader, _), mut ids) = (group.leader().await, group.ids());
    ids.remove(leader);
    group.set_members(&ids, &[]).await;
    group
        .until("another leader", |all| all.iter().any(|m| m.term.is_some() && ids.contains(&m.machine.id)))
        .await;
    group.0.remove(leader).machine.close().await;
    group.commit(vec![1]).await;
}
