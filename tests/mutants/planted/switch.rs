//! Copied into the kernel: which of the planted bugs are on, in this thread.

use std::cell::Cell;

const MOST_BUGS: usize = 1 << 14;
/// Bugs that have struck this often are taken to be spinning.
const SPINNING: u32 = 3_000_000;
/// A kernel that recurses for ever panics this deep in its stack, since an overflow would end the whole hunt.
pub const DEEPEST: usize = 64 << 20;

thread_local! {
    static ON: [Cell<bool>; MOST_BUGS] = const { [const { Cell::new(false) }; MOST_BUGS] };
    static FELT: [Cell<bool>; MOST_BUGS] = const { [const { Cell::new(false) }; MOST_BUGS] };
    static STEPS_LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
    static STACK_TOP: Cell<usize> = const { Cell::new(0) };
    static STRIKES: Cell<u32> = const { Cell::new(0) };
}

pub struct Run<T> {
    pub result: T,
    /// For each bug's number, whether it made a difference, or would have.
    pub felt: Vec<bool>,
    /// How often any did, which is a measure of the work done.
    pub steps: u64,
}

/// Runs with those bugs on. The kernel panics once it has taken `most_steps`.
pub fn with<T>(bugs: &[usize], most_steps: u64, run: impl FnOnce() -> T) -> Run<T> {
    let switch = |to| ON.with(|on| bugs.iter().for_each(|bug| on[*bug].set(to)));
    STEPS_LEFT.set(most_steps);
    STRIKES.set(0);
    STACK_TOP.set((&raw const most_steps).addr());
    switch(true);
    let result = run();
    switch(false);
    let felt = FELT.with(|felt| felt.iter().map(Cell::take).collect());
    Run { result, felt, steps: most_steps.saturating_sub(STEPS_LEFT.get()) }
}

#[inline]
pub fn force(bug: usize, to: bool, value: bool) -> bool {
    if value == to {
        return value;
    }
    // It wraps round, so that unwinding does not panic again.
    assert!(STEPS_LEFT.replace(STEPS_LEFT.get().wrapping_sub(1)) > 0, "the kernel has had its steps");
    assert!(
        STACK_TOP.get() < (&raw const bug).addr() + DEEPEST || std::thread::panicking(),
        "the kernel recurses"
    );
    FELT.with(|felt| felt[bug].set(true));
    if ON.with(|on| on[bug].get()) {
        strike();
        return to;
    }
    value
}

#[cold]
#[inline(never)]
fn strike() {
    assert!(STRIKES.replace(STRIKES.get() + 1) != SPINNING, "the kernel spins");
}
