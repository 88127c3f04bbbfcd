//! Credentials for a registry, and the challenge with which it asks for them.

use std::collections::BTreeMap;

use data_encoding::BASE64;
use moorline_kernel::base::{Error, ErrorCode};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::reference::canonical_host;

/// `USER:PASSWORD`, in base64.
pub struct Login(Zeroizing<String>);

#[derive(Deserialize)]
struct DockerConfig {
    auths: BTreeMap<String, DockerLogin>,
}

#[derive(Deserialize)]
struct DockerLogin {
    auth: Option<String>,
}

impl Login {
    /// From a secret that holds `USER:PASSWORD`, or the `config.json` that `docker login` writes. No error quotes it.
    pub fn for_registry(secret: &[u8], registry: &str) -> Result<Self, Error> {
        let secret = secret.trim_ascii();
        if !secret.starts_with(b"{") && secret.contains(&b':') {
            return Ok(Self(BASE64.encode(secret).into()));
        }
        let config: DockerConfig = serde_json::from_slice(secret).map_err(|_| {
            ErrorCode::Invalid.with("its secret is neither USER:PASSWORD nor Docker's config.json")
        })?;
        let is_for_it = |key: &str| {
            let address = key.split_once("://").map_or(key, |(_, rest)| rest);
            address.split('/').next().is_some_and(|host| canonical_host(host) == registry)
        };
        let found =
            config.auths.into_iter().filter(|(key, _)| is_for_it(key)).find_map(|(_, login)| login.auth);
        found
            .map(|auth| Self(auth.into()))
            .ok_or_else(|| ErrorCode::Invalid.with(format!("its secret has no `auth` for {registry}")))
    }

    pub(crate) fn header(&self) -> Zeroizing<String> {
        format!("Basic {}", *self.0).into()
    }
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Login(..)")
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Reads a `WWW-Authenticate` header.
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header.trim(), ""));
        let mut parameters = BTreeMap::new();
        while let Some((key, after)) = rest.split_once('=') {
            let value;
            (value, rest) = match after.trim_start().strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => after.split_once(',').unwrap_or((after, "")),
            };
            parameters.insert(key.trim_matches([',', ' ']).to_ascii_lowercase(), value.trim().to_owned());
        }
        match scheme.to_ascii_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer {
                realm: parameters.remove("realm")?,
                service: parameters.remove("service"),
            }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_file_gives_each_registry_only_its_own_login() {
        let config =
            br#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHVi"}, "ghcr.io": {"auth": "Z2g="}}}"#;
        let header =
            |secret, registry| Login::for_registry(secret, registry).map(|login| login.header().to_string());
        assert_eq!(header(&config[..], "registry-1.docker.io").unwrap(), "Basic aHVi");
        assert_eq!(header(config, "ghcr.io").unwrap(), "Basic Z2g=");
        assert!(header(config, "quay.io").is_err());
        assert_eq!(header(b"a:b\r\n", "quay.io").unwrap(), "Basic YTpi");
        assert!(!header(b"hunter2", "quay.io").unwrap_err().message().contains("hunter2"));
    }

    #[test]
    fn a_comma_in_quotes_does_not_end_a_parameter() {
        let challenge =
            Challenge::parse(r#"Bearer scope="repository:a:pull,push", Realm="https://a/t?x=1",service=reg"#);
        assert_eq!(
            challenge,
            Some(Challenge::Bearer { realm: "https://a/t?x=1".into(), service: Some("reg".into()) })
        );
    }
}
