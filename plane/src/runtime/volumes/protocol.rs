//! What the two ends of a copy say to each other. The taker asks, and the sender answers.
//!
//! A round is a manifest, and then the segments of it that the taker lacks. For each of those, the taker sends the
//! hashes of the blocks that it has in that place, and gets only the blocks that differ.

use std::io::{self, Read, Write};

use moorline_kernel::model::Segment;
use serde::{Deserialize, Serialize};

use crate::mesh::Wire;

/// So that one bit for each block of a segment fits a number.
const BLOCK: usize = (Segment::BYTES / u128::BITS as u64) as usize;

#[derive(Serialize, Deserialize)]
pub(super) enum Ask {
    /// Answered by a header and, unless its digest is the `known` one, its pages. The `last` is of files that hold still.
    List { known: Option<[u8; 32]>, last: bool },
    /// Answered by a delta for each.
    Fetch(Vec<Want>),
    /// Says whether all segments matched their digests. Answered by `()`, if the files have held still.
    Finish { matched: bool },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Want {
    /// Positions in the manifest.
    pub entry: u64,
    pub segment: u64,
    blocks: Vec<[u8; 16]>,
}

fn block_hash(block: &[u8]) -> [u8; 16] {
    *blake3::hash(block).as_bytes().first_chunk().expect("a hash is longer")
}

/// The blocks of a segment that were sent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Delta {
    length: u32,
    blocks: u128,
}

impl Want {
    /// `basis` is what the taker has in the segment's place.
    pub fn new(entry: usize, segment: usize, basis: &[u8]) -> Self {
        Self {
            entry: entry as u64,
            segment: segment as u64,
            blocks: basis.chunks(BLOCK).map(block_hash).collect(),
        }
    }

    /// An upper bound on its encoded size.
    pub fn weight(&self) -> usize {
        24 + 16 * self.blocks.len()
    }

    /// `bytes` is what the sender has there now.
    pub fn answer(&self, wire: &mut Wire, bytes: &[u8]) -> io::Result<()> {
        let differs = |(at, block): &(usize, &[u8])| {
            self.blocks.get(*at).is_none_or(|theirs| *theirs != block_hash(block))
        };
        let blocks =
            bytes.chunks(BLOCK).enumerate().filter(differs).fold(0, |blocks, (at, _)| blocks | 1 << at);
        let delta = Delta { length: bytes.len() as u32, blocks };
        wire.send(&delta)?;
        delta.runs().try_for_each(|run| wire.write_all(&bytes[run]))
    }
}

impl Delta {
    pub const NONE: Self = Self { length: 0, blocks: 0 };

    /// Turns `basis` into what the sender has, which is no longer than `segment`.
    pub fn receive(wire: &mut Wire, segment: &Segment, basis: &mut Vec<u8>) -> io::Result<Self> {
        let delta: Self = wire.receive()?;
        if delta.length > segment.length {
            return Err(io::Error::other("the sender sends more than it has listed"));
        }
        basis.resize(delta.length as usize, 0);
        delta.runs().try_for_each(|run| wire.read_exact(&mut basis[run]))?;
        Ok(delta)
    }

    /// The parts of the segment that were sent.
    pub fn runs(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let length = self.length as usize;
        let is_sent = move |at: usize| at * BLOCK < length && self.blocks >> at & 1 == 1;
        let starts =
            (0..length.div_ceil(BLOCK)).filter(move |at| is_sent(*at) && (*at == 0 || !is_sent(at - 1)));
        starts.map(move |first| {
            first * BLOCK..length.min((first + (first..).take_while(|at| is_sent(*at)).count()) * BLOCK)
        })
    }
}
