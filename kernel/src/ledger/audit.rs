//! The audit chain: each record's hash covers the one before, and signed checkpoints bound its length.

use serde::{Deserialize, Serialize};

use super::{AuditCommand, Ledger, Step};
use crate::api::{AuditCheck, AuditRecord};
use crate::base::{Error, ErrorCode, Identity, NodeId, Signable, Signed, clip};
use crate::limits;

type Hash = [u8; 32];

const DETAIL_BYTES: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditRow {
    pub time_ms: u64,
    pub actor: Box<str>,
    pub action: Box<str>,
    pub subject: Box<str>,
    pub detail: Box<str>,
    pub hash: Hash,
}

impl AuditRow {
    fn hash_after(&self, previous: &Hash, seq: u64) -> Hash {
        let fields = (previous, seq, self.time_ms, &self.actor, &self.action, &self.subject, &self.detail);
        blake3::hash(&postcard::to_extend(&fields, Vec::with_capacity(256)).expect("strings encode")).into()
    }
}

/// The newest link, kept apart from the records so that a cut-off tail shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    link: Link,
    /// Records between checkpoints.
    pub(super) span: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Link {
    seq: u64,
    hash: Hash,
}

impl Signable for Link {
    const DOMAIN: &'static str = "moorline/audit-checkpoint/1";
}

/// A controller's signature on one link, and so on everything before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    seq: u64,
    signer: NodeId,
    signed: Signed<Link>,
}

impl Ledger {
    pub(super) fn record(&mut self, step: &Step, action: &str, subject: &str, detail: String) {
        tracing::info!(actor = step.actor, subject, detail, "{action}");
        let Link { seq, hash } = self.cluster.audit.link;
        let mut row = AuditRow {
            time_ms: step.time_ms,
            actor: step.actor.into(),
            action: action.into(),
            subject: subject.into(),
            detail: if detail.len() > DETAIL_BYTES { clip(&detail, DETAIL_BYTES) } else { detail }
                .as_str()
                .into(),
            hash,
        };
        row.hash = row.hash_after(&hash, seq + 1);
        self.cluster.audit.link = Link { seq: seq + 1, hash: row.hash };
        self.audit.insert(seq + 1, Box::new(row));
    }

    pub(super) fn run_audit(&mut self, command: AuditCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            AuditCommand::Refused { subject, detail } => self.record(step, "refuse", &subject, detail),
            AuditCommand::Checkpoint(checkpoint) => {
                self.checkpoints.insert(checkpoint.seq, checkpoint);
                let mut seqs = self.checkpoints.keys().copied();
                if let (true, Some(oldest), Some(anchor)) =
                    (seqs.len() > limits::AUDIT_CHECKPOINTS, seqs.next(), seqs.next())
                {
                    self.checkpoints.remove(&oldest);
                    for seq in self.audit.range(..=anchor).map(|(seq, _)| *seq).collect::<Vec<_>>() {
                        self.audit.remove(&seq);
                    }
                }
            }
        }
        Ok(())
    }

    /// The next checkpoint, once a span of records has gathered since the last.
    pub(crate) fn due_checkpoint(&self, signer: &Identity) -> Option<Checkpoint> {
        let seq = self.checkpoints.keys().next_back().unwrap_or(&0) + u64::from(self.cluster.audit.span);
        let link = Link { seq, hash: self.audit.get(&seq)?.hash };
        Some(Checkpoint { seq, signer: signer.id(), signed: signer.sign(self.cluster.id, &link) })
    }

    pub fn audit_records(&self, after: u64, limit: usize) -> Vec<AuditRecord> {
        let view = |seq: &u64, row: &AuditRow| AuditRecord {
            seq: *seq,
            time_ms: row.time_ms,
            actor: row.actor.to_string(),
            action: row.action.to_string(),
            subject: row.subject.to_string(),
            detail: row.detail.to_string(),
            hash: hex::encode(row.hash),
        };
        self.audit.range(after.saturating_add(1)..).take(limit).map(|(seq, row)| view(seq, row)).collect()
    }

    pub fn verify_audit(&self) -> Result<AuditCheck, Error> {
        let broken = |seq: u64, how: &str| ErrorCode::AuditBroken.with(format!("audit record {seq} {how}"));
        let mut signed = Vec::new();
        for (&seq, Checkpoint { signer, signed: statement, .. }) in self.checkpoints.iter() {
            let by_controller = self.cluster.signers.contains(signer);
            let link =
                statement.open(*signer, self.cluster.id).filter(|link| by_controller && link.seq == seq);
            signed.push(link.ok_or_else(|| broken(seq, "has a checkpoint that no controller signed"))?);
        }
        // Records are dropped only behind the oldest of a full set of checkpoints, and never the first span alone.
        let pruned =
            signed.len() == limits::AUDIT_CHECKPOINTS && signed[0].seq > u64::from(self.cluster.audit.span);
        let mut link = if pruned { signed[0] } else { Link::default() };
        let first = link.seq + 1;
        for (&seq, row) in self.audit.iter() {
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
        let head = self.cluster.audit.link;
        if link.seq < head.seq.max(signed.last().map_or(0, |last| last.seq)) {
            return Err(broken(link.seq + 1, "is missing"));
        }
        if link != head {
            return Err(broken(link.seq, "or one before it has been rewritten"));
        }
        Ok(AuditCheck { first, last: head.seq, checkpoints: signed.len(), head: hex::encode(head.hash) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Entropy, Name};
    use crate::ledger::{FirstKeys, Founding, Outcome};

    /// A chain of 2 + `records` records, with a checkpoint after every four.
    fn chain(records: u64) -> Ledger {
        let identity = Identity::from_secret(&[1; 32]);
        let mut ledger = Ledger::load(&Default::default()).unwrap();
        let step = &mut Step { actor: "test", time_ms: 0, outcome: &mut Outcome::default() };
        let controllers = vec![(identity.id(), Name::lossy("c"))];
        let keys = Box::new(FirstKeys::new([].into_iter(), &mut Entropy::new(&[0; 32])));
        ledger.found(Founding { cluster: Default::default(), controllers, audit_span: 4, keys }, step);
        for n in 0..records {
            ledger.record(step, "note", "subject", n.to_string());
            while let Some(checkpoint) = ledger.due_checkpoint(&identity) {
                ledger.run_audit(AuditCommand::Checkpoint(checkpoint), step).unwrap();
            }
        }
        ledger
    }

    fn complaint(ledger: &Ledger) -> String {
        ledger.verify_audit().unwrap_err().to_string()
    }

    #[test]
    fn the_chain_verifies_at_every_length_and_stays_bounded() {
        for records in 0..90 {
            let ledger = chain(records);
            assert_eq!(ledger.verify_audit().unwrap().last, records + 2);
            assert!(ledger.audit.len() < 4 * (limits::AUDIT_CHECKPOINTS + 1));
        }
    }

    #[test]
    fn every_edited_or_missing_record_is_found() {
        for records in [9, 71] {
            for &seq in chain(records).audit.keys() {
                let mut edited = chain(records);
                edited.audit.get_mut(&seq).unwrap().actor = "someone else".into();
                assert_eq!(complaint(&edited), format!("audit record {seq} has been edited"));
                let mut cut = chain(records);
                cut.audit.remove(&seq);
                assert_eq!(complaint(&cut), format!("audit record {seq} is missing"));
            }
        }
    }

    #[test]
    fn a_rehashed_chain_fails_at_the_next_checkpoint() {
        let mut ledger = chain(9);
        ledger.audit.get_mut(&6).unwrap().detail = "forged".into();
        for seq in 6..=11 {
            let hash = ledger.audit[&seq].hash_after(&ledger.audit[&(seq - 1)].hash, seq);
            ledger.audit.get_mut(&seq).unwrap().hash = hash;
            ledger.cluster.audit.link = Link { seq, hash };
        }
        assert_eq!(complaint(&ledger), "audit record 8 or one before it differs from what was signed");
    }
}
