//! The list of a volume's contents, by which a copy is made and checked.
//!
//! A file's data is cut into segments, which leave out its holes. A header holds a digest of all entries and segments, in order.
//! Each page names its header by a
//! hash, and has a number. So a missing page, or pages of two revisions, never verify.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::VolumeId;
use crate::base::{Error, ErrorCode, clip, codec};
use crate::limits;

const SET: &str = "moorline/manifest/2";
const SEGMENTS_PER_PAGE: usize = 1024;
const HEADER: &str = "moorline/manifest-header/1";

/// Entries that are known to match their header, and to stay inside the volume.
#[derive(Debug)]
pub struct Manifest {
    header: Header,
    entries: Vec<ManifestEntry>,
    /// Those of each file, one file after another.
    segments: Vec<Segment>,
}

/// Some of a file's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub offset: u64,
    pub length: u32,
    pub digest: [u8; 32],
}

impl Segment {
    /// The longest.
    pub const BYTES: u64 = 1 << 20;

    pub fn new(offset: u64, bytes: &[u8]) -> Self {
        Self { offset, length: bytes.len() as u32, digest: blake3::hash(bytes).into() }
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }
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
    /// Of data, in all its files.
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
    segments: Vec<Segment>,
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
    /// Its extended attributes, ACLs among them, by name.
    pub attributes: BTreeMap<Vec<u8>, Vec<u8>>,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Directory,
    /// With the number of its segments.
    File {
        size: u64,
        segments: u64,
    },
    /// Its target is kept as text, and never followed.
    Symlink(#[serde(with = "codec::bytes")] Vec<u8>),
    /// Another name for what is at this earlier position.
    HardLink(u64),
    Fifo,
    Socket,
}

/// Takes a manifest's pages, in order.
#[derive(Debug)]
pub struct PageReader {
    manifest: Manifest,
    pages: u32,
    weight: usize,
}

impl ManifestEntry {
    fn segment_count(&self) -> u64 {
        if let Content::File { segments, .. } = self.content { segments } else { 0 }
    }
    /// An upper bound on its encoded size, and near what it takes in memory.
    pub fn weight(&self) -> usize {
        let target = if let Content::Symlink(target) = &self.content { target.len() } else { 0 };
        128 + self.path.len() + target + self.attribute_bytes()
    }

    pub fn attribute_bytes(&self) -> usize {
        self.attributes.iter().map(|(name, value)| 16 + name.len() + value.len()).sum()
    }
}

impl Header {
    fn hash(&self) -> [u8; 32] {
        blake3::derive_key(HEADER, &postcard::to_stdvec(self).expect("our types encode"))
    }
}

impl Manifest {
    pub fn new(
        volume: VolumeId,
        revision: u64,
        entries: Vec<ManifestEntry>,
        segments: Vec<Segment>,
    ) -> Result<Self, Error> {
        check_paths(&entries)?;
        check_segments(&entries, &segments)?;
        let mut hasher = blake3::Hasher::new_derive_key(SET);
        hasher.update(&(entries.len() as u64).to_le_bytes());
        for entry in &entries {
            hasher.update(&postcard::to_stdvec(entry).expect("our types encode"));
        }
        for some in segments.chunks(SEGMENTS_PER_PAGE) {
            hasher.update(&postcard::to_stdvec(some).expect("our types encode"));
        }
        let header = Header {
            volume,
            revision,
            pages: (paged(&entries).count() + segments.len().div_ceil(SEGMENTS_PER_PAGE)) as u32,
            entries: entries.len() as u64,
            bytes: segments.iter().map(|segment| u64::from(segment.length)).sum(),
            digest: hasher.finalize().into(),
        };
        Ok(Self { header, entries, segments })
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Each entry, with its segments.
    pub fn with_segments(&self) -> impl Iterator<Item = (&ManifestEntry, &[Segment])> {
        let mut rest = &self.segments[..];
        self.entries.iter().map(move |entry| {
            (entry, rest.split_off(..entry.segment_count() as usize).expect("they were counted"))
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
        let entries = paged(&self.entries).map(|entries| (entries, &[][..]));
        let segments = self.segments.chunks(SEGMENTS_PER_PAGE).map(|segments| (&[][..], segments));
        (0..).zip(entries.chain(segments)).map(move |(number, (entries, segments))| ManifestPage {
            header,
            number,
            entries: entries.to_vec(),
            segments: segments.to_vec(),
        })
    }
}

impl PageReader {
    pub fn new(header: Header) -> Self {
        Self { manifest: Manifest { header, entries: Vec::new(), segments: Vec::new() }, pages: 0, weight: 0 }
    }

    pub fn is_complete(&self) -> bool {
        self.pages >= self.manifest.header.pages
    }

    pub fn add(&mut self, page: ManifestPage) -> Result<(), Error> {
        self.weight += page.entries.iter().map(ManifestEntry::weight).sum::<usize>();
        if page.header != self.manifest.header.hash() {
            return Err(damaged("a page belongs to another revision"));
        } else if page.number != self.pages
            || (page.entries.is_empty() && page.segments.is_empty())
            || self.is_complete()
        {
            return Err(damaged(&format!("page {} is missing", self.pages)));
        } else if self.weight > limits::MANIFEST_BYTES
            || self.manifest.segments.len() + page.segments.len() > limits::MANIFEST_SEGMENTS
        {
            return Err(damaged("it is too large"));
        }
        self.pages += 1;
        self.manifest.entries.extend(page.entries);
        self.manifest.segments.extend(page.segments);
        Ok(())
    }

    pub fn finish(self) -> Result<Manifest, Error> {
        let Manifest { header, entries, segments } = self.manifest;
        let found = Manifest::new(header.volume, header.revision, entries, segments)?;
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
    if entries.iter().any(|entry| entry.attribute_bytes() > limits::ATTRIBUTE_BYTES) {
        return Err(damaged("a file's extended attributes are too long"));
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
            Content::File { .. } | Content::Fifo | Content::Socket => true,
            Content::Symlink(target) => is_text(target),
            Content::HardLink(first) => {
                *first < at
                    && !matches!(entries[*first as usize].content, Content::Directory | Content::HardLink(_))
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

/// Each file's are in order, apart, and inside it.
fn check_segments(entries: &[ManifestEntry], mut rest: &[Segment]) -> Result<(), Error> {
    let misfit = || damaged("its segments do not fit its files");
    for entry in entries {
        let Content::File { size, segments } = entry.content else { continue };
        let own =
            usize::try_from(segments).ok().and_then(|count| rest.split_off(..count)).ok_or_else(misfit)?;
        let mut end = 0;
        for segment in own {
            if segment.offset < end || !(1..=Segment::BYTES).contains(&segment.length.into()) {
                return Err(misfit());
            }
            end = segment.end();
        }
        if end > size || size > i64::MAX as u64 {
            return Err(misfit());
        }
    }
    rest.is_empty().then_some(()).ok_or_else(misfit)
}

fn damaged(why: &str) -> Error {
    ErrorCode::Damaged.with(format!("the volume's manifest cannot be used: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(path: &str, content: Content) -> ManifestEntry {
        ManifestEntry {
            path: path.into(),
            mode: 0o644,
            owner: (3, 4),
            modified: (1, 2),
            attributes: BTreeMap::new(),
            content,
        }
    }

    fn file(path: &str) -> ManifestEntry {
        entry(path, Content::File { size: 1, segments: 0 })
    }

    fn manifest(revision: u64, entries: impl IntoIterator<Item = ManifestEntry>) -> Result<Manifest, Error> {
        Manifest::new(
            VolumeId(1),
            revision,
            [entry("", Content::Directory)].into_iter().chain(entries).collect(),
            Vec::new(),
        )
    }

    #[test]
    fn only_every_page_of_one_revision_in_order_verifies() {
        let [first, second] =
            [1, 2].map(|revision| manifest(revision, (0..1000).map(|n| file(&n.to_string()))).unwrap());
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
    fn segments_lie_in_order_inside_their_own_file() {
        let accepts = |count, parts: &[(u64, u32)]| {
            let entries = vec![
                entry("", Content::Directory),
                entry("a", Content::File { size: 3 << 20, segments: count }),
            ];
            let segments = parts.iter().map(|&(offset, length)| Segment { offset, length, digest: [0; 32] });
            Manifest::new(VolumeId(1), 1, entries, segments.collect()).is_ok()
        };
        assert!(accepts(2, &[(0, 10), (2 << 20, 1 << 20)]) && accepts(0, &[]));
        for wrong in [
            &[(0, 10), (9, 1)],
            &[(5, 1), (0, 1)],
            &[(0, 0), (5, 1)],
            &[(0, 1), (3 << 20, 1)],
            &[(0, 1), (1, 2 << 20)],
            &[(0, 1), (u64::MAX, 1)],
        ] {
            assert!(!accepts(2, wrong), "{wrong:?}");
        }
        assert!(!accepts(1, &[]) && !accepts(0, &[(0, 1)]) && !accepts(u64::MAX, &[(0, 1)]));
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
        assert!([0, 4, u64::MAX].into_iter().all(|first| !accepts(entry("c", Content::HardLink(first)))));
    }
}
