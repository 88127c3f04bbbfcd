//! Copying a large ledger holds up nothing. A kernel does one thing at a time, so a heartbeat waits for
//! the step in hand and for what is ahead of it on the connection. These tests bound both, and count a
//! step's work by what it allocates.

use std::collections::VecDeque;
use std::time::Duration;

use moorline_kernel::api::{Principal, Reply, Request};
use moorline_kernel::backup::{Backup, Writer};
use moorline_kernel::base::{Name, Now, Site};
use moorline_kernel::format::Level;
use moorline_kernel::model::{Replicas, RuntimeKind, Spec};
use moorline_kernel::port::*;
use moorline_kernel::{Config, ControllerConfig, Founder, Kernel};

use crate::key;

const WORKLOADS: usize = 10_000;
const PAGE: usize = 4096;
/// The whole ledger is 600 pages, and many times that in memory.
const STEP: u64 = 50 * PAGE as u64;

/// A controller whose log commits at once and tells no other, and whose store never fails.
struct Rig {
    kernel: Kernel,
    now: Now,
    entries: Vec<Vec<u8>>,
    sent: VecDeque<Vec<u8>>,
    records: Records,
    reply: Option<Reply>,
    largest_step: u64,
}

impl Rig {
    fn new(me: u8, other: u8) -> Self {
        let founders = [1, 2].map(|n| Founder::new(&key(n), Name::lossy(&n.to_string()))).into();
        let controller = ControllerConfig {
            level: Level::CURRENT,
            blobs: vec![],
            founders,
            audit_span: 1 << 20,
            chunk_bytes: 1024,
            entry_bytes: moorline_kernel::limits::ENTRY_BYTES,
            page_bytes: PAGE,
            hooks: Default::default(),
        };
        let config = Config {
            member: None,
            site: Site(0),
            protocol: moorline_kernel::protocol::Protocol::CURRENT,
            identity: key(me),
            entropy: [me; 32],
            controller,
            host: None,
            seeds: vec![],
        };
        let (now, entries, sent, records) = Default::default();
        let kernel = Kernel::new(now, config, &records).unwrap();
        let mut rig = Self { kernel, now, entries, sent, records, reply: None, largest_step: 0 };
        rig.handle(Input::Net(NetEvent::Connected {
            site: Site(0),
            conn: ConnId(1),
            peer: key(other).id(),
            dial: None,
        }));
        rig
    }

    fn large_leader() -> Self {
        let mut leader = Self::new(1, 2);
        leader.handle(Input::Log(LogEvent::Leading { term: 1 }));
        leader.apply(0..WORKLOADS);
        // The receipt of that call, its events and its rows are each a large step of their own.
        leader.apply(0..1);
        (0..30).for_each(|_| leader.wait());
        leader.sent.clear();
        (0..50).for_each(|_| leader.wait());
        leader.largest_step = 0;
        leader
    }

    fn handle(&mut self, input: Input) {
        let step = allocation_counter::measure(|| {
            self.kernel.handle(self.now, input);
            self.kernel.flush(self.now);
        });
        self.largest_step = self.largest_step.max(step.bytes_total);
        while let Some(effect) = self.kernel.poll_effect() {
            match effect {
                Effect::Store(batch) => {
                    self.records.retain(|key, _| key[0] >= batch.clear_below);
                    for (key, value) in batch.changes.iter() {
                        match value {
                            Some(value) => self.records.insert(key.clone(), value.clone()),
                            None => self.records.remove(key),
                        };
                    }
                    self.handle(Input::Store(StoreEvent::Durable));
                }
                Effect::Log(LogCommand::Propose(bytes)) => {
                    self.entries.push(bytes.clone());
                    self.handle(Input::Log(LogEvent::Committed { index: self.entries.len() as u64, bytes }));
                }
                Effect::Log(LogCommand::Confirm { id, .. }) => {
                    self.handle(Input::Log(LogEvent::Confirmed { id, leading: true }))
                }
                Effect::Net(NetCommand::Send { bytes, .. }) => self.sent.push_back(bytes),
                Effect::Reply { reply, .. } => self.reply = Some(reply.unwrap()),
                _ => {}
            }
        }
    }

    fn wait(&mut self) {
        self.now.mono = self.now.mono + Duration::from_millis(100);
        self.handle(Input::Advertise("127.0.0.1:1".parse().unwrap()));
    }

    fn call(&mut self, request: Request) -> Reply {
        self.handle(Input::Call {
            id: CallId(1),
            principal: Principal::administrator("test"),
            request: Box::new(request),
        });
        self.reply.take().unwrap()
    }

    fn apply(&mut self, numbers: std::ops::Range<usize>) {
        let idle =
            |n| Spec { replicas: Replicas::Count(0), ..Spec::new(name(n), RuntimeKind::Task(name(0), None)) };
        self.call(Request::Apply {
            specs: numbers.map(idle).collect(),
            force: false,
            dry_run: false,
            terms: None,
        });
    }

    /// Removes one workload and adds two, ahead of and behind the page in hand. This is not counted.
    fn churn(&mut self, round: usize) {
        let largest_step = self.largest_step;
        self.call(Request::Unload { workload: name(round * 7 % WORKLOADS) });
        self.apply(WORKLOADS + 2 * round..WORKLOADS + 2 * round + 2);
        self.largest_step = largest_step;
    }

    fn hear(&mut self, other: &mut Self) {
        assert!(other.sent.iter().map(Vec::len).sum::<usize>() < 4 * PAGE, "too much is on the connection");
        while let Some(bytes) = other.sent.pop_front() {
            self.handle(Input::Net(NetEvent::Received { conn: ConnId(1), bytes }));
        }
    }
}

fn name(number: usize) -> Name {
    Name::lossy(&format!("w{number}"))
}

#[test]
fn a_controller_fetches_a_large_ledger_in_small_steps_while_the_leader_goes_on_writing() {
    let (mut leader, mut follower) = (Rig::large_leader(), Rig::new(2, 1));
    follower.handle(Input::Log(LogEvent::Committed { index: 1, bytes: leader.entries[0].clone() }));
    (0..20).for_each(|_| follower.wait());
    follower.handle(Input::Log(LogEvent::Behind));
    follower.hear(&mut leader);
    (0..5).for_each(|_| follower.wait());
    leader.hear(&mut follower);
    let (version, mut round) = (leader.kernel.ledger().unwrap().cluster.version, 0);
    while follower.kernel.ledger().unwrap().cluster.version < version {
        leader.hear(&mut follower);
        follower.hear(&mut leader);
        if round < 500 {
            leader.churn(round);
        }
        round += 1;
        assert!(round < 10_000, "it does not finish");
    }
    let steps = [leader.largest_step, follower.largest_step];
    assert!(round > 500 && steps.iter().all(|step| *step < STEP), "{round} rounds, {steps:?}");
    let stored = moorline_kernel::ledger::Ledger::load(&follower.records).unwrap();
    assert_eq!((stored.cluster.version, stored.workloads.len()), (version, WORKLOADS));

    // The log goes on from the snapshot, and both arrive at the same rows.
    for (index, bytes) in (1..).zip(leader.entries.clone()) {
        follower.handle(Input::Log(LogEvent::Committed { index, bytes }));
    }
    (0..20).for_each(|_| [&mut leader, &mut follower].into_iter().for_each(Rig::wait));
    assert!(leader.records.range(..vec![32]).eq(follower.records.range(..vec![32])));
}

#[test]
fn a_large_backup_is_made_in_small_steps_and_shows_one_moment() {
    let mut leader = Rig::large_leader();
    let entry = leader.entries.len() as u64;
    let Reply::Backup(first) = leader.call(Request::Backup) else { panic!() };
    let (mut writer, mut file) = Writer::begin(&key(1), key(9).id(), first.opening.unwrap().0, [1; 32]);
    file.extend(writer.rows(first.rows));
    let (mut next, mut round) = (first.more, 0);
    while let Some(more) = next {
        let Reply::Backup(page) = leader.call(Request::MoreBackup(more)) else { panic!() };
        file.extend(writer.rows(page.rows));
        next = page.more;
        leader.churn(round);
        round += 1;
    }
    assert!(round > 200 && leader.largest_step < STEP, "{round} rounds, {}", leader.largest_step);
    file.extend(writer.finish(&key(1), 0).0);
    let Backup { info, opened, .. } = Backup::read(&file[..], Some(&key(9)), &mut |_, _, _| Ok(())).unwrap();
    let (_, ledger) = opened.unwrap();
    assert_eq!((info.entry, info.workloads), (entry, WORKLOADS));
    assert_eq!((ledger.cluster.version.index, ledger.workloads.len()), (entry, WORKLOADS));
}
