//! The ingress gateway: an HTTP CONNECT proxy on loopback, through which the holder of the ingress credential
//! reaches every exposed port.

use std::time::Duration;

use data_encoding::BASE64;
use moorline_kernel::base::{ErrorCode, Name};
use moorline_kernel::model::{Target, Topic};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Mesh, Source, Stream};

const HEAD_BYTES: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// A status line, and a body.
type Refusal = (&'static str, String);

struct Request {
    host: String,
    credential: Vec<u8>,
    /// What came after the head.
    early: Vec<u8>,
}

impl Mesh {
    pub(super) async fn tunnel(self, mut socket: TcpStream) {
        let Ok(request) = tokio::time::timeout(PATIENCE, read_request(&mut socket)).await else { return };
        match async { self.lead_on(request?).await }.await {
            Ok(stream) if socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.is_ok() => {
                stream.splice(socket).await
            }
            Ok(_) => {}
            Err((status, body)) => {
                let headers = "Proxy-Authenticate: Basic realm=\"moorline\"\r\nContent-Type: text/plain\r\nConnection: close";
                let answer =
                    format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
                let _ = socket.write_all(answer.as_bytes()).await;
            }
        }
    }

    async fn lead_on(&self, request: Request) -> Result<Stream, Refusal> {
        let holder = self.0.access_table.find(|access| {
            access.ingress.as_ref().is_some_and(|(_, credential)| credential.matches(&request.credential))
        });
        let source = holder.and_then(|(host, access)| {
            let (fence, _) =
                access.tenants.iter().rfind(|(_, tenant)| access.is_ingress(&tenant.workload))?;
            Some((Source::of(host, &access, *fence)?, access))
        });
        let (source, access) = source
            .ok_or(("407 Proxy Authentication Required", "that is not the ingress credential".into()))?;

        // A host name has no letter case, and no room for a port's name but in front: `PORT.WORKLOAD`.
        let named = |text: &str| {
            let listed = access
                .notices
                .keys()
                .filter_map(|(topic, _)| if let Topic::Instances(name) = topic { Some(name) } else { None });
            listed.filter(|name| name.eq_ignore_ascii_case(text)).max_by_key(|name| ***name == *text).cloned()
        };
        let ported = || {
            let (port, rest) = request.host.split_once('.')?;
            let workload = named(rest)?;
            let spelled = access
                .resolve(&workload)
                .into_iter()
                .flat_map(|endpoint| endpoint.ports.into_keys())
                .find(|name| name.eq_ignore_ascii_case(port));
            Some((workload, Some(spelled.as_deref().unwrap_or(port).parse::<Name>().ok()?)))
        };
        let found = named(&request.host).map(|workload| (workload, None)).or_else(ported);
        let (workload, port) =
            found.ok_or(("503 Service Unavailable", "no workload of that name has an instance".into()))?;

        let mut stream = self.connect_from(&source, &Target { workload, port }).await.map_err(|error| {
            match error.code() {
                ErrorCode::NotFound | ErrorCode::Ambiguous => {
                    ("404 Not Found", "write the host as PORT.WORKLOAD, with one of its ports".into())
                }
                _ => ("502 Bad Gateway", error.to_string()),
            }
        })?;
        stream.write_all(&request.early).await.map_err(|error| ("502 Bad Gateway", error.to_string()))?;
        Ok(stream)
    }
}

async fn read_request(socket: &mut TcpStream) -> Result<Request, Refusal> {
    let (mut head, bad) = (Vec::new(), |why: &str| ("400 Bad Request", why.to_owned()));
    while head.len() < HEAD_BYTES && socket.read_buf(&mut head).await.is_ok_and(|length| length > 0) {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) =
            parsed.parse(&head).map_err(|error| bad(&error.to_string()))?
        else {
            continue;
        };
        if parsed.method != Some("CONNECT") {
            return Err(("405 Method Not Allowed", "this proxy only takes CONNECT".into()));
        }
        let authority = parsed.path.unwrap_or_default();
        let shown =
            parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case("proxy-authorization"));
        let basic = shown.and_then(|header| {
            BASE64.decode(header.value.trim_ascii().rsplit(|byte| *byte == b' ').next()?).ok()
        });
        return Ok(Request {
            host: authority.rsplit_once(':').map_or(authority, |(host, _)| host).to_owned(),
            credential: basic
                .unwrap_or_default()
                .rsplit(|byte| *byte == b':')
                .next()
                .unwrap_or_default()
                .to_vec(),
            early: head[length..].to_vec(),
        });
    }
    Err(bad("the request is cut short, or longer than 8 KiB"))
}
