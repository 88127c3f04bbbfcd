//! An application's version, and comparing versions as versions.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use semver::Prerelease;
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, Name, clip};

/// Numbers with dots between them, as in `1.10` or `v2.0.1-rc.1`. The default is below that of any release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct AppVersion(#[n(0)] String);

impl AppVersion {
    /// The key by which rules name it.
    pub const FACT: &str = "app.version";

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Why what this version has applied is left alone by the other, if that is older.
    pub fn outranks(&self, other: &Self) -> Option<String> {
        let is_above = compare_versions(&self.0, &other.0) == Some(Ordering::Greater);
        is_above.then(|| {
            format!(
                "it was left as version {self} of the application applied it, since this is version {other}"
            )
        })
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.0.parse::<Self>().map(drop)
    }
}

/// Nothing, unless both are versions. `1.0` equals `1`, a pre-release is below its release, and `+build` does not count.
pub(crate) fn compare_versions(a: &str, b: &str) -> Option<Ordering> {
    Some(parts(a)?.cmp(&parts(b)?))
}

fn parts(text: &str) -> Option<(Vec<u64>, Prerelease)> {
    let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
    let (core, pre) = text.split_once('-').unwrap_or((text, ""));
    let mut numbers: Vec<u64> = core.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    while numbers.pop_if(|last| *last == 0).is_some() {}
    Some((numbers, pre.parse().ok()?))
}

impl Default for AppVersion {
    fn default() -> Self {
        Self("0".into())
    }
}

impl FromStr for AppVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if text.len() > Name::MAX
            || !text.bytes().all(|byte| byte.is_ascii_graphic())
            || parts(text).is_none()
        {
            return Err(ErrorCode::Invalid.with(format!(
                "`{}` is not a version: write one such as 1.10 or 2.0.1-rc.1",
                clip(text, 80)
            )));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for AppVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_their_numbers() {
        let rising = ["0", "0.9", "1.0.0-rc.2", "1.0.0-rc.10", "1", "v1.9", "1.10", "1.10.1+abc", "22.04"];
        for pair in rising.windows(2) {
            assert_eq!(compare_versions(pair[0], pair[1]), Some(Ordering::Less), "{pair:?}");
        }
        assert_eq!(compare_versions("1.0.0", "1"), Some(Ordering::Equal));
        assert_eq!(compare_versions("latest", "1"), None);
    }
}
