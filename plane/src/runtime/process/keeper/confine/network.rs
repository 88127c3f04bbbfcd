//! The inside of a private network.
//!
//! A container's targets answer under their own ports, and it may well listen on the same number at every address. So
//! their listeners are in a second namespace, at the far end of a pair of virtual interfaces. They alone keep that alive.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use moorline_kernel::base::Name;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

use crate::runtime::process::keeper::launch_spec::Program;

/// Its targets are in the same class A network.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const NEAR: &str = "eth0";
const FAR: &str = "targets";
/// From `linux/veth.h`.
const VETH_INFO_PEER: u16 = 1;

pub(super) fn raise_loopback() -> io::Result<()> {
    raise("lo")
}

/// Any user may then listen on any port, since no other program could be taken for the one that does.
pub(super) fn allow_low_ports() -> io::Result<()> {
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

/// A listener at the address of each of a container's targets, by the name of its local proxy.
pub(crate) fn listen_as_targets(program: &Program) -> io::Result<Vec<(Name, TcpListener)>> {
    let Some(container) = program.container().filter(|container| !container.targets.is_empty()) else {
        return Ok(Vec::new());
    };
    let own = File::open("/proc/thread-self/ns/net")?;
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
    add_pair(&own)?;
    raise(FAR)?;
    let mut listeners = Vec::new();
    for (name, address) in &container.targets {
        set_address(&format!("{FAR}:{}", address.ip().octets()[3]), *address.ip())?;
        listeners.push((name.clone(), TcpListener::bind(address)?));
    }
    thread::move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::Network))?;
    set_address(NEAR, OWN_ADDRESS)?;
    raise(NEAR)?;
    Ok(listeners)
}

fn raise(interface: &str) -> io::Result<()> {
    configure(interface, libc::SIOCSIFFLAGS, |request| {
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short
    })
}

fn set_address(interface: &str, address: Ipv4Addr) -> io::Result<()> {
    // After the two bytes of a port.
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    let address = libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data };
    configure(interface, libc::SIOCSIFADDR, |request| request.ifr_ifru.ifru_addr = address)
}

fn configure(interface: &str, order: libc::c_ulong, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: zeroes are a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, letter) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = letter as libc::c_char;
    }
    fill(&mut request);
    // SAFETY: the call only reads the request.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), order as _, &request) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes [`FAR`] here, and [`NEAR`] in the other namespace.
fn add_pair(other: &File) -> io::Result<()> {
    let attribute = |kind: u16, value: &[u8]| {
        let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    };
    // An `ifinfomsg` that says nothing, and the name.
    let link =
        |name: &str| [vec![0; 16], attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())].concat();
    let near = [link(NEAR), attribute(libc::IFLA_NET_NS_FD, &other.as_raw_fd().to_ne_bytes())].concat();
    let kind = attribute(libc::IFLA_INFO_KIND, b"veth");
    let peer = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &near));
    let body = [link(FAR), attribute(libc::IFLA_LINKINFO, &[kind, peer].concat())].concat();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (16 + body.len() as u32).to_ne_bytes();
    let message =
        [&length[..], &libc::RTM_NEWLINK.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();

    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::io::write(&socket, &message)?;
    // A header, and then the error's number with a minus.
    let mut answer = [0; 20];
    rustix::io::read(&socket, &mut answer)?;
    match i32::from_ne_bytes(*answer.last_chunk().expect("it is longer")) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
