//! Reading a backup's file. All of this blocks.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use moorline_kernel::api::BackupInfo;
use moorline_kernel::backup::{Backup, OnData};
use moorline_kernel::base::{Error, ErrorCode, Identity};

use super::invalid;
use crate::sys::io_error;
use crate::sys::os::{DiskSync, private_dir, private_file};

pub(crate) fn read(file: &Path, key: Option<&Identity>, on_data: OnData) -> Result<Backup, Error> {
    let opened = File::open(file).and_then(|opened| opened.metadata().map(|meta| (opened, meta)));
    let (opened, meta) = opened.map_err(|error| invalid(file, error))?;
    if meta.is_dir() {
        return Err(invalid(file, "it is a directory"));
    }
    Backup::read(BufReader::new(opened), key, on_data)
        .map_err(|error| error.code().with(format!("{} cannot be used: {error}", file.display())))
}

/// Reads it, and puts its blobs in a new directory, durably.
pub(crate) fn unpack(file: &Path, key: &Identity, blobs: &Path) -> Result<Backup, Error> {
    let failed = || io_error(blobs.display());
    let sync = private_dir(blobs).and_then(|()| DiskSync::begin(blobs)).map_err(failed())?;
    let backup = read(file, Some(key), &mut |blob, offset, bytes| {
        let opened =
            private_file().truncate(offset == 0).append(offset > 0).open(blobs.join(blob.to_string()));
        opened.and_then(|mut part| part.write_all(bytes)).map_err(failed())
    })?;
    sync.finish().map_err(failed()).map(|()| backup)
}

pub(crate) fn check_complete(file: &Path, info: BackupInfo) -> Result<BackupInfo, Error> {
    if info.missing > 0 {
        return Err(ErrorCode::Damaged.with(format!(
            "{} lacks {} of its packages, inputs and results, which its controller could not get. All else can be restored from it",
            file.display(), info.missing)));
    }
    Ok(info)
}
