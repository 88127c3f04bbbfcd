//! The bytes of packages and inputs, and what the ledger is told of them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{Read, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use moorline_kernel::base::{Error, units};
use moorline_kernel::limits;
use moorline_kernel::model::{Blob, Payload};
use tokio::io::{AsyncRead, AsyncSeekExt};

use crate::files;
use crate::sys::blocking_pool::is_inline;
use crate::sys::{blocking, io_error};

/// Where some bytes are to be found.
#[derive(Clone, Debug)]
pub(crate) enum Content {
    Bytes(Arc<Vec<u8>>),
    File(PathBuf),
}

/// The blobs that a call names.
pub(super) type Uploads = BTreeMap<Blob, Upload>;

#[derive(Clone, Debug)]
pub(super) enum Upload {
    Whole(Content),
    /// A layer, at this offset of an archive.
    #[cfg_attr(not(feature = "images"), expect(dead_code))]
    Within(PathBuf, u64),
    /// A layer that a controller has already.
    Pulled,
}

impl Upload {
    pub fn file(path: PathBuf) -> Self {
        Self::Whole(Content::File(path))
    }

    /// Nothing, if there is nothing to send. More bytes than the blob's may follow.
    pub async fn open(&self) -> Result<Option<Box<dyn AsyncRead + Send + Unpin + '_>>, Error> {
        Ok(match self {
            Self::Whole(content) => Some(content.open().await?),
            Self::Within(path, offset) => {
                let mut file = tokio::fs::File::open(path).await.map_err(io_error(path.display()))?;
                file.seek(SeekFrom::Start(*offset)).await.map_err(io_error(path.display()))?;
                Some(Box::new(file))
            }
            Self::Pulled => None,
        })
    }
}

/// The inputs of one batch, each read once however many jobs have it.
#[derive(Default)]
pub(super) struct Inputs {
    /// By address. Each is kept, so that no other can have that.
    bytes: BTreeMap<usize, (Arc<Vec<u8>>, Payload)>,
    files: BTreeMap<PathBuf, Payload>,
}

impl Inputs {
    pub async fn payload(&mut self, content: Content, uploads: &mut Uploads) -> Result<Payload, Error> {
        Ok(match content.clone() {
            Content::Bytes(bytes) if bytes.len() <= limits::INLINE_BYTES => content.payload(uploads).await?,
            Content::Bytes(bytes) => match self.bytes.entry(Arc::as_ptr(&bytes).addr()) {
                Entry::Occupied(known) => known.get().1.clone(),
                Entry::Vacant(new) => new.insert((bytes, content.payload(uploads).await?)).1.clone(),
            },
            Content::File(path) => match self.files.entry(path) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => new.insert(content.payload(uploads).await?).clone(),
            },
        })
    }
}

impl Content {
    /// What goes in the ledger. If that names a blob, it is added to `uploads`.
    async fn payload(self, uploads: &mut Uploads) -> Result<Payload, Error> {
        let payload = match self.clone() {
            Self::Bytes(bytes) if bytes.len() <= 1 << 20 => Payload::of(&bytes),
            Self::Bytes(bytes) => blocking(move || Payload::of(&bytes)).await,
            Self::File(path) => blocking({
                let path = path.clone();
                move || measure(std::fs::File::open(path)?)
            })
            .await
            .map_err(|error| files::invalid(&path, error))?,
        };
        uploads.extend(payload.blob().map(|blob| (blob, Upload::Whole(self))));
        Ok(payload)
    }

    async fn open(&self) -> Result<Box<dyn AsyncRead + Send + Unpin + '_>, Error> {
        Ok(match self {
            Self::Bytes(bytes) => Box::new(&bytes[..]),
            Self::File(path) if is_inline() => {
                Box::new(std::io::Cursor::new(std::fs::read(path).map_err(io_error(path.display()))?))
            }
            Self::File(path) => {
                Box::new(tokio::fs::File::open(path).await.map_err(io_error(path.display()))?)
            }
        })
    }
}

fn measure(mut file: std::fs::File) -> std::io::Result<Payload> {
    let meta = file.metadata()?;
    let mut start = Vec::new();
    if !meta.is_file() || meta.len() > limits::BLOB_BYTES {
        return Err(std::io::Error::other(format!(
            "an input is a plain file of at most {}",
            units::size(limits::BLOB_BYTES)
        )));
    }
    if file.by_ref().take(limits::INLINE_BYTES as u64 + 1).read_to_end(&mut start)? <= limits::INLINE_BYTES {
        return Ok(Payload::Inline(start));
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(&start).update_reader(file)?;
    Ok(Payload::Blob(Blob { digest: hasher.finalize().into(), size: hasher.count() }))
}
