//! Numbers the batches of events that a leader passes to the other controllers, so that their readers hear of a gap.
//!
//! Events are not stored, so a batch that is lost, with a connection or with its leader, cannot be sent again.

use crate::base::NodeId;

#[derive(Default)]
pub(crate) struct EventRelay {
    /// The last batch that this controller's readers were given, with the leader that it came from.
    last: Option<(NodeId, u64)>,
}

impl EventRelay {
    /// This controller leads. Says whether the leader before it may have had more to say.
    pub fn take_over(&mut self, me: NodeId) -> bool {
        let from_another = self.last.is_some_and(|(source, _)| source != me);
        if from_another {
            self.last = Some((me, 0));
        }
        from_another
    }

    /// The number for this leader's next batch. The first is 1.
    pub fn next(&mut self, me: NodeId) -> u64 {
        let sent = self.last.filter(|(source, _)| *source == me).map_or(0, |(_, batch)| batch);
        self.last = Some((me, sent + 1));
        sent + 1
    }

    /// Says whether events may have been lost before this batch.
    pub fn receive(&mut self, from: NodeId, batch: u64) -> bool {
        let (source, before) = self.last.replace((from, batch)).unwrap_or((from, 0));
        source != from || batch.checked_sub(1) != Some(before)
    }
}
