//! What a transport is started with.

use std::time::Duration;

use crate::address::Endpoint;
use crate::key::Key;

pub struct Config {
    pub secret: [u8; 32],
    /// Told to the far end of each connection.
    pub site: u64,
    /// A TCP endpoint also listens on QUIC, where that is built in.
    pub listen: Vec<Endpoint>,
    pub mdns: bool,
    /// With any of these, the node walks Kademlia from them, and lets itself be found there.
    pub bootstrap: Vec<Endpoint>,
    /// Where it can be dialled besides, as through a forwarded port.
    pub advertise: Option<Endpoint>,
    /// A longer frame closes its connection, before any of it is read.
    pub max_frame: usize,
    /// The largest frame that is taken from a peer that is no member.
    pub max_stranger_frame: usize,
    pub dial_deadline: Duration,
    /// Peers whose keys fail this test never appear in an event.
    pub usable_key: fn(&Key) -> bool,
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("listen", &self.listen).finish_non_exhaustive()
    }
}
