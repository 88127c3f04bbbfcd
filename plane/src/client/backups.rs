//! Making a backup. It is written a part at a time, by the node itself, so that only what is encrypted leaves that.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::time::Duration;

use moorline_kernel::api::{BackupInfo, BackupPage, Request};
use moorline_kernel::backup::Writer;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use tokio::runtime::Handle;

use super::protocol::Ask;
use super::{Link, Plane, ask};
use crate::files::backup_file;
use crate::mesh::Wire;
use crate::sys::disk::{holds_another_kind, replace_file};
use crate::sys::{Task, blocking, io_error, random};

/// Bytes of a blob in one part.
const PIECE: u64 = 1 << 20;
/// How often the controller is reminded to keep the blobs.
const REMIND: Duration = Duration::from_secs(5);

impl Plane {
    /// Writes a backup that includes every change acknowledged before this call, with all packages, inputs and results.
    /// All of it, and this controller's key, is encrypted to the [public half](crate::RecoveryKey::public) of a recovery
    /// key. The file is owner-only, and appears whole or not at all, even if the future is dropped. It replaces only a
    /// backup.
    ///
    /// If no controller in reach has one of those whole, this fails with `damaged`, and writes the rest to a file that
    /// ends in `.incomplete`.
    pub async fn backup(&self, file: impl AsRef<Path>, recovery_key: NodeId) -> Result<BackupInfo, Error> {
        let file = file.as_ref().to_owned();
        match &self.link {
            Link::Local(..) => {
                let write = self.backup_writer(recovery_key);
                blocking(move || save(&file, write)).await
            }
            Link::Distant(dialer) => {
                let pipe = dialer.open(&Ask::Backup { recovery_key, stale: self.stale }).await?;
                let receive = |wire: &mut Wire, out: &mut dyn Write| {
                    let (_, made) = wire
                        .receive_file(|backup| io::copy(backup, out))
                        .map_err(io_error("cannot copy the backup"))?;
                    made
                };
                Wire::run(pipe, move |wire| save(&file, |out| receive(wire, out))).await
            }
        }
    }

    /// What it returns blocks.
    pub(crate) fn backup_writer(
        &self,
        recovery_key: NodeId,
    ) -> impl FnOnce(&mut dyn Write) -> Result<BackupInfo, Error> + use<> {
        let plane = self.clone();
        let runtime = Handle::current();
        move |out| plane.write_backup(&runtime, recovery_key, out)
    }

    /// It has a thread of its own, which is outside the runtime whenever it writes.
    fn write_backup(
        &self,
        runtime: &Handle,
        recovery_key: NodeId,
        out: &mut dyn Write,
    ) -> Result<BackupInfo, Error> {
        let Link::Local(local) = &self.link else { unreachable!("the node itself writes it") };
        let identity = &local.identity;
        let mut put = |bytes: Vec<u8>| out.write_all(&bytes).map_err(io_error("cannot write the backup"));
        let page = |request| runtime.block_on(async { ask!(self, request, Backup) });
        let BackupPage { opening, rows, mut more } = *page(Request::Backup)?;
        let (summary, blobs) = opening.expect("the first page has it");
        let plane = self.clone();
        let _reminders = Task(runtime.spawn(async move {
            while plane.order(Request::KeepBlobs).await.is_ok() {
                tokio::time::sleep(REMIND).await;
            }
        }));
        let (mut writer, head) = Writer::begin(identity, recovery_key, summary, random()?);
        put(head)?;
        put(writer.rows(rows))?;
        while let Some(id) = more {
            let page = page(Request::MoreBackup(id))?;
            more = page.more;
            put(writer.rows(page.rows))?;
        }

        let mut missing = 0;
        for blob in blobs {
            let mut file = match runtime.block_on(self.open_blob(blob)) {
                Err(error) if error.code() == ErrorCode::NotFound => {
                    missing += 1;
                    continue;
                }
                opened => opened?,
            };
            put(writer.blob(blob))?;
            for offset in (0..blob.size.max(1)).step_by(PIECE as usize) {
                let mut piece = vec![0; PIECE.min(blob.size - offset) as usize];
                file.read_exact(&mut piece).map_err(io_error(format_args!("cannot read the blob {blob}")))?;
                put(writer.data(piece))?;
            }
        }
        let (seal, info) = writer.finish(identity, missing);
        put(seal).map(|()| info)
    }
}

/// The file is read back before it takes the place of an older backup.
fn save(
    file: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<BackupInfo, Error>,
) -> Result<BackupInfo, Error> {
    // The recovery key's file is only a slip of the hand away.
    if (1..=Kind::Backup.version()).all(|version| holds_another_kind(file, &[version, Kind::Backup as u8])) {
        return Err(ErrorCode::Conflict.with(format!("{} exists, and is not a backup", file.display())));
    }
    let incomplete = file.with_added_extension("incomplete");
    let mut made = None;
    let replaced = replace_file(file, |draft| {
        let mut out = BufWriter::new(File::create(draft)?);
        let written = write(&mut out);
        out.flush()?;
        let checked = written.and_then(|_| backup_file::read(draft, None, &mut |_, _, _| Ok(())));
        // The older backup may have what this one lacks.
        if checked.as_ref().is_ok_and(|backup| backup.info.missing > 0) {
            out.get_ref().sync_all()?;
            std::fs::rename(draft, &incomplete)?;
        }
        let checked = checked.and_then(|backup| backup_file::check_complete(&incomplete, backup.info));
        made.insert(checked).as_ref().map(drop).map_err(|error| io::Error::other(error.clone()))
    });
    let info = made.transpose()?;
    replaced.map(|()| info.expect("it was written"))
}
