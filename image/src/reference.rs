//! The name of an image in a registry: `[REGISTRY/]REPOSITORY[:TAG][@sha256:HEX]`.

use std::fmt;
use std::str::FromStr;

use moorline_kernel::base::{Digest, Error, ErrorCode, clip};

use crate::documents::parse_digest;

pub(crate) const DOCKER_HUB: &str = "registry-1.docker.io";
const LONGEST_NAME: usize = 255;
const LONGEST_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub tag: String,
    /// It outranks the tag.
    pub digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse =
            |why: &str| ErrorCode::Invalid.with(format!("`{}` is no image's name: {why}", clip(text, 300)));
        if text.contains("://") {
            return Err(refuse("leave out the scheme, as in ghcr.io/team/app:1"));
        }
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => {
                (name, Some(parse_digest(digest).map_err(|error| refuse(error.message()))?))
            }
            None => (text, None),
        };
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let names_a_host = |(first, _): &(&str, &str)| {
            *first == "localhost"
                || first.contains(|c: char| matches!(c, '.' | ':') || c.is_ascii_uppercase())
        };
        let (registry, repository) = name.split_once('/').filter(names_a_host).unwrap_or((DOCKER_HUB, name));
        let registry = canonical_host(registry);
        let library = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{repository}");
        if !is_host(&registry) {
            Err(refuse("its registry must be a host, perhaps with a port"))
        } else if repository.len() > LONGEST_NAME || !repository.split('/').all(is_component) {
            Err(refuse(
                "a repository has up to 255 lower-case letters and digits, with `/`, `.`, `_` or `-` between them",
            ))
        } else if !is_tag(tag) {
            Err(refuse(
                "a tag has 1 to 128 letters, digits, `_`, `.` or `-`, and starts with neither of the last two",
            ))
        } else {
            Ok(Self { registry, repository, tag: tag.into(), digest })
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}:{}", self.registry, self.repository, self.tag)?;
        self.digest.map_or(Ok(()), |digest| write!(f, "@sha256:{digest}"))
    }
}

/// Docker Hub has several names.
pub(crate) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if ["docker.io", "index.docker.io"].contains(&host.as_str()) => DOCKER_HUB.into(),
        host => host,
    }
}

fn is_host(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | ':' | '[' | ']');
    text.len() <= LONGEST_NAME
        && text.chars().all(is_plain)
        && (text.contains(['.', ':']) || text == "localhost")
        && url::Url::parse(&format!("https://{text}/")).is_ok()
}

fn is_component(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |gap: &str| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-');
    text.starts_with(is_word) && text.ends_with(is_word) && text.split(is_word).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    (1..=LONGEST_TAG).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_docker_hubs() {
        let digest = format!("@sha256:{}", "ab".repeat(32));
        for (text, full) in [
            ("postgres:17", "registry-1.docker.io/library/postgres:17"),
            ("docker.io/redis", "registry-1.docker.io/library/redis:latest"),
            ("team/my__app-1", "registry-1.docker.io/team/my__app-1:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "registry-1.docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b:V1.0", "[::1]:5000/a/b:V1.0"),
            (&format!("ghcr.io/a/b:1{digest}"), &format!("ghcr.io/a/b:1{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_bad_name_says_which_part_is_wrong() {
        for (text, why) in [
            ("https://ghcr.io/a", "scheme"),
            ("Postgres", "lower-case"),
            ("a/../b", "lower-case"),
            ("", "lower-case"),
            ("a:", "a tag"),
            ("a:1?x", "a tag"),
            ("a@sha512:00", "sha256"),
            ("host:port/a", "registry"),
            ("a.b#c/d", "registry"),
        ] {
            let error = text.parse::<Reference>().unwrap_err();
            assert!(error.message().contains(why), "{error}");
        }
    }
}
