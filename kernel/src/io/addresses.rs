//! Where this node can be found.

use crate::base::Addr;
use crate::limits;

#[derive(Debug, Default)]
pub(crate) struct OwnAddresses {
    advertised: Option<Addr>,
    listening: Vec<Addr>,
}

impl OwnAddresses {
    /// Where other nodes can dial this one.
    pub fn advertised(&self) -> Option<&Addr> {
        self.advertised.as_ref()
    }

    /// Where it listens, without loopback unless that is all.
    pub fn listening(&self) -> &[Addr] {
        &self.listening
    }

    pub fn advertise(&mut self, addr: Addr) {
        self.advertised = Some(addr);
    }

    /// Says whether that changes what others are told. A QUIC address is dialled over TCP as well, and is
    /// the one that fails under a wrong clock, so it counts only where there is no other.
    pub fn set_listening(&mut self, mut addrs: Vec<Addr>) -> bool {
        // A link-local address means nothing without its interface.
        addrs.retain(|addr| !addr.host().starts_with("fe80:"));
        let rank = |addr: &Addr| (addr.is_loopback(), addr.is_quic());
        let best = addrs.iter().map(rank).min();
        addrs.retain(|addr| Some(rank(addr)) == best);
        addrs.truncate(limits::ADDRESSES);
        std::mem::replace(&mut self.listening, addrs) != self.listening
    }
}
