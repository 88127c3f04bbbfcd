//! `ui`: a read-only page, for whoever has its address.
//!
//! Any local user and any web page can send requests to loopback. The token keeps out the first, and the check of
//! `Host` also stops a page that has pointed its own name at this machine.

mod attention;
mod log;
mod reading;
mod tables;
mod usage;
mod views;
mod watcher;
mod widgets;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONTENT_SECURITY_POLICY, HOST};
use hyper::http::request::Parts;
use moorline::{Error, ErrorCode, Plane, Result};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use self::views::Viewer;
use self::watcher::{Known, keep_reading, within};
use self::widgets::{Body, Section};
use crate::http::{self, Response};
use crate::output::Output;
use crate::process::interruption;

const LOG_PATIENCE: Duration = Duration::from_secs(10);

type Query = BTreeMap<String, String>;

struct Site {
    plane: Plane,
    token: String,
    known: watch::Receiver<Known>,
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
    let (news, known) = watch::channel(Known::default());
    let site = Arc::new(Site { plane: plane.clone(), token, known });
    tokio::select! {
        never = keep_reading(plane, news) => match never {},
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
            "/state" => {
                self.state(&query).await.map(|state| http::response("application/json", state.to_string()))
            }
            "/log" => {
                // A log that cannot be read is an answer too, which the page shows in its place.
                let lines =
                    within(LOG_PATIENCE, log::read(&self.plane, query.get("of").map_or("", String::as_str)))
                        .await;
                let log = lines
                    .map_or_else(|error| json!({"error": error.message()}), |lines| json!({"lines": lines}));
                Ok(http::response("application/json", log.to_string()))
            }
            _ => return http::refusal(StatusCode::NOT_FOUND, "there is no such page"),
        };
        answered.unwrap_or_else(|error| http::refusal(StatusCode::SERVICE_UNAVAILABLE, error))
    }

    /// `query` has the address as `view`, the filter as `q`, and each table's page under its id.
    async fn state(&self, query: &Query) -> Result<Value> {
        let mut news = self.known.clone();
        let _ =
            tokio::time::timeout(watcher::PATIENCE * 2, news.wait_for(|known| known.reading.is_some())).await;
        let Known { reading, controllers, usage, failure } = news.borrow().clone();
        let unread = || Error::new(ErrorCode::Timeout, "the cluster has yet to be read");
        let reading = reading.ok_or_else(|| failure.clone().unwrap_or_else(unread))?;
        let filter = query.get("q").map(|text| text.to_lowercase()).unwrap_or_default();
        let is_live = failure.is_none();
        let viewer = Viewer {
            plane: &self.plane,
            reading: &reading,
            controllers: &controllers,
            usage: &usage,
            is_live,
            filter: &filter,
        };
        let sections = viewer.sections(query.get("view").map_or("", String::as_str)).await;
        let mut sections =
            sections.unwrap_or_else(|error| vec![Section::text("facts", "Nothing to show", error)]);
        for section in &mut sections {
            if let Body::Table(table) = &mut section.body {
                table.turn_to(&filter, query.get(section.id).and_then(|page| page.parse().ok()).unwrap_or(0));
            }
        }
        Ok(json!({
            "age_ms": reading.began.elapsed().as_millis() as u64,
            "warning": failure.map(|error| format!("This may be out of date: {error}")),
            "tiles": viewer.tiles(),
            "sections": sections,
        }))
    }
}

/// It holds nothing from the cluster, and may run only its own script.
fn page() -> Result<Response> {
    let nonce = random()?;
    let html = include_str!("page.html").replace("NONCE", &nonce);
    let html = html.replace("/* style */", include_str!("page.css")).replace(
        "/* script */",
        concat!(include_str!("patch.js"), include_str!("draw.js"), include_str!("page.js")),
    );
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let mut response = http::response("text/html; charset=utf-8", html);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy.parse().expect("it is ASCII"));
    Ok(response)
}
