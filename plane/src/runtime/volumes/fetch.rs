//! The taker's side of a copy. Whatever it has from an earlier round or try is kept if it matches the manifest.

use std::io;
use std::time::{Duration, Instant};

use moorline_kernel::model::{Header, Manifest, ManifestPage, PageReader, Segment};

use super::meter::Meter;
use super::protocol::{Ask, Delta, Want};
use crate::mesh::Wire;

/// The most in one batch of wants: of their own bytes, and of the data that they ask for.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_DATA: u64 = 64 << 20;
/// A copy has caught up once a round is this short, or is hardly shorter than the one before, or after so many.
const QUICK: Duration = Duration::from_millis(200);
const ROUNDS: usize = 8;

/// Where the segments go.
pub(super) trait Sink {
    /// Comes before each round. It refuses what cannot be kept, or does not fit.
    fn prepare(&mut self, manifest: &Manifest, meter: &Meter) -> io::Result<()>;

    fn has(&mut self, path: &[u8], segment: &Segment) -> bool;

    /// Replaces `bytes` with what is most likely to resemble the segment, and is no longer.
    fn basis(&mut self, path: &[u8], segment: &Segment, bytes: &mut Vec<u8>) -> io::Result<()>;

    /// The segment has these `bytes`, which differ from its basis by `delta`.
    fn put(&mut self, path: &[u8], segment: Segment, bytes: &[u8], delta: Delta) -> io::Result<()>;

    /// Makes all that it has been given durable.
    fn sync(&mut self) -> io::Result<()>;
}

pub(super) struct Fetch<'a, S> {
    wire: &'a mut Wire,
    sink: &'a mut S,
    meter: &'a Meter,
    manifest: Option<Manifest>,
    buffer: Vec<u8>,
}

impl<'a, S: Sink> Fetch<'a, S> {
    pub fn new(wire: &'a mut Wire, sink: &'a mut S, meter: &'a Meter) -> Self {
        Self { wire, sink, meter, manifest: None, buffer: Vec::new() }
    }

    /// Follows files that are being written, until the next round would be no shorter.
    pub fn catch_up(&mut self) -> io::Result<()> {
        let mut before = Duration::MAX;
        for _ in 0..ROUNDS {
            let began = Instant::now();
            self.round(false, None)?;
            self.sink.sync()?;
            let took = began.elapsed();
            if took < QUICK || took > before / 4 * 3 {
                break;
            }
            before = took;
        }
        Ok(())
    }

    /// Returns once the sink has exactly the manifest's data, and the sender has confirmed that its files held still. That has to be the `granted` one, if one was.
    pub fn finish(mut self, granted: Option<Header>) -> io::Result<Manifest> {
        let matched = self.round(true, granted)?;
        self.wire.say(&Ask::Finish { matched })?;
        let confirmed = self.wire.receive::<()>();
        if !matched {
            return Err(io::Error::other("a file differs from its digest"));
        }
        confirmed.map(|()| self.manifest.expect("a round leaves one"))
    }

    /// Says whether all that arrived matched its digest.
    fn round(&mut self, last: bool, granted: Option<Header>) -> io::Result<bool> {
        let known = self.manifest.as_ref().map(|manifest| manifest.header().digest);
        self.wire.say(&Ask::List { known, last })?;
        let header: Header = self.wire.receive()?;
        if granted.is_some_and(|granted| granted != header) {
            return Err(io::Error::other("the sender lists other files than the grant names"));
        }
        let manifest = match self.manifest.take().filter(|_| known == Some(header.digest)) {
            Some(manifest) => manifest,
            None => read_manifest(header, || self.wire.receive())?,
        };
        self.sink.prepare(&manifest, self.meter)?;
        let matched = self.fill(&manifest)?;
        self.manifest = Some(manifest);
        Ok(matched)
    }

    fn fill(&mut self, manifest: &Manifest) -> io::Result<bool> {
        let files = manifest.with_segments().enumerate();
        let segments =
            files.flat_map(|(at, (entry, own))| own.iter().map(move |segment| (at, &entry.path, segment)));
        let mut matched = true;
        let mut wants = Vec::new();
        let mut weight = 0;
        let mut data = 0;
        for (number, (entry, path, segment)) in segments.enumerate() {
            self.meter.check()?;
            if self.sink.has(path, segment) {
                continue;
            }
            self.sink.basis(path, segment, &mut self.buffer)?;
            if self.buffer.len() == segment.length as usize
                && Segment::new(segment.offset, &self.buffer) == *segment
            {
                self.sink.put(path, *segment, &self.buffer, Delta::NONE)?;
                self.meter.add(segment.length.into());
                continue;
            }
            let want = Want::new(entry, number, &self.buffer);
            weight += want.weight();
            data += u64::from(segment.length);
            wants.push(want);
            if weight >= BATCH_BYTES || data >= BATCH_DATA {
                matched &= self.fetch(manifest, std::mem::take(&mut wants))?;
                weight = 0;
                data = 0;
            }
        }
        Ok(self.fetch(manifest, wants)? && matched)
    }

    fn fetch(&mut self, manifest: &Manifest, wants: Vec<Want>) -> io::Result<bool> {
        let places: Vec<_> = wants.iter().map(|want| (want.entry as usize, want.segment as usize)).collect();
        if !wants.is_empty() {
            self.wire.say(&Ask::Fetch(wants))?;
        }
        let mut matched = true;
        for (entry, segment) in places {
            let path = &manifest.entries()[entry].path;
            let listed = &manifest.segments()[segment];
            self.sink.basis(path, listed, &mut self.buffer)?;
            let delta = Delta::receive(self.wire, listed, &mut self.buffer)?;
            let arrived = Segment::new(listed.offset, &self.buffer);
            matched &= arrived == *listed;
            if arrived.length > 0 {
                self.sink.put(path, arrived, &self.buffer, delta)?;
            }
            self.meter.add(listed.length.into());
            self.meter.check()?;
        }
        Ok(matched)
    }
}

pub(super) fn read_manifest(
    header: Header,
    mut next_page: impl FnMut() -> io::Result<ManifestPage>,
) -> io::Result<Manifest> {
    let mut pages = PageReader::new(header);
    while !pages.is_complete() {
        pages.add(next_page()?).map_err(io::Error::other)?;
    }
    pages.finish().map_err(io::Error::other)
}
