//! What a log asks of its disk: two tables of bytes, changed all at once or not at all.

use std::ops::Range;
use std::sync::Arc;

/// An encoded entry.
pub type Row = Arc<[u8]>;

/// The disk serves these in order. At most one write is outstanding.
#[derive(Debug)]
pub enum DiskRequest {
    /// The disk keeps at it until it is durable, however long that takes. Answered by `Written`.
    Write(Vec<Change>),
    /// Asks for the first of these entries, and as many more as fit in `bytes`. Answered by `Read`.
    Read { indexes: Range<u64>, bytes: usize },
}

#[derive(Clone, Debug)]
pub enum Change {
    /// Sets a value in the table of state.
    Put(&'static str, Vec<u8>),
    Append(u64, Row),
    Remove(Range<u64>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum DiskReply {
    /// With the bytes of all the entries that it now holds.
    Written(u64),
    Read(Vec<Row>),
    /// The disk has refused something, for this reason, and is being asked again.
    Refused(String),
    /// The disk has got through some upkeep of its own, so it works.
    Working,
}

/// The first row, and as many more as fit.
pub(crate) fn within<'a>(bytes: usize, rows: impl Iterator<Item = &'a Row>) -> Vec<Row> {
    let mut taken = Vec::new();
    let mut total = 0;
    for row in rows {
        total += row.len();
        if total > bytes && !taken.is_empty() {
            break;
        }
        taken.push(row.clone());
    }
    taken
}
