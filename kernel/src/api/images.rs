use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::base::{Digest, Name};
use crate::model::{Image, SecretName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageRequest {
    List,
    /// The image with this digest, if the cluster has it whole.
    Find(Digest),
    /// Those of the layers with these digests that it has.
    Layers(BTreeSet<Digest>),
    /// Those of the hosts that run containers.
    Architectures,
    /// Whether the caller may have a controller reach a registry, and log in there with this secret.
    MayPull {
        secret: Option<SecretName>,
    },
    /// The secret with which this controller logs in to a registry, for a workload or else for a job. It cannot be
    /// written down, so nothing outside the node's process can ask it.
    #[serde(skip)]
    Login {
        secret: SecretName,
        workload: Option<Name>,
    },
}

/// What one who is about to pull an image needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundImage {
    pub image: Option<Image>,
    /// Of the hosts that run containers.
    pub architectures: BTreeSet<Name>,
}

/// An image that a workload, a schedule or a job names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// As it was written.
    pub name: String,
    /// What that was pinned to, as `sha256:HEX`.
    pub digest: String,
    /// Those that it was pulled for.
    pub architectures: Vec<String>,
    /// The most that it takes of a host's cache, with the layers that it shares.
    pub bytes: u64,
}

#[doc(hidden)]
impl From<&Image> for ImageInfo {
    fn from(image: &Image) -> Self {
        let sizes = image.variants.values().map(|variant| variant.layers.iter().map(|layer| layer.bytes));
        Self {
            name: image.name.clone(),
            digest: format!("sha256:{}", image.digest),
            architectures: image.variants.keys().map(Name::to_string).collect(),
            bytes: sizes.map(|sizes| sizes.fold(0, u64::saturating_add)).max().unwrap_or(0),
        }
    }
}
