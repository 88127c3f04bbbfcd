//! A package: a program with its files, signed by whoever built it.
//!
//! Signatures cover the id, the id covers the [`PackageHead`], the head covers the list of files, and the list covers
//! their bytes. A template holds only the head and the signatures, which is all that a host needs to say no.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::Blob;
use crate::base::{ClusterId, Digest, Error, ErrorCode, Identity, Name, NodeId, Signable, Signed, clip};
use crate::limits;

/// What a file or a directory takes on a disk, beside its bytes.
const ENTRY_BYTES: u64 = 4096;
/// A package belongs to no cluster.
const ANYWHERE: ClusterId = ClusterId([0; 16]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct PackageHead {
    #[n(0)]
    pub name: Name,
    /// Paths, by `OS-ARCH`, `OS` or `any`.
    #[n(1)]
    pub entries: BTreeMap<Name, String>,
    /// Those that it may be given on a host that runs only packages.
    #[n(2)]
    pub variables: BTreeSet<String>,
    /// What it takes once it is unpacked.
    #[n(3)]
    pub bytes: u64,
    /// The digest of its list of files.
    #[n(4)]
    pub list: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endorsement(Digest);

pub type Signatures = BTreeMap<NodeId, Signed<Endorsement>>;

/// How a template names a package.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PackageRef {
    #[n(0)]
    pub head: PackageHead,
    #[n(1)]
    pub signatures: Signatures,
    /// The whole file.
    #[n(2)]
    pub blob: Blob,
}

/// What a package's file begins with. The bytes of the listed files follow, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackageManifest {
    pub head: PackageHead,
    pub signatures: Signatures,
    /// Each after its directory.
    pub list: Vec<(String, Packed)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packed {
    Directory,
    File { content: Blob, executable: bool },
    Link(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Revocation {
    /// A package's id, or an image's digest.
    #[n(0)]
    Package(#[n(0)] Digest),
    #[n(1)]
    Signer(#[n(0)] NodeId),
    /// The digest of a package's list of files, which its name does not change.
    #[n(2)]
    Files(#[n(0)] Digest),
}

/// A package, or a layer of an image, in a host's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cached {
    pub id: Digest,
    pub bytes: u64,
}

impl From<&PackageRef> for Cached {
    fn from(package: &PackageRef) -> Self {
        Self { id: package.head.id(), bytes: package.head.bytes }
    }
}

/// What a host's owner lets it run as a process.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CodePolicy {
    /// Unless it is empty, a package needs the signature of one of these.
    #[n(0)]
    pub signers: BTreeSet<NodeId>,
    #[n(1)]
    pub packages_only: bool,
    /// Bytes of unpacked packages and layers.
    #[n(2)]
    pub cache: u64,
    /// Operators may run no command inside its instances.
    #[n(3)]
    pub no_exec: Option<bool>,
}

impl Signable for Endorsement {
    const DOMAIN: &'static str = "moorline/package/1";
    type Encoding = crate::base::codec::Fixed;
}

impl PackageHead {
    pub const ANY: &str = "any";

    pub fn id(&self) -> Digest {
        Digest::of("moorline/package-id/1", self)
    }

    pub fn entry(&self, os: &str, arch: &str) -> Option<&String> {
        [&format!("{os}-{arch}"), os, Self::ANY].into_iter().find_map(|platform| self.entries.get(platform))
    }

    fn check(&self, signatures: &Signatures) -> Result<(), Error> {
        if !(1..=limits::PACKAGE_ITEMS).contains(&self.entries.len())
            || signatures.len() > limits::PACKAGE_ITEMS
        {
            return Err(unusable(format_args!(
                "it needs 1 to {0} entry points, and at most {0} signatures",
                limits::PACKAGE_ITEMS
            )));
        }
        if self.variables.len() > limits::PACKAGE_VARIABLES
            || self
                .variables
                .iter()
                .any(|name| !(1..=limits::TEXT_BYTES).contains(&name.len()) || name.contains('='))
        {
            return Err(unusable(format_args!(
                "it takes at most {} variables, each a name without `=`",
                limits::PACKAGE_VARIABLES
            )));
        }
        if let Some(path) = self.entries.values().find(|path| !is_inside(path)) {
            return Err(unusable(format_args!(
                "the entry point `{}` is not a path inside it",
                clip(path, 100)
            )));
        }
        let endorsement = Some(Endorsement(self.id()));
        let forged =
            signatures.iter().find(|(signer, signed)| signed.open(**signer, ANYWHERE) != endorsement);
        forged.map_or(Ok(()), |(signer, _)| {
            Err(unusable(format_args!("the signature of {signer} does not match it")))
        })
    }
}

impl PackageRef {
    /// That each signature is true.
    pub fn check(&self) -> Result<(), Error> {
        self.head.check(&self.signatures)
    }

    pub(super) fn weight(&self) -> usize {
        self.head
            .entries
            .values()
            .chain(&self.head.variables)
            .map(|path| path.len() + Name::MAX + 4)
            .sum::<usize>()
            + 160 * (self.signatures.len() + 1)
    }

    /// Any one of these ends it.
    pub fn revocations(&self) -> impl Iterator<Item = Revocation> {
        let own = [Revocation::Package(self.head.id()), Revocation::Files(self.head.list)];
        self.signatures.keys().copied().map(Revocation::Signer).chain(own)
    }
}

impl PackageManifest {
    pub fn new(
        name: Name,
        entries: BTreeMap<Name, String>,
        variables: BTreeSet<String>,
        list: Vec<(String, Packed)>,
    ) -> Result<Self, Error> {
        let head = PackageHead { name, entries, variables, bytes: bytes(&list), list: digest(&list) };
        let manifest = Self { head, signatures: Signatures::new(), list };
        manifest.check().map(|()| manifest)
    }

    pub fn sign(&mut self, key: &Identity) {
        self.signatures.insert(key.id(), key.sign(ANYWHERE, &Endorsement(self.head.id())));
    }

    /// Everything but the bytes of the files.
    pub fn check(&self) -> Result<(), Error> {
        if (self.head.list, self.head.bytes) != (digest(&self.list), bytes(&self.list)) {
            return Err(unusable("its list of files is not the one that it was made with"));
        }
        self.head.check(&self.signatures)?;
        let mut seen = BTreeMap::from([("", &Packed::Directory)]);
        for (path, packed) in &self.list {
            let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
            if !is_inside(path)
                || seen.get(parent) != Some(&&Packed::Directory)
                || seen.insert(path, packed).is_some()
            {
                return Err(unusable(format_args!(
                    "the path `{}` is malformed or repeated, or leads out of it",
                    clip(path, 100)
                )));
            }
            if let Packed::Link(target) = packed
                && !stays_inside(path, target)
            {
                return Err(unusable(format_args!(
                    "the link `{}`, to `{}`, may lead out of it; put a copy in its place",
                    clip(path, 100),
                    clip(target, 100)
                )));
            }
        }
        let runs = |path: &&String| {
            matches!(seen.get(&***path), Some(Packed::File { executable: true, .. } | Packed::Link(_)))
        };
        let dud = self.head.entries.values().find(|path| !runs(path));
        dud.map_or(Ok(()), |path| {
            Err(unusable(format_args!(
                "the entry point `{}` is not an executable file in it; a path starts from the packed directory",
                clip(path, 100)
            )))
        })
    }
}

fn digest(list: &[(String, Packed)]) -> Digest {
    Digest::of("moorline/package-list/1", &list)
}

fn bytes(list: &[(String, Packed)]) -> u64 {
    let size =
        |(_, packed): &(_, Packed)| if let Packed::File { content, .. } = packed { content.size } else { 0 };
    list.iter().map(size).fold(0, |sum, size| sum.saturating_add(size).saturating_add(ENTRY_BYTES))
}

fn is_inside(path: &str) -> bool {
    path.len() <= limits::PATH_BYTES
        && path.split('/').all(|name| !matches!(name, "" | "." | "..") && !name.contains('\0'))
}

/// A target may climb only at its start, through the link's own directories, which are real ones. After that it only
/// descends, if need be through other links, each of which stays inside too.
fn stays_inside(link: &str, target: &str) -> bool {
    let names = || target.split('/').filter(|name| !matches!(*name, "" | "."));
    let climbs = names().take_while(|name| *name == "..").count();
    (1..=limits::PATH_BYTES).contains(&target.len())
        && !target.starts_with('/')
        && !target.contains('\0')
        && climbs <= link.matches('/').count()
        && names().skip(climbs).all(|name| name != "..")
}

fn unusable(why: impl fmt::Display) -> Error {
    ErrorCode::InvalidFile.with(format!("the package cannot be used: {why}"))
}

impl CodePolicy {
    pub fn check_exec(&self) -> Result<(), Error> {
        let flag = match self {
            Self { packages_only: true, .. } => "--packages-only",
            Self { no_exec: Some(true), .. } => "--no-exec",
            _ => return Ok(()),
        };
        Err(ErrorCode::Forbidden.with(format!("its host's owner refuses `exec`, with {flag}")))
    }
}

impl Default for CodePolicy {
    fn default() -> Self {
        Self { signers: BTreeSet::new(), packages_only: false, cache: limits::PACKAGE_CACHE, no_exec: None }
    }
}

impl fmt::Display for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Package(id) => write!(f, "the package {id}"),
            Self::Signer(key) => write!(f, "the signer {key}"),
            Self::Files(_) => f.write_str("a package with the same files"),
        }
    }
}
