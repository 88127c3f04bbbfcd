//! TCP and HTTP checks, against the instance's port on loopback.

use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use moorline_kernel::base::units;
use moorline_kernel::model::{Ports, Probe};

use super::BoxError;
use crate::sys::Task;
use crate::sys::loopback;

/// Bytes of a response that are read, so that an ordinary page is not cut off with a reset.
const RESPONSE: usize = 64 << 10;
/// A body that does not end must not hold up the verdict.
const BODY: Duration = Duration::from_millis(50);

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
        (Some(status), _) if status.is_success() || status.is_redirection() => Ok(()),
        (Some(status), _) => Err(format!("the answer was `{status}`")),
        (None, Ok(result)) => result.map_err(|error| format!("port {port}: {error}")),
        (None, Err(_)) => Err(format!("no answer within {}", units::duration(timeout))),
    }
}

/// hyper passes over interim answers, such as `103 Early Hints`.
async fn ask(port: u16, path: Option<&str>, status: &mut Option<StatusCode>) -> Result<(), BoxError> {
    let stream = loopback::connect(port).await?;
    let Some(path) = path else { return Ok(()) };
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .ignore_invalid_headers_in_responses(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let _connection = Task::spawn(connection);
    let request = Request::get(path)
        .header(header::HOST, format!("localhost:{port}"))
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let response = sender.send_request(request).await?;
    *status = Some(response.status());
    let _ = tokio::time::timeout(BODY, Limited::new(response.into_body(), RESPONSE).collect()).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn check(address: &str, answer: &'static str) -> Result<(), String> {
        let listener = tokio::net::TcpListener::bind(address).await.unwrap();
        let ports = Ports::from([("http".parse().unwrap(), listener.local_addr().unwrap().port())]);
        let _server = Task::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
            stream.write_all(answer.as_bytes()).await.unwrap();
            std::future::pending::<()>().await
        });
        let probe = Probe::Http { port: "http".parse().unwrap(), path: "/up?now".into() };
        over_network(&probe, &ports, Duration::from_secs(30)).await
    }

    #[tokio::test]
    async fn the_final_status_decides_in_either_family() {
        let hints = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n\r\n";
        assert_eq!(check("127.0.0.1:0", hints).await, Ok(()));
        assert_eq!(check("[::1]:0", "HTTP/1.0 302 Found\n\n").await, Ok(()));
        let down = "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 503 No\r\n\r\n";
        assert_eq!(check("127.0.0.1:0", down).await.unwrap_err(), "the answer was `503 Service Unavailable`");
    }
}
