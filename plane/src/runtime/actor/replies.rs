//! The replies to calls with an id, as entries of a key's state. Each is the time of its call, and then its bytes.

use std::time::Duration;

use moorline_kernel::base::{Error, Instant, Now};
use moorline_kernel::limits;
use moorline_kernel::model::{Bytes, EntryName};

use crate::runtime::state::Cache;

const KEPT: Duration = Duration::from_secs(300);
/// By how much a wall clock may step unnoticed, and two hosts' may differ.
const SLACK_MS: u64 = 2000;

/// Tells a reply's age. One that was stored by another host's clock, or before a step of this one's, might look older than it
/// is. So none is taken to be older than the time for which this clock has been steady.
#[derive(Clone, Copy)]
pub(super) struct Steadiness {
    since: Instant,
    last: Now,
}

impl Steadiness {
    pub fn new(now: Now) -> Self {
        Self { since: now.mono, last: now }
    }

    /// Returns the time by the wall clock from which replies may be forgotten.
    pub fn observe(&mut self, now: Now) -> u64 {
        let expected_ms = self.last.wall_ms + (now.mono - self.last.mono).as_millis() as u64;
        if now.wall_ms.abs_diff(expected_ms) > SLACK_MS {
            self.since = now.mono;
        }
        self.last = now;
        now.wall_ms + (self.since + KEPT - now.mono).as_millis() as u64
    }
}

fn time_of(value: &Bytes) -> u64 {
    value.first_chunk().map_or(0, |time| u64::from_be_bytes(*time))
}

fn expiry_of(value: &Bytes) -> u64 {
    time_of(value) + KEPT.as_millis() as u64
}

pub(super) fn find(cache: &Cache, id: [u8; 16]) -> Option<Bytes> {
    Some(cache.get(&EntryName::Call(id))?.get(8..)?.into())
}

/// Whether a call of this long ago may have had its reply pushed out by later ones.
pub(super) fn may_be_forgotten(cache: &Cache, now_ms: u64, age: Duration) -> bool {
    let replies = cache.entries().1;
    let is_later = |(_, value): &(_, Bytes)| time_of(value) + age.as_millis() as u64 + SLACK_MS >= now_ms;
    age >= KEPT || (cache.weight(replies) > limits::STATE_KEY_BYTES / 2 && replies.iter().all(is_later))
}

/// The oldest give way.
pub(super) fn keep(cache: &mut Cache, id: [u8; 16], now_ms: u64, reply: &[u8]) -> Result<(), Error> {
    let name = EntryName::Call(id);
    // In the order of the calls, whatever the clock does.
    let time = cache.entries().1.iter().map(|(_, value)| time_of(value)).fold(now_ms, u64::max);
    let new = [(name, Bytes::from([&time.to_be_bytes(), reply].concat()))];
    new[0].0.check(new[0].1.len())?;
    while cache.weight(cache.entries().1) + cache.weight(&new) > limits::STATE_KEY_BYTES {
        let (oldest, _) =
            cache.entries().1.iter().min_by_key(|(_, value)| time_of(value)).expect("one alone fits");
        cache.set(oldest.clone(), None);
    }
    let [(name, value)] = new;
    cache.set(name, Some(value));
    Ok(())
}

pub(super) fn forget_expired(cache: &mut Cache, now_ms: u64) {
    let expired = cache.entries().1.iter().filter(|(_, value)| expiry_of(value) <= now_ms);
    for name in Vec::from_iter(expired.map(|(name, _)| name.clone())) {
        cache.set(name, None);
    }
}

/// When all of them will have expired. A key that is called no more is woken then, so that they take no room for ever.
pub(super) fn last_expiry(cache: &Cache) -> Option<u64> {
    cache.entries().1.iter().map(|(_, value)| expiry_of(value)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_replies_give_way_and_a_call_from_before_them_is_in_doubt() {
        let mut cache = Cache::default();
        for number in 0..2000_u64 {
            keep(&mut cache, u128::from(number).to_le_bytes(), 100_000 + number, b"reply").unwrap();
        }
        assert_eq!(cache.entries().1.len(), limits::STATE_KEY_BYTES / 141);
        assert_eq!(
            [0_u128, 1999].map(|number| find(&cache, number.to_le_bytes())),
            [None, Some(b"reply"[..].into())]
        );
        assert!(may_be_forgotten(&cache, 110_000, Duration::from_secs(10)));
        assert!(!may_be_forgotten(&cache, 110_000, Duration::from_secs(1)));
    }

    #[test]
    fn nothing_is_forgotten_until_the_clock_has_been_steady_for_as_long_as_replies_are_kept() {
        let at = |seconds, wall_ms| Now { mono: Instant::default() + Duration::from_secs(seconds), wall_ms };
        let mut clock = Steadiness::new(at(0, 1000));
        assert_eq!(clock.observe(at(100, 101_000)), 301_000);
        assert_eq!(clock.observe(at(400, 401_000)), 401_000);
        assert_eq!(clock.observe(at(401, 9_000_000)), 9_300_000);
    }
}
