//! An image in a file: an OCI archive, or what `docker save` writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use moorline_kernel::base::{Digest, Error, ErrorCode, Name, clip};
use moorline_kernel::model::{Blob, Image, Layer, Variant};
use serde::Deserialize;
use tar_core::EntryType;

use crate::documents::{self, Config, LARGEST, Manifest, Plan, Source, parse, parse_digest, unusable};
use crate::layer;
use crate::tar::{Tar, invalid, names};

/// Files in one archive.
const MEMBERS: usize = 10_000;

type MemberPath = Vec<Vec<u8>>;

/// An image, and where in its archive each layer begins.
#[derive(Clone, Debug)]
pub struct Archived {
    pub image: Image,
    pub offsets: BTreeMap<Blob, u64>,
}

struct Archive {
    file: File,
    members: BTreeMap<MemberPath, Member>,
}

#[derive(Clone, Copy)]
struct Member {
    offset: u64,
    size: u64,
}

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

/// Reads and checks the one image in the file, for those of the architectures that it has. It gets the file's name.
pub fn read(path: &Path, architectures: &BTreeSet<Name>) -> Result<Archived, Error> {
    let read = || {
        let mut archive = Archive::open(path).map_err(unreadable)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut found = Archived { image: Image::unpinned(name), offsets: BTreeMap::new() };
        if let Some(index) = archive.document("index.json")? {
            archive.read_layout(index, architectures, &mut found)?;
        } else if let Some(manifest) = archive.document("manifest.json")? {
            archive.read_saved(&manifest, &mut found)?;
        } else {
            return Err(unusable(
                "it has no index.json or manifest.json; use `docker save`, and not `docker export`",
            ));
        }
        Ok(found)
    };
    read().map_err(|error: Error| ErrorCode::InvalidFile.with(format!("{}: {error}", path.display())))
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => unusable(format!("if it is compressed, unpack it first; {error}")),
        _ => unusable(error.to_string()),
    }
}

fn several(count: usize) -> Error {
    unusable(format!("it holds {count} images; save exactly one"))
}

fn blob_path(digest: Digest) -> String {
    format!("blobs/sha256/{digest}")
}

impl Archive {
    fn open(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other(
                "it is not a plain file; make one of an OCI directory with `tar -cf FILE -C DIR .`",
            ));
        }
        let file = File::open(path)?;
        let mut tar = Tar::new(BufReader::with_capacity(128 << 10, &file));
        let mut members = BTreeMap::new();
        let mut links = Vec::new();
        while let Some(entry) = tar.next_entry()? {
            match entry.kind {
                _ if members.len() + links.len() >= MEMBERS => {
                    return Err(invalid("it has too many files for an image"));
                }
                EntryType::Regular => {
                    _ = members.insert(entry.path, Member { offset: tar.position(), size: entry.size })
                }
                // A layer that is there twice.
                EntryType::Symlink => {
                    let target = names(&[&entry.path.join(&b'/')[..], b"/../", &entry.target].concat());
                    links.push((entry.path, target));
                }
                EntryType::Link => links.push((entry.path, names(&entry.target))),
                _ => {}
            }
        }
        for (link, target) in links {
            members.extend(members.get(&target).map(|member| (link, *member)));
        }
        Ok(Self { file, members })
    }

    fn member(&self, path: &str) -> Result<Member, Error> {
        let found = self.members.get(&names(path.as_bytes())).copied();
        found.ok_or_else(|| unusable(format!("it lacks {}", clip(path, 200))))
    }

    fn reader(&self, member: Member) -> Result<impl Read, Error> {
        (&self.file).seek(SeekFrom::Start(member.offset)).map_err(unreadable)?;
        Ok((&self.file).take(member.size))
    }

    fn document(&self, path: &str) -> Result<Option<Vec<u8>>, Error> {
        let Ok(member) = self.member(path) else { return Ok(None) };
        if member.size > LARGEST {
            return Err(unusable(format!("{} is larger than 4 MiB", clip(path, 200))));
        }
        let mut bytes = Vec::new();
        self.reader(member)?.read_to_end(&mut bytes).map_err(unreadable)?;
        Ok(Some(bytes))
    }

    fn needed(&self, path: &str) -> Result<Vec<u8>, Error> {
        self.member(path)?;
        Ok(self.document(path)?.unwrap_or_default())
    }

    fn read_layout(
        &mut self,
        index: Vec<u8>,
        architectures: &BTreeSet<Name>,
        found: &mut Archived,
    ) -> Result<(), Error> {
        let entries = parse::<Manifest>("index", &index)?.manifests.unwrap_or_default();
        // One image may be there under several tags.
        let digests = BTreeSet::from_iter(entries.iter().map(|entry| &entry.digest));
        let [only] = Vec::from_iter(&digests)[..] else { return Err(several(digests.len())) };
        let digest = parse_digest(only)?;
        let top = documents::checked(self.needed(&blob_path(digest))?, digest)?;
        found.image.digest = digest;
        for (arch, Plan { config, layers: wanted }) in documents::plans(self, top, architectures)? {
            let mut layers = Vec::new();
            for wanted in wanted {
                let member = self.member(&blob_path(wanted.digest))?;
                let layer = wanted.measure(self.reader(member)?)?;
                found.offsets.insert(layer.blob, member.offset);
                layers.push(layer);
            }
            found.image.variants.insert(arch, Variant { config, layers });
        }
        Ok(())
    }

    /// Such an archive has no manifest with a digest, so the image gets that of its config, which Docker calls its id.
    fn read_saved(&self, manifest: &[u8], found: &mut Archived) -> Result<(), Error> {
        let all: Vec<Saved> = parse("manifest.json", manifest)?;
        let [saved] = &all[..] else { return Err(several(all.len())) };
        let mut layers = Vec::<Layer>::new();
        for path in saved.layers.iter().take(moorline_kernel::limits::LAYERS + 1) {
            let member = self.member(path)?;
            let layer = layer::measure(self.reader(member)?);
            let layer = layer.map_err(|error| unusable(format!("{}: {error}", clip(path, 200))))?;
            found.offsets.insert(layer.blob, member.offset);
            layers.push(layer);
        }
        let config = self.needed(&saved.config)?;
        let blobs = layers.iter().map(|layer| (layer.digest, layer.blob.size)).collect();
        let (arch, plan) = parse::<Config>("config", &config)?.plan(blobs)?;
        if !plan.layers.iter().zip(&layers).all(|(wanted, layer)| wanted.is(layer)) {
            return Err(unusable("its layers do not match the digests in its config"));
        }
        found.image.digest = documents::sha256(&config);
        found.image.variants.insert(arch, Variant { config: plan.config, layers });
        Ok(())
    }
}

impl Source for Archive {
    fn manifest(&mut self, digest: Digest) -> Result<Option<Vec<u8>>, Error> {
        self.document(&blob_path(digest))
    }

    fn config(&mut self, digest: Digest) -> Result<Vec<u8>, Error> {
        self.needed(&blob_path(digest))
    }
}
