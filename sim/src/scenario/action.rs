use std::time::Duration;

use moorline::{CatchUp, JoinPolicy, OperatorRole, Overlap, Tier};
use serde::{Deserialize, Serialize};

use super::batch::Batch;
use super::deployment::Deployment;
use crate::base::dice::Dice;

/// One thing that is done to a simulated cluster. Nodes are named `c0`, `c1`, ... (controllers),
/// `h0`, `h1`, ... (hosts) and `x0` (a host that the generator never lists).
///
/// Its text form is its interface: a verb and its fields, as in a scenario file.
///
/// ```
/// let mut sim = moorline_sim::Sim::new(moorline_sim::Setup::new(1).hosts(2));
/// sim.act(&"crash node=h1 aim=after-sync".parse().unwrap());
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "kebab-case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Action {
    /// Sets the percentages of messages that are lost, repeated and reordered, and the longest delay.
    #[doc(hidden)]
    Weather { loss: u8, duplicate: u8, reorder: u8, delay_ms: u32 },
    /// Cuts every link between the two groups or, if `one_way`, from `a` to `b`.
    #[doc(hidden)]
    Partition { a: Vec<String>, b: Vec<String>, one_way: bool },
    /// Cuts the node off and reconnects it, `times` times.
    #[doc(hidden)]
    Flap { node: String, period_ms: u32, times: u8 },
    /// Ends every partition.
    #[doc(hidden)]
    Heal,
    /// Breaks the node's connections.
    #[doc(hidden)]
    Disconnect { node: String },
    /// Kills the node's process. Its processes carry on.
    #[doc(hidden)]
    Crash { node: String, aim: Aim },
    /// Cuts the machine's power.
    #[doc(hidden)]
    Reboot { node: String, aim: Aim },
    /// Shuts the node down in order: for a restart or, if `all`, with its instances.
    #[doc(hidden)]
    Shutdown { node: String, all: bool },
    /// Starts the node if it is down.
    #[doc(hidden)]
    Restart { node: String },
    /// Freezes the node's process. Its keepers carry on.
    #[doc(hidden)]
    Pause { node: String, ms: u32 },
    /// Has the node's monotonic clock run fast or slow.
    #[doc(hidden)]
    Drift { node: String, percent: i8 },
    /// Steps the node's wall clock.
    #[doc(hidden)]
    WallJump { node: String, seconds: i64 },
    /// Sets how the node's disk behaves.
    #[doc(hidden)]
    Disk { node: String, fault: DiskFault },
    /// Erases a host's store, and its key and processes too unless `keep_key`. The host is left down. In a cluster of
    /// members it may be a controller too, unless that would lose the quorum.
    #[doc(hidden)]
    Wipe { node: String, keep_key: bool },
    /// Sets the percentages of proposals that are lost, and that are committed seconds late.
    #[doc(hidden)]
    Log { lose: u8, late: u8 },
    /// Has the leader's log hand over to another. Its kernel hears of it after `unaware_ms`.
    #[doc(hidden)]
    Elect { unaware_ms: u32 },
    /// Sets how the node's runtime behaves.
    #[doc(hidden)]
    Runtime { node: String, fault: RuntimeFault },
    /// Kills one of the node's instances.
    #[doc(hidden)]
    Kill { node: String },
    /// Swaps two hosts' addresses. With `x0`, this puts an impostor at a known address.
    #[doc(hidden)]
    Swap { a: String, b: String },
    /// Delivers recorded messages again, some to the wrong host.
    #[doc(hidden)]
    Replay { count: u8 },
    /// Restarts a host with false facts: another's name, a label `tier=pinned`, and ten times its capacity.
    #[doc(hidden)]
    Lie { node: String },
    /// Restarts a node as the next release. That speaks a newer protocol too or, once every node does, only that.
    #[doc(hidden)]
    Upgrade { node: String },
    /// Announces the node's key at another node's address.
    #[doc(hidden)]
    Announce { node: String, at: String },
    /// Gives a host a new address, which nobody is told.
    #[doc(hidden)]
    Move { node: String },
    /// Copies a host's disk to the machine `t0`, and starts that. The next `settle` switches it off.
    #[doc(hidden)]
    Clone { node: String },
    /// Makes an invitation, to be known by `name`. A `foreign` one is another cluster's, and one called `seat` is
    /// for controllers.
    #[doc(hidden)]
    Invite { name: String, tier: Tier, uses: u32, life_s: u32, foreign: bool },
    /// Restarts a host with the token of that name. The join secret's is `secret`.
    #[doc(hidden)]
    Join { node: String, name: String },
    /// Revokes an invitation.
    #[doc(hidden)]
    RevokeInvitation { name: String },
    /// Rotates the signing key.
    #[doc(hidden)]
    Rotate { grace_s: u32 },
    /// Sets the join policy.
    #[doc(hidden)]
    Policy { policy: JoinPolicy },
    /// Makes a join secret or, with the tier `discovered`, wipes it.
    #[doc(hidden)]
    Secret { tier: Tier },
    /// Imports the other cluster's bundle or, with the tier `discovered`, removes it.
    #[doc(hidden)]
    Federate { tier: Tier },
    /// Takes an invited host off the list.
    #[doc(hidden)]
    Dismiss { node: String },
    /// Revokes a node's key.
    #[doc(hidden)]
    Revoke { node: String },
    /// Makes a workload the ingress, quoting what the leader has now.
    #[doc(hidden)]
    Ingress { name: String },
    /// Sets a secret to a value that is new each time, limited to `workload` and to the hosts in `list` unless they
    /// are empty. If `quoted`, it quotes the revision that the leader has now.
    #[doc(hidden)]
    SetSecret { name: String, workload: String, list: Vec<String>, quoted: bool, roll: bool },
    /// Removes a secret, even one that is in use.
    #[doc(hidden)]
    RemoveSecret { name: String },
    /// Rotates the data key.
    #[doc(hidden)]
    RotateDataKey,
    /// Moves a volume to a host.
    #[doc(hidden)]
    MoveVolume { name: String, node: String },
    /// Has a host that is being sent a volume say that it has arrived, with a receipt that is for an earlier grant, or
    /// for other files, or that another has signed.
    #[doc(hidden)]
    ForgeReceipt { node: String },
    /// Deletes a volume and its snapshots at once.
    #[doc(hidden)]
    DeleteVolume { name: String },
    /// Ends a volume's quarantine, or takes back its removal, if a host that is not revoked has all its data.
    #[doc(hidden)]
    ReclaimVolume { name: String },
    /// Adds a volume and a workload, unless their names are empty, to a new cutover that takes them to a host.
    #[doc(hidden)]
    PlanCutover { name: String, volume: String, workload: String, node: String },
    /// Starts a cutover that has had one batch.
    #[doc(hidden)]
    StartCutover { name: String },
    /// Deletes a cutover.
    #[doc(hidden)]
    DeleteCutover { name: String },
    /// Retires a host.
    #[doc(hidden)]
    Retire { node: String, lost: bool },
    /// Deletes a retired host's record.
    #[doc(hidden)]
    ForgetRetired { node: String },
    /// Replaces the peer list. An entry is `NODE/TIER`, `NODE/TIER/key` or `NODE/TIER/key-only`.
    #[doc(hidden)]
    Peers { list: Vec<String>, keep: Vec<String> },
    /// Forgets the binding of the node's address.
    #[doc(hidden)]
    Forget { node: String },
    /// Sets a tier until the next sync.
    #[doc(hidden)]
    SetTier { node: String, tier: Tier },
    /// Applies a workload.
    #[doc(hidden)]
    Apply(Deployment),
    /// Submits jobs, and waits for the first.
    #[doc(hidden)]
    Submit(Batch),
    /// Cancels the job that was submitted this many before the latest.
    #[doc(hidden)]
    CancelJob { back: u32 },
    /// Sets how many jobs can be unfinished, and how many finished ones are kept for how long.
    #[doc(hidden)]
    Queue { capacity: u32, finished: u32, keep_for_s: u32 },
    /// Revokes a package or, for `alice` and `bob`, a signer.
    #[doc(hidden)]
    RevokePackage { name: String },
    /// Deletes the outputs that a host has yet to hand over.
    #[doc(hidden)]
    LoseOutputs { node: String },
    /// Scales a workload.
    #[doc(hidden)]
    Scale { name: String, replicas: u32 },
    /// Stops a workload.
    #[doc(hidden)]
    Stop { name: String },
    /// Starts a workload.
    #[doc(hidden)]
    Start { name: String },
    /// Unloads a workload.
    #[doc(hidden)]
    Unload { name: String },
    /// Rolls a workload back.
    #[doc(hidden)]
    Rollback { name: String },
    /// Evens out the cluster.
    #[doc(hidden)]
    Rebalance,
    /// Asks where a workload would go.
    #[doc(hidden)]
    Explain { name: String },
    /// Sets one of the operator's labels on a node or, if `value` is empty, removes it.
    #[doc(hidden)]
    Label { node: String, key: String, value: String },
    /// Drains a node.
    #[doc(hidden)]
    Drain { node: String, deadline_s: u32 },
    /// Disables a node.
    #[doc(hidden)]
    Disable { node: String },
    /// Enables a node.
    #[doc(hidden)]
    Enable { node: String },
    /// Sets the cluster's timing.
    #[doc(hidden)]
    Timing { move_after_s: u32, lease_s: u32 },
    /// The operator asks any controller for the cluster's timing.
    #[doc(hidden)]
    Read,
    /// The operator makes a host a controller.
    #[doc(hidden)]
    AddController { node: String },
    /// The operator makes a controller only a host.
    #[doc(hidden)]
    RemoveController { node: String },
    /// The operator stops every controller, and recovers the cluster from this one.
    #[doc(hidden)]
    Recover { node: String },
    /// Mends everything but the `broken` nodes, which are cut off, and then checks liveness.
    #[doc(hidden)]
    Settle { broken: Vec<String> },
    /// Removes a volume, whose data is kept for a day.
    #[doc(hidden)]
    RemoveVolume { name: String },
    /// Takes a snapshot of a volume.
    #[doc(hidden)]
    Snapshot { name: String },
    /// Has a snapshot taken at an interval or, if that is 0, no longer, and says how many are `kept`.
    #[doc(hidden)]
    ScheduleSnapshots { name: String, every_s: u32, kept: u32 },
    /// Restores a volume from its newest snapshot.
    #[doc(hidden)]
    RestoreVolume { name: String },
    /// Makes a volume of a tar file.
    #[doc(hidden)]
    ImportVolume { name: String },
    /// Drains a node, and takes its volumes along.
    #[doc(hidden)]
    Evacuate { node: String },
    /// The operator stops this controller alone, and recovers the cluster from it unless that is refused.
    #[doc(hidden)]
    AskToRecover { node: String },
    /// Takes a backup of the leader.
    #[doc(hidden)]
    Backup,
    /// Stops every controller, and restores the last backup on an empty machine. All changes since are lost, so from
    /// then on only the invariants about volumes, exclusive owners and recoveries are checked.
    #[doc(hidden)]
    RestoreBackup,
    /// Restarts a member with another list. The next `settle` gives every member the last such list.
    #[doc(hidden)]
    Members { node: String, list: Vec<String> },
    /// Has the node hand its work over, and stop.
    #[doc(hidden)]
    HandOver { node: String },
    /// Applies a schedule, whose jobs each take `ms`. The next `settle` removes it, once it has been seen to work.
    #[doc(hidden)]
    Schedule { name: String, every_s: u32, ms: u32, overlap: Overlap, catch_up: CatchUp },
    /// Pauses or resumes a schedule.
    #[doc(hidden)]
    PauseSchedule { name: String, paused: bool },
    /// Makes one of a schedule's jobs now.
    #[doc(hidden)]
    RunSchedule { name: String },
    /// Removes a schedule.
    #[doc(hidden)]
    RemoveSchedule { name: String },
    /// The workload's instance that was placed this many before its latest writes its state, whether or not it has ended.
    #[doc(hidden)]
    WriteState { name: String, back: u32 },
    /// The same instance reads its state.
    #[doc(hidden)]
    ReadState { name: String, back: u32 },
    /// Sends the write again that was made this many before the latest.
    #[doc(hidden)]
    RepeatStateWrite { back: u32 },
    /// Replaces a workload's instances.
    #[doc(hidden)]
    RestartWorkload { name: String },
    /// Replaces one replica's instance.
    #[doc(hidden)]
    RestartReplica { name: String, replica: u32 },
    /// Lets an update go on past its canaries.
    #[doc(hidden)]
    Promote { name: String },
    /// Invites a remote operator, with a `prefix` unless that is empty, and for good if `life_s` is 0.
    #[doc(hidden)]
    InviteOperator { name: String, role: OperatorRole, prefix: String, life_s: u32 },
    /// Logs in with that operator's token.
    #[doc(hidden)]
    Login { name: String },
    /// Revokes an operator.
    #[doc(hidden)]
    RevokeOperator { name: String },
    /// Has that operator make the calls from now on, with its `token` or else its own key. An empty name ends that.
    #[doc(hidden)]
    ActAs { name: String, token: bool },
    /// The operator reads everything that can be shown, with a quorum unless `stale`.
    #[doc(hidden)]
    Look { stale: bool },
    /// Adds an entry to the peer list.
    #[doc(hidden)]
    AddPeer { node: String, tier: Tier },
    /// Takes the entry for the node's address off the peer list.
    #[doc(hidden)]
    RemovePeer { node: String },
    /// A controller finds this list in its watched file. Unless that was `edited` on request, a list that it has had before changes nothing.
    #[doc(hidden)]
    PeerFile { list: Vec<String>, edited: bool },
    /// Removes a volume's newest snapshot.
    #[doc(hidden)]
    RemoveSnapshot { name: String },
    /// Has a host pass itself off as a controller, to every node that it is connected to. It is never made one afterwards.
    #[doc(hidden)]
    Usurp { node: String },
}

/// The moment at which a crash strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Aim {
    /// At once.
    Now,
    /// After the node's next write, which is lost.
    BeforeSync,
    /// After the node's next write is durable, before the node knows it.
    AfterSync,
    /// After the node knows it, before anything that rests on it is sent.
    BeforeSend,
    /// In the next write that records a snapshot in a controller's log, which may or may not be durable.
    InSnapshot,
    /// The same, for an entry that changes the members.
    InMemberChange,
}

/// How a disk behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DiskFault {
    /// Well.
    #[default]
    None,
    /// A write takes up to two seconds.
    Slow,
    /// Every write is refused.
    Full,
    /// Half of all tries at a write report failure, and half of those land anyway.
    Failing,
    /// Writes are reported durable, and lost at a crash. Nothing survives this; it tests the checkers.
    Lying,
    /// No write is answered.
    Hung,
    /// It is full, but for the reserve that the node keeps for its own records.
    Crowded,
    /// Every write takes a second and a half.
    Crawling,
}

impl DiskFault {
    pub(crate) fn write_time(self, dice: &mut Dice) -> Duration {
        match self {
            Self::Slow => dice.millis(50..=2000),
            Self::Crawling => dice.millis(1450..=1550),
            _ => dice.micros(200..=3000),
        }
    }
    /// Whether the store and the log can write.
    pub(crate) fn takes_records(self) -> bool {
        !matches!(self, Self::Full | Self::Hung)
    }

    /// Whether blobs and volumes can be written.
    pub(crate) fn takes_files(self) -> bool {
        self.takes_records() && self != Self::Crowded
    }
}

/// How a runtime behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RuntimeFault {
    /// Well.
    #[default]
    None,
    /// Starts fail.
    FailStarts,
    /// Starts never finish.
    HangStarts,
    /// Instances sit out their grace, and half of all stops are lost.
    IgnoreStops,
    /// Exits are reported seconds late.
    LateExits,
    /// Keepers ignore leases. Nothing survives this; it tests the checkers.
    IgnoreLeases,
    /// Jobs start, and fail at once.
    FailJobs,
}

/// A node's name, its tier, and whether the entry has its address and its key.
pub(crate) fn parse_entry(text: &str) -> Result<(&str, Tier, bool, bool), String> {
    let (name, tier, addr, key) = match text.split('/').collect::<Vec<_>>()[..] {
        [name, tier] => (name, tier, true, false),
        [name, tier, "key"] => (name, tier, true, true),
        [name, tier, "key-only"] => (name, tier, false, true),
        _ => return Err(format!("`{text}` is not NODE/TIER, NODE/TIER/key or NODE/TIER/key-only")),
    };
    Ok((name, tier.parse().map_err(|error: moorline::Error| error.to_string())?, addr, key))
}
