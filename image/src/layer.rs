//! Reading a layer: its compression, its digests, and what it will take on a disk.

use std::io::{self, BufRead, BufReader, Read};

use moorline_kernel::base::{Digest, Error, ErrorCode, units};
use moorline_kernel::limits;
use moorline_kernel::model::{Blob, Layer};
use sha2::{Digest as _, Sha256};

use crate::documents::Wanted;
use crate::tar::{Entry, Tar, invalid};

/// What a file or a directory takes on a disk, beside its bytes.
pub(crate) const ENTRY_BYTES: u64 = 4096;
/// For directories that a layer needs only because a path of it leads through a link.
const SLACK: u64 = 64 * ENTRY_BYTES;

/// Hashes what is read through it.
pub(crate) struct Hashed<R> {
    source: R,
    hasher: Sha256,
}

/// The same, as a blob.
struct AsBlob<R>(R, blake3::Hasher);

impl<R: Read> Hashed<R> {
    fn new(source: R) -> Self {
        Self { source, hasher: Sha256::new() }
    }

    /// Reads to the end.
    pub fn finish(&mut self) -> io::Result<Digest> {
        io::copy(self, &mut io::sink())?;
        Ok(Digest(self.hasher.finalize_reset().into()))
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|length| self.hasher.update(&buffer[..*length]))
    }
}

impl<R: Read> Read for AsBlob<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| _ = self.1.update(&buffer[..*length]))
    }
}

/// The tar file in a layer, of which at most `limit` bytes are read. Its first bytes say how it is compressed, since
/// `docker save` has no media types.
pub(crate) fn open<'a>(blob: impl Read + 'a, limit: u64) -> io::Result<Tar<Hashed<impl Read + 'a>>> {
    let mut blob = BufReader::with_capacity(128 << 10, blob);
    let plain: Box<dyn Read + 'a> = match blob.fill_buf()? {
        [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(blob)?)
        }
        _ => Box::new(blob),
    };
    Ok(Tar::new(Hashed::new(BufReader::with_capacity(128 << 10, plain.take(limit)))))
}

pub(crate) fn bytes_of(entry: &Entry) -> u64 {
    let extended = entry.attributes.extended.iter().map(|(name, value)| (name.len() + value.len()) as u64);
    entry.size.saturating_add(ENTRY_BYTES + extended.sum::<u64>())
}

/// Reads a whole layer, and finds out all that a template says of it.
pub fn measure(blob: impl Read) -> io::Result<Layer> {
    let mut outer = Hashed::new(AsBlob(blob, blake3::Hasher::new()));
    let (diff_id, bytes) = {
        let mut tar = open(&mut outer, limits::LAYER_BYTES)?;
        let mut bytes = SLACK;
        let mut previous = Vec::new();
        while let Some(entry) = tar.next_entry()? {
            let shared = entry.path.iter().zip(&previous).take_while(|(own, other)| own == other).count();
            let directories = entry.path.len().saturating_sub(shared + 1) as u64;
            bytes = bytes.saturating_add(bytes_of(&entry)).saturating_add(directories * ENTRY_BYTES);
            if bytes > limits::LAYER_BYTES {
                return Err(invalid(format!("it unpacks to more than {}", units::size(limits::LAYER_BYTES))));
            }
            previous = entry.path;
        }
        (tar.into_source().finish()?, bytes)
    };
    let digest = outer.finish()?;
    let AsBlob(_, hasher) = outer.source;
    Ok(Layer {
        digest,
        diff_id,
        bytes,
        blob: Blob { digest: hasher.finalize().into(), size: hasher.count() },
    })
}

impl Wanted {
    /// The same as [`measure`], for a layer that must be this one.
    pub fn measure(self, blob: impl Read) -> Result<Layer, Error> {
        let damaged = |why: &dyn std::fmt::Display| {
            ErrorCode::Damaged.with(format!("the layer sha256:{} cannot be used: {why}", self.digest))
        };
        match measure(blob) {
            Ok(layer) if self.is(&layer) => Ok(layer),
            Ok(_) => Err(damaged(&"its bytes do not match its digests")),
            Err(error) => Err(damaged(&error)),
        }
    }

    pub fn is(self, layer: &Layer) -> bool {
        (layer.digest, layer.diff_id, layer.blob.size) == (self.digest, self.diff_id, self.size)
    }
}
