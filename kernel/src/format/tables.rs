//! The store's tables. A row's key is its table's number in two bytes, and then its own key in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec::{DecodeError, Kind};
use crate::base::{Error, ErrorCode, codec};
use crate::format::numbered;

/// The ledger's are loaded in the order of their numbers, so a table comes after those that its rows refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum TableId {
    Cluster = 0x4001,
    Nodes = 0x4002,
    Peers = 0x4003,
    Bindings = 0x4004,
    Workloads = 0x4005,
    Instances = 0x4006,
    Audit = 0x4007,
    Checkpoints = 0x4008,
    Memberships = 0x4009,
    Receipts = 0x400a,
    Invitations = 0x400b,
    Redemptions = 0x400c,
    Federations = 0x400d,
    Secrets = 0x400e,
    Exposures = 0x400f,
    Volumes = 0x4010,
    Retirements = 0x4011,
    Cutovers = 0x4012,
    JobKinds = 0x4013,
    Jobs = 0x4014,
    Claims = 0x4015,
    Blobs = 0x4016,
    Revocations = 0x4017,
    Controllers = 0x4018,
    Vault = 0x4019,
    AuditHead = 0x401a,
    NodeCounts = 0x401b,
    LastSync = 0x401c,
    JoinSettings = 0x401d,
    WorkloadCounts = 0x401e,
    SecretCounts = 0x401f,
    VolumeCounts = 0x4020,
    Ingress = 0x4021,
    Queue = 0x4022,
    Snapshots = 0x4023,
    LooseCopies = 0x4024,
    Schedules = 0x4025,
    StateTotals = 0x4026,
    StateWriters = 0x4027,
    StateKeys = 0x4028,
    StateEntries = 0x4029,
    Operators = 0x402a,
    BeforeJobs = 0x402b,

    Enrolments = 0x8001,
    HostInstances = 0x8002,
    VerifiedMembership = 0x8003,
    HostVolumes = 0x8004,
    HostPackages = 0x8005,
    Candidacy = 0x8006,
}

impl TableId {
    /// The first byte of the ledger's keys is at least this. Release 1's keys are all below it.
    pub const LEDGER_START: u8 = 0x40;
    /// The keys of a node's own tables begin here.
    pub const LEDGER_END: u8 = 0x80;

    pub fn prefix(self) -> [u8; 2] {
        (self as u16).to_be_bytes()
    }

    /// How many bytes at the start of a key name its table.
    pub fn prefix_length(key: &[u8]) -> usize {
        if key.first().is_some_and(|first| *first >= Self::LEDGER_START) { 2 } else { 1 }
    }

    pub fn key(self, key: &impl Serialize) -> Vec<u8> {
        postcard::to_extend(key, self.prefix().to_vec()).expect("our keys encode")
    }

    pub(crate) fn decode_key<K: DeserializeOwned>(self, key: &[u8]) -> Result<K, Error> {
        codec::decode_bare(&key[2..]).map_err(|error| self.unreadable(error))
    }

    pub(crate) fn decode_row<V: numbered::Value>(self, row: &[u8]) -> Result<V, Error> {
        numbered::decode(Kind::Row, row).map_err(|error| self.unreadable(error))
    }

    fn unreadable(self, error: DecodeError) -> Error {
        let code = if error == DecodeError::Malformed { ErrorCode::Damaged } else { ErrorCode::Incompatible };
        code.with(format!("a record in {self:?} cannot be read: {error}"))
    }
}
