//! The bounds on every table, queue and message, and the protocol's fixed times.

use std::time::Duration;

/// Entries in a peer list. A longer list is refused.
pub const PEERS: usize = 50_000;
/// Known nodes, and separately address bindings. A change that needs more is refused.
pub const NODES: usize = 100_000;
/// Unlisted nodes that are remembered or connected. The oldest gives way.
pub const STRANGERS: usize = 256;
/// Characters that a part of an id needs. With fewer, a mistyped name would often match some id by chance.
pub const ID_PART: usize = 4;
/// Connections to one key. The oldest is closed.
pub const CONNECTIONS_PER_PEER: usize = 4;
/// Dials in progress. Others wait their turn.
pub const DIALS: usize = 512;
/// Workloads. A further one is refused.
pub const WORKLOADS: usize = 200_000;
/// Replicas of one workload.
pub const REPLICAS: u32 = 200_000;
/// Instances on one host. Further work goes elsewhere, or waits.
pub const INSTANCES_PER_HOST: u32 = 2_000;
/// Bytes of text in one workload.
pub const TEMPLATE_BYTES: usize = 128 << 10;
/// Those of a workload's config files that change by a signal, together.
pub const RELOADABLE_BYTES: usize = 64 << 10;
/// Bytes of text in all of one host's instances, so that its desired set fits in a frame.
pub const TEMPLATE_BYTES_PER_HOST: usize = 6 << 20;
/// Bytes in one message. A larger one closes the connection.
pub const FRAME_BYTES: usize = 8 << 20;
/// Ended instances kept for each replica, with their logs. The oldest is dropped.
pub const HISTORY_PER_REPLICA: usize = 3;
/// Labels, runtimes or custom resources of one host, and rules or ports of one workload.
pub const ITEMS: usize = 128;
/// Bytes in a label's value or another short text from a peer.
pub const TEXT_BYTES: usize = 256;
/// Calls that wait for the leader. A further one fails with `busy`.
pub const CALLS: usize = 65_536;
/// Commands of one kind, planned or requested, in a log entry. The rest go in the next.
pub const COMMANDS_PER_ENTRY: usize = 4_096;
/// Bytes of commands in a log entry, unless it has only one. The rest go in the next.
pub const ENTRY_BYTES: usize = 4 << 20;
/// Bytes in the command that one call makes. A larger one is refused.
pub const COMMAND_BYTES: usize = 64 << 20;
/// The disk that a byte of a command may need: it goes to the log and the store, and each grows by doubling.
pub const DISK_PER_BYTE: u64 = 8;
/// Bytes in one answer to a request for logs.
pub const LOG_CHUNK_BYTES: usize = 256 << 10;
/// Audit records between signed checkpoints.
pub const AUDIT_SPAN: u32 = 4_096;
/// Audit checkpoints kept. Records before the oldest are dropped.
pub const AUDIT_CHECKPOINTS: usize = 16;

/// How long a dial, and so a sync of the peer list, may take.
pub const DIAL_DEADLINE: Duration = Duration::from_secs(5);
/// The longest gap between a host's heartbeats. Short leases and timeouts shorten it.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// A connection that is silent for this long is closed.
pub const SILENCE: Duration = Duration::from_secs(10);
/// How long a call or a proposal may wait for the log.
pub const COMMIT_DEADLINE: Duration = Duration::from_secs(10);
/// The longest grace that a restarting host can ask for.
pub const RESTART_GRACE: Duration = Duration::from_secs(600);
/// The longest duration that a setting can hold.
pub const DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
/// Controllers of one cluster. Each one more slows every write.
pub const CONTROLLERS: usize = 7;
/// Signed changes of the controllers that are kept for hosts that missed them.
pub const MEMBERSHIPS: usize = 256;
/// Starts of controllers whose calls are remembered, so that a retried one takes effect once.
pub const CALL_SESSIONS: usize = 64;
/// A longer message between controllers goes in chunks of this size.
pub const CHUNK_BYTES: usize = 128 << 10;
/// A snapshot or a backup is read, sent and loaded in pages of this size.
pub const PAGE_BYTES: usize = 512 << 10;
/// Backups that one controller is writing. A further one fails with `busy`.
pub const BACKUPS: usize = 4;
/// The longest message between controllers.
pub const LONG_MESSAGE_BYTES: usize = 1 << 30;
/// How long calls wait for a leader, from when the last was lost.
pub const LEADERLESS: Duration = Duration::from_secs(4);
/// How long a call is retried.
pub const CALL_DEADLINE: Duration = Duration::from_secs(25);
/// Waiting replicas for which room is held, at or above any one priority. Others wait their turn.
pub const HOLDS: usize = 256;
/// How long a replica waits before room is held for it against work of its own priority.
pub const OVERTAKEN: Duration = Duration::from_secs(30);
/// Instances that one `rebalance` moves. Another call moves more.
pub const MOVES: usize = 1_024;
/// Replicas that one `rebalance` or dry run tries out.
pub const TRIALS: usize = 20_000;
/// Looks at a host that they take for that, or that one view takes to say why replicas wait.
pub const LOOKS: usize = 1_000_000;
/// Bytes in one message from a node that is no member. A larger one closes the connection.
pub const STRANGER_FRAME_BYTES: usize = 256 << 10;
/// How long a stranger stays connected, and is shown after it was last noticed.
pub const STRANGER_LIFE: Duration = Duration::from_secs(600);
/// Audit records of refused joins in that time, and separately of other refusals. Further ones get none.
pub const REFUSAL_RECORDS: usize = 256;
/// Addresses of one node that others are told.
pub const ADDRESSES: usize = 4;
/// Invitations that have not expired. A further one is refused.
pub const INVITATIONS: usize = 10_000;
/// The longest life of an invitation, and the longest grace of a signing key.
pub const INVITATION_LIFE: Duration = Duration::from_secs(3653 * 24 * 3600);
/// Signing keys in their grace period. A further rotation with a grace is refused.
pub const SIGNING_KEYS: usize = 256;
/// Clusters whose invitations are accepted. A further one is refused.
pub const FEDERATIONS: usize = 64;
/// Characters in a token.
pub const TOKEN_CHARS: usize = 16 << 10;
/// Bytes of what one host is told about others' instances. It is not told the rest.
pub const NOTICE_BYTES: usize = 6 << 20;
/// Secrets, counting removed ones, whose receipts are kept. The longest removed gives way; without one, a
/// further secret is refused.
pub const SECRETS: usize = 50_000;
/// Bytes in one secret.
pub const SECRET_BYTES: usize = 64 << 10;
/// Secrets that one workload names, and that one call sets.
pub const SECRETS_AT_ONCE: usize = 32;
/// Receipts of one secret. The oldest is dropped.
pub const SECRET_RECEIPTS: usize = 64;
/// Bytes of secrets in one answer to a host, or one step of a rotation. The rest go in the next.
pub const SECRET_BATCH_BYTES: usize = 1 << 20;
/// Volumes. A further one is refused, and a workload that names one waits.
pub const VOLUMES: usize = 50_000;
/// Volumes on one host, counting copies that are arriving or are yet to be deleted.
pub const VOLUMES_PER_HOST: usize = 256;
/// Volumes that one workload names.
pub const VOLUMES_PER_WORKLOAD: usize = 16;
/// Bytes in a path: of an adopted directory, inside a volume, or of a link's target.
pub const PATH_BYTES: usize = 4_000;
/// Snapshots of one volume that are kept, by default and at most, and snapshots on one host.
pub const SNAPSHOTS_KEPT: u32 = 8;
pub const MOST_SNAPSHOTS: u32 = 100;
pub const SNAPSHOTS_PER_HOST: usize = 1_024;
/// The shortest time between a volume's regular snapshots.
pub const SNAPSHOT_GAP: Duration = Duration::from_secs(10);
/// How long a writer may be paused for a snapshot's last changes. After that it goes on, and the copy catches up again.
pub const SNAPSHOT_PAUSE: Duration = Duration::from_secs(30);
/// How long the data of a removed volume is kept.
pub const REMOVED_VOLUME_LIFE: Duration = Duration::from_secs(24 * 3600);
/// Whole copies of volumes that one host reports, with the removed and the unknown ones.
pub const COPIES_PER_HOST: usize = 4_096;
/// A host's assignments: for each volume its own and a copy's, and one for each snapshot or old copy that changes.
pub const VOLUME_ASSIGNMENTS: usize = 2 * VOLUMES_PER_HOST + SNAPSHOTS_PER_HOST + COPIES_PER_HOST;
/// Bytes of one file's extended attributes.
pub const ATTRIBUTE_BYTES: usize = 128 << 10;
/// Segments in a manifest, each of up to 1 MiB of a file's data.
pub const MANIFEST_SEGMENTS: usize = 1 << 24;
/// Bytes in a manifest's entries, at about 130 and its path for each. A larger volume cannot be copied.
pub const MANIFEST_BYTES: usize = 192 << 20;
/// Bytes in one page of a manifest.
pub const MANIFEST_PAGE_BYTES: usize = 48 << 10;
/// Cutovers, finished ones too. A further one is refused.
pub const CUTOVERS: usize = 16;
/// Items in one cutover, and batches of edits to it.
pub const CUTOVER_ITEMS: usize = 4_096;
/// Items in one batch.
pub const CUTOVER_BATCH: usize = 256;
/// How long evidence for a cutover counts as fresh, from when it was asked for.
pub const EVIDENCE_LIFE: Duration = Duration::from_secs(5);

/// Unfinished jobs, unless the operator sets another number, and the highest that can be set.
pub const JOBS_QUEUED: u32 = 2_000_000;
pub const JOBS_MOST: u32 = 10_000_000;
/// Finished jobs that are kept, and for how long, unless the operator says otherwise.
pub const JOBS_KEPT: u32 = 100_000;
pub const JOBS_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// Bytes of text and inline data in unfinished jobs, and separately in finished ones.
pub const JOB_BYTES: usize = 512 << 20;
/// Kinds among the unfinished jobs. A job of a further kind is refused.
pub const JOB_KINDS: usize = 20_000;
/// Jobs in one batch, and the bytes of their text and inline data.
pub const JOB_BATCH: usize = 10_000;
pub const JOB_BATCH_BYTES: usize = 16 << 20;
/// A larger input or output is a blob.
pub const INLINE_BYTES: usize = 4 << 10;
/// Attempts at one job, by default and at most.
pub const ATTEMPTS: u32 = 3;
pub const MOST_ATTEMPTS: u32 = 100;
/// Rate-limited failures of one job that cost no attempt, and the longest wait that one can ask for.
pub const DEFERRALS: u32 = 20;
pub const DEFERRAL: Duration = Duration::from_secs(24 * 3600);
/// Hosts that one job is offered to although none of them can start it. It then fails.
pub const UNABLE_HOSTS: usize = 256;
/// Attempts that a job remembers. The oldest is dropped.
pub const JOB_HISTORY: usize = 5;
/// Names of a handler's own spans in one attempt. Further ones are added up as `other`.
pub const JOB_SPANS: usize = 16;
/// Job types of one host, and its claims at once.
pub const JOB_TYPES: usize = 100;
pub const CONCURRENCY: u32 = 64;
/// Ended claims whose logs a host keeps. The oldest is deleted.
pub const JOB_LOGS: usize = 1_000;

/// Bytes in one blob: an input, an output or a package's file.
pub const BLOB_BYTES: u64 = 4 << 30;
/// Blobs in a cluster, and their bytes, which each controller stores. A further one is refused.
pub const BLOBS: usize = 250_000;
pub const ALL_BLOB_BYTES: u64 = 64 << 30;
/// Blobs that one controller fetches at once.
pub const BLOB_FETCHES: usize = 8;
/// Bytes in a package's list of files.
pub const PACKAGE_LIST_BYTES: usize = 32 << 20;
/// Entry points of one package, and its signatures.
pub const PACKAGE_ITEMS: usize = 16;
/// Variables that one package takes.
pub const PACKAGE_VARIABLES: usize = 128;
/// Bytes of unpacked packages on a host, unless its owner says otherwise.
pub const PACKAGE_CACHE: u64 = 10 << 30;
/// For how long a host serves a package or a layer to others, after it has fetched it.
pub const SHARING: Duration = Duration::from_secs(300);
/// Layers of an image, and the bytes that one may unpack to.
pub const LAYERS: usize = 127;
pub const LAYER_BYTES: u64 = 64 << 30;
/// Revoked packages and signers. A further one is refused.
pub const REVOCATIONS: usize = 10_000;

/// The jobs that one job waits for.
pub const JOB_DEPENDENCIES: usize = 1_000;
/// How far jobs that submit jobs may nest.
pub const JOB_DEPTH: u8 = 32;
/// A host with this many parents that await their children is given no more, but for 16 at each further depth.
pub const WAITING_PARENTS: u32 = 256;
/// A job's progress, as JSON.
pub const PROGRESS_BYTES: usize = 1 << 10;
pub const SCHEDULES: usize = 20_000;
/// The missed slots that `catch_up = "all"` makes up for.
pub const MISSED_SLOTS: usize = 1_000;
/// The workloads whose instances a node follows for its own application.
pub const FOLLOWED: usize = 256;

/// Shards of one type of actor.
pub const SHARDS: u32 = 1_024;
pub const ACTOR_KEY_BYTES: usize = 512;
/// Bytes in one value of a task's or an actor's state.
pub const STATE_VALUE_BYTES: usize = 64 << 10;
/// What an entry counts for beside its key, its name and its value.
pub const STATE_ENTRY_COST: usize = 128;
/// The values and reminders of one key, and separately the replies that it keeps. A write that needs more is refused.
pub const STATE_KEY_BYTES: usize = 256 << 10;
/// All the state in a cluster. A write that adds to it is then refused.
pub const STATE_BYTES: u64 = 512 << 20;
/// Bytes of state after which one request, or one answer, takes no further item.
pub const STATE_PAGE_BYTES: usize = 512 << 10;
/// Bytes of state that wait for the log or are in flight, and so can be ahead of a placement or a lease. A further write is
/// `busy`, and is sent again.
pub const STATE_BACKLOG: usize = 4 << 20;
/// Operators that the ledger remembers. At the limit, the oldest whose access has ended gives way.
pub const OPERATORS: usize = 2_000;
/// The revisions in a workload's history.
pub const REVISIONS: usize = 16;
