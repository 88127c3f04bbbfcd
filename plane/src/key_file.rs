//! Keys that an operator keeps in files of their own.

use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode, Identity};

use crate::state_dir;

pub(crate) fn create(file: &Path) -> Result<Identity, Error> {
    if file.exists() {
        return Err(ErrorCode::Conflict.with(format!("{} exists already", file.display())));
    }
    let identity = Identity::from_secret(&state_dir::random()?);
    state_dir::write_key(file, &identity).map(|()| identity)
}

pub(crate) fn read(file: &Path, what: &str) -> Result<Identity, Error> {
    let invalid = |why: &str| ErrorCode::InvalidFile.with(format!("{} {why}", file.display()));
    match state_dir::read_key(file) {
        Err(error) if error.code() == ErrorCode::Damaged => {
            Err(invalid(&format!("is not a {what}, or has been altered")))
        }
        read => read?.ok_or_else(|| invalid("does not exist")),
    }
}
