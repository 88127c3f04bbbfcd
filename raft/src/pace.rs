//! How fast openraft's clock runs.
//!
//! openraft's timeouts are fixed when it starts, so they follow slow disks and long links by a slower clock. That
//! costs no safety: leadership is confirmed by a round of messages, and never by a clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use moorline_kernel::base::Instant;

use crate::types::Voter;

/// The delay that the timeouts allow for as they are. Twice that doubles them, and so on.
const ALLOWED: Duration = Duration::from_millis(150);
const LONGEST_STRETCH: u32 = 16;
/// A peer's round trip is the median of this many, so that one late answer changes nothing.
const SAMPLES: usize = 5;
/// A peer that has answered nothing for this long no longer counts.
const FORGET: Duration = Duration::from_secs(10);
/// Requests that are being timed. Beyond that, the oldest is taken to be lost.
const TIMED: usize = 128;

/// What the time of a response depends on.
#[derive(Clone, Copy)]
pub(crate) enum Measures {
    Link,
    /// And the voter's disk.
    Election,
}

#[derive(Default)]
pub(crate) struct Pace {
    timed: BTreeMap<u64, (Instant, Measures)>,
    /// Each peer's last round trips, and when it last answered.
    round_trips: BTreeMap<Voter, (Instant, VecDeque<Duration>)>,
    /// The slowest step of the election under way. It waits for four writes in a row, and heartbeats wait for none.
    election: Duration,
    /// What the leader or candidate has measured. A follower asks nobody, and so cannot.
    told: Duration,
}

impl Pace {
    pub fn on_request(&mut self, now: Instant, id: u64, measures: Measures) {
        if self.timed.len() == TIMED {
            self.timed.pop_first();
        }
        self.timed.insert(id, (now, measures));
    }

    /// It counts even if it came too late to be of use.
    pub fn on_response(&mut self, now: Instant, from: Voter, id: u64) {
        match self.timed.remove(&id) {
            Some((asked, Measures::Link)) => {
                self.round_trips.retain(|_, (answered, _)| now < *answered + FORGET);
                let (answered, samples) = self.round_trips.entry(from).or_default();
                *answered = now;
                samples.truncate(SAMPLES - 1);
                samples.push_front(now - asked);
            }
            Some((asked, Measures::Election)) => self.on_election_step(now - asked),
            None => {}
        }
    }

    pub fn on_election_step(&mut self, took: Duration) {
        self.election = self.election.max(took);
    }

    /// There is a leader, so the next election comes after the usual silence, however slow this one was.
    pub fn end_election(&mut self) {
        self.election = Duration::ZERO;
    }

    /// This node follows, or votes for, one that has measured this delay.
    pub fn follow(&mut self, delay: Duration) {
        self.told = delay;
        self.round_trips.clear();
    }

    /// This node leads, and so measures for itself.
    pub fn lead(&mut self) {
        self.told = Duration::ZERO;
        self.end_election();
    }

    /// The longest that this node has lately found an answer to take.
    pub fn delay(&self) -> Duration {
        let median = |(_, samples): &(Instant, VecDeque<Duration>)| {
            let mut sorted = Vec::from(samples.clone());
            sorted.sort();
            sorted[sorted.len() / 2]
        };
        self.round_trips.values().map(median).fold(self.election, Duration::max)
    }

    /// By how much every timeout is multiplied.
    pub fn stretch(&self) -> u32 {
        let times = self.delay().max(self.told).as_micros().div_ceil(ALLOWED.as_micros());
        times.clamp(1, LONGEST_STRETCH.into()) as u32
    }
}
