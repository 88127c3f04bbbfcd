//! Backups, and starting a cluster again from one or from what a surviving controller holds.

use serde::{Deserialize, Serialize};

use crate::api::{BackupInfo, Recovered};
use crate::base::codec::{DecodeError, Kind};
use crate::base::{ClusterId, Error, ErrorCode, Identity, NodeId, Sealed, Signable, Signed, codec};
use crate::format::{Level, release_1};
use crate::io::{Journal, VerifiedMembership};
use crate::ledger;
use crate::ledger::{Ledger, Snapshot};
use crate::model::Row;
use crate::port::{Batch, Records};

const SEALED_KEY: &str = "moorline/backup-key/1";
/// Above this, a fence would no longer be exact as a number in JSON.
const LAST_EPOCH: u32 = (1 << 13) - 1;

/// A file is pages of rows and then one seal, each in an envelope of its own.
#[derive(Serialize, Deserialize)]
enum Part {
    Rows(Vec<Row>),
    Seal { cluster: ClusterId, controller: NodeId, contents: Signed<Contents> },
}

#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    time_ms: u64,
    recovery_key: NodeId,
    controller_key: Sealed,
    /// Of every byte before the seal.
    digest: [u8; 32],
}

impl Signable for Contents {
    const DOMAIN: &'static str = "moorline/backup/1";
    type Encoding = crate::base::codec::Fixed;
}

/// Makes a backup of the ledger as it is now, a page at a time.
#[derive(Debug)]
pub(crate) struct Writer {
    snapshot: Snapshot,
    contents: Contents,
    hasher: blake3::Hasher,
}

impl Writer {
    pub fn new(
        ledger: &mut Ledger,
        id: u64,
        identity: &Identity,
        recovery_key: NodeId,
        time_ms: u64,
        entropy: [u8; 32],
    ) -> Self {
        let controller_key = Sealed::new(recovery_key, SEALED_KEY, &identity.secret(), entropy);
        let contents = Contents { time_ms, recovery_key, controller_key, digest: [0; 32] };
        Self { snapshot: ledger.open_snapshot(id), contents, hasher: blake3::Hasher::new() }
    }

    /// The next bytes of the file, and whether they are the last.
    pub fn write(&mut self, ledger: &mut Ledger, identity: &Identity, page_bytes: usize) -> (Vec<u8>, bool) {
        let page = ledger.read_snapshot(&mut self.snapshot, page_bytes);
        let mut bytes = codec::encode(Kind::Backup, &Part::Rows(page.rows));
        self.hasher.update(&bytes);
        if page.last {
            self.contents.digest = self.hasher.finalize().into();
            let cluster = ledger.cluster.id;
            let controller = identity.id();
            let contents = identity.sign(cluster, &self.contents);
            bytes.extend(codec::encode(Kind::Backup, &Part::Seal { cluster, controller, contents }));
        }
        (bytes, page.last)
    }

    pub fn abandon(self, ledger: &mut Ledger) {
        ledger.close_snapshot(self.snapshot);
    }
}

/// A backup whose signature, rows and audit chain have been checked.
#[derive(Debug)]
pub struct Backup {
    pub info: BackupInfo,
    controller_key: Sealed,
    ledger: Ledger,
}

impl Backup {
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let is_release_1 = file.first() == Some(&release_1::VERSION);
        let mut rows = Records::new();
        let mut rest = file;
        let (cluster, controller, contents) = loop {
            let (part, after) = codec::split_first(rest);
            let body = if is_release_1 {
                codec::body(Kind::Backup, part)
            } else {
                codec::current_body(Kind::Backup, part)
            };
            match body.and_then(codec::decode_bare) {
                Ok(Part::Rows(page)) => rows.extend(page.into_iter().map(|row| (row.key, row.value))),
                Ok(Part::Seal { cluster, controller, contents }) if after.is_empty() => {
                    break (cluster, controller, contents);
                }
                Err(error @ DecodeError::Version(_)) if rows.is_empty() && part[1] == Kind::Backup as u8 => {
                    return Err(ErrorCode::Incompatible.with(error.to_string()));
                }
                _ => return Err(ErrorCode::Damaged.with("it is not a backup, or not a whole one")),
            }
            rest = after;
        };
        let Contents { time_ms, recovery_key, controller_key, .. } = contents
            .open(controller, cluster)
            .filter(|contents| blake3::hash(&file[..file.len() - rest.len()]) == contents.digest)
            .ok_or_else(|| ErrorCode::Damaged.with("it differs from what its controller signed"))?;
        if is_release_1 {
            rows = release_1::convert_rows(&rows)?;
        }
        let ledger = Ledger::load(&rows)?;
        ledger.check_level(Level::CURRENT)?;
        ledger.verify_audit()?;
        let info = BackupInfo {
            cluster: hex::encode(cluster.0),
            controller,
            recovery_key,
            time_ms,
            epoch: ledger.cluster.version.epoch,
            entry: ledger.cluster.version.index,
            nodes: ledger.nodes.len(),
            workloads: ledger.workloads.len(),
        };
        Ok(Self { info, controller_key, ledger })
    }

    /// The key of the controller that made it, and its ledger.
    pub fn open(self, recovery_key: &Identity) -> Result<(Identity, Ledger), Error> {
        let secret =
            self.controller_key.open(recovery_key, SEALED_KEY).and_then(|key| key[..].try_into().ok());
        let wrong = || {
            let wanted = self.info.recovery_key;
            let given = recovery_key.id();
            ErrorCode::KeyMismatch
                .with(format!("the backup is sealed to the recovery key {wanted}, and this is {given}"))
        };
        let identity = Identity::from_secret(&secret.ok_or_else(wrong)?);
        // Anyone can sign rows of their own, and put the sealed key of a true backup beside them.
        if identity.id() != self.info.controller {
            return Err(
                ErrorCode::Damaged.with("the backup was not signed by the controller whose key it holds")
            );
        }
        Ok((identity, self.ledger))
    }
}

/// The start of a new epoch.
#[derive(Debug)]
pub struct Recovery<'a> {
    pub identity: &'a Identity,
    /// Of the build that will run it.
    pub level: Level,
    /// By default, the one after the ledger's.
    pub epoch: Option<u32>,
    pub random: u64,
    pub time_ms: u64,
}

impl Recovery<'_> {
    /// What to write to the store, so that the node starts as the only controller, with an empty log.
    ///
    /// `tail` is what its old log holds past the ledger. Some of that may never have been committed,
    /// but any of it may have been acknowledged, and all of it is a history that could have been.
    pub fn run(self, mut ledger: Ledger, tail: &[(u64, Vec<u8>)]) -> Result<(Batch, Recovered), Error> {
        for (index, bytes) in tail {
            let unreadable =
                |error| ErrorCode::Damaged.with(format!("log entry {index} cannot be read: {error}"));
            ledger::apply(&mut ledger, *index, bytes).map_err(unreadable)?;
        }
        ledger.check_level(self.level)?;
        let me = self.identity.id();
        let old = ledger.cluster.version.epoch;
        let outsider =
            || ErrorCode::NotController.with(format!("{me} is not one of the cluster's controllers"));
        let since = ledger.controllers.membership.members.get(&me).ok_or_else(outsider)?.since;
        let epoch = self.epoch.unwrap_or(old + 1);
        if !(old + 1..=LAST_EPOCH).contains(&epoch) {
            return Err(
                ErrorCode::Invalid.with(format!("the epoch must be from {} to {LAST_EPOCH}", old + 1))
            );
        }
        ledger::begin_epoch(&mut ledger, self.identity, epoch, self.random, self.time_ms);

        let mut journal = Journal::new(Default::default());
        let mut membership = VerifiedMembership::default();
        let mut snapshot = ledger.open_snapshot(0);
        let rows = ledger.read_snapshot(&mut snapshot, usize::MAX).rows;
        journal.replace_ledger(rows.into_iter().map(|row| (row.key, Some(row.value))).collect());
        membership.accept(&mut journal, since);
        membership.adopt(&mut journal, ledger.cluster.id, &ledger.controllers.membership);
        let warning = "whatever happened after this copy of the ledger is lost: demotions, removed peers and revocations are \
                       undone, and addresses that were bound later are open to first use. Apply the \
                       current peer list and workloads, and keep the other old controllers stopped. \
                       If a lease was lengthened since, wait that long before you start this one";
        let batch = journal.poll_batch(Default::default()).expect("rows were written");
        Ok((batch, Recovered { id: me, epoch, warning: warning.into() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_true_sealed_key_does_not_vouch_for_rows_that_another_signed() {
        let [controller, forger, recovery] = [1, 2, 3].map(|byte| Identity::from_secret(&[byte; 32]));
        let mut ledger = Ledger::empty();
        let mut file = |signer| {
            let mut writer = Writer::new(&mut ledger, 0, &controller, recovery.id(), 0, [4; 32]);
            writer.write(&mut ledger, signer, usize::MAX).0
        };
        let whole = file(&controller);
        let forged = file(&forger);
        assert_eq!(Backup::read(&whole).unwrap().open(&recovery).unwrap().0.id(), controller.id());
        assert_eq!(Backup::read(&forged).unwrap().open(&recovery).unwrap_err().code(), ErrorCode::Damaged);
    }
}
