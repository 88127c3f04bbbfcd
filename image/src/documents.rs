//! Indexes, manifests and configs, in OCI's media types and in Docker's, and the walk from the first to the layers.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::base::{Digest, Error, ErrorCode, Name, clip, units};
use moorline_kernel::limits;
use moorline_kernel::model::ImageConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

/// Bytes in one document.
pub(crate) const LARGEST: u64 = 4 << 20;
/// Documents that one image may have, which also bounds how deep its indexes nest.
const DOCUMENTS: usize = 64;

pub(crate) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const LAYER_TYPES: [&str; 2] = ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];

/// Where an image's documents are. The caller checks them against their digests.
pub trait Source {
    /// `None` if the source leaves it out, as `docker save` does with other platforms.
    fn manifest(&mut self, digest: Digest) -> Result<Option<Vec<u8>>, Error>;
    fn config(&mut self, digest: Digest) -> Result<Vec<u8>, Error>;
}

/// An image for one architecture, before its layers have been read.
#[derive(Clone, Debug)]
pub struct Plan {
    pub config: ImageConfig,
    pub layers: Vec<Wanted>,
}

#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub digest: Digest,
    pub diff_id: Digest,
    pub size: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: String,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// An index has `manifests`, and a manifest the other two.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    os: String,
    architecture: String,
    config: Option<Execution>,
    rootfs: RootFs,
}

/// Docker writes `null` for what it does not have.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    stop_signal: Option<String>,
    volumes: Option<BTreeMap<String, serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

pub fn sha256(bytes: &[u8]) -> Digest {
    Digest(Sha256::digest(bytes).into())
}

/// Reads `sha256:HEX`.
pub fn parse_digest(text: &str) -> Result<Digest, Error> {
    let digest = text.strip_prefix("sha256:").filter(|hex| hex.len() == 64).and_then(|hex| hex.parse().ok());
    digest
        .ok_or_else(|| unusable(format!("the digest `{}` is not sha256: and 64 hex digits", clip(text, 80))))
}

pub(crate) fn unusable(why: impl Into<String>) -> Error {
    ErrorCode::Invalid.with(why)
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes)
        .map_err(|error| unusable(format!("its {what} cannot be read: {}", clip(&error.to_string(), 200))))
}

pub(crate) fn checked(bytes: Vec<u8>, digest: Digest) -> Result<Vec<u8>, Error> {
    match sha256(&bytes) == digest {
        true => Ok(bytes),
        false => {
            Err(ErrorCode::Damaged.with(format!("the bytes of sha256:{digest} do not match that digest")))
        }
    }
}

/// As a host names its own.
fn architecture(name: &str) -> Name {
    Name::lossy(match name {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        "386" => "x86",
        "ppc64le" => "powerpc64",
        "loong64" => "loongarch64",
        other => other,
    })
}

/// The image's variants for these architectures, from its index or its manifest. One that has no index has one variant,
/// whichever that is.
pub fn plans(
    source: &mut impl Source,
    top: Vec<u8>,
    wanted: &BTreeSet<Name>,
) -> Result<BTreeMap<Name, Plan>, Error> {
    let mut plans = BTreeMap::new();
    let mut offered = BTreeSet::new();
    let mut unread = vec![top];
    let mut fetched = 0;
    while let Some(bytes) = unread.pop() {
        let manifest: Manifest = parse("manifest", &bytes)?;
        let Some(mut entries) = manifest.manifests else {
            let (arch, plan) = plan(source, manifest)?;
            plans.entry(arch).or_insert(plan);
            continue;
        };
        // Of several for one architecture, the lowest variant runs on every such machine.
        entries.sort_by_key(|entry| entry.platform.as_ref().and_then(|platform| platform.variant.clone()));
        let mut taken = BTreeSet::new();
        for entry in entries {
            let arch = entry.platform.as_ref().map(|platform| architecture(&platform.architecture));
            if let Some((Platform { os, architecture, .. }, arch)) =
                entry.platform.as_ref().zip(arch.as_ref())
            {
                offered.extend((os != "unknown").then(|| format!("{os}/{architecture}")));
                if os != "linux" || !wanted.contains(arch) || taken.contains(arch) {
                    continue;
                }
            }
            fetched += 1;
            if fetched > DOCUMENTS {
                return Err(ErrorCode::Limit.with(format!("it has more than {DOCUMENTS} manifests")));
            }
            let digest = parse_digest(&entry.digest)?;
            if let Some(bytes) = source.manifest(digest)? {
                unread.push(checked(bytes, digest)?);
                taken.extend(arch);
            }
        }
    }
    if plans.is_empty() {
        let wanted = Vec::from_iter(wanted.iter().map(Name::to_string)).join(" or ");
        let offered = clip(&Vec::from_iter(offered).join(", "), 300);
        return Err(
            ErrorCode::NotFound.with(format!("it has nothing for Linux on {wanted}; it lists: {offered}"))
        );
    }
    Ok(plans)
}

fn plan(source: &mut impl Source, manifest: Manifest) -> Result<(Name, Plan), Error> {
    let (Some(config), Some(layers)) = (manifest.config, manifest.layers) else {
        return Err(unusable(
            "its manifest is of Docker's schema 1, or is no image's; push it again with a newer tool",
        ));
    };
    let mut blobs = Vec::new();
    for Descriptor { media_type, digest, size, .. } in layers {
        if !LAYER_TYPES.iter().any(|start| media_type.starts_with(start))
            || media_type.ends_with("+encrypted")
        {
            return Err(unusable(format!(
                "it is no image that can be run: a layer is `{}`",
                clip(&media_type, 100)
            )));
        }
        blobs.push((parse_digest(&digest)?, size));
    }
    let digest = parse_digest(&config.digest)?;
    parse::<Config>("config", &checked(source.config(digest)?, digest)?)?.plan(blobs)
}

impl Config {
    /// `blobs` are the digests and sizes of its layers.
    pub fn plan(self, blobs: Vec<(Digest, u64)>) -> Result<(Name, Plan), Error> {
        if self.os != "linux" {
            return Err(unusable(format!(
                "it is for {}, and only Linux runs containers",
                clip(&self.os, 80)
            )));
        } else if blobs.len() != self.rootfs.diff_ids.len() {
            return Err(unusable("its manifest and its config list different numbers of layers"));
        } else if blobs.len() > limits::LAYERS || blobs.iter().any(|(_, size)| *size > limits::BLOB_BYTES) {
            let most = units::size(limits::BLOB_BYTES);
            return Err(ErrorCode::Limit
                .with(format!("an image has at most {} layers, of {most} each", limits::LAYERS)));
        }
        let wanted = |((digest, size), diff_id): (_, &String)| {
            Ok(Wanted { digest, size, diff_id: parse_digest(diff_id)? })
        };
        let layers =
            blobs.into_iter().zip(&self.rootfs.diff_ids).map(wanted).collect::<Result<_, Error>>()?;
        let run = self.config.unwrap_or_default();
        let config = ImageConfig {
            entry_point: run.entrypoint.unwrap_or_default(),
            command: run.cmd.unwrap_or_default(),
            env: run.env.unwrap_or_default(),
            workdir: run.working_dir.unwrap_or_default(),
            user: run.user.unwrap_or_default(),
            stop_signal: run.stop_signal.unwrap_or_default(),
            volumes: run.volumes.unwrap_or_default().into_keys().collect(),
        };
        Ok((architecture(&self.architecture), Plan { config, layers }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[derive(Default)]
    struct Shelf(BTreeMap<Digest, Vec<u8>>);

    impl Source for Shelf {
        fn manifest(&mut self, digest: Digest) -> Result<Option<Vec<u8>>, Error> {
            Ok(self.0.get(&digest).cloned())
        }

        fn config(&mut self, digest: Digest) -> Result<Vec<u8>, Error> {
            Ok(self.0[&digest].clone())
        }
    }

    impl Shelf {
        fn put(&mut self, document: Value) -> Value {
            let bytes = document.to_string().into_bytes();
            let descriptor = json!({"digest": format!("sha256:{}", sha256(&bytes)), "size": bytes.len()});
            self.0.insert(sha256(&bytes), bytes);
            descriptor
        }

        fn image(&mut self, os: &str, arch: &str, variant: Option<&str>) -> Value {
            let run = json!({"Cmd": [variant.unwrap_or(arch)], "Entrypoint": null});
            let config =
                self.put(json!({"os": os, "architecture": arch, "config": run, "rootfs": {"diff_ids": []}}));
            let mut entry = self.put(json!({"config": config, "layers": []}));
            entry["platform"] = json!({"os": os, "architecture": arch, "variant": variant});
            entry
        }

        fn commands(&mut self, index: &Value, wanted: &[&str]) -> Result<Vec<String>, Error> {
            let wanted = wanted.iter().map(|arch| Name::lossy(arch)).collect();
            let plans = plans(self, index.to_string().into_bytes(), &wanted)?;
            Ok(plans.into_values().flat_map(|plan| plan.config.command).collect())
        }
    }

    #[test]
    fn an_index_gives_the_lowest_variant_for_each_architecture_that_is_wanted() {
        let mut shelf = Shelf::default();
        let entries = [
            shelf.image("windows", "amd64", None),
            shelf.image("linux", "amd64", Some("v3")),
            shelf.image("linux", "amd64", None),
            shelf.image("linux", "arm64", Some("v8")),
            shelf.image("unknown", "unknown", None),
        ];
        let index = json!({"manifests": entries});
        assert_eq!(shelf.commands(&index, &["x86_64"]).unwrap(), ["amd64"]);
        let nested = json!({"manifests": [shelf.put(index.clone())]});
        assert_eq!(shelf.commands(&nested, &["x86_64", "aarch64", "s390x"]).unwrap(), ["v8", "amd64"]);
        let error = shelf.commands(&index, &["s390x"]).unwrap_err();
        assert!(
            error.message().ends_with("s390x; it lists: linux/amd64, linux/arm64, windows/amd64"),
            "{error}"
        );
    }

    #[test]
    fn a_document_that_does_not_match_its_digest_is_refused() {
        for victim in 0..2 {
            let mut shelf = Shelf::default();
            let index = json!({"manifests": [shelf.image("linux", "amd64", None)]});
            shelf.0.values_mut().nth(victim).unwrap().push(b' ');
            assert_eq!(shelf.commands(&index, &["x86_64"]).unwrap_err().code(), ErrorCode::Damaged);
        }
    }
}
