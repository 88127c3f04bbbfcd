//! A backup's file. It is written and read a part at a time, each in an envelope of its own.
//!
//! ```text
//! Head    whose it is, and two keys that are sealed to the recovery key: the file's, and the controller's
//! Chunk   encrypted under the file's key: a page of the ledger's rows, the name of a blob, or some of that blob's bytes
//! Seal    what it holds, in numbers, and a digest of every byte before, signed by the controller
//! ```

use std::collections::BTreeSet;
use std::io::{self, Read};

use chacha20poly1305::aead::{Aead, KeyInit};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::release_1::{self, altered, not_whole};
use crate::api::{BackupInfo, BackupSummary};
use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{ClusterId, Entropy, Error, ErrorCode, Identity, NodeId, Plain, Sealed, Signable, Signed};
use crate::format::{self, Level};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Blob, Row};

const CONTROLLER_KEY: &str = "moorline/backup-key/1";
const FILE_KEY: &str = "moorline/backup-file-key/1";
/// Bytes in one part. A page is as long as its last row makes it.
const LONGEST_PART: u64 = 2 * limits::COMMAND_BYTES as u64;

#[derive(Serialize, Deserialize)]
enum Part {
    Head(Head),
    Chunk(#[serde(with = "codec::bytes")] Vec<u8>),
    Seal(Signed<Contents>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Head {
    cluster: ClusterId,
    controller: NodeId,
    recovery_key: NodeId,
    controller_key: Sealed,
    file_key: Sealed,
}

#[derive(Serialize, Deserialize)]
enum Piece {
    Rows(Vec<Row>),
    Blob(Blob),
    Data(#[serde(with = "codec::bytes")] Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    summary: BackupSummary,
    blobs: u64,
    missing: u64,
    digest: [u8; 32],
}

impl Signable for Contents {
    const DOMAIN: &'static str = "moorline/backup/2";
    type Encoding = codec::Fixed;
}

/// Each file has a key of its own, so a chunk's number serves as its nonce.
struct Cipher {
    cipher: XChaCha20Poly1305,
    chunks: u64,
}

impl Cipher {
    fn new(key: &[u8]) -> Option<Self> {
        Some(Self { cipher: XChaCha20Poly1305::new_from_slice(key).ok()?, chunks: 0 })
    }

    fn next_nonce(&mut self) -> XNonce {
        self.chunks += 1;
        let mut nonce = [0; 24];
        nonce[..8].copy_from_slice(&self.chunks.to_le_bytes());
        nonce.into()
    }
}

/// Each method returns the next bytes of the file. All rows come before the first blob.
pub struct Writer {
    head: Head,
    cipher: Cipher,
    hasher: blake3::Hasher,
    summary: BackupSummary,
    blobs: u64,
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Writer(..)")
    }
}

impl Writer {
    /// `random` must be fresh and secret.
    pub fn begin(
        identity: &Identity,
        recovery_key: NodeId,
        summary: BackupSummary,
        random: [u8; 32],
    ) -> (Self, Vec<u8>) {
        let mut entropy = Entropy::new(&random);
        let key = Zeroizing::new(entropy.bytes::<32>());
        let head = Head {
            cluster: summary.cluster,
            controller: identity.id(),
            recovery_key,
            controller_key: Sealed::new(recovery_key, CONTROLLER_KEY, &identity.secret(), entropy.bytes()),
            file_key: Sealed::new(recovery_key, FILE_KEY, &*key, entropy.bytes()),
        };
        let cipher = Cipher::new(&*key).expect("it has 32 bytes");
        let mut writer =
            Self { head: head.clone(), cipher, hasher: blake3::Hasher::new(), summary, blobs: 0 };
        let bytes = writer.part(&Part::Head(head));
        (writer, bytes)
    }

    fn part(&mut self, part: &Part) -> Vec<u8> {
        let bytes = codec::encode(Kind::Backup, part);
        self.hasher.update(&bytes);
        bytes
    }

    fn chunk(&mut self, piece: &Piece) -> Vec<u8> {
        let nonce = self.cipher.next_nonce();
        let plain = Plain::encode(Kind::Backup, piece);
        let chunk = self.cipher.cipher.encrypt(&nonce, &plain[..]).expect("pieces are far below 256 GiB");
        self.part(&Part::Chunk(chunk))
    }

    pub fn rows(&mut self, rows: Vec<Row>) -> Vec<u8> {
        self.chunk(&Piece::Rows(rows))
    }

    /// All its bytes follow, as `data`.
    pub fn blob(&mut self, blob: Blob) -> Vec<u8> {
        self.blobs += 1;
        self.chunk(&Piece::Blob(blob))
    }

    pub fn data(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        self.chunk(&Piece::Data(bytes))
    }

    /// So many of the blobs that the ledger names are `missing` from it.
    pub fn finish(mut self, identity: &Identity, missing: u64) -> (Vec<u8>, BackupInfo) {
        let contents = Contents {
            summary: self.summary,
            blobs: self.blobs,
            missing,
            digest: self.hasher.finalize().into(),
        };
        let seal = self.part(&Part::Seal(identity.sign(self.head.cluster, &contents)));
        (seal, contents.info(self.head.controller, self.head.recovery_key))
    }
}

impl Contents {
    fn info(&self, controller: NodeId, recovery_key: NodeId) -> BackupInfo {
        let BackupSummary { cluster, time_ms, version, nodes, workloads } = self.summary;
        BackupInfo {
            cluster: hex::encode(cluster.0),
            controller,
            recovery_key,
            time_ms,
            epoch: version.epoch,
            entry: version.index,
            nodes,
            workloads,
            blobs: self.blobs,
            missing: self.missing,
        }
    }
}

/// A backup whose signature has been checked.
#[derive(Debug)]
pub struct Backup {
    pub info: BackupInfo,
    /// Whether its format can hold blobs at all. Release 1's cannot.
    pub holds_blobs: bool,
    /// With the recovery key: its controller's key, and its ledger, whose rows and audit chain have been checked too.
    pub opened: Option<(Identity, Ledger)>,
    /// With the recovery key: those that matched their digests.
    pub blobs: BTreeSet<Blob>,
}

/// Is given each blob's bytes in order, with the offset of those. They count only if the whole read succeeds.
pub type OnData<'a> = &'a mut dyn FnMut(Blob, u64, &[u8]) -> Result<(), Error>;

impl Backup {
    pub fn read(mut file: impl Read, key: Option<&Identity>, on_data: OnData) -> Result<Self, Error> {
        let mut first = next_part(&mut file)?;
        let backup = if first[0] == format::release_1::VERSION {
            file.read_to_end(&mut first).map_err(unreadable)?;
            Self::of_release_1(&first, key)?
        } else {
            Self::of_this_release(first, file, key, on_data)?
        };
        if let Some((_, ledger)) = &backup.opened {
            check(ledger)?;
        }
        Ok(backup)
    }

    fn of_release_1(file: &[u8], key: Option<&Identity>) -> Result<Self, Error> {
        let (controller, sealed, summary, ledger) = release_1::read(file)?;
        check(&ledger)?;
        let missing = ledger.needed_blobs().len() as u64;
        let info =
            Contents { summary, blobs: 0, missing, digest: [0; 32] }.info(controller, sealed.recovery_key);
        let identity = key
            .map(|key| open_controller_key(&sealed.controller_key, key, controller, sealed.recovery_key))
            .transpose()?;
        Ok(Self {
            info,
            holds_blobs: false,
            opened: identity.map(|identity| (identity, ledger)),
            blobs: BTreeSet::new(),
        })
    }

    fn of_this_release(
        first: Vec<u8>,
        mut file: impl Read,
        key: Option<&Identity>,
        on_data: OnData,
    ) -> Result<Self, Error> {
        let head = match codec::decode(Kind::Backup, &first) {
            Ok(Part::Head(head)) => head,
            Err(error @ DecodeError::Version(_)) => {
                return Err(ErrorCode::Incompatible.with(error.to_string()));
            }
            _ => return Err(not_whole()),
        };
        let mut opener = key.map(|key| Opener::new(&head, key)).transpose()?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&first);
        let seal = loop {
            let part = next_part(&mut file)?;
            match (codec::decode(Kind::Backup, &part), &mut opener) {
                (Ok(Part::Chunk(chunk)), Some(opener)) => opener.take(&chunk, on_data)?,
                (Ok(Part::Chunk(_)), None) => {}
                (Ok(Part::Seal(seal)), _) if file.read(&mut [0]).map_err(unreadable)? == 0 => break seal,
                _ => return Err(not_whole()),
            }
            hasher.update(&part);
        };
        let contents = seal
            .open(head.controller, head.cluster)
            .filter(|contents| hasher.finalize() == contents.digest)
            .ok_or_else(altered)?;
        let info = contents.info(head.controller, head.recovery_key);
        let Some(Opener { identity, ledger, blobs, .. }) = opener else {
            return Ok(Self { info, holds_blobs: true, opened: None, blobs: BTreeSet::new() });
        };
        let ledger = ledger.finish_loading();
        if ledger.needed_blobs().difference(&blobs).count() as u64 != info.missing {
            return Err(
                ErrorCode::Damaged.with("it lacks a package, an input or a result that it should hold")
            );
        }
        Ok(Self { info, holds_blobs: true, opened: Some((identity, ledger)), blobs })
    }
}

/// Decrypts the chunks, and builds what they hold.
struct Opener {
    identity: Identity,
    cipher: Cipher,
    ledger: Ledger,
    arriving: Option<(Blob, blake3::Hasher)>,
    blobs: BTreeSet<Blob>,
}

impl Opener {
    fn new(head: &Head, key: &Identity) -> Result<Self, Error> {
        let identity = open_controller_key(&head.controller_key, key, head.controller, head.recovery_key)?;
        let cipher =
            head.file_key.open(key, FILE_KEY).and_then(|key| Cipher::new(&key)).ok_or_else(altered)?;
        Ok(Self { identity, cipher, ledger: Ledger::empty(), arriving: None, blobs: BTreeSet::new() })
    }

    fn take(&mut self, chunk: &[u8], on_data: OnData) -> Result<(), Error> {
        let nonce = self.cipher.next_nonce();
        let plain = Zeroizing::new(self.cipher.cipher.decrypt(&nonce, chunk).map_err(|_| altered())?);
        match (codec::decode(Kind::Backup, &plain).map_err(|_| not_whole())?, &mut self.arriving) {
            (Piece::Rows(rows), _) => {
                rows.iter().try_for_each(|row| self.ledger.load_row(&row.key, &row.value))?
            }
            (Piece::Blob(blob), _) => self.arriving = Some((blob, blake3::Hasher::new())),
            (Piece::Data(bytes), Some((blob, hasher))) => {
                on_data(*blob, hasher.count(), &bytes)?;
                hasher.update(&bytes);
                if (hasher.count(), hasher.finalize().into()) == (blob.size, blob.digest) {
                    self.blobs.insert(*blob);
                    self.arriving = None;
                }
            }
            (Piece::Data(_), None) => return Err(not_whole()),
        }
        Ok(())
    }
}

fn check(ledger: &Ledger) -> Result<(), Error> {
    ledger.check_level(Level::CURRENT)?;
    ledger.verify_audit().map(drop)
}

fn open_controller_key(
    sealed: &Sealed,
    key: &Identity,
    controller: NodeId,
    wanted: NodeId,
) -> Result<Identity, Error> {
    let secret = sealed.open(key, CONTROLLER_KEY).and_then(|secret| secret[..].try_into().ok());
    let given = key.id();
    let wrong = || match given == wanted {
        true => altered(),
        false => ErrorCode::KeyMismatch
            .with(format!("the backup is sealed to the recovery key {wanted}, and this is {given}")),
    };
    let identity = Identity::from_secret(&secret.ok_or_else(wrong)?);
    // Anyone can sign rows of their own, and put the sealed key of a true backup beside them.
    if identity.id() != controller {
        return Err(ErrorCode::Damaged.with("the backup was not signed by the controller whose key it holds"));
    }
    Ok(identity)
}

fn next_part(file: &mut impl Read) -> Result<Vec<u8>, Error> {
    codec::read_envelope(Kind::Backup, file, LONGEST_PART).map_err(|error| {
        if error.kind() == io::ErrorKind::InvalidData { not_whole() } else { unreadable(error) }
    })
}

fn unreadable(error: io::Error) -> Error {
    ErrorCode::Io.with(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> Identity {
        Identity::from_secret(&[byte; 32])
    }

    fn file(controller: &Identity, signer: &Identity) -> Vec<u8> {
        let mut ledger = Ledger::empty();
        let (mut writer, mut bytes) = Writer::begin(controller, key(3).id(), ledger.summary(0), [4; 32]);
        let mut snapshot = ledger.open_snapshot(0);
        bytes.extend(writer.rows(ledger.read_snapshot(&mut snapshot, usize::MAX).rows));
        if signer.id() != controller.id() {
            writer.head.controller = signer.id();
            bytes = codec::encode(Kind::Backup, &Part::Head(writer.head.clone()));
            writer.hasher.reset().update(&bytes);
        }
        bytes.extend(writer.finish(signer, 0).0);
        bytes
    }

    fn read(bytes: &[u8], key: Option<&Identity>) -> Result<Backup, Error> {
        Backup::read(bytes, key, &mut |_, _, _| Ok(()))
    }

    #[test]
    fn a_true_sealed_key_does_not_vouch_for_rows_that_another_signed() {
        assert_eq!(read(&file(&key(1), &key(1)), Some(&key(3))).unwrap().opened.unwrap().0.id(), key(1).id());
        let forged = file(&key(1), &key(2));
        assert_eq!(read(&forged, None).unwrap().info.controller, key(2).id());
        assert_eq!(read(&forged, Some(&key(3))).unwrap_err().code(), ErrorCode::Damaged);
    }

    #[test]
    fn no_byte_can_be_changed_or_cut_off_unnoticed_even_without_the_key() {
        let whole = file(&key(1), &key(1));
        for at in (0..whole.len()).step_by(7) {
            let mut changed = whole.clone();
            changed[at] ^= 0x10;
            assert!(read(&changed, None).is_err() && read(&whole[..at], None).is_err(), "{at}");
        }
    }
}
