//! The sender's side of a copy.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use moorline_kernel::base::Instant;
use moorline_kernel::model::{Manifest, VolumeAssignment};

use super::extents::read_part;
use super::meter::Meter;
use super::paths::{Beneath, about_entry};
use super::protocol::{Ask, Want};
use super::scan::{Listing, Scanner};
use super::store::SnapshotStore;
use super::walk::Writer;
use crate::mesh::Wire;
use crate::sys::machine::monotonic;
use crate::sys::os::open_warily;

/// A volume's directory.
#[derive(Clone)]
pub(super) struct Files {
    pub root: PathBuf,
    pub scanner: Arc<Scanner>,
    pub assignment: VolumeAssignment,
    pub meter: Arc<Meter>,
}

impl Files {
    pub fn list(&self, writer: Writer) -> io::Result<Arc<Listing>> {
        self.scanner.list(&self.root, &self.assignment, writer, &self.meter).map(Arc::new)
    }
}

/// Has the volume's writer hold still, and returns until when it does. It blocks.
pub(super) type Capture<'a> = &'a dyn Fn() -> io::Result<Instant>;

/// Sends files that are being written. With a way to `capture` them, the taker can ask for a last round.
pub(super) fn send_live(wire: &mut Wire, files: &Files, capture: Option<Capture>) -> io::Result<()> {
    let mut round: Option<(Arc<Listing>, Option<Instant>)> = None;
    loop {
        match (hear(wire)?, &round) {
            (Ask::List { known, last }, _) => {
                round.take();
                let until = if last { Some(capture.ok_or_else(misled)?()?) } else { None };
                let listing = files.list(if last { Writer::Still } else { Writer::Running })?;
                send_manifest(wire, &listing.manifest, known)?;
                round = Some((listing, until));
            }
            (Ask::Fetch(wants), Some((listing, until))) => send_data(
                wire,
                files,
                listing,
                &wants,
                if until.is_some() { Writer::Still } else { Writer::Running },
            )?,
            (Ask::Finish { matched }, Some((listing, Some(until)))) => {
                check(files, listing, matched)?;
                if monotonic() >= *until {
                    return Err(io::Error::other("its writer went on before the last changes were sent"));
                }
                return wire.say(&());
            }
            _ => return Err(misled()),
        }
    }
}

/// Sends files that nothing may write to any more.
pub(super) fn send_frozen(wire: &mut Wire, files: &Files, listing: &Listing) -> io::Result<()> {
    loop {
        match hear(wire)? {
            Ask::List { known, .. } => send_manifest(wire, &listing.manifest, known)?,
            Ask::Fetch(wants) => send_data(wire, files, listing, &wants, Writer::Still)?,
            Ask::Finish { matched } => return check(files, listing, matched).and_then(|()| wire.say(&())),
        }
    }
}

pub(super) fn send_snapshot(wire: &mut Wire, store: &SnapshotStore, manifest: &Manifest) -> io::Result<()> {
    let mut bytes = Vec::new();
    loop {
        match hear(wire)? {
            Ask::List { known, .. } => send_manifest(wire, manifest, known)?,
            Ask::Fetch(wants) => {
                for want in wants {
                    store.read(
                        manifest.segments().get(want.segment as usize).ok_or_else(misled)?,
                        &mut bytes,
                    )?;
                    want.answer(wire, &bytes)?;
                }
                wire.flush()?;
            }
            Ask::Finish { .. } => return wire.say(&()),
        }
    }
}

/// Whether the fault is the stream's or the taker's, so that the sender has nothing to mend.
pub(super) fn is_break(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionReset
}

fn misled() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the taker asks for what is not there")
}

fn hear(wire: &mut Wire) -> io::Result<Ask> {
    wire.receive().map_err(|_| misled())
}

fn send_manifest(wire: &mut Wire, manifest: &Manifest, known: Option<[u8; 32]>) -> io::Result<()> {
    wire.send(&manifest.header())?;
    if known != Some(manifest.header().digest) {
        manifest.pages().try_for_each(|page| wire.send(&page))?;
    }
    wire.flush()
}

fn send_data(
    wire: &mut Wire,
    files: &Files,
    listing: &Listing,
    wants: &[Want],
    writer: Writer,
) -> io::Result<()> {
    let manifest = &listing.manifest;
    let mut beneath = Beneath::new(&files.root);
    let mut open: Option<(u64, File)> = None;
    let mut bytes = Vec::new();
    for want in wants {
        let path = &manifest.entries().get(want.entry as usize).ok_or_else(misled)?.path;
        let segment = manifest.segments().get(want.segment as usize).ok_or_else(misled)?;
        let mut read = || {
            let file = match open.take().filter(|(entry, _)| *entry == want.entry) {
                Some((_, file)) => file,
                None => open_warily(&beneath.entry(path)?)?,
            };
            read_part(&open.insert((want.entry, file)).1, segment.offset, segment.length as usize, &mut bytes)
        };
        if writer.excuse(read()).map_err(about_entry(path))?.is_none() {
            bytes.clear();
        }
        want.answer(wire, &bytes)?;
    }
    wire.flush()
}

fn check(files: &Files, listing: &Listing, matched: bool) -> io::Result<()> {
    listing.check_unchanged(&files.root)?;
    if !matched {
        files.scanner.forget();
        return Err(io::Error::other("a file has changed since it was listed"));
    }
    files.meter.check()
}
