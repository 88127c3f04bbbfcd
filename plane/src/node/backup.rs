//! Backups, and bringing a cluster back when its quorum is gone for good.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use moorline_kernel::api::{BackupInfo, Recovered};
use moorline_kernel::backup::Recovery;
use moorline_kernel::base::{Error, ErrorCode, Identity, NodeId};
use moorline_kernel::format::Level;
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::Blob;

use super::lookout::look_for_others;
use super::state_dir::StateDir;
use crate::blobs::BlobStore;
use crate::files::backup_file;
use crate::raft::Log;
use crate::store::{self, Store, rewrite};
use crate::sys::disk::remove_tree;
use crate::sys::state_files::{BLOBS, LOG, STORE};
use crate::sys::{key_file, machine};

/// The secret that restoring a backup takes. Making one takes only its [`public`](Self::public) half.
#[derive(Clone, Debug)]
pub struct RecoveryKey(Identity);

impl RecoveryKey {
    /// Makes a key in a new, owner-only file. This blocks.
    pub fn create(file: impl AsRef<Path>) -> Result<Self, Error> {
        key_file::create(file.as_ref()).map(Self)
    }

    /// Reads a key from its file. This blocks.
    pub fn read(file: impl AsRef<Path>) -> Result<Self, Error> {
        key_file::read(file.as_ref(), "recovery key").map(Self)
    }

    /// The half that backups are sealed to, which is written like a node's id.
    pub fn public(&self) -> NodeId {
        self.0.id()
    }
}

/// Checks that a backup is whole and is what its controller signed, with no node running. With the key, it also decrypts
/// it, and checks its rows, its audit chain and every package, input and result. This blocks.
///
/// Fails with `damaged` if it lacks any of those. One of release 1 holds none, and only counts them as
/// [`missing`](BackupInfo::missing).
pub fn verify_backup(file: impl AsRef<Path>, key: Option<&RecoveryKey>) -> Result<BackupInfo, Error> {
    let file = file.as_ref();
    let backup = backup_file::read(file, key.map(|key| &key.0), &mut |_, _, _| Ok(()))?;
    if backup.holds_blobs { backup_file::check_complete(file, backup.info) } else { Ok(backup.info) }
}

/// Makes a state directory the only controller of its cluster, in a new recovery epoch.
///
/// Then start the node as usual. Any other controller that hears of the new epoch sets its ledger aside.
///
/// ```
/// # async fn example() -> moorline::Result<()> {
/// use moorline::{Node, RecoveryKey, Restore};
///
/// let recovered = Restore::new("state").using_backup("monday.backup", &RecoveryKey::read("recovery.key")?)?;
/// eprintln!("{}", recovered.warning);
/// let node = Node::controller("state").start().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Restore {
    dir: PathBuf,
    epoch: Option<u32>,
    force: bool,
}

impl Restore {
    /// For this state directory, in which no node is running.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        Self { dir: dir.as_ref().into(), epoch: None, force: false }
    }

    /// Sets the epoch. It must be above any that the hosts have seen, so this is needed when one backup
    /// is restored twice.
    pub fn epoch(self, epoch: u32) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    /// Recovers [its own ledger](Self::using_own_ledger) even if the other controllers have a quorum. They then give up all
    /// that this one has missed.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Fills a new directory from a backup. The node takes the key of the controller that made the
    /// backup. This blocks.
    pub fn using_backup(self, file: impl AsRef<Path>, key: &RecoveryKey) -> Result<Recovered, Error> {
        let file = file.as_ref();
        // Before the directory is made.
        backup_file::read(file, Some(&key.0), &mut |_, _, _| Ok(()))?;
        let dir = StateDir::lock(&self.dir)?;
        if !dir.is_new() {
            return Err(ErrorCode::Conflict
                .with(format!("{} is in use; restore into a new directory", dir.path.display())));
        }
        let blobs = dir.path.join(BLOBS);
        let unpacked = backup_file::unpack(file, &key.0, &blobs).and_then(|backup| {
            let (identity, ledger) = backup.opened.expect("it was read with a key");
            Ok((self.recovery(&identity, &backup.blobs)?.run(ledger, &[])?, identity))
        });
        let ((batch, recovered), identity) = unpacked.inspect_err(|_| _ = remove_tree(&blobs))?;
        // The store is full before anything else is there, so that a start after an interruption is refused.
        Store::create(&dir.path.join(STORE))?;
        rewrite(&dir.path.join(STORE), |_| Ok((batch, ())))?;
        Log::create(&dir.path.join(LOG), recovered.epoch)?;
        dir.set_key(&identity)?;
        dir.establish("controller").map(|()| recovered)
    }

    /// Uses what the directory's own controller holds, including the end of its log. This blocks.
    ///
    /// It first asks the other controllers and some hosts, for up to six seconds. It fails with `conflict` if they have a
    /// quorum, or follow a later recovery.
    pub fn using_own_ledger(self) -> Result<Recovered, Error> {
        let unfit =
            || ErrorCode::NotController.with(format!("{} does not hold a controller", self.dir.display()));
        if !self.dir.join(LOG).exists() {
            return Err(unfit());
        }
        let dir = StateDir::lock(&self.dir)?;
        let identity = dir.identity()?;
        let store = dir.path.join(STORE);
        if !self.force {
            look_for_others(&identity, dir.site()?, &Ledger::load(&store::peek(&store)?)?, self.epoch)?;
        }
        dir.raise_format()?;
        let blobs = BlobStore::found(&dir.path).into_iter().collect();
        rewrite(&store, |records| {
            let ledger = Ledger::load(records)?;
            let tail = Log::tail(&dir.path.join(LOG), ledger.cluster.version)?;
            self.recovery(&identity, &blobs)?.run(ledger, &tail)
        })
    }

    fn recovery<'a>(&self, identity: &'a Identity, blobs: &'a BTreeSet<Blob>) -> Result<Recovery<'a>, Error> {
        Ok(Recovery {
            identity,
            blobs,
            level: Level::CURRENT,
            epoch: self.epoch,
            random: crate::sys::random_number()?,
            time_ms: machine::now().wall_ms,
        })
    }
}
