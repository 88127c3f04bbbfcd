use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::codec;

/// Part of an instance's output. `offset` is past the one asked for if older output was rotated away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct LogChunk {
    #[n(0)]
    pub offset: u64,
    #[serde(with = "codec::bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
    /// In order, from the one that the first byte falls under. What release 1 wrote has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[n(2)]
    pub marks: Option<Vec<LogMark>>,
}

/// When the output from an offset on was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct LogMark {
    #[n(0)]
    pub offset: u64,
    /// By the host's clock, in milliseconds since 1970.
    #[n(1)]
    pub time_ms: u64,
    /// It is the first output of a run.
    #[n(2)]
    pub starts_run: bool,
}

impl LogChunk {
    /// Asking for this offset gives no bytes, and the offset at which the output ends now.
    pub const END: u64 = u64::MAX;
    /// The marks in one chunk. It ends where a further one would begin.
    pub const MARKS: usize = 4096;

    /// `marks` begin with the one that `offset` falls under, and may go on past the bytes.
    pub fn new(offset: u64, mut bytes: Vec<u8>, marks: impl IntoIterator<Item = LogMark>) -> Self {
        let end = offset + bytes.len() as u64;
        let mut marks: Vec<_> =
            marks.into_iter().take_while(|mark| mark.offset < end).take(Self::MARKS + 1).collect();
        if marks.len() > Self::MARKS
            && let Some(next) = marks.pop()
        {
            bytes.truncate(next.offset.saturating_sub(offset) as usize);
        }
        Self { offset, marks: Some(marks).filter(|marks| !marks.is_empty() && !bytes.is_empty()), bytes }
    }

    /// No bytes, at this offset.
    pub fn empty(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// The offset after its last byte.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }
}
