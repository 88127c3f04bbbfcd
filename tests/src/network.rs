//! Private networks of namespaces, and a port on which nothing answers.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::Outcome;

/// Machines on one switch, with no way out. It needs root and iproute2, and changes nothing in the
/// namespace of the tests. Declare it before its members, so that it is dropped after them.
#[derive(Debug)]
pub struct Network {
    /// The namespace that holds a bridge for each side of a partition.
    switch: String,
    places: Vec<Place>,
}

/// One machine of a [`Network`], for [`Member::at`](crate::Member::at).
#[derive(Clone, Debug)]
pub struct Place {
    pub ip: Ipv4Addr,
    namespace: String,
}

#[track_caller]
fn ip(args: &str) {
    Outcome::of(Command::new("ip").args(args.split_whitespace())).text();
}

impl Network {
    pub fn new(machines: u8) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let switch = format!("moorline-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let mut network = Self { switch: switch.clone(), places: Vec::new() };
        ip(&format!("netns add {switch}"));
        for side in ["whole", "apart"] {
            ip(&format!("-n {switch} link add {side} up type bridge mcast_snooping 0"));
        }
        for n in 0..machines {
            let (namespace, address) = (format!("{switch}-{n}"), Ipv4Addr::new(192, 0, 2, n + 1));
            network.places.push(Place { ip: address, namespace: namespace.clone() });
            ip(&format!("netns add {namespace}"));
            ip(&format!("-n {switch} link add port{n} type veth peer name eth0 netns {namespace}"));
            ip(&format!("-n {switch} link set port{n} master whole up"));
            for step in [&format!("addr add {address}/24 dev eth0"), "link set lo up", "link set eth0 up"] {
                ip(&format!("-n {namespace} {step}"));
            }
            ip(&format!("-n {namespace} route add 224.0.0.0/4 dev eth0"));
        }
        network
    }

    pub fn place(&self, machine: usize) -> Place {
        self.places[machine].clone()
    }

    /// These machines reach only each other. Packets across the cut vanish without an error.
    pub fn partition(&self, apart: &[usize]) {
        for n in 0..self.places.len() {
            let side = if apart.contains(&n) { "apart" } else { "whole" };
            ip(&format!("-n {} link set port{n} master {side}", self.switch));
        }
    }

    pub fn heal(&self) {
        self.partition(&[]);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for namespace in self.places.iter().map(|place| &place.namespace).chain([&self.switch]) {
            let _ = Command::new("ip").args(["netns", "delete", namespace]).output();
        }
    }
}

impl Place {
    /// `ip` becomes the program, so the child's id is the program's.
    pub(crate) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespace]).arg(program);
        command
    }
}

/// A loopback port that refuses connections. It is bound, so that no other test can be given it.
#[derive(Debug)]
pub struct ClosedPort {
    pub addr: SocketAddr,
    _socket: OwnedFd,
}

impl ClosedPort {
    pub fn reserve() -> Self {
        let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let socket = socket.expect("a socket can be made");
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).expect("a port is free");
        let addr = net::getsockname(&socket).and_then(SocketAddr::try_from).expect("it has an address");
        Self { addr, _socket: socket }
    }
}
