//! The ingress gateway: an HTTP CONNECT proxy on loopback, through which the holder of the ingress credential
//! reaches every exposed port.

use std::convert::Infallible;
use std::time::Duration;

use data_encoding::BASE64;
use futures::FutureExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use moorline_kernel::base::{ErrorCode, Name};
use moorline_kernel::model::{Target, Topic};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::{Mesh, Source, Stream};

const HEAD_BYTES: usize = 8 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// A status, and the reason as the response's body.
type Refusal = (StatusCode, String);

impl Mesh {
    /// Answers one request. If it is granted, the socket is then joined to a stream to the workload.
    pub(super) async fn tunnel(self, mut socket: TcpStream) {
        let granted = Mutex::new(None);
        let service = service_fn(|request| {
            self.open_tunnel(request)
                .map(|opened| {
                    Ok::<_, Infallible>(match opened {
                        Ok(stream) => {
                            *granted.lock() = Some(stream);
                            Response::new(String::new())
                        }
                        Err(refusal) => refuse(refusal),
                    })
                })
                .boxed()
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(HEAD_BYTES)
            // A client may send all that it has, and shut down its side, before it reads the answer.
            .half_close(true)
            .auto_date_header(false)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(&mut socket), service);
        // The socket is kept, rather than upgraded, so that a broken stream can be passed on as a reset.
        let Ok(early_bytes) = connection.without_shutdown().await.map(|parts| parts.read_buf) else { return };
        let Some(mut stream) = granted.into_inner() else { return };
        // If this write fails, the stream is broken, and the splice resets the socket.
        let _ = stream.write_all(&early_bytes).await;
        stream.splice(socket).await;
    }

    async fn open_tunnel(&self, request: Request<Incoming>) -> Result<Stream, Refusal> {
        if request.method() != Method::CONNECT {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this proxy only takes CONNECT".into()));
        }
        let password = password(&request).unwrap_or_default();
        let hostname = request.uri().host().unwrap_or_default();
        let holder = self.0.access_table.find(|access| {
            access.ingress.as_ref().is_some_and(|(_, credential)| credential.matches(&password))
        });
        let source = holder.and_then(|(host, access)| {
            let (fence, _) =
                access.tenants.iter().rfind(|(_, tenant)| access.is_ingress(&tenant.workload))?;
            Some((Source::of(host, &access, *fence)?, access))
        });
        let (source, access) = source.ok_or((
            StatusCode::PROXY_AUTHENTICATION_REQUIRED,
            "that is not the ingress credential".into(),
        ))?;

        // The host is `WORKLOAD` or `PORT.WORKLOAD`, in any letter case, since clients may change it.
        let named = |text: &str| {
            let listed = access
                .notices
                .keys()
                .filter_map(|(topic, _)| if let Topic::Instances(name) = topic { Some(name) } else { None });
            listed.filter(|name| name.eq_ignore_ascii_case(text)).max_by_key(|name| ***name == *text).cloned()
        };
        let ported = || {
            let (port, rest) = hostname.split_once('.')?;
            let workload = named(rest)?;
            let spelled = access
                .resolve(&workload)
                .into_iter()
                .flat_map(|endpoint| endpoint.ports.into_keys())
                .find(|name| name.eq_ignore_ascii_case(port));
            Some((workload, Some(spelled.as_deref().unwrap_or(port).parse::<Name>().ok()?)))
        };
        let found = named(hostname).map(|workload| (workload, None)).or_else(ported);
        let (workload, port) = found
            .ok_or((StatusCode::SERVICE_UNAVAILABLE, "no workload of that name has an instance".into()))?;

        self.connect_from(&source, &Target { workload, port }, None).await.map_err(|error| {
            match error.code() {
                ErrorCode::NotFound | ErrorCode::Ambiguous => {
                    (StatusCode::NOT_FOUND, "write the host as PORT.WORKLOAD, with one of its ports".into())
                }
                _ => (StatusCode::BAD_GATEWAY, error.to_string()),
            }
        })
    }
}

/// The password of the request's basic proxy authorization. The user's name is ignored.
fn password(request: &Request<Incoming>) -> Option<Vec<u8>> {
    let header = request.headers().get(PROXY_AUTHORIZATION)?.to_str().ok()?;
    let pair = BASE64.decode(header.split_whitespace().next_back()?.as_bytes()).ok()?;
    pair.rsplit(|byte| *byte == b':').next().map(<[u8]>::to_vec)
}

fn refuse((status, why): Refusal) -> Response<String> {
    Response::builder()
        .status(status)
        .header(PROXY_AUTHENTICATE, "Basic realm=\"moorline\"")
        .header(CONTENT_TYPE, "text/plain")
        .header(CONNECTION, "close")
        .body(why)
        .expect("the headers are valid")
}
