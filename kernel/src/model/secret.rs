//! How a workload names its secrets, and how their values reach one instance.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::Fence;
use crate::base::codec::{self, Kind};
use crate::base::{Error, ErrorCode, Identity, Name, NodeId, Plain, Sealed, clip};

/// `scope/name`, or a name alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct SecretName {
    #[n(0)]
    scope: Option<Name>,
    #[n(1)]
    name: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SecretUse {
    #[n(0)]
    pub name: SecretName,
    /// A process gets a file, and the variable holds its path.
    #[n(1)]
    pub file: bool,
}

/// One instance's secrets, by variable.
pub type Secrets = BTreeMap<String, Plain>;

/// [`Secrets`] that only one host can open, and only for one instance.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct SealedSecrets(#[n(0)] Sealed);

impl SecretName {
    /// What its value is encrypted for.
    pub fn purpose(&self) -> String {
        format!("moorline/secret/1 {self}")
    }
}

impl FromStr for SecretName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (scope, name) = text.split_once('/').map_or((None, text), |(scope, name)| (Some(scope), name));
        match (scope.map(str::parse).transpose(), name.parse()) {
            (Ok(scope), Ok(name)) => Ok(Self { scope, name }),
            // What follows `=` is most likely the value.
            _ => Err(ErrorCode::Invalid.with(format!(
                "`{}` is not a secret's name: write NAME or SCOPE/NAME, each of 1 to 63 letters, digits, \
                 `-`, `_` or `.`, starting with a letter or digit",
                clip(text.split_inclusive('=').next().unwrap_or_default(), 80)
            ))),
        }
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scope.iter().try_for_each(|scope| write!(f, "{scope}/"))?;
        f.write_str(&self.name)
    }
}

impl SealedSecrets {
    pub fn new(opener: NodeId, fence: Fence, secrets: &Secrets, entropy: [u8; 32]) -> Self {
        Self(Sealed::new(opener, &Self::purpose(fence), &Plain::encode(Kind::Record, secrets), entropy))
    }

    pub fn open(&self, host: &Identity, fence: Fence) -> Option<Secrets> {
        codec::decode(Kind::Record, &self.0.open(&host.opener(), &Self::purpose(fence))?).ok()
    }

    fn purpose(fence: Fence) -> String {
        format!("moorline/instance-secrets/1 {fence}")
    }
}
