//! Copied into the kernel: which of the planted bugs is on, in this thread.

use std::cell::{Cell, RefCell};

/// A bug that has struck this often is taken to be spinning.
const SPINNING: u32 = 5_000_000;

thread_local! {
    static ON: Cell<Option<usize>> = const { Cell::new(None) };
    static STRIKES: Cell<u32> = const { Cell::new(0) };
    static FELT: RefCell<Vec<bool>> = const { RefCell::new(Vec::new()) };
}

/// Runs with that bug on, or none. Also returns which bugs would have made a difference, by number.
pub fn with<T>(bug: Option<usize>, run: impl FnOnce() -> T) -> (T, Vec<bool>) {
    ON.set(bug);
    STRIKES.set(0);
    (run(), FELT.take())
}

pub fn force(bug: usize, to: bool, value: bool) -> bool {
    if value == to {
        return value;
    }
    if ON.get() == Some(bug) {
        assert!(STRIKES.replace(STRIKES.get() + 1) < SPINNING, "the kernel spins");
        return to;
    }
    FELT.with_borrow_mut(|felt| {
        if felt.len() <= bug {
            felt.resize(bug + 1, false);
        }
        felt[bug] = true;
    });
    value
}
