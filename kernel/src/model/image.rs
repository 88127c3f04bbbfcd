//! A container image, pinned to its bytes.
//!
//! Whoever pulled it has checked the registry's digests, and has given each layer to the controllers as a blob. A host
//! checks a layer against its `diff_id` again as it unpacks it, so no template can put other files under that name.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Blob, Cached, Revocation};
use crate::base::{Digest, Name};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Image {
    /// As it was written, without a digest.
    #[n(0)]
    pub name: String,
    /// The SHA-256 of its index or its manifest.
    #[n(1)]
    pub digest: Digest,
    /// For Linux, by architecture as hosts name theirs. Empty until it is pinned.
    #[n(2)]
    pub variants: BTreeMap<Name, Variant>,
}

/// An image for one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Variant {
    #[n(0)]
    pub config: ImageConfig,
    /// From the bottom up.
    #[n(1)]
    pub layers: Vec<Layer>,
}

/// How an image wants to be run. Empty text means that it does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct ImageConfig {
    #[n(0)]
    pub entry_point: Vec<String>,
    #[n(1)]
    pub command: Vec<String>,
    /// As `NAME=VALUE`.
    #[n(2)]
    pub env: Vec<String>,
    #[n(3)]
    pub workdir: String,
    #[n(4)]
    pub user: String,
    #[n(5)]
    pub stop_signal: String,
    /// The directories in which it expects its data to last.
    #[n(6)]
    pub volumes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Layer {
    /// The SHA-256 of the blob, by which a registry knows it.
    #[n(0)]
    pub digest: Digest,
    /// The SHA-256 of the tar file in it.
    #[n(1)]
    pub diff_id: Digest,
    #[n(2)]
    pub blob: Blob,
    /// The most that it takes once it is unpacked.
    #[n(3)]
    pub bytes: u64,
}

impl Image {
    pub fn unpinned(name: String) -> Self {
        Self { name, digest: Digest([0; 32]), variants: BTreeMap::new() }
    }

    pub fn is_pinned(&self) -> bool {
        !self.variants.is_empty()
    }

    /// `NAME@sha256:HEX`, once it is pinned.
    pub fn full_name(&self) -> String {
        if self.is_pinned() { format!("{}@sha256:{}", self.name, self.digest) } else { self.name.clone() }
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.variants.values().flat_map(|variant| &variant.layers)
    }

    /// Any one of these ends it.
    pub fn revocations(&self) -> impl Iterator<Item = Revocation> {
        let files = self.variants.values().map(|variant| {
            let diff_ids = Vec::from_iter(variant.layers.iter().map(|layer| layer.diff_id));
            Revocation::Files(Digest::of("moorline/image-files/1", &diff_ids))
        });
        files.chain([Revocation::Package(self.digest)])
    }

    pub(super) fn weight(&self) -> usize {
        let weight = |Variant { config, layers }: &Variant| {
            let ImageConfig { entry_point, command, env, workdir, user, stop_signal, volumes } = config;
            let texts = entry_point.iter().chain(command).chain(env).chain(volumes).chain([
                workdir,
                user,
                stop_signal,
            ]);
            Name::MAX + 32 + texts.map(|text| text.len() + 4).sum::<usize>() + 136 * layers.len()
        };
        self.name.len() + 48 + self.variants.values().map(weight).sum::<usize>()
    }
}

impl Variant {
    /// Its layers in a host's cache, from the bottom up. What a layer unpacks to depends on those below it, so they are
    /// part of its id.
    pub fn cached(&self) -> impl Iterator<Item = Cached> {
        self.layers.iter().scan(Digest([0; 32]), |below, layer| {
            *below = Digest::of("moorline/layer-chain/1", &(*below, layer.diff_id));
            Some(Cached { id: *below, bytes: layer.bytes })
        })
    }
}
