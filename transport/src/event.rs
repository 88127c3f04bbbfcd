//! What a transport reports, and the queue that takes it.

use tokio::sync::mpsc;

use crate::key::Key;

#[derive(Debug)]
pub enum Event {
    Connected {
        conn: u64,
        peer: Key,
        site: u64,
        dial: Option<u64>,
    },
    DialFailed {
        dial: u64,
        reason: String,
    },
    DialedSelf {
        dial: u64,
    },
    Received {
        conn: u64,
        bytes: Vec<u8>,
    },
    Closed {
        conn: u64,
    },
    Discovered {
        peer: Key,
        multiaddr: String,
    },
    /// The multiaddrs that it listens on have changed to these.
    Listening(Vec<String>),
}

/// Where events go. When it is full, connections stop reading.
pub(crate) struct Sink<T> {
    events: mpsc::Sender<T>,
    wrap: fn(Event) -> Option<T>,
}

impl<T> Clone for Sink<T> {
    fn clone(&self) -> Self {
        Self { events: self.events.clone(), wrap: self.wrap }
    }
}

impl<T> Sink<T> {
    pub fn new(events: mpsc::Sender<T>, wrap: fn(Event) -> Option<T>) -> Self {
        Self { events, wrap }
    }

    /// Says whether there was room.
    pub fn offer(&self, event: Event) -> bool {
        (self.wrap)(event).is_none_or(|event| self.events.try_send(event).is_ok())
    }

    pub async fn send(&self, event: Event) {
        if let Some(event) = (self.wrap)(event) {
            // A failed send is harmless: a node that stops drops the receiver first.
            let _ = self.events.send(event).await;
        }
    }
}
