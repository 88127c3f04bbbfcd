//! `backup`, `restore` and `controllers recover`.

use std::path::{Path, PathBuf};

use moorline::{BackupInfo, NodeId, Plane, Recovered, RecoveryKey, Restore, Result, verify_backup};

use crate::args::{Backup, Epoch};
use crate::output::{Output, note};

pub async fn run(args: Backup, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    if args.verify && args.recovery_key.is_none() {
        note("without --recovery-key, only its signature is checked");
    }
    let info = match args.recovery_key {
        Some(key) if !args.verify => plane().await?.backup(&args.file, public_half(&key)?).await?,
        key => verify_backup(&args.file, key.map(RecoveryKey::read).transpose()?.as_ref())?,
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

fn public_half(key: &Path) -> Result<NodeId> {
    if key.exists() {
        return Ok(RecoveryKey::read(key)?.public());
    }
    // A mistyped id must not become the name of a new key.
    let is_id = |text: &&str| text.len() > 40 && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if let Some(text) = key.to_str().filter(is_id) {
        return text.parse();
    }
    let id = RecoveryKey::create(key)?.public();
    note(format_args!(
        "made the recovery key {}. Keep it away from the cluster and its backups; \
         later backups need only `--recovery-key {id}`",
        key.display()
    ));
    Ok(id)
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
