//! Which committed entries count: those of the latest leadership, in order and without a gap.

use moorline_kernel::model::Version;

#[derive(Default)]
pub(crate) struct Sequence {
    leadership: u64,
    /// The entry with which the leadership began.
    began: Version,
    /// How many entries of the leadership have counted.
    entries: u64,
    time_ms: u64,
}

impl Sequence {
    /// Zero until the cluster is founded.
    pub fn leadership(&self) -> u64 {
        self.leadership
    }

    /// The number that the next entry of this leadership must have.
    pub fn next(&self) -> u64 {
        self.entries + 1
    }

    /// The leader's wall clock in the last entry that counted.
    pub fn time_ms(&self) -> u64 {
        self.time_ms
    }

    /// Begins a leadership with the entry `at`, if it is new and follows the present one. Says whether it did.
    pub fn begin(&mut self, leadership: u64, after: Version, at: Version) -> bool {
        if leadership == self.leadership || after != self.began {
            return false;
        }
        self.leadership = leadership;
        self.began = at;
        self.entries = 0;
        true
    }

    /// Says whether an entry of commands counts.
    pub fn accept(&mut self, leadership: u64, seq: u64, time_ms: u64) -> bool {
        if leadership != self.leadership || seq != self.next() {
            return false;
        }
        self.entries = seq;
        self.time_ms = time_ms;
        true
    }
}
