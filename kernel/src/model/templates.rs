use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Template;
use crate::base::codec::Kind;
use crate::format::numbered;

/// Lets equal templates share their memory. Each one that is decoded is a copy of its own, so otherwise a
/// host would hold one for every replica, and a ledger two for every workload that it has loaded.
#[derive(Debug, Default)]
pub(crate) struct Templates {
    known: BTreeMap<[u8; 32], Weak<Template>>,
    /// The next is often the same, and comparing is much cheaper than hashing.
    last: Weak<Template>,
    /// The size at which those that are no longer used are dropped.
    sweep_at: usize,
}

impl Templates {
    pub fn share(&mut self, template: &mut Arc<Template>) {
        if let Some(equal) = self.last.upgrade().filter(|last| last == template) {
            *template = equal;
            return;
        }
        let known =
            self.known.entry(blake3::hash(&numbered::encode(Kind::Row, &**template)).into()).or_default();
        match known.upgrade() {
            Some(equal) => *template = equal,
            None => *known = Arc::downgrade(template),
        }
        self.last = Arc::downgrade(template);
        if self.known.len() > self.sweep_at {
            self.known.retain(|_, known| known.strong_count() > 0);
            self.sweep_at = 2 * self.known.len() + 16;
        }
    }
}
