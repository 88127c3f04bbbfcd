use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{Digest, NodeId};
use crate::model::{Blob, Fence, PackageRef, Revocation};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BlobRequest {
    /// Has the controllers copy these from whichever of them has each. Answered with those that a quorum still
    /// lacks. Until a command names them, they are kept only for as long as this is repeated.
    Stock(Vec<Blob>),
    /// Whether a node that asks this one for the blob, under this token, may have it.
    MayRead { peer: NodeId, blob: Blob, fence: Option<Fence> },
    /// The same, from a host that another has asked.
    MayShare { peer: NodeId, blob: Blob, fence: Fence },
    /// A host is about to fetch a package or a layer, and will share it. Answered with the hosts to ask.
    Sharers { host: NodeId, blob: Blob, fence: Fence },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PackageRequest {
    List,
    Revoke(Revocation),
    /// A package, and the digest of its list of files.
    RevokeFiles {
        package: Digest,
        files: Digest,
    },
    Revocations,
}

/// A program with its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PackageInfo {
    /// A digest of its name, entry points and files, in hex. Signing does not change it.
    pub id: String,
    /// Its name.
    pub name: String,
    /// The path of the file to run, by `OS-ARCH`, `OS` or `any`.
    pub entry_points: BTreeMap<String, String>,
    /// The variables that it may be given on a host that runs only packages.
    pub variables: Vec<String>,
    /// The keys that have signed it.
    pub signers: Vec<NodeId>,
    /// What it takes of a host's cache.
    pub bytes: u64,
}

#[doc(hidden)]
impl From<&PackageRef> for PackageInfo {
    fn from(PackageRef { head, signatures, .. }: &PackageRef) -> Self {
        Self {
            id: head.id().to_string(),
            name: head.name.to_string(),
            entry_points: head
                .entries
                .iter()
                .map(|(platform, path)| (platform.to_string(), path.clone()))
                .collect(),
            variables: head.variables.iter().cloned().collect(),
            signers: signatures.keys().copied().collect(),
            bytes: head.bytes,
        }
    }
}

/// The packages and signers that a cluster will never run again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Revocations {
    /// Their ids.
    pub packages: Vec<String>,
    /// Their keys.
    pub signers: Vec<NodeId>,
}
