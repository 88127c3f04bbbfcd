//! Private networks of namespaces, and a port on which nothing answers.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::Outcome;

/// Machines on one switch or around one router, with no way out. It needs root and iproute2, and changes nothing in the
/// namespace of the tests. Declare it before its members, so that it is dropped after them.
#[derive(Debug)]
pub struct Network {
    /// The namespace that holds a bridge for each side of a partition, or is the router.
    switch: String,
    places: Vec<Place>,
    /// The namespaces of its NATs.
    routers: Vec<String>,
}

/// One machine of a [`Network`], for [`Member::at`](crate::Member::at).
#[derive(Clone, Debug)]
pub struct Place {
    pub ip: Ipv4Addr,
    namespace: String,
    route: String,
}

#[track_caller]
fn ip(args: &str) {
    Outcome::of(Command::new("ip").args(args.split_whitespace())).text();
}

impl Network {
    pub fn new(machines: u8) -> Self {
        let mut network = Self::empty();
        let switch = network.switch.clone();
        for side in ["whole", "apart"] {
            ip(&format!("-n {switch} link add {side} up type bridge mcast_snooping 0"));
        }
        for n in 0..machines {
            network.plug_in(Ipv4Addr::new(192, 0, 2, n + 1), "224.0.0.0/4 dev eth0");
            ip(&format!("-n {switch} link set port{n} master whole up"));
        }
        network
    }

    /// Machines in a subnet each, around a router that passes no multicast. Those in `behind_nat` can call
    /// out, under the router's address, and cannot be called. That needs nftables.
    pub fn routed(machines: u8, behind_nat: &[u8]) -> Self {
        let mut network = Self::empty();
        let router = network.switch.clone();
        for n in 0..machines {
            network.plug_in(Ipv4Addr::new(10, n, 0, 2), &format!("default via 10.{n}.0.1"));
            ip(&format!("-n {router} addr add 10.{n}.0.1/24 dev port{n}"));
            ip(&format!("-n {router} link set port{n} up"));
        }
        let nat = |n: &u8| {
            format!(
                "nft 'add table ip nat{n}; \
                 add chain ip nat{n} leaving {{ type nat hook postrouting priority 100; }}; \
                 add rule ip nat{n} leaving ip saddr 10.{n}.0.0/24 masquerade; \
                 add chain ip nat{n} entering {{ type filter hook forward priority 0; }}; \
                 add rule ip nat{n} entering ip daddr 10.{n}.0.0/24 ct state new drop'"
            )
        };
        for script in behind_nat.iter().map(nat).chain(["echo 1 >/proc/sys/net/ipv4/ip_forward".into()]) {
            Outcome::of(Command::new("ip").args(["netns", "exec", &router, "sh", "-c", &script])).text();
        }
        network
    }

    /// The first machine is public. Each other is behind a NAT of its own, with an address of its own, which lets in only
    /// the answers to what has gone out. That needs nftables.
    pub fn behind_nats(machines: u8) -> Self {
        let mut network = Self::routed(machines, &[]);
        for n in 1..usize::from(machines) {
            let router = network.places[n].namespace.clone();
            let namespace = format!("{router}-inside");
            let route = format!("default via 192.168.{n}.1");
            ip(&format!("netns add {namespace}"));
            network.routers.push(router.clone());
            network.places[n] = Place { ip: Ipv4Addr::UNSPECIFIED, namespace: namespace.clone(), route };
            ip(&format!("-n {router} link add inside type veth peer name eth0 netns {namespace}"));
            ip(&format!("-n {router} addr add 192.168.{n}.1/24 dev inside"));
            for (namespace, device) in [(&router, "inside"), (&namespace, "lo"), (&namespace, "eth0")] {
                ip(&format!("-n {namespace} link set {device} up"));
            }
            network.readdress(n, Ipv4Addr::new(192, 168, n as u8, 2));
            let script = "echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'add table ip nat; \
                add chain ip nat leaving { type nat hook postrouting priority 100; }; \
                add rule ip nat leaving oif eth0 masquerade; \
                add chain ip nat own { type filter hook input priority 0; policy drop; }'";
            Outcome::of(Command::new("ip").args(["netns", "exec", &router, "sh", "-c", script])).text();
        }
        network
    }

    fn empty() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let switch = format!("moorline-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        ip(&format!("netns add {switch}"));
        Self { switch, places: Vec::new(), routers: Vec::new() }
    }

    fn plug_in(&mut self, address: Ipv4Addr, route: &str) {
        let switch = &self.switch;
        let n = self.places.len();
        let namespace = format!("{switch}-{n}");
        self.places.push(Place { ip: address, namespace: namespace.clone(), route: route.into() });
        ip(&format!("netns add {namespace}"));
        ip(&format!("-n {switch} link add port{n} type veth peer name eth0 netns {namespace}"));
        for device in ["lo", "eth0"] {
            ip(&format!("-n {namespace} link set {device} up"));
        }
        self.readdress(n, address);
    }

    /// Gives a machine this address in place of its own, as a new DHCP lease would.
    pub fn readdress(&mut self, machine: usize, address: Ipv4Addr) {
        let place = &mut self.places[machine];
        for step in [
            "-4 addr flush dev eth0",
            &format!("addr add {address}/24 dev eth0"),
            &format!("route replace {}", place.route),
        ] {
            ip(&format!("-n {} {step}", place.namespace));
        }
        place.ip = address;
    }

    /// Moves an interface of the calling thread's network to a machine, where it gets this address.
    pub fn take_interface(&self, machine: usize, interface: &str, address: &str) {
        ip(&format!("link set {interface} netns {}", self.places[machine].namespace));
        self.run(machine, &format!("ip addr add {address} dev {interface}; ip link set {interface} up"));
    }

    /// Runs a shell script on a machine.
    #[track_caller]
    pub fn run(&self, machine: usize, script: &str) {
        Outcome::of(self.places[machine].command(Path::new("sh")).args(["-ec", script])).text();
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
        for namespace in
            self.places.iter().map(|place| &place.namespace).chain(&self.routers).chain([&self.switch])
        {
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

/// Gives the calling thread a network with only loopback, which the threads and processes that it starts share. It needs
/// root.
pub fn private_network() {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.expect("this needs root");
    crate::Outcome::of(std::process::Command::new("ip").args(["link", "set", "lo", "up"])).text();
}
