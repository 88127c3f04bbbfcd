//! The list of a volume's contents, by which a copy is made and checked.
//!
//! A header counts the entries and holds a digest of them all, in order. Each page names its header by a
//! hash, and has a number. So a missing page, or pages of two revisions, never verify.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::VolumeId;
use crate::base::{Error, ErrorCode, clip, codec};
use crate::limits;

const SET: &str = "moorline/manifest/1";
const HEADER: &str = "moorline/manifest-header/1";

/// Entries that are known to match their header, and to stay inside the volume.
#[derive(Debug)]
pub struct Manifest {
    header: Header,
    entries: Vec<ManifestEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Header {
    #[n(0)]
    pub volume: VolumeId,
    /// The volume's fence when it was listed.
    #[n(1)]
    pub revision: u64,
    #[n(2)]
    pub pages: u32,
    #[n(3)]
    pub entries: u64,
    /// In all its files.
    #[n(4)]
    pub bytes: u64,
    #[cbor(n(5), with = "minicbor::bytes")]
    pub digest: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManifestPage {
    header: [u8; 32],
    number: u32,
    entries: Vec<ManifestEntry>,
}

/// The volume's own directory comes first, with an empty path, and every other entry after its parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManifestEntry {
    #[serde(with = "codec::bytes")]
    pub path: Vec<u8>,
    pub mode: u32,
    /// A user id and a group id.
    pub owner: (u32, u32),
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Directory,
    File {
        size: u64,
        digest: [u8; 32],
    },
    /// Its target is kept as text, and never followed.
    Symlink(#[serde(with = "codec::bytes")] Vec<u8>),
    /// Another name for the file at this earlier position.
    HardLink(u64),
}

/// Takes a manifest's pages, in order.
#[derive(Debug)]
pub struct PageReader {
    manifest: Manifest,
    pages: u32,
    weight: usize,
}

impl ManifestEntry {
    /// An upper bound on its encoded size, and near what it takes in memory.
    pub fn weight(&self) -> usize {
        104 + self.path.len() + if let Content::Symlink(target) = &self.content { target.len() } else { 0 }
    }
}

impl Header {
    fn hash(&self) -> [u8; 32] {
        blake3::derive_key(HEADER, &postcard::to_stdvec(self).expect("our types encode"))
    }
}

impl Manifest {
    pub fn new(volume: VolumeId, revision: u64, entries: Vec<ManifestEntry>) -> Result<Self, Error> {
        check_paths(&entries)?;
        let mut hasher = blake3::Hasher::new_derive_key(SET);
        let mut bytes = 0u64;
        for entry in &entries {
            hasher.update(&postcard::to_stdvec(entry).expect("our types encode"));
            if let Content::File { size, .. } = entry.content {
                bytes = bytes.checked_add(size).ok_or_else(|| damaged("its sizes add up to too much"))?;
            }
        }
        let pages = paged(&entries).count() as u32;
        let digest = hasher.finalize().into();
        Ok(Self {
            header: Header { volume, revision, pages, entries: entries.len() as u64, bytes, digest },
            entries,
        })
    }

    pub fn header(&self) -> Header {
        self.header
    }

    pub fn entries(&self) -> &[ManifestEntry] {
        &self.entries
    }

    pub fn pages(&self) -> impl Iterator<Item = ManifestPage> {
        let header = self.header.hash();
        (0..).zip(paged(&self.entries)).map(move |(number, entries)| ManifestPage {
            header,
            number,
            entries: entries.to_vec(),
        })
    }
}

impl PageReader {
    pub fn new(header: Header) -> Self {
        Self { manifest: Manifest { header, entries: Vec::new() }, pages: 0, weight: 0 }
    }

    pub fn is_complete(&self) -> bool {
        self.pages >= self.manifest.header.pages
    }

    pub fn add(&mut self, page: ManifestPage) -> Result<(), Error> {
        self.weight += page.entries.iter().map(ManifestEntry::weight).sum::<usize>();
        if page.header != self.manifest.header.hash() {
            return Err(damaged("a page belongs to another revision"));
        } else if page.number != self.pages || page.entries.is_empty() || self.is_complete() {
            return Err(damaged(&format!("page {} is missing", self.pages)));
        } else if self.weight > limits::MANIFEST_BYTES {
            return Err(damaged("it is too large"));
        }
        self.pages += 1;
        self.manifest.entries.extend(page.entries);
        Ok(())
    }

    pub fn finish(self) -> Result<Manifest, Error> {
        let Manifest { header, entries } = self.manifest;
        let found = Manifest::new(header.volume, header.revision, entries)?;
        (found.header == header)
            .then_some(found)
            .ok_or_else(|| damaged("its entries do not match its header"))
    }
}

fn paged(mut rest: &[ManifestEntry]) -> impl Iterator<Item = &[ManifestEntry]> {
    std::iter::from_fn(move || {
        let mut weight = 0;
        let fitting = rest.iter().take_while(|entry| {
            weight += entry.weight();
            weight <= limits::MANIFEST_PAGE_BYTES
        });
        rest.split_off(..fitting.count().max(1))
    })
}

/// Each path is one new name in a directory that came before it, so none leads through a link, or out.
fn check_paths(entries: &[ManifestEntry]) -> Result<(), Error> {
    let [root, rest @ ..] = entries else { return Err(damaged("it is empty")) };
    if !root.path.is_empty() || root.content != Content::Directory {
        return Err(damaged("it does not start with the volume's own directory"));
    }
    let mut directories = BTreeSet::from([&root.path[..]]);
    let mut paths = BTreeSet::new();
    for (at, ManifestEntry { path, mode, modified, content, .. }) in (1..).zip(rest) {
        let (parent, name) = match path.iter().rposition(|byte| *byte == b'/') {
            Some(slash) if slash > 0 => (&path[..slash], &path[slash + 1..]),
            _ => (&path[..0], &path[..]),
        };
        let is_text = |text: &[u8]| (1..=limits::PATH_BYTES).contains(&text.len()) && !text.contains(&0);
        let inside = is_text(path)
            && !matches!(name, b"" | b"." | b"..")
            && !name.contains(&b'/')
            && directories.contains(parent);
        let sound = match content {
            Content::Directory => directories.insert(path),
            Content::File { .. } => true,
            Content::Symlink(target) => is_text(target),
            Content::HardLink(first) => {
                *first < at && matches!(entries[*first as usize].content, Content::File { .. })
            }
        };
        if !(inside && sound && paths.insert(path) && *mode <= 0o7777 && modified.1 < 1_000_000_000) {
            let path = clip(&String::from_utf8_lossy(path), 100);
            return Err(damaged(&format!(
                "`{path}` is malformed, too long or repeated, or leads out of the volume"
            )));
        }
    }
    Ok(())
}

fn damaged(why: &str) -> Error {
    ErrorCode::Damaged.with(format!("the volume's manifest cannot be used: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(path: &str, content: Content) -> ManifestEntry {
        ManifestEntry { path: path.into(), mode: 0o644, owner: (3, 4), modified: (1, 2), content }
    }

    fn file(path: &str) -> ManifestEntry {
        entry(path, Content::File { size: 1, digest: [0; 32] })
    }

    fn manifest(revision: u64, entries: impl IntoIterator<Item = ManifestEntry>) -> Result<Manifest, Error> {
        Manifest::new(
            VolumeId(1),
            revision,
            [entry("", Content::Directory)].into_iter().chain(entries).collect(),
        )
    }

    #[test]
    fn only_every_page_of_one_revision_in_order_verifies() {
        let [first, second] =
            [1, 2].map(|revision| manifest(revision, (0..1200).map(|n| file(&n.to_string()))).unwrap());
        let read = |pages: &[&ManifestPage]| {
            let mut reader = PageReader::new(first.header());
            pages
                .iter()
                .try_for_each(|page| reader.add((*page).clone()))
                .and_then(|()| reader.finish())
                .is_ok()
        };
        let [a, b, c] = <[_; 3]>::try_from(Vec::from_iter(first.pages())).unwrap();
        let other = second.pages().nth(1).unwrap();
        let mut edited = b.clone();
        edited.entries[7].mode = 0o600;
        assert!(read(&[&a, &b, &c]));
        for wrong in [
            &[&a, &b][..],
            &[&a, &c],
            &[&a, &c, &b],
            &[&a, &other, &c],
            &[&a, &edited, &c],
            &[&a, &b, &c, &c],
            &[],
        ] {
            assert!(!read(wrong));
        }
    }

    #[test]
    fn no_path_leads_out_of_the_volume_or_through_a_link() {
        let before = [
            entry("dir", Content::Directory),
            entry("link", Content::Symlink(b"/etc".into())),
            file("dir/a"),
        ];
        let accepts = |last: ManifestEntry| manifest(1, before.clone().into_iter().chain([last])).is_ok();
        assert!(accepts(file("dir/b")) && accepts(entry("c", Content::HardLink(3))));
        for path in [
            "", ".", "..", "/", "/a", "../a", "dir/..", "dir/../a", "dir//a", "dir/", "link/a", "link",
            "dir/a", "dir/a/b", "no/a", "a\0",
        ] {
            assert!(!accepts(file(path)), "{path}");
        }
        assert!([0, 2, 4, u64::MAX].into_iter().all(|first| !accepts(entry("c", Content::HardLink(first)))));
    }
}
