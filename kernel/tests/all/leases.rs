//! The edges of a lease, to the millisecond: when a host takes one, and when a leader gives one.

use std::time::Duration;

use moorline_kernel::api::{Principal, Reply, Request};
use moorline_kernel::base::{ErrorCode, Instant};
use moorline_kernel::ledger::{CallKey, Caller};
use moorline_kernel::model::{Fence, Session};
use moorline_kernel::port::*;
use moorline_kernel::wire::*;

use crate::bench::*;
use crate::key;

/// A host with exclusive work under a lease of 20 s, which it stops 2 s early.
struct Owner(Bench, Session);

impl Owner {
    fn new() -> Self {
        let mut host = Bench::new(HOST);
        let session = host.greet(CONTROLLER, CLUSTER, 1).unwrap();
        let mut desired = desired(session, 5, 1, |_| {});
        desired.run[0].lease = Some(Duration::from_secs(20));
        host.assign(CONTROLLER, &key(CONTROLLER), CLUSTER, &desired);
        Self(host, session)
    }

    /// The number of the heartbeat that it sends after this long.
    fn asks_after(&mut self, ms: u64) -> u64 {
        self.0.wait(ms);
        let number = |sent| match sent {
            Message::ToController(ToController::Heartbeat(beat)) => Some(beat.seq),
            _ => None,
        };
        self.0.sent.drain(..).filter_map(number).next_back().unwrap()
    }

    fn grant(&mut self, seq: u64) {
        let lease = ToHost::Lease { session: self.1, seq, fences: vec![Fence::new(1)] };
        self.0.receive(CONTROLLER, Message::ToHost(lease));
    }

    /// When the runtime was told to stop, and to kill, in milliseconds.
    fn leases(&self) -> Vec<(u128, u128)> {
        let ms = |at: Instant| (at - Instant::default()).as_millis();
        self.0.leases.iter().map(|lease| (ms(lease.stop_at), ms(lease.kill_at))).collect()
    }
}

#[test]
fn a_lease_counts_from_the_request_and_only_a_later_one_replaces_it() {
    let mut owner = Owner::new();
    let seqs = [0, 1000, 1000].map(|ms| owner.asks_after(ms));
    assert_eq!(owner.0.started, [0; 0]);
    owner.0.wait(500);
    [1, 1, 0, 2].into_iter().for_each(|beat| owner.grant(seqs[beat]));
    assert_eq!(owner.leases(), [(19_000, 21_000), (20_000, 22_000)]);
}

#[test]
fn a_grant_that_has_run_out_on_its_way_starts_nothing_and_spoils_no_later_one() {
    for (delay, started) in [(17_999, 1), (18_000, 0), (18_001, 0)] {
        let mut owner = Owner::new();
        let seq = owner.asks_after(0);
        owner.0.now.mono = owner.0.now.mono + Duration::from_millis(delay);
        owner.grant(seq);
        assert_eq!((owner.0.started.len(), owner.leases().len()), (started, started), "{delay}");
        let next = owner.asks_after(1000);
        owner.grant(next);
        assert!(started == 1 || owner.0.started.len() == 1, "{delay}");
    }
}

#[test]
fn a_host_that_was_paused_past_its_lease_does_not_take_up_the_renewal_that_waited() {
    for (pause, leases) in [(16_999, 2), (17_000, 1), (17_001, 1)] {
        let mut owner = Owner::new();
        let first = owner.asks_after(0);
        owner.grant(first);
        let second = owner.asks_after(1000);
        owner.0.now.mono = owner.0.now.mono + Duration::from_millis(pause);
        owner.grant(second);
        assert_eq!(owner.leases().len(), leases, "{pause}");
    }
}

fn unconfirmed_leader() -> Bench {
    let mut leader = Bench::new(CONTROLLER);
    leader.wait(1000);
    leader.rounds = Some(vec![]);
    leader
}

fn rounds(leader: &Bench) -> Vec<u64> {
    leader.rounds.clone().unwrap()
}

fn outcomes(leader: &Bench) -> Vec<Result<&Reply, ErrorCode>> {
    leader.replies.iter().map(|reply| reply.as_ref().map_err(|error| error.code())).collect()
}

#[test]
fn a_read_waits_for_a_round_that_began_after_it_and_a_slow_round_holds_up_the_next_only_briefly() {
    let mut leader = unconfirmed_leader();
    assert_eq!((leader.call(Request::Nodes), leader.call(Request::Peers)), (None, None));
    leader.wait(199);
    assert_eq!(rounds(&leader).len(), 1);
    leader.wait(1);
    let [first, second] = rounds(&leader)[..] else { panic!() };

    leader.handle(Input::Log(LogEvent::Confirmed { id: second, leading: true }));
    assert_eq!(outcomes(&leader), [Ok(&Reply::Peers(vec![]))]);
    leader.handle(Input::Log(LogEvent::Confirmed { id: first, leading: true }));
    assert!(matches!(outcomes(&leader)[1], Ok(Reply::Nodes(_))));
    leader.wait(1000);
    assert_eq!(rounds(&leader).len(), 2);
}

#[test]
fn a_read_whose_round_is_refused_or_lost_or_outlived_is_asked_again() {
    type End = fn(&mut Bench, u64);
    let ends: [End; 3] = [
        |leader, id| leader.handle(Input::Log(LogEvent::Confirmed { id, leading: false })),
        |leader, _| leader.wait(4000),
        |leader, _| {
            leader.handle(Input::Log(LogEvent::Following { leader: None }));
            leader.handle(Input::Log(LogEvent::Leading { term: 2 }));
        },
    ];
    for (case, end) in ends.into_iter().enumerate() {
        let mut leader = unconfirmed_leader();
        assert_eq!(leader.call(Request::Peers), None);
        let id = leader.rounds.take().unwrap()[0];
        end(&mut leader, id);
        (0..5).for_each(|_| leader.wait(100));
        assert_eq!(outcomes(&leader), [Ok(&Reply::Peers(vec![]))], "{case}");
    }
}

#[test]
fn a_deposed_leader_sends_forwarded_reads_back_at_once() {
    let mut leader = Bench::with_peer_controller();
    leader.wait(1000);
    leader.rounds = Some(vec![]);
    let Some(&Message::ToPeerController { cluster, epoch, .. }) = leader.sent.last() else {
        panic!("no ping")
    };
    // The first is in a round, and the second waits for the next.
    for seq in [1, 2] {
        let caller = Caller {
            node: key(PEER_CONTROLLER).id(),
            call: CallKey { boot: 9, seq, floor: 1 },
            operator: None,
        };
        let message = ToPeerController::Call {
            caller,
            principal: Principal::administrator("test"),
            request: serde_json::to_vec(&Request::Peers).unwrap(),
        };
        leader.receive(PEER_CONTROLLER, Message::ToPeerController { cluster, epoch, message });
    }
    let answers = |leader: &Bench| {
        Vec::from_iter(leader.sent.iter().filter_map(|sent| match sent {
            Message::ToPeerController { message: ToPeerController::Answer { caller, reply }, .. } => {
                Some((caller.call.seq, reply.as_ref().err().map(|error| error.code())))
            }
            _ => None,
        }))
    };
    assert_eq!((rounds(&leader).len(), answers(&leader)), (1, vec![]));

    leader.handle(Input::Log(LogEvent::Following { leader: None }));
    assert_eq!(answers(&leader), [1, 2].map(|seq| (seq, Some(ErrorCode::NotLeader))));
}
