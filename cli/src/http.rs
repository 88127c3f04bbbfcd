//! The small HTTP server behind `ui` and `metrics`.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use moorline::{Error, ErrorCode, Result};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Further ones wait to be accepted.
const CONNECTIONS: usize = 64;
const HEAD_BYTES: usize = 64 << 10;
/// For a request to arrive, and for its whole connection.
const HEAD_TIME: Duration = Duration::from_secs(5);
const WHOLE_TIME: Duration = Duration::from_secs(60);

pub type Response = hyper::Response<String>;

/// Reads `IP:PORT`, or a port on loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into())
        .or_else(|_| text.parse())
        .map_err(|_| "write IP:PORT, or a port")
}

/// Also returns the port that the system chose.
pub async fn bind(addr: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound =
        TcpListener::bind(addr).await.and_then(|listener| listener.local_addr().map(|addr| (listener, addr)));
    bound.map_err(|error| Error::new(ErrorCode::Io, format!("cannot listen on {addr}: {error}")))
}

/// Answers one GET or HEAD on each connection.
pub async fn serve<F: Future<Output = Response> + Send>(
    listener: TcpListener,
    answer: impl Fn(Parts) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let places = Arc::new(Semaphore::new(CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely out of descriptors, which passes.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = answer.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| async {
                let (request, _) = request.into_parts();
                Ok::<_, Infallible>(match request.method {
                    Method::GET | Method::HEAD => answer(request).await,
                    _ => refusal(StatusCode::METHOD_NOT_ALLOWED, "this is read-only"),
                })
            });
            let mut server = hyper::server::conn::http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIME)
                .max_buf_size(HEAD_BYTES)
                .keep_alive(false);
            let _ = tokio::time::timeout(WHOLE_TIME, server.serve_connection(TokioIo::new(socket), service))
                .await;
            drop(place);
        });
    }
}

pub fn response(content_type: &'static str, body: String) -> Response {
    let response =
        hyper::Response::builder().header(CONTENT_TYPE, content_type).header(CACHE_CONTROL, "no-store");
    let response = response.header(X_CONTENT_TYPE_OPTIONS, "nosniff").header(REFERRER_POLICY, "no-referrer");
    response.body(body).expect("the headers are our own")
}

pub fn refusal(status: StatusCode, why: impl std::fmt::Display) -> Response {
    let mut response = response("text/plain; charset=utf-8", format!("{why}\n"));
    *response.status_mut() = status;
    response
}
