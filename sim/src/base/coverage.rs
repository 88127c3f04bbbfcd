use std::collections::BTreeMap;

use serde::Serialize;

/// Declares everything that is counted. A campaign that never reaches one of these has a blind spot.
macro_rules! signs {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Sign {
            $($variant,)*
        }

        const NAMES: &[&str] = &[$($name,)*];
    };
}

signs! {
    MessageLost = "fault/message-lost",
    MessageDuplicated = "fault/message-duplicated",
    MessageReordered = "fault/message-reordered",
    MessageReplayed = "fault/message-replayed",
    Usurper = "fault/host-poses-as-a-controller",
    Disconnect = "fault/disconnect",
    Partition = "fault/partition",
    OneWayPartition = "fault/one-way-partition",
    Flap = "fault/flapping-partition",
    DialBlocked = "fault/dial-to-a-host-that-only-dials-out",
    Crash = "fault/crash",
    CrashBeforeSync = "fault/crash-before-sync",
    CrashAfterSync = "fault/crash-after-sync",
    CrashBeforeSend = "fault/crash-before-send",
    CrashInSnapshot = "fault/crash-in-a-snapshot",
    CrashInMemberChange = "fault/crash-in-a-change-of-members",
    Reboot = "fault/reboot",
    Pause = "fault/pause",
    Drift = "fault/clock-drift",
    WallJump = "fault/wall-clock-jump",
    SlowWrite = "fault/slow-disk",
    FullDisk = "fault/full-disk",
    FailedWrite = "fault/failing-disk",
    HungDisk = "fault/hung-disk",
    CrowdedDisk = "fault/disk-full-but-for-its-reserve",
    UnsyncedLost = "fault/unsynced-write-lost",
    LogWriteLost = "fault/unsynced-log-write-lost",
    Wipe = "fault/wiped-disk",
    ProposalLost = "fault/proposal-lost",
    ProposalLate = "fault/proposal-committed-late",
    Election = "fault/leader-change",
    DeposedProposal = "fault/deposed-leader-proposes",
    NoQuorum = "fault/no-quorum",
    LogStalled = "fault/log-on-a-full-disk",
    Recovery = "fault/recovery-from-a-lost-quorum",
    BackupRestored = "fault/restore-of-an-older-backup",
    ForgedReceipt = "fault/receipt-for-a-volume-that-has-not-arrived",
    BrokenHost = "fault/host-fails-every-job",
    RecoveryRefused = "state/recovery-by-mistake-refused",
    RecoveredInAMove = "state/recovered-ledger-has-a-move-under-way",
    LedgerSetAside = "state/ledger-set-aside",
    Forwarded = "state/call-on-a-follower",
    RepeatedCall = "state/call-in-the-log-twice",
    Snapshot = "state/controller-needs-a-snapshot",
    LogRead = "state/entries-read-from-the-disk",
    Pipelined = "state/several-entries-in-flight",
    HandedOver = "state/leader-hands-over-before-it-stops",
    ControllerAdded = "state/controller-added",
    ControllerRemoved = "state/controller-removed",
    FoundersReplaced = "state/every-founder-replaced",
    FailedStart = "fault/failed-start",
    HungStart = "fault/hung-start",
    IgnoredStop = "fault/ignored-stop",
    LateExit = "fault/late-exit",
    Killed = "fault/instance-killed",
    Swap = "fault/swapped-addresses",
    Lie = "fault/false-facts",
    Announcement = "fault/false-announcement",
    Moved = "fault/changed-address",
    Cloned = "fault/cloned-disk",
    FoundAgain = "state/sought-key-is-found",
    Duplicate = "state/duplicate-identity",
    TwinsSettled = "state/one-of-two-twins-works",
    Displaced = "state/exclusive-work-outwaits-a-new-site",
    Invited = "state/admitted-by-invitation",
    InvitedAbroad = "state/admitted-by-a-foreign-invitation",
    InvitedBySecret = "state/admitted-by-the-join-secret",
    InGrace = "state/admitted-under-a-retired-key",
    RaceLost = "state/redemption-refused-in-the-log",
    JoinRefused = "state/host-is-refused",
    Dismissed = "state/invited-host-removed",
    RevokedWithWork = "state/revoked-host-had-work",
    RevokedHalts = "state/revoked-host-stops",
    Streamed = "state/caller-can-reach-its-target",
    Relayed = "state/caller-needs-the-relay",
    IngressServed = "state/ingress-has-its-credential",
    SecretDelivered = "state/instance-has-its-secret",
    SecretKept = "state/restart-with-a-kept-secret",
    SecretWithheld = "state/secret-withheld-after-placing",
    SecretErased = "state/host-has-had-time-to-erase-a-secret",
    SecretConflict = "state/secret-write-conflicts",
    SecretRolled = "state/secret-rolls-a-workload",
    KeyRotated = "state/data-key-rotated",
    RotationResumed = "state/rotation-outlives-its-leader",
    VolumeMoved = "state/volume-moved",
    VolumeMovedAtLast = "state/volume-moved-on-a-later-grant",
    VolumeReclaimed = "state/quarantined-volume-reclaimed",
    MoveRefused = "state/move-refused",
    MoveThawed = "state/writer-goes-on-without-its-target",
    CopyFound = "state/unknown-copy-found",
    CopyTakenOn = "state/removed-copy-reclaimed",
    VolumeFilled = "state/volume-restored-or-imported",
    SnapshotTaken = "state/snapshot-taken",
    SnapshotAbandoned = "state/snapshot-abandoned",
    SnapshotReplaced = "state/snapshot-gives-way-to-newer-ones",
    StrictStart = "state/strict-process-started",
    Reloaded = "state/config-file-reloaded",
    BackendsListed = "state/backends-listed-in-a-file",
    PortHeld = "fault/port-held-by-an-outsider",
    WriterPaused = "state/writer-paused-for-a-snapshot",
    WriterRestarted = "state/task-restarted-for-a-snapshot",
    CutoverDone = "state/cutover-done",
    RetiredAsWithdrawn = "state/host-retired-as-withdrawn",
    RetiredAsLost = "state/host-retired-as-lost",
    RetirementEscalated = "state/retirement-escalated",
    JobSucceeded = "state/job-succeeded",
    JobRetried = "state/job-succeeded-on-a-later-attempt",
    JobOutOfAttempts = "state/job-out-of-attempts",
    JobKillsHost = "fault/job-kills-its-host",
    JobDeferred = "state/rate-limit-costs-no-attempt",
    JobCancelled = "state/running-job-cancelled",
    JobRepeated = "state/idempotency-key-seen-again",
    JobPruned = "state/finished-job-pruned",
    KeyOutlived = "state/keyed-job-pruned",
    KeysFull = "state/keyed-job-refused-at-the-limit",
    JobNotStarted = "state/failed-start-costs-no-attempt",
    JobGivenUp = "state/no-host-can-start-a-job",
    JobTimedOut = "state/attempt-timed-out",
    QueueFull = "state/queue-full",
    ClaimExpired = "state/claim-expired",
    ClaimRecalled = "state/claim-taken-from-a-disabled-host",
    ClaimPreempted = "state/claim-preempted",
    ClaimCrowdedOut = "state/claim-refused-for-lack-of-room",
    ClaimedAgain = "state/host-claims-a-job-again",
    StaleResult = "state/result-under-a-stale-token",
    StaleRead = "state/read-under-a-stale-token-refused",
    OutputStored = "state/large-output-accepted",
    OutputLost = "state/large-output-lost",
    BlobDeleted = "state/blob-deleted",
    NewerProtocol = "state/newer-protocol-agreed",
    ProtocolCorrected = "state/dropped-protocol-answered-with-the-range",
    PackageEvicted = "state/package-evicted",
    FetchedFromAPeer = "state/fetched-from-a-peer",
    PackageRecalled = "state/revoked-package-was-running",
    Adopted = "state/survivor-adopted",
    OrderlyExit = "state/orderly-shutdown",
    KeyMismatch = "state/key-mismatch",
    FirstUse = "state/first-use",
    DemotedWithWork = "state/demoted-host-keeps-work",
    VoidEntry = "state/entry-of-an-old-leadership",
    Unconfirmed = "state/call-unconfirmed",
    Refused = "state/assignment-refused",
    LeaseEnforced = "state/keeper-enforces-lease",
    LeaseExpired = "state/lease-expired",
    LeaseOutwaited = "state/lease-of-a-dead-host-outwaited",
    ExclusiveMoved = "state/exclusive-changes-owner",
    Failover = "state/lost-instance-replaced",
    OriginalKept = "state/original-outlives-its-replacement",
    MovedForFailing = "state/failing-replica-moved",
    LocalRestart = "state/local-restart",
    Drained = "state/instance-drained",
    SharedGpu = "state/instances-share-a-gpu",
    Preempted = "state/instance-preempted",
    RoomHeld = "state/room-held-for-urgent-work",
    Rebalanced = "state/instance-rebalanced",
    Followed = "state/instance-follows-its-company",
    MoveCalledOff = "state/move-called-off",
    RolloutWatched = "state/rollout-held-to-its-limits",
    AutoRollback = "state/automatic-rollback",
    Checkpoint = "state/audit-checkpoint",
    AuditPruned = "state/audit-pruned",
    Infeasible = "state/work-waits-with-a-reason",
    CalmLeaderLoss = "state/leader-lost-among-healthy-hosts",
    Founded = "state/members-found-a-cluster",
    FoundedAfterAWipe = "state/members-found-a-cluster-after-a-wipe",
    SeatRegained = "state/wiped-member-is-a-controller-again",
    ListFollowed = "state/controllers-follow-a-new-list",
    WorkHandedOver = "state/host-hands-over-before-it-stops",
    SlotYielded = "state/parent-gives-up-its-slot",
    ChildCancelled = "state/child-cancelled-with-its-parent",
    StaleParent = "state/children-under-a-stale-fence",
    DependencyMet = "state/job-runs-after-others",
    DependencyFailed = "state/job-fails-with-another",
    SlotSkipped = "state/slot-skipped-for-an-overlap",
    SlotReplaced = "state/slot-replaces-a-job",
    SlotMissed = "state/missed-slot-left-out",
    SlotMadeUp = "state/missed-slot-made-up",
    StateWritten = "state/state-written",
    StateFenced = "state/state-write-under-a-stale-fence",
    StateOvertaken = "state/state-write-overtaken",
    StateUnderALaterKey = "state/state-under-a-rotated-key",
    SlotAfterAJump = "state/slot-after-a-clock-has-jumped",
    ReplicaRestarted = "state/replica-restarted",
    CanaryStarted = "state/canary-started",
    ReplicaHeld = "state/held-replica-gets-the-earlier-revision",
    Promoted = "state/canaries-promoted",
    BeforeSucceeded = "state/job-before-an-update-succeeded",
    BeforeFailed = "state/job-before-an-update-failed",
    StartedAfter = "state/workload-starts-after-another",
    LoggedIn = "state/operator-logs-in",
    OperatorActed = "state/operator-changes-something",
    OperatorRefused = "state/operator-is-forbidden",
    RevokedRefused = "state/revoked-operator-is-refused",
    RevokedInFlight = "state/access-ends-with-a-call-under-way",
}

/// How often each fault fired, and each rare state was reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage([u64; NAMES.len()]);

impl Default for Coverage {
    fn default() -> Self {
        Self([0; NAMES.len()])
    }
}

impl Coverage {
    pub(crate) fn hit(&mut self, sign: Sign) {
        self.0[sign as usize] += 1;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (total, count) in self.0.iter_mut().zip(other.0) {
            *total += count;
        }
    }

    /// Each name with its count.
    pub fn counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.iter().copied().zip(self.0)
    }

    /// What was never reached.
    pub fn missed(&self) -> Vec<&'static str> {
        self.counts().filter(|(_, count)| *count == 0).map(|(name, _)| name).collect()
    }
}

impl Serialize for Coverage {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.counts().collect::<BTreeMap<_, _>>().serialize(serializer)
    }
}
