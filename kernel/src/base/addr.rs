use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorCode, NodeId, clip};

/// The port of an address that names none.
pub const DEFAULT_PORT: u16 = 7420;

/// A network address in normal form, so that two spellings of one address are equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Addr {
    host: Arc<str>,
    port: u16,
    quic: bool,
}

impl Addr {
    /// Reads an address to dial, with the key that its `/p2p/` part pins.
    pub fn parse(text: &str) -> Result<(Self, Option<NodeId>), Error> {
        let (addr, key) = Self::parse_any(text)?;
        if addr.port == 0 {
            return Err(invalid(text, "port 0 cannot be dialled"));
        }
        Ok((addr, key))
    }

    /// Reads an address to listen on, where port 0 means any.
    pub fn parse_listen(text: &str) -> Result<Self, Error> {
        Self::parse_any(text).map(|(addr, _)| addr)
    }

    fn parse_any(text: &str) -> Result<(Self, Option<NodeId>), Error> {
        let parsed = match text.trim().strip_prefix('/') {
            Some(path) => multiaddr(path),
            None => host_and_port(text.trim()).map(|addr| (addr, None)),
        };
        parsed.map_err(|why| invalid(text, &why))
    }

    /// A host name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn is_loopback(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    pub fn is_quic(&self) -> bool {
        self.quic
    }
}

fn invalid(text: &str, why: &str) -> Error {
    ErrorCode::Invalid.with(format!("`{}` is not an address: {why}", clip(text.trim(), 120)))
}

fn host_and_port(text: &str) -> Result<Addr, String> {
    if text.contains("://") {
        return Err("write host:port, without a scheme".into());
    }
    let (name, port_text) = if let Some(rest) = text.strip_prefix('[') {
        let (inside, after) = rest.split_once(']').ok_or("the `[` is never closed")?;
        inside.parse::<Ipv6Addr>().map_err(|_| "brackets must hold an IPv6 address")?;
        match after {
            "" => (inside, None),
            _ => (inside, Some(after.strip_prefix(':').ok_or("write [address]:port")?)),
        }
    } else if text.parse::<Ipv6Addr>().is_ok() {
        (text, None)
    } else {
        text.rsplit_once(':').map_or((text, None), |(name, port)| (name, Some(port)))
    };
    Ok(Addr { host: host(name)?, port: port_text.map_or(Ok(DEFAULT_PORT), port)?, quic: false })
}

fn multiaddr(path: &str) -> Result<(Addr, Option<NodeId>), String> {
    let mut parts: Vec<&str> = path.trim_end_matches('/').split('/').collect();
    let mut key = None;
    if let [.., tag, id] = parts[..]
        && tag.eq_ignore_ascii_case("p2p")
    {
        key = Some(id.parse::<NodeId>().map_err(|error| error.to_string())?);
        parts.truncate(parts.len() - 2);
    }
    let lower: Vec<String> = parts.iter().map(|part| part.to_ascii_lowercase()).collect();
    let (family, name, number, quic) = match lower.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [family, name, "tcp", number] => (family, name, number, false),
        [family, name, "udp", number, "quic-v1"] => (family, name, number, true),
        _ => return Err("a multiaddr must end in /tcp/PORT or /udp/PORT/quic-v1".into()),
    };
    match family {
        "ip4" if name.parse::<Ipv4Addr>().is_ok() => {}
        "ip6" if name.parse::<Ipv6Addr>().is_ok() => {}
        "dns" | "dns4" | "dns6" => {}
        _ => return Err("a multiaddr must start with /ip4/, /ip6/ or /dns/ and a host of that kind".into()),
    }
    Ok((Addr { host: host(name)?, port: port(number)?, quic }, key))
}

fn host(text: &str) -> Result<Arc<str>, String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    if let Ok(ip) = name.parse::<IpAddr>() {
        return Ok(ip.to_canonical().to_string().into());
    }
    let valid = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
    };
    if name.len() > 253 || !name.split('.').all(valid) {
        return Err("write host:port, [IPv6]:port or a multiaddr".into());
    }
    // Resolvers read `127.1` and `0x7f.0.0.1` as numbers: second spellings would reopen first use.
    let last = name.rsplit('.').next().unwrap_or_default();
    if last.bytes().all(|b| b.is_ascii_digit()) || last.starts_with("0x") {
        return Err("an IPv4 address has four numbers from 0 to 255, without leading zeros".into());
    }
    Ok(name.into())
}

fn port(text: &str) -> Result<u16, String> {
    let digits = text.bytes().all(|b| b.is_ascii_digit());
    text.parse().ok().filter(|_| digits).ok_or_else(|| "the port must be a number up to 65535".into())
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, quic } = self;
        match (quic, host.contains(':')) {
            (false, false) => write!(f, "{host}:{port}"),
            (false, true) => write!(f, "[{host}]:{port}"),
            (true, true) => write!(f, "/ip6/{host}/udp/{port}/quic-v1"),
            (true, false) if host.parse::<Ipv4Addr>().is_ok() => write!(f, "/ip4/{host}/udp/{port}/quic-v1"),
            (true, false) => write!(f, "/dns/{host}/udp/{port}/quic-v1"),
        }
    }
}

impl FromStr for Addr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).map(|(addr, _)| addr)
    }
}

impl TryFrom<String> for Addr {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Addr> for String {
    fn from(addr: Addr) -> Self {
        addr.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_share_a_normal_form() {
        for (text, normal) in [
            ("GPU1.lan:4001", "gpu1.lan:4001"),
            (" gpu1.lan.:4001 ", "gpu1.lan:4001"),
            ("/dns4/GPU1.lan./tcp/4001", "gpu1.lan:4001"),
            ("gpu1", "gpu1:7420"),
            ("::1", "[::1]:7420"),
            ("[::1]", "[::1]:7420"),
            ("[0:0:0:0:0:0:0:1]:4001", "[::1]:4001"),
            ("/ip6/::1/tcp/4001", "[::1]:4001"),
            ("[::FFFF:127.0.0.1]:1", "127.0.0.1:1"),
            ("/ip4/127.0.0.1/udp/9/quic-v1", "/ip4/127.0.0.1/udp/9/quic-v1"),
        ] {
            let addr: Addr = text.parse().unwrap();
            assert_eq!(addr.to_string(), normal);
            assert_eq!(normal.parse::<Addr>().unwrap(), addr);
        }
    }

    #[test]
    fn doubtful_addresses_are_refused() {
        for text in
            ["", "a:0", "a:+1", "a:65536", "a b", "127.1", "010.0.0.1", "[a]:1", "http://a", "/ip4/a/tcp/1"]
        {
            assert!(text.parse::<Addr>().is_err(), "{text}");
        }
    }
}
