//! The file of one login: the operator's key and the controllers' addresses, written as a token.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::OperatorToken;
use zeroize::Zeroizing;

use crate::sys::disk::replace_file;
use crate::sys::{io_error, random};

/// Notes where the controllers are, unless the file has that already, or has been given another key meanwhile.
pub(super) fn refresh(file: &Path, token: &OperatorToken) -> Result<(), Error> {
    match read(file)? {
        Some(old) if old.key().id() == token.key().id() && old != *token => write(file, token),
        _ => Ok(()),
    }
}

pub(super) fn write(file: &Path, token: &OperatorToken) -> Result<(), Error> {
    // Several commands may do this at once, so each has a draft of its own.
    let draft = file.with_file_name(format!(".{}", hex::encode(&random()?[..8])));
    replace_file(&draft, |draft| fs::write(draft, Zeroizing::new(token.to_text() + "\n")))?;
    fs::rename(draft, file).map_err(io_error(file.display()))
}

pub(super) fn read(file: &Path) -> Result<Option<OperatorToken>, Error> {
    let damaged = |error| ErrorCode::Damaged.with(format!("{}: {error}", file.display()));
    read_text(file)?.map(|text| text.parse().map_err(damaged)).transpose()
}

pub(super) fn read_text(file: &Path) -> Result<Option<Zeroizing<String>>, Error> {
    match fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(|text| Some(text.into())).map_err(io_error(file.display())),
    }
}
