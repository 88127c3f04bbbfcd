//! TCP and HTTP checks, against the instance's port on loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use moorline_kernel::base::{clip, units};
use moorline_kernel::model::{Ports, Probe};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// Bytes of a response that are read, so that an ordinary page is not cut off with a reset.
const RESPONSE: u64 = 64 << 10;

pub(super) async fn over_network(probe: &Probe, ports: &Ports, timeout: Duration) -> Result<(), String> {
    let (port, path) = match probe {
        Probe::Tcp { port } => (port, None),
        Probe::Http { port, path } => (port, Some(path.as_str())),
        Probe::Command(_) | Probe::Reported => {
            return Err("this runtime cannot run that kind of check".into());
        }
    };
    let port = ports.get(port).copied().or_else(|| port.parse().ok()).ok_or("the port is unknown")?;
    let mut status = None;
    let asked = tokio::time::timeout(timeout, ask(port, path, &mut status)).await;
    match (status, asked) {
        (Some(line), _) if line.split(' ').nth(1).is_some_and(|code| code.starts_with(['2', '3'])) => Ok(()),
        (Some(line), _) => Err(format!("the answer was `{}`", clip(line.trim(), 80))),
        (None, Ok(result)) => result.map_err(|error| format!("port {port}: {error}")),
        (None, Err(_)) => Err(format!("no answer within {}", units::duration(timeout))),
    }
}

async fn ask(port: u16, path: Option<&str>, status: &mut Option<String>) -> io::Result<()> {
    let loopback =
        [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), SocketAddr::from((Ipv4Addr::LOCALHOST, port))];
    let mut stream = TcpStream::connect(&loopback[..]).await?;
    let Some(path) = path else { return Ok(()) };
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    let (mut response, mut line) = (BufReader::new(stream.take(RESPONSE)), String::new());
    response.read_line(&mut line).await?;
    *status = Some(line);
    // A server that ignores `Connection: close` must not hold up the verdict.
    let _ = tokio::time::timeout(
        Duration::from_millis(50),
        tokio::io::copy(&mut response, &mut tokio::io::sink()),
    )
    .await;
    Ok(())
}
