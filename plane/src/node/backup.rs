//! Backups, and bringing a cluster back when its quorum is gone for good.

use std::io::Read;
use std::path::{Path, PathBuf};

use moorline_kernel::api::{BackupInfo, Recovered};
use moorline_kernel::backup::{Backup, Recovery};
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{Error, ErrorCode, Identity, NodeId};
use moorline_kernel::format::Level;
use moorline_kernel::ledger::Ledger;

use super::state_dir::StateDir;
use crate::files;
use crate::raft::Log;
use crate::store::Store;
use crate::store::rewrite;
use crate::sys::state_files::{LOG, STORE};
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

/// Checks a backup's signature, rows and audit chain, with no node running. With a key, also checks that
/// it opens the backup. This blocks.
pub fn verify_backup(file: impl AsRef<Path>, key: Option<&RecoveryKey>) -> Result<BackupInfo, Error> {
    let backup = read(file.as_ref())?;
    let info = backup.info.clone();
    key.map(|key| backup.open(&key.0)).transpose().map(|_| info)
}

fn read(file: &Path) -> Result<Backup, Error> {
    let mut bytes = Vec::new();
    let mut read = || {
        let mut file = std::fs::File::open(file)?;
        // Any other file is refused on its first bytes, however long it is.
        file.by_ref().take(64).read_to_end(&mut bytes)?;
        if bytes.get(1) == Some(&(Kind::Backup as u8)) { file.read_to_end(&mut bytes) } else { Ok(0) }
    };
    read().map_err(|error| files::invalid(file, error))?;
    Backup::read(&bytes)
        .map_err(|error| error.code().with(format!("{} cannot be used: {error}", file.display())))
}

/// Makes a state directory the only controller of its cluster, in a new recovery epoch.
///
/// Every other controller must be stopped first, and stay stopped. Then start the node as usual.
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
}

impl Restore {
    /// For this state directory, in which no node is running.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        Self { dir: dir.as_ref().into(), epoch: None }
    }

    /// Sets the epoch. It must be above any that the hosts have seen, so this is needed when one backup
    /// is restored twice.
    pub fn epoch(self, epoch: u32) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    /// Fills a new directory from a backup. The node takes the key of the controller that made the
    /// backup. This blocks.
    pub fn using_backup(self, file: impl AsRef<Path>, key: &RecoveryKey) -> Result<Recovered, Error> {
        let (identity, ledger) = read(file.as_ref())?.open(&key.0)?;
        let (batch, recovered) = self.recovery(&identity)?.run(ledger, &[])?;
        let dir = StateDir::lock(&self.dir)?;
        if !dir.is_new() {
            return Err(ErrorCode::Conflict
                .with(format!("{} is in use; restore into a new directory", dir.path.display())));
        }
        // The store is full before anything else is there, so that a start after an interruption is refused.
        Store::create(&dir.path.join(STORE))?;
        rewrite(&dir.path.join(STORE), |_| Ok((batch, ())))?;
        Log::create(&dir.path.join(LOG), recovered.epoch)?;
        dir.set_key(&identity)?;
        dir.establish("controller").map(|()| recovered)
    }

    /// Uses what the directory's own controller holds, including the end of its log. This blocks.
    pub fn using_own_ledger(self) -> Result<Recovered, Error> {
        let unfit =
            || ErrorCode::NotController.with(format!("{} does not hold a controller", self.dir.display()));
        if !self.dir.join(LOG).exists() {
            return Err(unfit());
        }
        let dir = StateDir::lock(&self.dir)?;
        let identity = dir.identity()?;
        dir.raise_format()?;
        rewrite(&dir.path.join(STORE), |records| {
            let ledger = Ledger::load(records)?;
            let tail = Log::tail(&dir.path.join(LOG), ledger.cluster.version)?;
            self.recovery(&identity)?.run(ledger, &tail)
        })
    }

    fn recovery<'a>(&self, identity: &'a Identity) -> Result<Recovery<'a>, Error> {
        Ok(Recovery {
            identity,
            level: Level::CURRENT,
            epoch: self.epoch,
            random: crate::sys::random_number()?,
            time_ms: machine::now().wall_ms,
        })
    }
}
