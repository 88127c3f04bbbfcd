//! A blob on a stream, in chunks that are each checked as they arrive.
//!
//! BLAKE3 is a tree, so the chaining values of a file's chunks add up to its plain digest. The sender begins with
//! those. The receiver checks them, checks what it has from an earlier try against them, and says where to go on.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use moorline_kernel::model::Blob;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::mesh::Pipe;
use crate::sys::blocking;
use crate::sys::disk::AsyncFile;
use crate::sys::os::private_file;

pub(super) const CHUNK: u64 = 1 << 20;
/// How long either end may be silent. That is enough to hash the largest blob.
pub(super) const SILENCE: Duration = Duration::from_secs(60);

/// A file that has been found to be the blob.
pub(super) struct Offered {
    pub file: File,
    pub blob: Blob,
    pub values: Vec<ChainingValue>,
}

pub(super) fn count(blob: Blob) -> u64 {
    blob.size.div_ceil(CHUNK).max(1)
}

pub(super) fn length(blob: Blob, index: u64) -> usize {
    (blob.size - index * CHUNK).min(CHUNK) as usize
}

/// An only chunk is the root of the tree itself.
pub(super) fn value(blob: Blob, index: u64, bytes: &[u8]) -> ChainingValue {
    match count(blob) {
        1 => blake3::hash(bytes).into(),
        _ => blake3::Hasher::new().set_input_offset(index * CHUNK).update(bytes).finalize_non_root(),
    }
}

pub(super) fn merge(values: &[ChainingValue], root: bool) -> ChainingValue {
    let [_, _, ..] = values else { return values[0] };
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    let left = merge(left, false);
    let right = merge(right, false);
    match root {
        true => hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into(),
        false => hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash),
    }
}

/// Of as many whole chunks as the file has.
pub(super) fn values(mut file: &File, blob: Blob) -> io::Result<Vec<ChainingValue>> {
    let size = file.metadata()?.len();
    let mut buffer = vec![0; length(blob, 0)];
    let whole = (0..count(blob)).take_while(|index| index * CHUNK + length(blob, *index) as u64 <= size);
    whole
        .map(|index| {
            let chunk = &mut buffer[..length(blob, index)];
            file.read_exact(chunk).map(|()| value(blob, index, chunk))
        })
        .collect()
}

pub(super) fn mismatch() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its bytes do not match its digest")
}

async fn heard<T>(exchange: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(SILENCE, exchange).await?
}

impl Offered {
    /// Fails with `InvalidData` if the file is something else. This blocks.
    pub fn new(file: File, blob: Blob) -> io::Result<Self> {
        let values = values(&file, blob)?;
        let right = values.len() as u64 == count(blob) && merge(&values, true) == blob.digest.0;
        right.then_some(Self { file, blob, values }).ok_or_else(mismatch)
    }

    pub async fn send(self, pipe: &mut Pipe) -> io::Result<()> {
        let Self { mut file, blob, values } = self;
        heard(pipe.write_all(values.as_flattened())).await?;
        heard(pipe.flush()).await?;
        let first = heard(pipe.read_u64()).await?.min(count(blob));
        file.seek(SeekFrom::Start(first * CHUNK))?;
        let file = AsyncFile::new(file);
        let mut chunk = Vec::new();
        for index in first..count(blob) {
            chunk.resize(length(blob, index), 0);
            chunk = file.read_exact(chunk).await?;
            // In parts, so that the deadline is on silence, however slow the link is.
            for part in chunk.chunks(64 << 10) {
                heard(pipe.write_all(part)).await?;
            }
        }
        heard(pipe.flush()).await?;
        // A stream that is dropped may lose what it has yet to send.
        heard(pipe.read_u8()).await.map(drop)
    }
}

/// Completes the file at `part`, and counts the chunks that it adds. What is there already is kept if it is right.
pub(super) async fn receive(
    pipe: &mut Pipe,
    blob: Blob,
    part: &Path,
    added: &mut u64,
) -> io::Result<AsyncFile> {
    let mut wanted = vec![[0; 32]; count(blob) as usize];
    heard(pipe.read_exact(wanted.as_flattened_mut())).await?;
    (merge(&wanted, true) == blob.digest.0).then_some(()).ok_or_else(mismatch)?;

    let part = part.to_owned();
    let file = AsyncFile::new(blocking(move || private_file().read(true).open(part)).await?);
    let found = file.with(move |file| values(file, blob)).await?;
    let first = found.iter().zip(&wanted).take_while(|(found, wanted)| found == wanted).count() as u64;
    let kept = blob.size.min(first * CHUNK);
    file.with(move |mut file| file.set_len(kept).and_then(|()| file.seek(SeekFrom::Start(kept)))).await?;
    heard(pipe.write_u64(first)).await?;
    heard(pipe.flush()).await?;

    let mut chunk = Vec::new();
    for index in first..count(blob) {
        chunk.resize(length(blob, index), 0);
        for part in chunk.chunks_mut(64 << 10) {
            heard(pipe.read_exact(part)).await?;
        }
        (value(blob, index, &chunk) == wanted[index as usize]).then_some(()).ok_or_else(mismatch)?;
        chunk = file.write_all(chunk).await?;
        *added += 1;
    }
    let _ = heard(async { pipe.write_u8(0).await.and(pipe.flush().await) }).await;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn bytes(size: u64) -> Vec<u8> {
        (0..size).map(|at| (at % 251) as u8).collect()
    }

    fn offer(bytes: &[u8], blob: Blob) -> io::Result<Offered> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes).and_then(|()| file.rewind())?;
        Offered::new(file, blob)
    }

    /// The chunks that were added, and whether it is complete.
    async fn copy(offered: Offered, part: &Path) -> (u64, bool) {
        let (near, far) = tokio::io::duplex(1 << 16);
        let blob = offered.blob;
        let mut added = 0;
        let send = async move { offered.send(&mut (Box::new(far) as Pipe)).await };
        let receive = async { receive(&mut (Box::new(near) as Pipe), blob, part, &mut added).await.is_ok() };
        let (_, complete) = tokio::join!(send, receive);
        (added, complete)
    }

    #[test]
    fn chunks_add_up_to_the_plain_digest_at_every_size() {
        for size in [0, 1, 1025, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK - 1, 4 * CHUNK, 5 * CHUNK + 7] {
            let mut bytes = bytes(size);
            let blob = Blob::of(&bytes);
            assert!(offer(&bytes, blob).is_ok(), "{size}");
            if let Some(last) = bytes.last_mut() {
                *last ^= 1;
                assert!(offer(&bytes, blob).is_err() && offer(&bytes[1..], blob).is_err(), "{size}");
            }
        }
    }

    #[tokio::test]
    async fn a_wrong_chunk_is_never_written_and_the_next_try_goes_on_from_the_last_right_one() {
        let dir = tempfile::tempdir().unwrap();
        let bytes = bytes(4 * CHUNK + 9);
        let blob = Blob::of(&bytes);
        let part = dir.path().join("part");
        let lying = offer(&bytes, blob).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&lying.file, b"lie", 3 * CHUNK + 5).unwrap();
        assert_eq!(copy(lying, &part).await, (3, false));
        assert_eq!(std::fs::read(&part).unwrap(), bytes[..3 * CHUNK as usize]);

        // As after a power cut.
        std::os::unix::fs::FileExt::write_all_at(&private_file().open(&part).unwrap(), b"rot", 2 * CHUNK)
            .unwrap();
        assert_eq!(copy(offer(&bytes, blob).unwrap(), &part).await, (3, true));
        assert_eq!(std::fs::read(&part).unwrap(), bytes);
        assert_eq!(copy(offer(&bytes, blob).unwrap(), &part).await, (0, true));
    }
}
