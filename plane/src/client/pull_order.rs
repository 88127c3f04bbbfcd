//! What a caller and the controller that pulls an image for it tell each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::base::{Digest, Name};
use moorline_kernel::model::{Image, Layer, SecretName};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a controller is asked to pull.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PullOrder {
    pub name: String,
    pub digest: Option<Digest>,
    pub registry: RegistrySettings,
    /// Absent for a job.
    pub workload: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RegistrySettings {
    pub secret: Option<SecretName>,
    pub plain_http: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PullNews {
    Progress(PullProgress),
    Done(Pulled),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pulled {
    pub image: Image,
    /// A quorum of controllers has its layers already.
    pub is_stored: bool,
}

/// How far the pull of an image has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PullProgress {
    /// As it was written.
    pub image: String,
    /// The bytes that have arrived.
    pub bytes: u64,
    /// The bytes of all the layers that the cluster lacks.
    pub total: u64,
}

pub(super) struct PullWatcher(pub Box<dyn Fn(&PullProgress) + Send + Sync>);

impl std::fmt::Debug for PullWatcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PullWatcher")
    }
}

/// A lock for each layer that this controller has pulled or is pulling, so that calls which overlap share one pull.
pub(super) type RecentLayers = Mutex<BTreeMap<Digest, Arc<tokio::sync::Mutex<Option<Layer>>>>>;
