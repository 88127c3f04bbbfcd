//! TCP and HTTP checks, against the instance's port on loopback.

use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use moorline_kernel::base::units;
use moorline_kernel::model::{Ports, Probe};

use tokio::io::AsyncReadExt;

use super::BoxError;
use crate::sys::Task;
use crate::sys::loopback;

/// Bytes of a response that are read, so that an ordinary page is not cut off with a reset.
const RESPONSE: usize = 64 << 10;
const HEADERS: usize = 1_000;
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
        (Some(status), _) => Err(format!("the answer had the status {}", status.as_u16())),
        (None, Ok(result)) => result.map_err(|error| format!("port {port}: {error}")),
        (None, Err(_)) => Err(format!("no answer within {}", units::duration(timeout))),
    }
}

/// hyper passes over interim answers, such as `103 Early Hints`.
async fn ask(port: u16, path: Option<&str>, status: &mut Option<StatusCode>) -> Result<(), BoxError> {
    let stream = loopback::connect(port).await?;
    let Some(path) = path else { return Ok(()) };
    // A script may print its status line and hang up, so the head is ended for it.
    let (answer, question) = stream.into_split();
    let stream = tokio::io::join(answer.chain(&b"\r\n\r\n"[..]), question);
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .max_headers(HEADERS)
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
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn check(address: &str, answer: &'static str) -> Result<(), String> {
        let listener = tokio::net::TcpListener::bind(address).await.unwrap();
        let ports = Ports::from([("http".parse().unwrap(), listener.local_addr().unwrap().port())]);
        let _server = Task::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
            stream.write_all(answer.as_bytes()).await.unwrap();
            if answer.ends_with("\n\r\n") {
                std::future::pending::<()>().await
            }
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
        assert_eq!(check("127.0.0.1:0", down).await.unwrap_err(), "the answer had the status 503");
    }

    #[tokio::test]
    async fn a_head_that_is_unfinished_or_has_many_headers_passes() {
        assert_eq!(check("127.0.0.1:0", "HTTP/1.1 200 OK\r\n").await, Ok(()));
        let many = format!("HTTP/1.1 200 OK\r\n{}\r\n", "A: b\r\n".repeat(500));
        assert_eq!(check("127.0.0.1:0", many.leak()).await, Ok(()));
        assert!(check("127.0.0.1:0", "").await.is_err());
    }
}
