//! `ui`: a read-only page, for whoever has its address.
//!
//! Any local user and any web page can send requests to loopback. The token keeps out the first, and the check of
//! `Host` also stops a page that has pointed its own name at this machine.

mod tables;
mod view;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONTENT_SECURITY_POLICY, HOST};
use hyper::http::request::Parts;
use moorline::{Error, ErrorCode, Plane, Result};
use serde_json::json;
use subtle::ConstantTimeEq;

use self::view::{Query, Viewer};
use crate::http::{self, Response};
use crate::output::{Output, printable};
use crate::process::interruption;
use crate::workloads::describe_line;

const LOG_LINES: usize = 500;
const LINE_CHARS: usize = 2_000;
const LOG_PATIENCE: Duration = Duration::from_secs(10);

struct Site {
    plane: Plane,
    token: String,
    viewer: Viewer,
}

pub async fn run(listen: SocketAddr, plane: Plane, out: Output) -> Result<()> {
    if !listen.ip().is_loopback() {
        let why = "the page is served on loopback only; from elsewhere, forward its port with `ssh -L`";
        return Err(Error::new(ErrorCode::Invalid, why));
    }
    // A host has nothing to show, and should say so here.
    plane.stale().timing().await?;
    let (listener, listen) = http::bind(listen).await?;
    let mut interrupted = interruption()?;
    let token = random()?;
    let url = format!("http://{listen}/?token={token}");
    out.show(&json!({"url": url, "listen": listen}), || url.clone());
    let site = Arc::new(Site { viewer: Viewer::new(plane.clone()), plane, token });
    tokio::select! {
        never = http::serve(listener, move |request| site.clone().answer(request)) => match never {},
        () = interrupted() => Ok(()),
    }
}

fn random() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorCode::Io, format!("no randomness: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Any port will do, since a tunnel may have changed it.
fn is_local(request: &Parts) -> bool {
    let mut hosts = request.headers.get_all(HOST).iter();
    let (Some(host), None) = (hosts.next().and_then(|host| host.to_str().ok()), hosts.next()) else {
        return false;
    };
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl Site {
    async fn answer(self: Arc<Self>, request: Parts) -> Response {
        let query: Query =
            form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        if !is_local(&request) {
            return http::refusal(StatusCode::FORBIDDEN, "this page is served under a loopback name only");
        } else if !query
            .get("token")
            .is_some_and(|token| token.as_bytes().ct_eq(self.token.as_bytes()).into())
        {
            return http::refusal(StatusCode::FORBIDDEN, "open the whole address that `moorline ui` printed");
        }
        let answered = match request.uri.path() {
            "/" => page(),
            "/state" => self
                .viewer
                .state(&query)
                .await
                .map(|state| http::response("application/json", state.to_string())),
            "/log" => self.log(&query).await.map(|text| http::response("text/plain; charset=utf-8", text)),
            _ => return http::refusal(StatusCode::NOT_FOUND, "there is no such page"),
        };
        answered.unwrap_or_else(|error| match error.code() {
            ErrorCode::Invalid | ErrorCode::NotFound => http::refusal(StatusCode::NOT_FOUND, error),
            _ => http::refusal(StatusCode::SERVICE_UNAVAILABLE, error),
        })
    }

    /// The end of a replica's log, or of a job's.
    async fn log(&self, query: &Query) -> Result<String> {
        let mut lines = VecDeque::new();
        let mut keep = |line: &str| {
            lines.push_back(line.chars().take(LINE_CHARS).collect::<String>());
            lines.drain(..lines.len().saturating_sub(LOG_LINES));
        };
        let read = async {
            if let Some(id) = query.get("job") {
                let mut logs = self.plane.job(id.parse()?).logs();
                let mut bytes = Vec::new();
                while let Some(chunk) = logs.next().await {
                    bytes.extend(
                        chunk.map_or_else(|error| format!("({error})\n").into_bytes(), |chunk| chunk.bytes),
                    );
                    bytes.drain(..bytes.len().saturating_sub(LOG_LINES * LINE_CHARS));
                }
                for line in String::from_utf8_lossy(&bytes).lines() {
                    keep(line);
                }
                return Ok(());
            }
            let replica = query.get("replica").and_then(|replica| replica.parse().ok()).unwrap_or(0);
            let mut logs = self.plane.logs(query.get("workload").map_or("", String::as_str)).replica(replica);
            while let Some(line) = logs.next().await {
                keep(&line.map_or_else(|error| format!("({error})"), |line| describe_line(&line)));
            }
            Ok(())
        };
        let late =
            |_| Err(Error::new(ErrorCode::Timeout, "the log took too long to read; try `moorline logs`"));
        tokio::time::timeout(LOG_PATIENCE, read).await.unwrap_or_else(late)?;
        Ok(printable(&Vec::from(lines).join("\n")))
    }
}

/// It holds nothing from the cluster, and may run only its own script.
fn page() -> Result<Response> {
    let nonce = random()?;
    let html = include_str!("page.html").replace("NONCE", &nonce);
    let html = html
        .replace("/* style */", include_str!("page.css"))
        .replace("/* script */", include_str!("page.js"));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let mut response = http::response("text/html; charset=utf-8", html);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy.parse().expect("it is ASCII"));
    Ok(response)
}
