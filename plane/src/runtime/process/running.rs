use std::collections::BTreeSet;
use std::sync::Arc;

use moorline_kernel::model::Ports;
use parking_lot::Mutex;

use super::keeper::protocol::Hello;
use super::link::Link;

/// What a keeper has said of a command that runs.
#[derive(Debug)]
pub(super) struct Running {
    pub ports: Ports,
    pub hello: Option<Hello>,
    /// Those that it has been seen to listen on itself.
    pub own_ports: Mutex<BTreeSet<u16>>,
}

impl Running {
    pub fn new(ports: Ports, link: &Link) -> Arc<Self> {
        Arc::new(Self { ports, hello: link.hello, own_ports: Mutex::default() })
    }
}
