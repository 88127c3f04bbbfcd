//! Writes a snapshot as a tar file: GNU's headers, which hold any name, size and holes, each after a pax header with
//! the exact time and the extended attributes.

use std::io::{self, Write};

use moorline_kernel::model::{Content, Manifest, ManifestEntry, Segment};
use tar_core::builder::{EntryBuilder, HeaderBuilder, PaxBuilder};
use tar_core::{EntryType, HEADER_SIZE, PAX_MTIME, PAX_SCHILY_XATTR, SparseEntry};

use super::paths::{about_entry, refusal};
use super::store::SnapshotStore;

/// In nanoseconds.
pub(super) const SECOND: i128 = 1_000_000_000;

/// A socket holds no data, and tar has no entry for one.
pub(super) fn write_tar(store: &SnapshotStore, manifest: &Manifest, out: &mut dyn Write) -> io::Result<()> {
    let entries = manifest.entries();
    let mut bytes = Vec::new();
    for (entry, segments) in manifest.with_segments() {
        let first =
            if let Content::HardLink(first) = entry.content { &entries[first as usize] } else { entry };
        if first.content == Content::Socket {
            continue;
        }
        let headers = pax_header(entry)
            .and_then(|pax| Ok([pax, header(entry, first, segments).map_err(refusal)?].concat()));
        out.write_all(&headers.map_err(about_entry(&entry.path))?)?;
        for segment in segments {
            store.read(segment, &mut bytes)?;
            out.write_all(&bytes)?;
        }
        out.write_all(padding(data_bytes(segments)))?;
    }
    out.write_all(&[0; 2 * HEADER_SIZE])
}

fn data_bytes(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.length)).sum()
}

fn padding(length: u64) -> &'static [u8] {
    &[0; HEADER_SIZE][..(length.next_multiple_of(HEADER_SIZE as u64) - length) as usize]
}

fn name(entry: &ManifestEntry) -> Vec<u8> {
    let slash: &[u8] = if entry.content == Content::Directory && !entry.path.is_empty() { b"/" } else { b"" };
    [b"./", &entry.path[..], slash].concat()
}

/// `first` is what a hard link leads to.
fn header(entry: &ManifestEntry, first: &ManifestEntry, segments: &[Segment]) -> tar_core::Result<Vec<u8>> {
    let mut header = EntryBuilder::new_gnu();
    let data = data_bytes(segments);
    header.path(name(entry)).mode(entry.mode)?.uid(entry.owner.0.into())?.gid(entry.owner.1.into())?;
    header.mtime(entry.modified.0.max(0) as u64)?.size(data)?;
    match &entry.content {
        Content::Directory => header.entry_type(EntryType::Directory),
        Content::File { size, .. } if *size > data => header.sparse(&sparse_map(segments, *size), *size),
        Content::File { .. } => header.entry_type(EntryType::Regular),
        Content::Symlink(target) => header.entry_type(EntryType::Symlink).link_name(target),
        Content::HardLink(_) => header.entry_type(EntryType::Link).link_name(name(first)),
        Content::Fifo | Content::Socket => header.entry_type(EntryType::Fifo),
    };
    Ok(header.finish_bytes())
}

/// It ends at the file's end, with a run that may be empty.
fn sparse_map(segments: &[Segment], size: u64) -> Vec<SparseEntry> {
    let mut map: Vec<SparseEntry> = Vec::new();
    for (offset, length) in segments.iter().map(|one| (one.offset, u64::from(one.length))).chain([(size, 0)])
    {
        match map.last_mut().filter(|last| last.offset + last.length == offset) {
            Some(last) => last.length += length,
            None => map.push(SparseEntry { offset, length }),
        }
    }
    map
}

fn pax_header(entry: &ManifestEntry) -> io::Result<Vec<u8>> {
    let mut records = PaxBuilder::new();
    let time = i128::from(entry.modified.0) * SECOND + i128::from(entry.modified.1);
    let sign = if time < 0 { "-" } else { "" };
    records.add(PAX_MTIME, format!("{sign}{}.{:09}", time.abs() / SECOND, time.abs() % SECOND));
    for (name, value) in &entry.attributes {
        let name = str::from_utf8(name)
            .map_err(|_| refusal("the name of one of its extended attributes is not UTF-8"))?;
        // As GNU tar does, since a `=` ends the key.
        let name = name.replace('%', "%25").replace('=', "%3D");
        records.add(&format!("{PAX_SCHILY_XATTR}{name}"), value);
    }
    let records = records.finish();
    let mut header = HeaderBuilder::new_ustar();
    header
        .path("./PaxHeader")
        .and_then(|header| header.mode(0o644)?.size(records.len() as u64))
        .map_err(refusal)?;
    Ok([
        header.entry_type(EntryType::XHeader).finish().as_bytes(),
        &records[..],
        padding(records.len() as u64),
    ]
    .concat())
}
