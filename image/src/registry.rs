//! Pulling by the OCI distribution protocol.
//!
//! A login goes only to the registry and to the token service that it names, and a token only to the registry. A
//! redirect elsewhere gets neither. Each hop must be HTTPS, unless the registry is on loopback or plain HTTP is allowed.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use moorline_kernel::base::{Digest, Error, ErrorCode, clip};
use serde::Deserialize;
use ureq::http::{Response, StatusCode, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::{Host, Url};
use zeroize::Zeroizing;

use crate::documents::{self, LARGEST, MANIFEST_TYPES, Source, Wanted};
use crate::login::{Challenge, Login};
use crate::reference::Reference;

const SILENCE: Duration = Duration::from_secs(30);
const REDIRECTS: usize = 10;
/// Tries that get nowhere. The pause between them doubles, unless the registry names one.
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// With the system's certificates, or those of `SSL_CERT_FILE`. Reading them takes longer than a whole pull on loopback.
static TLS: LazyLock<TlsConfig> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs;
    TlsConfig::builder()
        .root_certs(RootCerts::from(roots.iter().map(|root| Certificate::from_der(root).to_owned())))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .build()
});

/// One repository.
#[derive(Debug)]
pub struct Registry {
    reference: Reference,
    base: Url,
    plain_http: bool,
    login: Option<Login>,
    authorization: Option<Authorization>,
    agent: Agent,
}

struct Authorization(Zeroizing<String>);

enum Failure {
    /// Another try may work, after this long if the registry says so.
    Passing(Error, Option<Duration>),
    Final(Error),
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    /// Plain HTTP is spoken on loopback, and elsewhere only if `plain_http`.
    pub fn new(reference: Reference, login: Option<Login>, plain_http: bool) -> Self {
        let address =
            |scheme| Url::parse(&format!("{scheme}://{}/v2/{}/", reference.registry, reference.repository));
        let secure = address("https").expect("the reference was checked");
        let is_local = is_loopback(&secure);
        let base = if plain_http || is_local { address("http").expect("the same") } else { secure };
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("moorline/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(SILENCE))
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE))
            .timeout_per_write(Some(SILENCE));
        if is_local {
            config = config.proxy(None);
        }
        Self { reference, base, plain_http, login, authorization: None, agent: config.build().into() }
    }

    /// The digest that the reference stands for, and the index or the manifest with that digest.
    pub fn resolve(&mut self) -> Result<(Digest, Vec<u8>), Error> {
        let Reference { tag, digest, .. } = self.reference.clone();
        let bytes =
            self.document(&format!("manifests/{}", digest.map_or(tag, |digest| format!("sha256:{digest}"))))?;
        let digest = digest.unwrap_or_else(|| documents::sha256(&bytes));
        Ok((digest, documents::checked(bytes, digest)?))
    }

    /// Fills the file with a layer, going on where a broken connection left off. The caller checks its digest. `tell` is
    /// given the bytes so far, and ends the download by returning `false`.
    pub fn download(
        &mut self,
        layer: Wanted,
        mut file: &File,
        mut tell: impl FnMut(u64) -> bool,
    ) -> Result<(), Error> {
        let path = format!("blobs/sha256:{}", layer.digest);
        let unwritten = |error: io::Error| {
            Failure::Final(ErrorCode::Io.with(format!("a layer cannot be stored: {error}")))
        };
        let mut buffer = vec![0; 256 << 10];
        let mut have = 0;
        let mut attempt = |have: &mut u64| {
            let response = self.get(&path, *have)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                *have = 0;
                file.rewind().map_err(unwritten)?;
            }
            let mut body = response.into_body().into_reader().take(layer.size - *have);
            while *have < layer.size {
                let length = match body.read(&mut buffer) {
                    Ok(0) => return Err(broken(&"a layer was cut short")),
                    Ok(length) => length,
                    Err(error) => return Err(broken(&error)),
                };
                file.write_all(&buffer[..length]).map_err(unwritten)?;
                *have += length as u64;
                if !tell(*have) {
                    return Err(Failure::Final(ErrorCode::Cancelled.with("nobody waits for it")));
                }
            }
            Ok(())
        };
        let mut furthest = 0;
        let mut failures = 0;
        while let Err(failure) = attempt(&mut have) {
            if have > furthest {
                furthest = have;
                failures = 0;
            }
            failure.wait(&mut failures)?;
        }
        Ok(())
    }

    fn document(&mut self, path: &str) -> Result<Vec<u8>, Error> {
        let mut failures = 0;
        loop {
            match self.get(path, 0).and_then(read_document) {
                Ok(bytes) => return Ok(bytes),
                Err(failure) => failure.wait(&mut failures)?,
            }
        }
    }

    /// A successful response, for the bytes from `offset` on if the registry can do that.
    fn get(&mut self, path: &str, offset: u64) -> Result<Response<Body>, Failure> {
        let url = self.base.join(path).expect("it has only plain characters");
        let (mut from, mut response) = self.follow(&url, self.authorization.as_ref(), offset)?;
        // This is how a server with TLS answers plain HTTP.
        if response.status() == StatusCode::BAD_REQUEST && from == url && url.scheme() == "http" {
            self.base.set_scheme("https").expect("both are special schemes");
            return self.get(path, offset);
        }
        // A token may run out in the middle of a pull, so each request may log in once.
        if response.status() == StatusCode::UNAUTHORIZED && from.origin() == url.origin() {
            self.authorization = Some(self.log_in(&response)?);
            (from, response) = self.follow(&url, self.authorization.as_ref(), offset)?;
        }
        self.judge(&from, response)
    }

    /// Returns the response, and where it came from.
    fn follow(
        &self,
        start: &Url,
        authorization: Option<&Authorization>,
        offset: u64,
    ) -> Result<(Url, Response<Body>), Failure> {
        let mut url = start.clone();
        for _ in 0..=REDIRECTS {
            let may_be_plain = self.plain_http || (is_loopback(&self.base) && is_loopback(&url));
            let mut request = self.agent.get(url.as_str()).header(header::ACCEPT, MANIFEST_TYPES);
            match url.scheme() {
                "https" => request = request.config().tls_config(TLS.clone()).build(),
                "http" if may_be_plain => {}
                _ => {
                    return Err(refused(format!(
                        "the registry leads to {}, which is not HTTPS",
                        place(&url)
                    )));
                }
            }
            if let Some(Authorization(value)) = authorization.filter(|_| url.origin() == start.origin()) {
                request = request.header(header::AUTHORIZATION, value.as_str());
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| unreachable(&url, error))?;
            let Some(location) =
                text(&response, header::LOCATION).filter(|_| response.status().is_redirection())
            else {
                return Ok((url, response));
            };
            url = url
                .join(location)
                .map_err(|_| refused("the registry redirects to no valid address".into()))?;
        }
        Err(refused(format!("the registry redirects more than {REDIRECTS} times")))
    }

    fn log_in(&self, refusal: &Response<Body>) -> Result<Authorization, Failure> {
        let basic = self.login.as_ref().map(|login| Authorization(login.header()));
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE).iter();
        match headers.filter_map(|value| value.to_str().ok()).find_map(Challenge::parse) {
            Some(Challenge::Bearer { realm, service }) => {
                let mut url = Url::parse(&realm)
                    .map_err(|_| refused("the registry names no valid token service".into()))?;
                url.query_pairs_mut()
                    .extend_pairs(service.map(|service| ("service", service)))
                    .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
                let (from, response) = self.follow(&url, basic.as_ref(), 0)?;
                let bytes = Zeroizing::new(read_document(self.judge(&from, response)?)?);
                let token = serde_json::from_slice(&bytes)
                    .ok()
                    .and_then(|Token { token, access_token }| token.or(access_token));
                let token = token.ok_or_else(|| refused(format!("{} gave no token", place(&from))))?;
                Ok(Authorization(format!("Bearer {token}").into()))
            }
            Some(Challenge::Basic) | None => basic.ok_or_else(|| self.denied()),
        }
    }

    fn judge(&self, from: &Url, response: Response<Body>) -> Result<Response<Body>, Failure> {
        let status = response.status();
        let answered = |code: ErrorCode| code.with(format!("{} answered {status}", place(from)));
        let pause = text(&response, header::RETRY_AFTER)
            .and_then(|value| value.trim().parse().ok())
            .map(Duration::from_secs);
        Err(match status.as_u16() {
            200..=299 => return Ok(response),
            401 | 403 => self.denied(),
            404 => Failure::Final(ErrorCode::NotFound.with(format!("{} does not have it", place(from)))),
            429 => Failure::Passing(answered(ErrorCode::Busy), pause),
            408 | 500..=599 => Failure::Passing(answered(ErrorCode::Unreachable), pause),
            _ => Failure::Final(answered(ErrorCode::Failed)),
        })
    }

    fn denied(&self) -> Failure {
        let registry = &self.reference.registry;
        Failure::Final(ErrorCode::Forbidden.with(match self.login {
            Some(_) => format!("{registry} refuses its login, or has no such image"),
            None => format!(
                "{registry} has no such image, or wants a login; name a secret with one in `registry.secret`"
            ),
        }))
    }
}

impl Source for Registry {
    fn manifest(&mut self, digest: Digest) -> Result<Option<Vec<u8>>, Error> {
        self.document(&format!("manifests/sha256:{digest}")).map(Some)
    }

    fn config(&mut self, digest: Digest) -> Result<Vec<u8>, Error> {
        self.document(&format!("blobs/sha256:{digest}"))
    }
}

impl Failure {
    /// Returns when it is time for another try, or fails if there is to be none.
    fn wait(self, failures: &mut u32) -> Result<(), Error> {
        *failures += 1;
        match self {
            Self::Passing(error, Some(pause)) if pause > LONGEST_PAUSE => {
                Err(error.code().with(format!("{error}; it asks to be left alone for {}s", pause.as_secs())))
            }
            Self::Passing(_, pause) if *failures < TRIES => {
                std::thread::sleep(pause.unwrap_or(FIRST_PAUSE * (1 << (*failures - 1))));
                Ok(())
            }
            Self::Passing(error, _) | Self::Final(error) => Err(error),
        }
    }
}

impl std::fmt::Debug for Authorization {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Authorization(..)")
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Without the path and the query, which may hold a signature.
fn place(url: &Url) -> String {
    clip(&url.origin().ascii_serialization(), 200)
}

fn text(response: &Response<Body>, name: header::HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn read_document(response: Response<Body>) -> Result<Vec<u8>, Failure> {
    response.into_body().into_with_config().limit(LARGEST).read_to_vec().map_err(|error| match error {
        ureq::Error::BodyExceedsLimit(_) => {
            Failure::Final(ErrorCode::Limit.with("one of its documents is larger than 4 MiB"))
        }
        error => broken(&error),
    })
}

fn refused(why: String) -> Failure {
    Failure::Final(ErrorCode::Forbidden.with(why))
}

fn broken(why: &dyn std::fmt::Display) -> Failure {
    Failure::Passing(
        ErrorCode::Unreachable.with(format!("the connection to the registry broke: {why}")),
        None,
    )
}

fn unreachable(url: &Url, error: ureq::Error) -> Failure {
    let is_tls = match &error {
        ureq::Error::Io(error) => error.kind() == io::ErrorKind::InvalidData,
        other => matches!(other, ureq::Error::Rustls(_) | ureq::Error::Tls(_)),
    };
    let said = format!("{} cannot be reached: {}", place(url), clip(&error.to_string(), 200));
    if is_tls {
        let fix = "add its certificate to the controller's, or set `registry.plain_http` if it has no TLS";
        return Failure::Final(ErrorCode::Unreachable.with(format!("{said}; {fix}")));
    }
    Failure::Passing(ErrorCode::Unreachable.with(said), None)
}
