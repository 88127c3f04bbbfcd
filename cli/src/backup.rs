//! `backup`, `restore` and `controllers recover`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use moorline::{
    BackupInfo, Error, ErrorCode, NodeId, Plane, Recovered, RecoveryKey, Restore, Result, verify_backup,
};

use crate::args::{Backup, Epoch};
use crate::output::{Output, note};

/// The file in the command's directory with the public half of its last backup's key.
const LAST_KEY: &str = "last-recovery-key";

pub async fn run(
    args: Backup,
    dir: impl Fn() -> Result<PathBuf>,
    plane: impl AsyncFn() -> Result<Plane>,
    out: Output,
) -> Result<()> {
    if args.verify && args.recovery_key.is_none() {
        note("without --recovery-key, only its signature is checked");
    }
    let info = match &args.recovery_key {
        Some(key) if !args.verify => {
            let last_key = dir()?.join(LAST_KEY);
            let plane = plane().await?;
            let id = match public_half(key)? {
                Some(id) => id,
                None => make_key(key, &args, &last_key)?,
            };
            let info = plane.backup(&args.file, id).await?;
            // A node whose disk is full can still be backed up.
            if let Err(error) = remember(&last_key, id) {
                note(format_args!("warning: cannot write {}: {error}", last_key.display()));
            }
            info
        }
        key => verify_backup(&args.file, key.as_ref().map(RecoveryKey::read).transpose()?.as_ref())?,
    };
    let BackupInfo { nodes, workloads, blobs, missing, entry, epoch, recovery_key, .. } = &info;
    if *missing > 0 {
        note(format_args!(
            "warning: release 1 made it, so it lacks its {missing} packages, large inputs and large results"
        ));
    }
    out.show(&info, || {
        format!(
            "{} is whole, up to entry {entry} of epoch {epoch}. Nodes: {nodes}; workloads: {workloads}; blobs: {blobs}\n\
             it is sealed to the recovery key {recovery_key}",
            args.file.display()
        )
    });
    Ok(())
}

/// `None` if it names a file that is missing.
fn public_half(key: &Path) -> Result<Option<NodeId>> {
    if key.exists() {
        return Ok(Some(RecoveryKey::read(key)?.public()));
    }
    // A mistyped id must not become the name of a new key.
    let is_id = |text: &&str| text.len() > 40 && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    key.to_str().filter(is_id).map(str::parse).transpose()
}

/// A key's file is missing again once it has been put somewhere safe. A second key in its place would seal every later
/// backup, and be lost with the machine.
fn make_key(key: &Path, args: &Backup, last_key: &Path) -> Result<NodeId> {
    let of_the_file = || verify_backup(&args.file, None).ok().map(|info| info.recovery_key);
    if !args.new_key
        && let Some(earlier) = remembered(last_key).or_else(of_the_file)
    {
        let why = format!(
            "{} does not exist, and an earlier backup is sealed to another key. To keep that one, give \
             `--recovery-key {earlier}`. To make a new one, add --new-key",
            key.display()
        );
        return Err(Error::new(ErrorCode::Conflict, why));
    }
    let id = RecoveryKey::create(key)?.public();
    note(format_args!(
        "made the recovery key {}. Keep it away from the cluster and its backups; \
         later backups need only `--recovery-key {id}`",
        key.display()
    ));
    Ok(id)
}

fn remembered(last_key: &Path) -> Option<NodeId> {
    fs::read_to_string(last_key).ok()?.trim().parse().ok()
}

fn remember(last_key: &Path, id: NodeId) -> io::Result<()> {
    if remembered(last_key) == Some(id) {
        return Ok(());
    }
    fs::write(last_key, format!("{id}\n"))
}

pub fn restore(dir: PathBuf, file: &Path, key: &Path, epoch: Epoch, out: Output) -> Result<()> {
    prepare(dir, epoch).using_backup(file, &RecoveryKey::read(key)?).map(|recovered| show(&recovered, out))
}

pub fn recover(dir: PathBuf, epoch: Epoch, force: bool, out: Output) -> Result<()> {
    prepare(dir, epoch).force(force).using_own_ledger().map(|recovered| show(&recovered, out))
}

fn prepare(dir: PathBuf, Epoch { epoch }: Epoch) -> Restore {
    epoch.into_iter().fold(Restore::new(dir), Restore::epoch)
}

fn show(recovered: &Recovered, out: Output) {
    let Recovered { id, epoch, warning, missing, .. } = recovered;
    for what in missing {
        note(format_args!("warning: it lacks {what}"));
    }
    if !missing.is_empty() {
        note("once it runs, apply those workloads and submit those jobs again");
    }
    note(format_args!("warning: {warning}"));
    out.show(recovered, || {
        format!("{id} is the only controller, in epoch {epoch}; start it with `moorline up`")
    });
}
