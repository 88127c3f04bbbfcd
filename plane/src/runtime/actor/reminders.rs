//! Reminders, as entries of a key's state.

use minicbor::{Decode, Encode};
use moorline_kernel::model::{Bytes, EntryName};

use crate::runtime::state::Cache;

#[derive(Clone, Copy, Encode, Decode)]
pub(super) struct Reminder {
    #[n(0)]
    pub due_ms: u64,
    /// 0 for one that comes once.
    #[n(1)]
    pub period_ms: u64,
}

impl Reminder {
    pub fn bytes(self) -> Bytes {
        minicbor::to_vec(self).expect("our types encode").into()
    }
}

/// The one that is due first.
pub(super) fn next(cache: &Cache) -> Option<(&String, Reminder)> {
    let all = cache.entries().0.iter().filter_map(|(name, value)| match name {
        EntryName::Reminder(name) => Some((name, minicbor::decode::<Reminder>(value).ok()?)),
        EntryName::Value(_) | EntryName::Call(_) => None,
    });
    all.min_by_key(|(_, reminder)| reminder.due_ms)
}

/// Takes one that is due, and sets its next time if it has any. So it is used up only if the call that it makes is stored.
pub(super) fn take_due(cache: &mut Cache, now_ms: u64) -> Option<String> {
    let (name, Reminder { due_ms, period_ms }) =
        next(cache).filter(|(_, reminder)| reminder.due_ms <= now_ms)?;
    let name = name.clone();
    let missed = (now_ms - due_ms).checked_div(period_ms);
    let again =
        missed.map(|missed| Reminder { due_ms: due_ms + (missed + 1) * period_ms, period_ms }.bytes());
    cache.set(EntryName::Reminder(name.clone()), again);
    Some(name)
}
