//! What goes over a stream between two nodes: calls one way and their answers the other, each after its length.

use std::io;
use std::time::Duration;

use minicbor::{Decode, Encode};
use moorline_kernel::base::{Error, ErrorCode, units};
use moorline_kernel::format::numbered;
use moorline_kernel::model::{Bytes, Fence};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::error::CallError;

/// Bytes in a request, or in a reply.
pub(crate) const MESSAGE_BYTES: usize = 4 << 20;
const FRAME_BYTES: usize = MESSAGE_BYTES + (64 << 10);
/// With this much unsent, a stream takes no further call.
const UNSENT_BYTES: usize = 32 << 20;
/// A larger buffer is given back after its use.
const KEPT_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Call {
    #[n(0)]
    pub shard: Fence,
    /// The instance that calls, unless the node's own application does.
    #[n(1)]
    pub caller: Option<Fence>,
    #[n(2)]
    pub key: Bytes,
    #[n(3)]
    pub request: Bytes,
    /// The digest of its id.
    #[cbor(n(4), with = "minicbor::bytes")]
    pub id: Option<[u8; 16]>,
    /// How long ago it was first sent, if it may have run then.
    #[n(5)]
    pub doubted_for: Option<Duration>,
}

#[derive(Debug, Encode, Decode)]
#[cbor(flat)]
pub(crate) enum Answer {
    #[n(0)]
    Done(#[n(0)] Bytes),
    #[n(1)]
    Failed(#[cbor(n(0), with = "numbered::json")] CallError),
    /// The shard is not here, or is leaving. The call has not run.
    #[n(2)]
    Moved,
    /// The shard ended, or the stream broke, while the call may have been running.
    #[n(3)]
    Lost,
}

impl Answer {
    pub fn refused(error: Error) -> Self {
        Self::Failed(CallError::new(error, false))
    }

    pub fn failed(error: Error) -> Self {
        Self::Failed(CallError::new(error, true))
    }
}

pub(crate) fn too_long(what: &str) -> Error {
    ErrorCode::Limit.with(format!("{what} takes at most {}", units::size(MESSAGE_BYTES as u64)))
}

/// The frames that wait for a stream. All that gathers during one write goes out in the next.
#[derive(Default)]
pub(super) struct Outbox {
    unsent: Mutex<Vec<u8>>,
    filled: Notify,
    emptied: Notify,
}

impl Outbox {
    /// An answer has the number of its call.
    pub fn push(&self, number: u64, value: &impl Encode<()>) {
        let mut unsent = self.unsent.lock();
        let start = unsent.len();
        unsent.extend([0; 4]);
        minicbor::encode((number, value), &mut *unsent).expect("our types encode");
        let length = (unsent.len() - start - 4) as u32;
        unsent[start..start + 4].copy_from_slice(&length.to_be_bytes());
        drop(unsent);
        if start == 0 {
            self.filled.notify_one();
        }
    }

    pub fn is_full(&self) -> bool {
        self.unsent.lock().len() >= UNSENT_BYTES
    }

    pub async fn room(&self) {
        while self.is_full() {
            self.emptied.notified().await;
        }
    }

    /// Runs until the stream breaks.
    pub async fn send_to(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut sending = Vec::new();
        loop {
            self.filled.notified().await;
            std::mem::swap(&mut sending, &mut *self.unsent.lock());
            self.emptied.notify_one();
            stream.write_all(&sending).await?;
            stream.flush().await?;
            sending.clear();
            sending.shrink_to(KEPT_BYTES);
        }
    }
}

pub(super) async fn read<T: numbered::Value>(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut Vec<u8>,
) -> io::Result<(u64, T)> {
    buffer.clear();
    buffer.shrink_to(KEPT_BYTES);
    let length = stream.read_u32().await? as usize;
    if length > FRAME_BYTES {
        return Err(io::Error::other("a frame is too long"));
    }
    buffer.resize(length, 0);
    stream.read_exact(buffer).await?;
    minicbor::decode(buffer).map_err(io::Error::other)
}
