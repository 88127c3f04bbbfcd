//! Real election timers, over a model of openraft's elections in which every write takes the same time.

use moorline_kernel::base::Identity;

use super::*;

const TICK: Duration = Duration::from_millis(10);

enum Message {
    ElectionMessage(ElectionMessage),
    Ask(Vote<Voter>),
    Granted(Vote<Voter>),
    /// The winner has stored its result and its first entry.
    Won(Vote<Voter>),
}

struct Node {
    election: Election,
    facts: Facts,
    granted: usize,
    disk_free_at: Instant,
}

impl Node {
    fn write(&mut self, now: Instant, takes: Duration) -> Instant {
        self.disk_free_at = self.disk_free_at.max(now) + takes;
        self.disk_free_at
    }
}

struct Cluster {
    now: Instant,
    sync: Duration,
    size: usize,
    alive: BTreeMap<Voter, Node>,
    /// When, from whom and to whom.
    messages: Vec<(Instant, Voter, Voter, Message)>,
}

impl Cluster {
    fn new(size: u8, sync: Duration, seed: u64) -> Self {
        let now = Instant::now();
        let members: BTreeSet<Voter> =
            (0..size).map(|n| Identity::from_secret(&[n; 32]).id().into()).collect();
        let node = |(me, n): (&Voter, u64)| {
            let me = *me;
            let voters = vec![members.clone()];
            let members = members.clone();
            let facts =
                Facts { me, vote: Vote::default(), leads: false, last: None, voters, members, stalled: None };
            let election = Election::new(now, (seed * 8 + n) * 1_000_003, false);
            (me, Node { election, facts, granted: 0, disk_free_at: now })
        };
        let alive = members.iter().zip(0..).map(node).collect();
        Self { now, sync, size: size.into(), alive, messages: Vec::new() }
    }

    fn deliver(&mut self, from: Voter, to: Voter, message: Message) {
        let (now, Some(node)) = (self.now, self.alive.get_mut(&to)) else { return };
        match message {
            Message::ElectionMessage(beat) => node.election.on_message(now, &node.facts, from, beat),
            Message::Ask(vote) if vote.leader_id > node.facts.vote.leader_id => {
                node.facts.vote = vote;
                node.facts.leads = false;
                self.messages.push((node.write(now, self.sync), to, from, Message::Granted(vote)));
            }
            Message::Granted(vote) if vote == node.facts.vote => {
                node.granted += 1;
                if node.granted == self.size / 2 {
                    self.messages.push((node.write(now, self.sync * 2), to, to, Message::Won(vote)));
                }
            }
            Message::Won(vote) if vote == node.facts.vote => node.facts.leads = true,
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let now = self.now;
        for (_, from, to, message) in self.messages.extract_if(.., |(at, ..)| *at <= now).collect::<Vec<_>>()
        {
            self.deliver(from, to, message);
        }
        for (&me, node) in &mut self.alive {
            node.election.step(now, &node.facts);
            for action in std::mem::take(&mut node.election.actions) {
                match action {
                    Action::Send(to, beat) => {
                        self.messages.push((now, me, to, Message::ElectionMessage(beat)))
                    }
                    Action::Elect => {
                        let vote = Vote::new(node.facts.vote.leader_id.term + 1, me);
                        node.facts.vote = vote;
                        node.granted = 0;
                        let stored = node.write(now, self.sync);
                        self.messages
                            .extend(node.facts.others().map(|to| (stored, me, to, Message::Ask(vote))));
                    }
                    Action::Tell(_) | Action::Heartbeat => {}
                }
            }
        }
    }

    /// Runs until one node has led for five seconds. Gives it, and how long it took to be elected.
    fn elect(&mut self) -> (Voter, Duration) {
        let began = self.now;
        let mut leadership = None;
        while self.now < began + Duration::from_secs(60) {
            self.tick();
            let leader = self.alive.iter().find(|(_, node)| node.election.is_leading()).map(|(id, _)| *id);
            leadership = leader
                .map(|leader| leadership.filter(|(same, _)| *same == leader).unwrap_or((leader, self.now)));
            if let Some((leader, since)) = leadership.filter(|(_, since)| *since + SILENCE * 5 < self.now) {
                return (leader, since - began);
            }
        }
        panic!("{} nodes whose writes take {:?} elected nobody in a minute", self.size, self.sync)
    }
}

#[test]
fn slow_disks_delay_an_election_and_do_not_prevent_it() {
    for (size, sync_ms, seed) in (0..60).map(|n| ([3, 5][n % 2], [200, 400, 800][n % 3], n as u64)) {
        let mut cluster = Cluster::new(size, Duration::from_millis(sync_ms), seed);
        let (leader, _) = cluster.elect();
        cluster.alive.remove(&leader);
        let (_, took) = cluster.elect();
        // The silence, and then elections that are given one, two, four and eight times as long.
        assert!(took < SILENCE * 16 + JITTER * 5, "{took:?} with {size} nodes, {sync_ms} ms, seed {seed}");
    }
}

#[test]
fn the_patience_of_a_slow_election_does_not_outlast_it() {
    for seed in 0..20 {
        let mut cluster = Cluster::new(3, Duration::from_millis(800), seed);
        while cluster.alive.values().any(|node| !node.election.is_leading() && node.election.leader.is_none())
        {
            cluster.tick();
        }
        cluster.alive.retain(|_, node| !node.election.is_leading());
        cluster.sync = Duration::ZERO;
        let (_, took) = cluster.elect();
        assert!(took < SILENCE + JITTER + BEAT, "{took:?} with seed {seed}");
    }
}
