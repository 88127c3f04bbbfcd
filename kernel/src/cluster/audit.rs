//! The audit chain: each record's hash covers the one before, and signed checkpoints bound its length.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::audit_detail::Detail;
use super::step::{Record, Step};
use crate::api::{AuditCheck, AuditRecord};
use crate::base::{ClusterId, Error, ErrorCode, Identity, NodeId, Signable, Signed, clip};
use crate::format::{TableId, numbered};
use crate::io::{Rows, Single, Table};
use crate::limits;

type Hash = [u8; 32];

/// The bytes of a record's detail that are shown. Release 1 hashed just those.
const DETAIL_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Audit {
    head: Single<Head>,
    rows: Table<u64, Box<AuditRow>>,
    checkpoints: Table<u64, Checkpoint>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct AuditRow {
    #[n(0)]
    pub time_ms: u64,
    #[cbor(n(1), with = "numbered::shared_text")]
    pub actor: Arc<str>,
    #[n(2)]
    pub action: Cow<'static, str>,
    #[n(3)]
    pub subject: Box<str>,
    /// The message of a refusal, which releases may word differently, and which is therefore not hashed. In a record
    /// of release 1 it is the whole detail, and is hashed.
    #[n(4)]
    words: Box<str>,
    #[cbor(n(5), with = "minicbor::bytes")]
    pub hash: Hash,
    /// Absent from a record of release 1.
    #[n(6)]
    detail: Option<Detail>,
}

/// How the records of a log entry are hashed. Every controller must choose alike, so the entry's own format decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hashing {
    Values,
    Release1Words,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum AuditCommand {
    /// A refusal that the leader made on its own, such as of an impostor.
    #[n(0)]
    Refused {
        #[n(0)]
        subject: String,
        #[n(1)]
        detail: String,
    },
    #[n(1)]
    Checkpoint(#[n(0)] Checkpoint),
    /// The caller is about to run this command inside that instance.
    #[n(2)]
    Exec {
        #[n(0)]
        subject: String,
        #[n(1)]
        command: String,
        #[n(2)]
        host: NodeId,
    },
}

/// The newest link, kept apart from the records so that a cut-off tail shows.
#[derive(Clone, Debug, Default, Encode, Decode)]
struct Head {
    #[n(0)]
    link: Link,
    /// Records between checkpoints.
    #[n(1)]
    span: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, Encode, Decode)]
struct Link {
    #[n(0)]
    seq: u64,
    #[cbor(n(1), with = "minicbor::bytes")]
    hash: Hash,
}

impl Signable for Link {
    const DOMAIN: &'static str = "moorline/audit-checkpoint/1";
    type Encoding = crate::base::codec::Fixed;
}

/// A controller's signature on one link, and so on everything before it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Checkpoint {
    #[n(0)]
    seq: u64,
    #[n(1)]
    signer: NodeId,
    #[n(2)]
    signed: Signed<Link>,
}

impl AuditRow {
    pub fn detail(&self) -> String {
        match &self.detail {
            Some(detail) => shown(format!("{detail}{}", self.words)),
            None => self.words.to_string(),
        }
    }

    fn hash_after(&self, previous: &Hash, seq: u64) -> Hash {
        let common = (previous, seq, self.time_ms, &self.actor, &self.action, &self.subject);
        let mut bytes = postcard::to_extend(&common, Vec::with_capacity(256)).expect("strings encode");
        match &self.detail {
            Some(detail) => {
                minicbor::encode(detail, &mut bytes).expect("our types encode");
                blake3::derive_key("moorline/audit-record/2", &bytes)
            }
            None => blake3::hash(&postcard::to_extend(&self.words, bytes).expect("strings encode")).into(),
        }
    }
}

fn shown(detail: String) -> String {
    if detail.len() > DETAIL_BYTES { clip(&detail, DETAIL_BYTES) } else { detail }
}

impl Audit {
    pub(crate) fn new() -> Self {
        Self {
            head: Single::new(TableId::AuditHead, Head::default()),
            rows: Table::new(TableId::Audit),
            checkpoints: Table::new(TableId::Checkpoints),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 3] {
        [&mut self.head, &mut self.rows, &mut self.checkpoints]
    }

    /// Sets how many records lie between checkpoints.
    pub(crate) fn found(&mut self, span: u32) {
        self.head.edit().span = span;
    }

    /// Takes the step's records.
    pub(crate) fn append(&mut self, step: &mut Step, hashing: Hashing) {
        for Record { action, subject, detail, words } in step.records.drain(..) {
            tracing::info!(actor = step.actor, subject, detail = format!("{detail}{words}"), "{action}");
            let (words, detail) = match hashing {
                Hashing::Values => (words, Some(detail)),
                Hashing::Release1Words => (format!("{detail}{words}"), None),
            };
            let Link { seq, hash } = self.head.link;
            let same_actor = self.rows.get(&seq).map(|last| &last.actor).filter(|last| ***last == step.actor);
            let actor = same_actor.cloned().unwrap_or_else(|| step.actor.as_str().into());
            let mut row = AuditRow {
                time_ms: step.time_ms,
                actor,
                action: action.into(),
                subject: subject.into(),
                words: shown(words).into(),
                hash,
                detail,
            };
            row.hash = row.hash_after(&hash, seq + 1);
            self.head.edit().link = Link { seq: seq + 1, hash: row.hash };
            self.rows.insert(seq + 1, Box::new(row));
        }
    }

    pub(crate) fn run(&mut self, step: &mut Step, command: AuditCommand) {
        match command {
            AuditCommand::Refused { subject, detail } => {
                step.record("refuse", &subject, Detail::Quoted(detail))
            }
            AuditCommand::Exec { subject, command, .. } => {
                step.record("exec", &subject, Detail::Quoted(command))
            }
            AuditCommand::Checkpoint(checkpoint) => {
                self.checkpoints.insert(checkpoint.seq, checkpoint);
                let mut seqs = self.checkpoints.keys().copied();
                if let (true, Some(oldest), Some(anchor)) =
                    (seqs.len() > limits::AUDIT_CHECKPOINTS, seqs.next(), seqs.next())
                {
                    self.checkpoints.remove(&oldest);
                    for seq in self.rows.range(..=anchor).map(|(seq, _)| *seq).collect::<Vec<_>>() {
                        self.rows.remove(&seq);
                    }
                }
            }
        }
    }

    /// The next checkpoint, once a span of records has gathered since the last.
    pub(crate) fn due_checkpoint(&self, cluster: ClusterId, signer: &Identity) -> Option<Checkpoint> {
        let seq = self.checkpoints.keys().next_back().unwrap_or(&0) + u64::from(self.head.span);
        let link = Link { seq, hash: self.rows.get(&seq)?.hash };
        Some(Checkpoint { seq, signer: signer.id(), signed: signer.sign(cluster, &link) })
    }

    pub fn records(&self, after: u64, limit: usize) -> Vec<AuditRecord> {
        let view = |seq: &u64, row: &AuditRow| AuditRecord {
            seq: *seq,
            time_ms: row.time_ms,
            actor: row.actor.to_string(),
            action: row.action.to_string(),
            subject: row.subject.to_string(),
            detail: row.detail(),
            hash: hex::encode(row.hash),
        };
        self.rows.range(after.saturating_add(1)..).take(limit).map(|(seq, row)| view(seq, row)).collect()
    }

    /// `signers` are all the nodes that have been controllers.
    pub(crate) fn verify(&self, cluster: ClusterId, signers: &BTreeSet<NodeId>) -> Result<AuditCheck, Error> {
        let broken = |seq: u64, how: &str| ErrorCode::AuditBroken.with(format!("audit record {seq} {how}"));
        let mut signed = Vec::new();
        for (&seq, Checkpoint { signer, signed: statement, .. }) in self.checkpoints.iter() {
            let by_controller = signers.contains(signer);
            let link = statement.open(*signer, cluster).filter(|link| by_controller && link.seq == seq);
            signed.push(link.ok_or_else(|| broken(seq, "has a checkpoint that no controller signed"))?);
        }
        // Records are dropped only behind the oldest of a full set of checkpoints, and never the first span alone.
        let pruned = signed.len() == limits::AUDIT_CHECKPOINTS && signed[0].seq > u64::from(self.head.span);
        let mut link = if pruned { signed[0] } else { Link::default() };
        let first = link.seq + 1;
        for (&seq, row) in self.rows.iter() {
            if seq != link.seq + 1 {
                return Err(broken(link.seq + 1, "is missing"));
            }
            link = Link { seq, hash: row.hash_after(&link.hash, seq) };
            if link.hash != row.hash {
                return Err(broken(seq, "has been edited"));
            }
            if signed.iter().any(|signed| signed.seq == seq && *signed != link) {
                return Err(broken(seq, "or one before it differs from what was signed"));
            }
        }
        let head = self.head.link;
        if link.seq < head.seq.max(signed.last().map_or(0, |last| last.seq)) {
            return Err(broken(link.seq + 1, "is missing"));
        }
        if link != head {
            return Err(broken(link.seq, "or one before it has been rewritten"));
        }
        Ok(AuditCheck { first, last: head.seq, checkpoints: signed.len(), head: hex::encode(head.hash) })
    }
}

impl Deref for Audit {
    type Target = BTreeMap<u64, Box<AuditRow>>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorCode;
    use crate::cluster::header::ClusterRow;

    fn signer() -> Identity {
        Identity::from_secret(&[1; 32])
    }

    fn verify(audit: &Audit) -> Result<AuditCheck, Error> {
        audit.verify(ClusterId::default(), &[signer().id()].into())
    }

    /// With a checkpoint after every four records, of which the first two are release 1's.
    fn chain(records: u64) -> Audit {
        let mut audit = Audit::new();
        let step = &mut Step::new("test", 0, ClusterRow::unfounded());
        audit.found(4);
        for n in 0..records + 2 {
            step.record("note", "subject", Detail::Designation(n));
            audit.append(step, if n < 2 { Hashing::Release1Words } else { Hashing::Values });
            while let Some(checkpoint) = audit.due_checkpoint(ClusterId::default(), &signer()) {
                audit.run(step, AuditCommand::Checkpoint(checkpoint));
            }
        }
        audit
    }

    fn complaint(audit: &Audit) -> String {
        verify(audit).unwrap_err().to_string()
    }

    #[test]
    fn releases_that_word_a_refusal_differently_keep_one_chain() {
        let head = |code: ErrorCode, message| {
            let mut audit = chain(3);
            let step = &mut Step::new("test", 0, ClusterRow::unfounded());
            step.refuse("workload", &code.with(message));
            audit.append(step, Hashing::Values);
            assert_eq!(audit.records(5, 1)[0].detail, format!("{code}: {message}"));
            verify(&audit).unwrap().head
        };
        assert_eq!(head(ErrorCode::Limit, "at most 5"), head(ErrorCode::Limit, "no more than 6"));
        assert_ne!(head(ErrorCode::Limit, "at most 5"), head(ErrorCode::Conflict, "at most 5"));
    }

    #[test]
    fn the_chain_verifies_at_every_length_and_stays_bounded() {
        for records in 0..90 {
            let audit = chain(records);
            assert_eq!(verify(&audit).unwrap().last, records + 2);
            assert!(audit.rows.len() < 4 * (limits::AUDIT_CHECKPOINTS + 1));
        }
    }

    #[test]
    fn every_edited_or_missing_record_is_found() {
        for records in [9, 71] {
            for &seq in chain(records).rows.keys() {
                let mut edited = chain(records);
                edited.rows.get_mut(&seq).unwrap().actor = "someone else".into();
                assert_eq!(complaint(&edited), format!("audit record {seq} has been edited"));
                let mut cut = chain(records);
                cut.rows.remove(&seq);
                assert_eq!(complaint(&cut), format!("audit record {seq} is missing"));
            }
        }
    }

    #[test]
    fn a_rehashed_chain_fails_at_the_next_checkpoint() {
        let mut audit = chain(9);
        audit.rows.get_mut(&6).unwrap().detail = Some(Detail::Quoted("forged".into()));
        for seq in 6..=11 {
            let hash = audit.rows[&seq].hash_after(&audit.rows[&(seq - 1)].hash, seq);
            audit.rows.get_mut(&seq).unwrap().hash = hash;
            audit.head.edit().link = Link { seq, hash };
        }
        assert_eq!(complaint(&audit), "audit record 8 or one before it differs from what was signed");
    }
}
