//! Which of a shard's keys are active, and whose turn it is.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Bytes, Found, Wanted};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::activation::{Activate, Activation, Actor, Turned, Turns, Wake, Work};
use super::replies::Steadiness;
use super::wakes::Wakes;
use crate::actors::Answer;
use crate::runtime::Context;
use crate::runtime::state::{chain, unexpected};

/// The longest time between two looks at the clock and the memory.
const TICK: Duration = Duration::from_secs(2);
const RETRY_MS: u64 = 5000;
/// With this many turns under way, reminders wait, so that a backlog of them leaves room for calls.
const CROWD: usize = 256;

struct Shard<'a, A> {
    turns: &'a Turns<'a, A>,
    keys: BTreeMap<Bytes, Key<A>>,
    under_way: FuturesUnordered<BoxFuture<'a, Turned<A>>>,
    wakes: Wakes,
    swept_at: Instant,
}

enum Key<A> {
    Idle {
        activation: Box<Activation<A>>,
        since: Instant,
    },
    /// Its turn is under way, and this is its mailbox.
    Busy(VecDeque<Work>),
}

pub(super) async fn run<A: Actor>(ctx: Context, activate: &Activate<'_, A>) -> Result<(), Error> {
    let mut calls = ctx.open_shard()?;
    let mut stopped = pin!(ctx.stopped());
    let (writer, mut chain) = chain(ctx.fence());
    let wakes = tokio::select! {
        biased;
        () = &mut stopped => return Ok(()),
        wakes = async { chain.open(ctx.state_link()).await?; read_wakes(&ctx).await } => wakes?,
    };
    let mut broken = pin!(chain.run_until_broken(ctx.state_link()));
    let turns = Turns { shard: &ctx, activate, writer, steadiness: Mutex::new(Steadiness::new(ctx.now())) };
    let mut shard = Shard {
        turns: &turns,
        keys: BTreeMap::new(),
        under_way: FuturesUnordered::new(),
        wakes,
        swept_at: Instant::now(),
    };
    let mut tick = pin!(sleep(Duration::ZERO));
    loop {
        tokio::select! {
            biased;
            error = &mut broken => return Err(error),
            () = &mut stopped => break,
            () = &mut tick => {
                shard.put_away();
                shard.wake_due();
                tick.as_mut().reset(Instant::now() + shard.next_wake().unwrap_or(TICK).min(TICK));
            }
            Some(turned) = shard.under_way.next() => {
                shard.on_turned(turned);
                if let Some(at) = shard.next_wake().map(|wait| Instant::now() + wait).filter(|at| *at < tick.deadline()) {
                    tick.as_mut().reset(at);
                }
            }
            Some(call) = calls.recv() => shard.give(call.call.key.clone(), Work::Call(call)),
        }
    }
    // The calls that wait are told to look for the next owner, and those in hand are finished.
    drop(calls);
    shard.keys.clear();
    tokio::select! {
        biased;
        error = broken => Err(error),
        _ = shard.under_way.count() => Ok(()),
    }
}

async fn read_wakes(ctx: &Context) -> Result<Wakes, Error> {
    let mut wakes = Wakes::default();
    let mut next = Some(Bytes::default());
    while let Some(from) = next {
        let Found::Wakes(page, rest) = ctx.state_link().read(ctx.fence(), Wanted::Wakes(from)).await? else {
            return Err(unexpected());
        };
        for (key, time_ms) in page {
            wakes.set(&key, Some(time_ms));
        }
        next = rest;
    }
    Ok(wakes)
}

impl<A: Actor> Shard<'_, A> {
    fn give(&mut self, key: Bytes, work: Work) {
        let (key, activation) = match self.keys.entry(key) {
            Entry::Vacant(vacant) => (vacant.insert_entry(Key::Busy(VecDeque::new())).key().clone(), None),
            Entry::Occupied(mut known) => match known.insert(Key::Busy(VecDeque::new())) {
                Key::Idle { activation, .. } => (known.key().clone(), Some(activation)),
                Key::Busy(mut mailbox) => {
                    match work {
                        Work::Call(call) if mailbox.len() >= A::MAILBOX => call.answer(Answer::refused(
                            ErrorCode::Busy.with(format!("{} calls wait for that actor already", A::MAILBOX)),
                        )),
                        Work::Wake if mailbox.iter().any(|work| matches!(work, Work::Wake)) => {}
                        work => mailbox.push_back(work),
                    }
                    known.insert(Key::Busy(mailbox));
                    return;
                }
            },
        };
        self.under_way.push(self.turns.take(key, activation, work).boxed());
    }

    fn on_turned(&mut self, Turned { key, activation, wake }: Turned<A>) {
        match wake {
            Wake::AsBefore => {}
            Wake::At(time_ms) => self.wakes.set(&key, time_ms),
            Wake::Soon => {
                let soon = self.turns.shard.now().wall_ms + RETRY_MS;
                self.wakes.set(&key, Some(self.wakes.get(&key).map_or(soon, |known| known.min(soon))));
            }
        }
        let Some(Key::Busy(mailbox)) = self.keys.get_mut(&key) else {
            unreachable!("a key is busy during its turn")
        };
        match (mailbox.pop_front(), activation) {
            (Some(work), activation) => self.under_way.push(self.turns.take(key, activation, work).boxed()),
            (None, Some(activation)) => {
                drop(self.keys.insert(key, Key::Idle { activation, since: Instant::now() }))
            }
            (None, None) => drop(self.keys.remove(&key)),
        }
    }

    fn wake_due(&mut self) {
        let now_ms = self.turns.shard.now().wall_ms;
        // One is woken even in a crowd, so that steady calls starve no reminder.
        while let Some(key) = self.wakes.pop_due(now_ms) {
            self.give(key, Work::Wake);
            if self.under_way.len() >= CROWD {
                break;
            }
        }
    }

    fn next_wake(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.wakes.next()?.saturating_sub(self.turns.shard.now().wall_ms).max(1)))
    }

    /// Drops the activations that have been idle for long or, while memory is short, the half that have been so the longest.
    fn put_away(&mut self) {
        let now = Instant::now();
        let is_short = self.turns.shard.memory_is_short();
        if now - self.swept_at < if is_short { TICK / 2 } else { A::IDLE / 4 } {
            return;
        }
        self.swept_at = now;
        let idle_for =
            |key: &Key<A>| if let Key::Idle { since, .. } = key { Some(now - *since) } else { None };
        let mut longest = A::IDLE;
        if is_short
            && let mut all = Vec::from_iter(self.keys.values().filter_map(idle_for))
            && !all.is_empty()
        {
            let middle = all.len() / 2;
            longest = longest.min(*all.select_nth_unstable(middle).1);
        }
        self.keys.retain(|_, key| idle_for(key).is_none_or(|idle| idle < longest));
    }
}
