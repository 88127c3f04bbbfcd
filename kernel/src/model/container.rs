//! What a process has if it runs from an image.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::{Image, Signal, Variant};
use crate::base::{Error, Name, clip};
use crate::format::numbered;

/// Its network follows from its isolation: `strict` is a private one.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Container {
    #[cbor(n(0), with = "numbered::shared")]
    pub image: Arc<Image>,
    /// These three go over the image's. The user is `USER` or `USER:GROUP`.
    #[n(1)]
    pub user: Option<String>,
    #[n(2)]
    pub workdir: Option<String>,
    #[n(3)]
    pub stop_signal: Option<Signal>,
    /// Where volumes are mounted, and where the secrets of these variables are.
    #[n(4)]
    pub volume_paths: BTreeMap<Name, String>,
    #[n(5)]
    pub secret_paths: BTreeMap<String, String>,
    /// The host's ports that lead to ports of a private network.
    #[n(6)]
    pub published: BTreeMap<Name, u16>,
    /// The number under which each target answers in a private network, by the name of its local proxy.
    #[n(7)]
    pub target_ports: BTreeMap<Name, u16>,
}

impl Container {
    /// Where a container finds what its host gives it.
    pub const OWN: &str = "/moorline";

    pub fn new(image: Image) -> Self {
        Self {
            image: Arc::new(image),
            user: None,
            workdir: None,
            stop_signal: None,
            volume_paths: BTreeMap::new(),
            secret_paths: BTreeMap::new(),
            published: BTreeMap::new(),
            target_ports: BTreeMap::new(),
        }
    }

    pub fn stop_signal(&self, variant: &Variant) -> Result<Signal, Error> {
        match (self.stop_signal, variant.config.stop_signal.as_str()) {
            (Some(own), _) => Ok(own),
            (None, "" | "15") => Ok(Signal::Term),
            (None, "1") => Ok(Signal::Hup),
            (None, "2") => Ok(Signal::Int),
            (None, "3") => Ok(Signal::Quit),
            (None, "9") => Ok(Signal::Kill),
            (None, named) => named.parse(),
        }
    }

    /// A warning for each directory in which the image keeps data, and which has no volume at, above or inside it.
    pub(crate) fn unkept(&self) -> impl Iterator<Item = String> {
        let wanted = self.image.variants.values().flat_map(|variant| &variant.config.volumes);
        let is_kept = |dir: &str| {
            self.volume_paths.values().any(|path| path == dir || is_under(dir, path) || is_under(path, dir))
        };
        let unkept =
            BTreeSet::from_iter(wanted.map(|dir| dir.trim_end_matches('/')).filter(|dir| !is_kept(dir)));
        unkept.into_iter().map(|dir| {
            let dir = clip(dir, 200);
            format!("its image keeps data in {dir}, which every run starts afresh; to keep it, add volumes.data = {dir:?}")
        })
    }

    pub(super) fn weight(&self) -> usize {
        let paths = self.volume_paths.values().chain(self.secret_paths.values()).chain(&self.workdir);
        self.image.weight()
            + paths.chain(&self.user).map(|text| text.len() + 136).sum::<usize>()
            + (self.published.len() + self.target_ports.len()) * (Name::MAX + 8)
    }
}

pub(super) fn is_under(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.starts_with('/'))
}
