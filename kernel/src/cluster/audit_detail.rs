//! The particulars of an audit record. Its hash covers these values, and not the words that show them.

use std::fmt;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::api::CutoverState;
use crate::base::{ClusterId, Digest, Name, NodeId, units};
use crate::model::{
    Cause, Fence, JobId, JoinPolicy, OperatorRole, Outcome, PeerEntry, Presence, Replicas, Revocation, Tier,
    Timing, TokenId, Version,
};

/// The bytes of a list's items that a record keeps. They are hashed, so this can never change.
const LIST_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Detail {
    #[n(0)]
    Nothing,
    /// Text that the log entry itself holds.
    #[n(1)]
    Quoted(#[n(0)] String),
    /// With the error's code.
    #[n(2)]
    Refused(#[n(0)] String),
    #[n(3)]
    Tier {
        #[n(0)]
        from: Tier,
        #[n(1)]
        to: Tier,
    },
    #[n(4)]
    Listed(#[n(0)] Box<PeerEntry>),
    #[n(5)]
    Pinned(#[n(0)] NodeId),
    #[n(6)]
    FirstUse(#[n(0)] NodeId),
    #[n(7)]
    WasBound(#[n(0)] NodeId),
    #[n(8)]
    Invited,
    #[n(9)]
    Presence(#[n(0)] Presence),
    #[n(10)]
    Drain(#[n(0)] Duration),
    #[n(11)]
    Timing(#[n(0)] Timing),
    #[n(12)]
    Labels(#[n(0)] Vec<String>),
    #[n(13)]
    Described {
        #[n(0)]
        name: Name,
        #[n(1)]
        os: Name,
        #[n(2)]
        arch: Name,
    },
    #[n(14)]
    KeyOf(#[n(0)] Name),
    #[n(15)]
    Joining,
    #[n(16)]
    Voting,
    #[n(17)]
    Leaving,
    #[n(18)]
    Removed,
    #[n(19)]
    Recovered {
        #[n(0)]
        epoch: u32,
        #[n(1)]
        from: Version,
    },
    #[n(20)]
    Surveyed {
        #[n(0)]
        held: u64,
        #[n(1)]
        unknown: u64,
    },
    #[n(21)]
    Applied {
        #[n(0)]
        created: bool,
        #[n(1)]
        revision: u32,
        #[n(2)]
        replicas: Replicas,
    },
    #[n(22)]
    Scaled {
        #[n(0)]
        from: Replicas,
        #[n(1)]
        to: Replicas,
    },
    #[n(23)]
    RolledBack {
        #[n(0)]
        from: u32,
        #[n(1)]
        to: u32,
        #[n(2)]
        reason: Option<String>,
    },
    #[n(24)]
    Settled(#[n(0)] u32),
    #[n(25)]
    Rolled(#[n(0)] u32),
    #[n(26)]
    Placed {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        revision: u32,
        #[n(2)]
        name: Name,
        #[n(3)]
        node: NodeId,
    },
    #[n(27)]
    Adopted {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        on: Name,
    },
    #[n(28)]
    Retracted(#[n(0)] Fence, #[n(1)] Cause),
    #[n(29)]
    Preempted(#[n(0)] Fence, #[n(1)] Name),
    #[n(30)]
    Recalled(#[n(0)] Fence, #[n(1)] Revocation),
    #[n(31)]
    WriterQuarantined(#[n(0)] Fence),
    #[n(32)]
    Ended(#[n(0)] Fence, #[n(1)] Outcome),
    #[n(33)]
    Moved(#[n(0)] Fence, #[n(1)] Name),
    #[n(34)]
    Stays(#[n(0)] Fence),
    #[n(35)]
    Queue {
        #[n(0)]
        capacity: u32,
        #[n(1)]
        keep: u32,
        #[n(2)]
        keep_for: Duration,
    },
    #[n(36)]
    CodeRevoked(#[n(0)] Revocation),
    #[n(37)]
    Invitation {
        #[n(0)]
        name: Option<Name>,
        #[n(1)]
        tier: Tier,
        #[n(2)]
        uses: u32,
    },
    #[n(38)]
    InvitationRevoked,
    /// Without an invitation, by the join secret.
    #[n(39)]
    Admitted(#[n(0)] Option<TokenId>),
    #[n(40)]
    JoinPolicy {
        #[n(0)]
        from: JoinPolicy,
        #[n(1)]
        to: JoinPolicy,
    },
    #[n(41)]
    JoinSecret(#[n(0)] Tier),
    #[n(42)]
    Wiped,
    #[n(43)]
    SigningKey {
        #[n(0)]
        key: NodeId,
        #[n(1)]
        grace: Duration,
    },
    #[n(44)]
    Federated(#[n(0)] ClusterId, #[n(1)] Tier),
    #[n(45)]
    Designation(#[n(0)] u64),
    #[n(46)]
    SecretSet {
        #[n(0)]
        revision: u64,
        #[n(1)]
        workloads: Vec<String>,
        #[n(2)]
        hosts: Vec<String>,
    },
    #[n(47)]
    SecretRemoved(#[n(0)] u64),
    #[n(48)]
    RotationAsked,
    #[n(49)]
    RotationBegun(#[n(0)] u32),
    #[n(50)]
    RotationDone(#[n(0)] u32),
    /// With the volume's fence.
    #[n(51)]
    Volume(#[n(0)] u64, #[n(1)] VolumeStep),
    #[n(52)]
    CopyGone(#[n(0)] Name),
    #[n(53)]
    Deleted,
    #[n(54)]
    CutoverEdited {
        #[n(0)]
        revision: u64,
        #[n(1)]
        mutation: Name,
        #[n(2)]
        items: u64,
    },
    #[n(55)]
    CutoverStarted(#[n(0)] u64),
    #[n(56)]
    CutoverAdvanced {
        #[n(0)]
        state: CutoverState,
        #[n(1)]
        hosts: u64,
    },
    #[n(57)]
    Retiring {
        #[n(0)]
        lost: bool,
    },
    #[n(58)]
    Retired,
    #[n(59)]
    RetirementForgotten,
    #[n(60)]
    Operator {
        #[n(0)]
        role: OperatorRole,
        #[n(1)]
        prefix: Option<Name>,
        #[n(2)]
        key: NodeId,
    },
    /// A job that precedes an update.
    #[n(61)]
    Job(#[n(0)] JobId),
    #[n(62)]
    Revision(#[n(0)] u32),
    #[n(63)]
    Instance(#[n(0)] Fence),
}

/// The names are those of hosts.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum VolumeStep {
    #[n(0)]
    Created {
        #[n(0)]
        on: Name,
        #[n(1)]
        adopted_from: Option<String>,
    },
    #[n(1)]
    Ready,
    #[n(2)]
    Moving {
        #[n(0)]
        from: Name,
        #[n(1)]
        to: Name,
    },
    #[n(3)]
    CalledOff,
    #[n(4)]
    Granted {
        #[n(0)]
        to: Name,
        #[n(1)]
        entries: u64,
        #[n(2)]
        bytes: u64,
    },
    #[n(5)]
    Arrived(#[n(0)] Name, #[n(1)] Digest),
    #[n(6)]
    Reclaimed(#[n(0)] Name),
    #[n(7)]
    Quarantined(#[n(0)] Quarantine),
    #[n(8)]
    Deleting,
    #[n(9)]
    Mirroring {
        #[n(0)]
        from: Name,
        #[n(1)]
        to: Name,
    },
    /// This host may fetch the files.
    #[n(10)]
    Routed(#[n(0)] Name),
    #[n(11)]
    Refused(#[n(0)] String),
    #[n(12)]
    Removed,
    #[n(13)]
    Restoring {
        #[n(0)]
        snapshot: u64,
        #[n(1)]
        on: Name,
    },
    #[n(14)]
    Importing(#[n(0)] Name),
    /// This host has a copy that the ledger did not know.
    #[n(15)]
    Found(#[n(0)] Name),
    #[n(16)]
    SnapshotTaken {
        #[n(0)]
        number: u64,
        #[n(1)]
        on: Name,
    },
    #[n(17)]
    SnapshotRemoved(#[n(0)] u64),
    #[n(18)]
    Scheduled {
        #[n(0)]
        every: Option<Duration>,
        #[n(1)]
        keep: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Quarantine {
    #[n(0)]
    pub doubt: Doubt,
    #[n(1)]
    pub was_moving_to: Option<Name>,
}

/// Why nobody knows where a volume's true copy is.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Doubt {
    #[n(0)]
    HostGone(#[n(0)] Name),
    #[n(1)]
    AdoptedBeforeRecovery,
    #[n(2)]
    ChangingAtRecovery,
    /// This host has a later volume of that name.
    #[n(3)]
    Rival(#[n(0)] Name),
    /// It could not be restored or imported, for this reason.
    #[n(4)]
    Unfinished(#[n(0)] String),
    /// Its host has looked, and does not have it.
    #[n(5)]
    Missing(#[n(0)] Name),
}

impl Detail {
    /// The start of a list that could be long.
    pub(crate) fn list(items: impl Iterator<Item = String>) -> Vec<String> {
        let mut bytes = 0;
        items
            .take_while(|item| {
                let fits = bytes <= LIST_BYTES;
                bytes += item.len();
                fits
            })
            .collect()
    }
}

/// Release 1 hashed these words, and its log entries may still be applied. A test replays some, and so fails if the
/// words change without the old ones being kept for that.
impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: &Duration| units::duration(*time);
        match self {
            Self::Nothing => Ok(()),
            Self::Quoted(text) => f.write_str(text),
            Self::Refused(code) => write!(f, "{code}: "),
            Self::Tier { from, to } => write!(f, "{from} -> {to}"),
            Self::Listed(entry) => entry.fmt(f),
            Self::Pinned(key) => write!(f, "pinned to {key}"),
            Self::FirstUse(key) => write!(f, "first use, to {key}"),
            Self::WasBound(key) => write!(f, "was bound to {key}"),
            Self::Invited => f.write_str("invited"),
            Self::Presence(Presence::Online) => f.write_str("online"),
            Self::Presence(Presence::Leaving) => f.write_str("handing over"),
            Self::Presence(Presence::Offline) => f.write_str("offline"),
            Self::Presence(Presence::Restarting { grace }) => write!(f, "restarting, within {}", time(grace)),
            Self::Drain(deadline) => write!(f, "within {}", time(deadline)),
            Self::Timing(timing) => {
                write!(f, "move_after {}, lease {}", timing.move_after, time(&timing.lease))
            }
            Self::Labels(labels) => f.write_str(&labels.join(", ")),
            Self::Described { name, os, arch } => write!(f, "{name}, {os} {arch}"),
            Self::KeyOf(name) => write!(f, "the key of {name}"),
            Self::Joining => f.write_str("joining"),
            Self::Voting => f.write_str("voting"),
            Self::Leaving => f.write_str("leaving"),
            Self::Removed => f.write_str("removed"),
            Self::Recovered { epoch, from } => {
                write!(f, "epoch {epoch}, from entry {} of epoch {}", from.index, from.epoch)
            }
            Self::Surveyed { held, unknown } => {
                write!(f, "it has {held} instances; {unknown} are unknown, and are stopped")
            }
            Self::Applied { created, revision, replicas } => write!(
                f,
                "{}, revision {revision}, replicas {replicas}",
                if *created { "created" } else { "updated" }
            ),
            Self::Scaled { from, to } => write!(f, "{from} -> {to}"),
            Self::RolledBack { from, to, reason: None } => write!(f, "revision {from} -> {to}"),
            Self::RolledBack { from, to, reason: Some(why) } => write!(f, "revision {from} -> {to}: {why}"),
            Self::Settled(revision) => write!(f, "revision {revision}"),
            Self::Rolled(revision) => write!(f, "revision {revision}, for a new secret"),
            Self::Placed { fence, revision, name, node } => {
                write!(f, "fence {fence}, revision {revision}, on {name} ({node})")
            }
            Self::Adopted { fence, on } => write!(f, "fence {fence}, on {on}"),
            Self::Retracted(fence, cause) => write!(f, "fence {fence}: {cause}"),
            Self::Preempted(fence, by) => write!(f, "fence {fence}: preempted by `{by}`"),
            Self::Recalled(fence, what) => write!(f, "fence {fence}: {what} was revoked"),
            Self::WriterQuarantined(fence) => write!(f, "fence {fence}: its volume is quarantined"),
            Self::Ended(fence, outcome) => write!(f, "fence {fence}: {outcome}"),
            Self::Moved(fence, to) => write!(f, "fence {fence}: to {to}"),
            Self::Stays(fence) => write!(f, "fence {fence}: the other host can no longer take it"),
            Self::Queue { capacity, keep, keep_for } => {
                write!(f, "capacity {capacity}; keeps {keep} finished jobs for {}", time(keep_for))
            }
            Self::CodeRevoked(what) => what.fmt(f),
            Self::Invitation { name: None, tier, uses } => write!(f, "tier {tier}, uses {uses}"),
            Self::Invitation { name: Some(name), tier, uses } => {
                write!(f, "{name}, tier {tier}, uses {uses}")
            }
            Self::InvitationRevoked => f.write_str("invitation"),
            Self::Admitted(None) => f.write_str("with the join secret"),
            Self::Admitted(Some(id)) => write!(f, "with the invitation {id}"),
            Self::JoinPolicy { from, to } => write!(f, "{from} -> {to}"),
            Self::JoinSecret(tier) => write!(f, "new, for the tier {tier}"),
            Self::Wiped => f.write_str("wiped"),
            Self::SigningKey { key, grace } => write!(f, "to {key}, with a grace of {}", time(grace)),
            Self::Federated(cluster, tier) => {
                write!(f, "cluster {}, up to the tier {tier}", hex::encode(cluster.0))
            }
            Self::Designation(number) => write!(f, "designation {number}"),
            Self::SecretSet { revision, workloads, hosts } if workloads.is_empty() && hosts.is_empty() => {
                write!(f, "revision {revision}: set")
            }
            Self::SecretSet { revision, workloads, hosts } => {
                let list = |names: &[String], any: &str| {
                    if names.is_empty() { any.into() } else { names.join(", ") }
                };
                write!(
                    f,
                    "revision {revision}: set, for {} on {}",
                    list(workloads, "any workload"),
                    list(hosts, "any pinned host")
                )
            }
            Self::SecretRemoved(revision) => write!(f, "revision {revision}: removed"),
            Self::RotationAsked => f.write_str("asked for"),
            Self::RotationBegun(generation) => write!(f, "generation {generation} begun"),
            Self::RotationDone(generation) => write!(f, "generation {generation} alone remains"),
            Self::Volume(fence, step) => write!(f, "fence {fence}: {step}"),
            Self::CopyGone(host) => write!(f, "the old copy on {host} is gone"),
            Self::Deleted => f.write_str("deleted"),
            Self::CutoverEdited { revision, mutation, items } => {
                write!(f, "revision {revision}, by the mutation {mutation}: {items} items")
            }
            Self::CutoverStarted(revision) => write!(f, "started, at revision {revision}"),
            Self::CutoverAdvanced { state, hosts } => write!(f, "{state}, on the evidence of {hosts} hosts"),
            Self::Retiring { lost } => write!(f, "retiring, as {}", if *lost { "lost" } else { "withdrawn" }),
            Self::Operator { role, prefix: None, key } => write!(f, "role {role}, key {key}"),
            Self::Operator { role, prefix: Some(prefix), key } => {
                write!(f, "role {role} for {prefix}*, key {key}")
            }
            Self::Job(job) => write!(f, "job {job}"),
            Self::Revision(revision) => write!(f, "revision {revision}"),
            Self::Instance(fence) => write!(f, "fence {fence}"),
            Self::Retired => f.write_str("retired"),
            Self::RetirementForgotten => f.write_str("its record is deleted"),
        }
    }
}

impl fmt::Display for VolumeStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Created { on, adopted_from: None } => write!(f, "created on {on}"),
            Self::Created { on, adopted_from: Some(path) } => write!(f, "adopted from {path} on {on}"),
            Self::Ready => f.write_str("ready"),
            Self::Moving { from, to } => write!(f, "to move from {from} to {to}"),
            Self::CalledOff => f.write_str("its move is called off"),
            Self::Granted { to, entries, bytes } => {
                write!(f, "{to} may copy {entries} entries, {bytes} bytes")
            }
            Self::Arrived(host, digest) => write!(f, "on {host}, which signed for the digest {digest}"),
            Self::Reclaimed(host) => write!(f, "the copy on {host} is the true one"),
            Self::Quarantined(why) => write!(f, "quarantined: {why}"),
            Self::Deleting => f.write_str("to be deleted"),
            Self::Mirroring { from, to } => write!(f, "to be copied from {from} to {to}, and then moved"),
            Self::Routed(host) => write!(f, "{host} may fetch the files"),
            Self::Refused(why) => write!(f, "its move is called off: {why}"),
            Self::Removed => f.write_str("removed; its data is kept for a day"),
            Self::Restoring { snapshot, on } => write!(f, "to be restored on {on} from snapshot {snapshot}"),
            Self::Importing(host) => write!(f, "to be imported on {host}"),
            Self::Found(host) => write!(f, "{host} has a copy that was not known"),
            Self::SnapshotTaken { number, on } => write!(f, "snapshot {number} is on {on}"),
            Self::SnapshotRemoved(number) => write!(f, "snapshot {number} is to be deleted"),
            Self::Scheduled { every: Some(every), keep } => {
                write!(f, "a snapshot every {}, and {keep} are kept", units::duration(*every))
            }
            Self::Scheduled { every: None, keep } => write!(f, "no regular snapshots, and {keep} are kept"),
        }
    }
}

impl fmt::Display for Quarantine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.doubt {
            Doubt::HostGone(host) => write!(f, "its host {host} is gone")?,
            Doubt::AdoptedBeforeRecovery => f.write_str(
                "it is adopted, and may have moved since the ledger that the cluster was recovered from",
            )?,
            Doubt::Rival(host) => write!(
                f,
                "{host} has another volume of that name, which may be newer than the ledger that the cluster was recovered from"
            )?,
            Doubt::Missing(host) => {
                write!(f, "{host} does not have it; reclaim it where it is, or restore or import it")?
            }
            Doubt::Unfinished(why) => write!(f, "its files did not arrive: {why}")?,
            Doubt::ChangingAtRecovery => {
                f.write_str("it was changing in the ledger that the cluster was recovered from")?
            }
        }
        match &self.was_moving_to {
            Some(to) => write!(f, ", and it was moving to {to}"),
            None => Ok(()),
        }
    }
}
