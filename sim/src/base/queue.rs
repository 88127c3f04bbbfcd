//! The events that have yet to happen, in order of time and then of scheduling.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::base::event::Event;

#[derive(Default)]
pub(super) struct EventQueue {
    /// Each event's time in microseconds, its number in the order of scheduling, and its slot.
    heap: BinaryHeap<Reverse<(u64, u64, usize)>>,
    /// Events are large, so they stay here while the heap is rearranged.
    slots: Vec<Option<Event>>,
    free_slots: Vec<usize>,
    scheduled: u64,
}

impl EventQueue {
    pub fn push(&mut self, at: Duration, event: Event) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(event);
        self.scheduled += 1;
        self.heap.push(Reverse((at.as_micros() as u64, self.scheduled, slot)));
    }

    pub fn next_at(&self) -> Option<Duration> {
        self.heap.peek().map(|Reverse((at, ..))| Duration::from_micros(*at))
    }

    pub fn pop(&mut self) -> Option<Event> {
        let Reverse((_, _, slot)) = self.heap.pop()?;
        self.free_slots.push(slot);
        self.slots[slot].take()
    }
}
