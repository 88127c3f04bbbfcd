//! Keeps the ledger of a controller that a recovery has left out, as a state directory of its own.

use std::fs;
use std::io;
use std::path::Path;

use moorline_kernel::base::Error;
use moorline_kernel::port::Batch;

use crate::store::db::Db;
use crate::store::{Store, rewrite};
use crate::sys::disk::replace_file;
use crate::sys::os::{private_dir, sync_dir};
use crate::sys::state_files::{BLOBS, FORMAT, KEY, PROTECTIONS, STORE};
use crate::sys::{absent_is_fine, io_error};

/// Moves the log and the blobs to `set-aside/epoch-N`, beside a store with these rows. It can be repeated after a crash
/// at any point. This blocks.
pub(super) fn set_aside(log: &Path, epoch: u32, rows: Batch) -> Result<(), Error> {
    let state = log.parent().expect("the log is in a state directory");
    let all = state.join("set-aside");
    let draft = all.join("incomplete");
    let failed = || io_error(draft.display());
    if log.try_exists().map_err(failed())? {
        private_dir(&draft).map_err(failed())?;
        Db::remove(&draft.join(STORE))?;
        Store::create(&draft.join(STORE))?;
        rewrite(&draft.join(STORE), |_| Ok((rows, ())))?;
        for name in [KEY, FORMAT, PROTECTIONS].into_iter().filter(|name| state.join(name).exists()) {
            replace_file(&draft.join(name), |copy| fs::write(copy, fs::read(state.join(name))?))?;
        }
        // The log goes last, since its absence says that all else is done.
        let moved = absent_is_fine(fs::rename(state.join(BLOBS), draft.join(BLOBS)));
        let sync = || [&*draft, &all, state].into_iter().try_for_each(sync_dir);
        moved
            .and_then(|()| sync())
            .and_then(|()| Db::move_to(log, &draft))
            .and_then(|()| sync())
            .map_err(failed())?;
    }
    finish(&draft, &all, epoch).map_err(failed())
}

fn finish(draft: &Path, all: &Path, epoch: u32) -> io::Result<()> {
    if !draft.try_exists()? {
        return Ok(());
    }
    let names = [format!("epoch-{epoch}")]
        .into_iter()
        .chain((2..).map(|again: u64| format!("epoch-{epoch}.{again}")));
    let place =
        names.map(|name| all.join(name)).find(|place| !place.exists()).expect("there is no end of names");
    fs::rename(draft, &place).and_then(|()| sync_dir(all))?;
    tracing::warn!(dir = %place.display(), "the old ledger is kept there");
    Ok(())
}
