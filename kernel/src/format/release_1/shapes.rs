//! What release 1 stored, field by field and variant by variant. None of this may ever change.

use super::transcode::Shape::{
    self, Bool, Bytes, Enum, Fixed, List, Map, Optional, Signed, Struct, Text, Tuple, Unsigned,
};
use crate::format::tables::TableId;

const KEY: Shape = Fixed(32);
const HASH: Shape = Fixed(32);
const ID: Shape = Fixed(16);
const NOTHING: Shape = Tuple(&[]);
const TEXTS: Shape = List(&Text);
const FENCES: Shape = List(&Unsigned);
const LABELS: Shape = Map(&Text, &Text);
const DURATION: Shape = Tuple(&[Unsigned, Unsigned]);
const VERSION: Shape = Struct(&[Unsigned, Unsigned]);
const SIGNED: Shape = Struct(&[Bytes, Bytes]);
const SEALED: Shape = Struct(&[Fixed(32), Bytes]);
const ENCRYPTED: Shape = Struct(&[Unsigned, Fixed(24), Bytes]);
const WRAP: Shape = Struct(&[KEY, Unsigned, SEALED]);
const WRAPS: Shape = Map(&KEY, &WRAP);
const BLOB: Shape = Struct(&[HASH, Unsigned]);

/// An enum of so many variants, none of which has a field.
const fn plain(variants: usize) -> Shape {
    const EMPTY: &[&[Shape]] = &[&[] as &[Shape]; 15];
    Enum(EMPTY.split_at(variants).0)
}

// Nodes and trust.
const TIER: Shape = plain(3);
const SELECTOR: Shape = Enum(&[&[Text], &[KEY]]);
const PEER_ENTRY: Shape = Enum(&[&[Text, TIER], &[Optional(&Text), KEY, TIER]]);
pub(crate) const PEER_LIST: Shape = List(&PEER_ENTRY);
const RUNTIME: Shape = Enum(&[&[], &[Text], &[Text], &[Text]]);
const RESOURCES: Shape = Struct(&[Unsigned, Unsigned, Map(&Text, &Unsigned)]);
const GPU: Shape = Struct(&[Text, Text, Unsigned]);
const CODE_POLICY: Shape = Struct(&[List(&KEY), Bool, Unsigned]);
const FACTS: Shape =
    Struct(&[Text, Text, Text, RESOURCES, RESOURCES, List(&GPU), List(&RUNTIME), LABELS, TEXTS, CODE_POLICY]);
const PRESENCE: Shape = Enum(&[&[], &[], &[DURATION]]);
const HOLD: Shape = Enum(&[&[DURATION], &[]]);
const NODE_KIND: Shape = Enum(&[&[], &[], &[TIER, KEY]]);
const NODE: Shape = Struct(&[
    Text,
    NODE_KIND,
    TIER,
    Bool,
    Optional(&Text),
    Optional(&FACTS),
    LABELS,
    Optional(&Unsigned),
    PRESENCE,
    Optional(&HOLD),
    Bool,
    Bool,
    Bool,
    Optional(&plain(2)),
    Bool,
    Optional(&Unsigned),
]);
const MEMBERSHIP: Shape = Struct(&[VERSION, Unsigned, Map(&KEY, &Struct(&[VERSION, Optional(&Text)]))]);
const ENDORSED: Shape = Struct(&[VERSION, List(&Tuple(&[KEY, SIGNED]))]);

// Workloads and instances.
const MOVE_AFTER: Shape = Enum(&[&[DURATION], &[]]);
const TIMING: Shape = Struct(&[MOVE_AFTER, DURATION]);
const REPLICAS: Shape = Enum(&[&[Unsigned], &[]]);
const PRIORITY: Shape = Struct(&[Signed, Bool, Bool]);
const SECRET_NAME: Shape = Struct(&[Optional(&Text), Text]);
const PACKAGE: Shape = Struct(&[Struct(&[Text, LABELS, TEXTS, Unsigned, HASH]), Map(&KEY, &SIGNED), BLOB]);
const RULES: Shape =
    List(&Struct(&[Optional(&plain(3)), Text, Enum(&[&[TEXTS], &[TEXTS], &[], &[], &[plain(4), Text]])]));
const PLACEMENT: Shape = Struct(&[
    TIER,
    RULES,
    RULES,
    Optional(&Text),
    TEXTS,
    TEXTS,
    Optional(&Text),
    Optional(&Text),
    Optional(&plain(2)),
]);
const PROBE: Shape = Enum(&[&[TEXTS], &[Text], &[Text, Text], &[]]);
const CHECK: Shape = Struct(&[PROBE, DURATION, DURATION, Unsigned, DURATION]);
const TEMPLATE: Shape = Struct(&[
    RUNTIME,
    Optional(&PACKAGE),
    TEXTS,
    LABELS,
    Map(&Text, &Struct(&[SECRET_NAME, Bool])),
    Map(&Text, &Optional(&Unsigned)),
    TEXTS,
    List(&Struct(&[Text, Optional(&Text)])),
    RESOURCES,
    Optional(&Struct(&[Unsigned, Unsigned, Unsigned, TEXTS])),
    Optional(&Unsigned),
    PLACEMENT,
    Bool,
    Optional(&DURATION),
    Struct(&[plain(3), DURATION, DURATION]),
    DURATION,
    Optional(&CHECK),
    Optional(&CHECK),
]);
const UPDATE: Shape = Struct(&[Optional(&Unsigned), Unsigned, DURATION, DURATION, Bool]);
const SPEC: Shape = Struct(&[Text, REPLICAS, Optional(&MOVE_AFTER), UPDATE, PRIORITY, TEMPLATE]);
const WORKLOAD: Shape = Struct(&[
    SPEC,
    plain(3),
    REPLICAS,
    Map(&Unsigned, &TEMPLATE),
    Unsigned,
    Unsigned,
    Optional(&Unsigned),
    Optional(&Unsigned),
    Optional(&Unsigned),
    Optional(&Text),
    Unsigned,
    Unsigned,
]);
const SLICES: Shape = List(&Struct(&[Text, Unsigned]));
const CAUSE: Shape = plain(15);
const EXIT: Shape = Enum(&[&[Signed], &[Signed], &[Text], &[], &[]]);
const SHORTFALL: Shape = Enum(&[&[], &[], &[Text], &[Unsigned], &[], &[], &[Text], &[], &[]]);
const REFUSAL: Shape = Enum(&[&[RUNTIME], &[Text], &[SHORTFALL], &[Text], &[Text], &[plain(4)], &[]]);
const OUTCOME: Shape = Enum(&[&[], &[EXIT], &[REFUSAL], &[], &[]]);
const PHASE: Shape = Enum(&[&[], &[VERSION, CAUSE], &[OUTCOME, Optional(&CAUSE)]]);
const INSTANCE: Shape =
    Struct(&[Text, Unsigned, Unsigned, KEY, Optional(&DURATION), PHASE, SLICES, Optional(&KEY)]);

// Jobs.
const PAYLOAD: Shape = Enum(&[&[Bytes], &[BLOB]]);
pub(crate) const JOB_KIND: Shape = Struct(&[Text, PRIORITY, TEMPLATE]);
const ORDER: Shape =
    Struct(&[TEXTS, LABELS, PAYLOAD, Optional(&Unsigned), Optional(&DURATION), DURATION, Optional(&Text)]);
pub(crate) const KEYED_ORDER: Shape = Tuple(&[ID, ORDER]);
const PHASES: Shape = List(&Tuple(&[Enum(&[&[], &[], &[], &[], &[], &[Text]]), DURATION]));
const JOB_RESULT: Shape = Struct(&[PAYLOAD, Enum(&[&[], &[], &[], &[DURATION]]), PHASES]);
const ATTEMPT: Shape = Struct(&[Unsigned, Unsigned, PAYLOAD, Optional(&DURATION)]);
const ASSIGNMENT: Shape =
    Struct(&[Unsigned, Text, Unsigned, TEMPLATE, Optional(&DURATION), SLICES, Optional(&ATTEMPT)]);
const JOB_END: Shape = Enum(&[&[PAYLOAD], &[Text], &[]]);
const JOB_STAGE: Shape = Enum(&[&[Unsigned, DURATION], &[], &[Unsigned], &[Unsigned, Unsigned, JOB_END]]);
const TURN: Shape = Struct(&[Unsigned, KEY, Unsigned, Optional(&Text)]);
const PAST: Shape =
    Struct(&[Unsigned, Unsigned, List(&TURN), List(&KEY), Optional(&REFUSAL), Optional(&EXIT), PHASES]);
const JOB: Shape = Struct(&[ID, ORDER, Optional(&ID), Text, Unsigned, JOB_STAGE, Optional(&PAST)]);
const CLAIM: Shape = Struct(&[Unsigned, ID, PRIORITY, KEY, ASSIGNMENT, DURATION, Optional(&VERSION)]);

// Joining, and secrets.
const HELD_KEY: Shape = Struct(&[KEY, ENCRYPTED]);
const SIGNING_KEYS: Shape = List(&Struct(&[KEY, Optional(&Unsigned)]));
const STUB: Shape = Struct(&[ID, ID, KEY, Struct(&[Optional(&Text), TIER, Unsigned, Unsigned])]);
const FEDERATION: Shape = Struct(&[ID, SIGNING_KEYS, TIER]);
const TOKEN: Shape = Struct(&[Struct(&[ID, KEY, SIGNED]), Fixed(32)]);
const SECRET: Shape = Struct(&[
    Optional(&ENCRYPTED),
    Unsigned,
    TEXTS,
    List(&KEY),
    List(&Struct(&[Unsigned, Text, Unsigned, Bool])),
]);

// Volumes, cutovers and retirements.
const SESSION: Shape = Struct(&[Unsigned, Unsigned]);
const HEADER: Shape = Struct(&[Unsigned, Unsigned, Unsigned, Unsigned, Unsigned, HASH]);
const GRANT: Shape = Struct(&[SESSION, HEADER, TEXTS]);
const DIRECTORY: Shape = Tuple(&[KEY, Text]);
const STAGE: Shape = Enum(&[&[], &[], &[KEY, Unsigned, Optional(&GRANT)], &[Text], &[]]);
const VOLUME: Shape =
    Struct(&[Unsigned, KEY, Optional(&DIRECTORY), Bool, Unsigned, STAGE, Map(&KEY, &Unsigned)]);
const SUBJECT: Shape = Enum(&[&[Text], &[Text]]);
const DESTINATION: Shape = Struct(&[KEY, Optional(&DIRECTORY)]);
pub(crate) const CUTOVER_EDITS: Shape =
    List(&Tuple(&[SUBJECT, Optional(&Struct(&[Text, Optional(&Tuple(&[Text, Text]))]))]));
const CUTOVER: Shape = Struct(&[plain(3), Unsigned, Bool, Map(&SUBJECT, &DESTINATION), Map(&Text, &HASH)]);
const RETIREMENT: Shape = Struct(&[
    ID,
    Text,
    Text,
    Unsigned,
    Bool,
    Unsigned,
    FENCES,
    Optional(&SIGNED),
    FENCES,
    List(&KEY),
    TEXTS,
    Optional(&Unsigned),
]);

// A host's own rows.
const ENROLMENT: Shape = Struct(&[
    List(&Tuple(&[KEY, Optional(&Text)])),
    Optional(&Tuple(&[ID, KEY])),
    VERSION,
    Optional(&Text),
    Optional(&Struct(&[TOKEN, Bool])),
    Optional(&ID),
    Optional(&FENCES),
]);
const HOST_INSTANCE: Shape = Struct(&[
    Optional(&Text),
    Enum(&[&[ASSIGNMENT], &[], &[OUTCOME]]),
    plain(3),
    Unsigned,
    Optional(&SEALED),
    Bool,
    Bool,
    Optional(&JOB_RESULT),
    Optional(&Unsigned),
]);
const VERIFIED_MEMBERSHIP: Shape =
    Struct(&[Optional(&Tuple(&[ID, MEMBERSHIP])), Optional(&VERSION), Map(&VERSION, &ENDORSED)]);
const VOLUME_ROLE: Shape = Enum(&[&[], &[], &[KEY], &[KEY, TEXTS, HEADER, SESSION], &[], &[]]);
const HOST_VOLUME: Shape = Struct(&[Unsigned, Text, Unsigned, Optional(&Text), VOLUME_ROLE]);

const CHECKPOINT: Shape = Struct(&[Unsigned, KEY, SIGNED]);

/// The first byte of a key, the table that its row is in now, and the row.
pub(super) const TABLES: &[(u8, TableId, Shape)] = &[
    (2, TableId::Nodes, NODE),
    (3, TableId::Peers, PEER_ENTRY),
    (4, TableId::Bindings, KEY),
    (5, TableId::Workloads, WORKLOAD),
    (6, TableId::Instances, INSTANCE),
    (7, TableId::Audit, Struct(&[Unsigned, Text, Text, Text, Text, HASH])),
    (8, TableId::Checkpoints, CHECKPOINT),
    (9, TableId::Memberships, ENDORSED),
    (10, TableId::Receipts, Struct(&[VERSION, Unsigned, Bytes])),
    (11, TableId::Invitations, Struct(&[STUB, Unsigned, Bool])),
    (12, TableId::Redemptions, NOTHING),
    (13, TableId::Federations, FEDERATION),
    (14, TableId::Secrets, SECRET),
    (15, TableId::Exposures, NOTHING),
    (16, TableId::Volumes, VOLUME),
    (17, TableId::Retirements, RETIREMENT),
    (18, TableId::Cutovers, CUTOVER),
    (19, TableId::JobKinds, JOB_KIND),
    (20, TableId::Jobs, JOB),
    (21, TableId::Claims, CLAIM),
    (22, TableId::Blobs, Struct(&[VERSION, Optional(&Unsigned), Bool])),
    (23, TableId::Revocations, NOTHING),
    (32, TableId::Enrolments, ENROLMENT),
    (33, TableId::HostInstances, HOST_INSTANCE),
    (34, TableId::VerifiedMembership, VERIFIED_MEMBERSHIP),
    (35, TableId::HostVolumes, HOST_VOLUME),
];

pub(super) const CLUSTER_SPACE: u8 = 1;

/// The one row that every feature shared, with the table that each of its fields has gone to.
pub(super) const CLUSTER: &[(TableId, Shape)] = &[
    (TableId::Cluster, ID),
    (TableId::Cluster, Unsigned),
    (TableId::Cluster, VERSION),
    (TableId::Cluster, Struct(&[Unsigned, VERSION, Unsigned])),
    (TableId::Cluster, TIMING),
    (TableId::LastSync, TEXTS),
    (TableId::Cluster, Unsigned),
    (TableId::NodeCounts, Unsigned),
    (TableId::WorkloadCounts, Unsigned),
    (TableId::VolumeCounts, Unsigned),
    (TableId::AuditHead, Struct(&[Unsigned, HASH])),
    (TableId::AuditHead, Unsigned),
    (TableId::Controllers, MEMBERSHIP),
    (TableId::Controllers, Optional(&Enum(&[&[KEY], &[KEY]]))),
    (TableId::Controllers, List(&KEY)),
    (TableId::LastSync, Map(&KEY, &HASH)),
    (TableId::Cluster, Optional(&DURATION)),
    (TableId::Vault, WRAPS),
    (TableId::Vault, Unsigned),
    (TableId::Vault, Unsigned),
    (TableId::Vault, Bool),
    (TableId::SecretCounts, Unsigned),
    (TableId::JoinSettings, plain(3)),
    (TableId::JoinSettings, Optional(&HELD_KEY)),
    (TableId::JoinSettings, SIGNING_KEYS),
    (TableId::JoinSettings, Optional(&Tuple(&[HELD_KEY, TIER]))),
    (TableId::JoinSettings, Unsigned),
    (TableId::Ingress, Unsigned),
    (TableId::Ingress, Optional(&Tuple(&[Text, ENCRYPTED]))),
    (TableId::Queue, Unsigned),
    (TableId::Queue, Unsigned),
    (TableId::Queue, Unsigned),
    (TableId::Queue, Unsigned),
    (TableId::Queue, DURATION),
];

// Log entries.
const TRUST_COMMAND: Shape = Enum(&[
    &[PEER_LIST, TEXTS, Bool],
    &[PEER_LIST, KEY],
    &[PEER_ENTRY],
    &[SELECTOR],
    &[KEY],
    &[Text],
    &[Text, KEY],
    &[KEY, TIER, Bool],
]);
const NODE_COMMAND: Shape = Enum(&[
    &[KEY, KEY, Text, TIER],
    &[KEY, FACTS],
    &[KEY, PRESENCE],
    &[KEY, Optional(&HOLD)],
    &[TIMING],
    &[KEY, LABELS, TEXTS],
    &[KEY],
    &[KEY, Unsigned, Bool],
]);
const WORKLOAD_COMMAND: Shape = Enum(&[
    &[List(&SPEC), Bool],
    &[Text, REPLICAS],
    &[Text],
    &[Text],
    &[Text],
    &[Text],
    &[Text, Unsigned, Text],
    &[Text, Unsigned],
]);
const INSTANCE_COMMAND: Shape = Enum(&[
    &[Unsigned, Text, Unsigned, Unsigned, KEY, SLICES],
    &[Unsigned, CAUSE],
    &[Unsigned, OUTCOME],
    &[Unsigned, Text],
    &[List(&Tuple(&[Unsigned, KEY]))],
    &[Unsigned],
]);
const AUDIT_COMMAND: Shape = Enum(&[&[Text, Text], &[CHECKPOINT]]);
const MEMBER_COMMAND: Shape =
    Enum(&[&[KEY, MEMBERSHIP, ENDORSED, WRAP], &[KEY], &[KEY], &[MEMBERSHIP, ENDORSED]]);
const RECOVERY_COMMAND: Shape =
    Enum(&[&[KEY, FENCES, List(&Struct(&[Unsigned, Text, Unsigned, Unsigned, SLICES]))], &[]]);
const ADMISSION_COMMAND: Shape = Enum(&[
    &[STUB],
    &[STUB],
    &[KEY, Enum(&[&[STUB], &[ID]])],
    &[HELD_KEY, DURATION],
    &[plain(3)],
    &[HELD_KEY, TIER],
    &[],
    &[Text, FEDERATION],
    &[Text],
]);
const DESIGNATE: Shape = Struct(&[Unsigned, Optional(&Tuple(&[Text, Unsigned, ENCRYPTED]))]);
const SECRET_WRITE: Shape = Struct(&[
    SECRET_NAME,
    Optional(&ENCRYPTED),
    Optional(&Unsigned),
    Optional(&TEXTS),
    Optional(&List(&KEY)),
    Bool,
]);
const SLOT: Shape = Enum(&[&[], &[], &[], &[SECRET_NAME]]);
const ROTATION_COMMAND: Shape = Enum(&[&[], &[WRAPS], &[List(&Tuple(&[SLOT, ENCRYPTED]))], &[WRAPS]]);
const SECRET_COMMAND: Shape = Enum(&[&[List(&SECRET_WRITE)], &[ROTATION_COMMAND]]);
const VOLUME_COMMAND: Shape = Enum(&[
    &[Text, KEY, Optional(&Text)],
    &[TEXTS, KEY],
    &[Text],
    &[Text, KEY],
    &[Text, KEY, Unsigned],
    &[Text, Unsigned, GRANT],
    &[Text, SIGNED],
]);
const RETIRE_COMMAND: Shape =
    Enum(&[&[KEY, Bool, Optional(&Unsigned), DURATION], &[KEY, SIGNED], &[KEY], &[KEY]]);
const CUTOVER_COMMAND: Shape = Enum(&[
    &[Text, HASH, Unsigned, List(&Tuple(&[SUBJECT, Optional(&DESTINATION)]))],
    &[Unsigned],
    &[plain(3), Unsigned, List(&Tuple(&[KEY, SIGNED]))],
    &[],
]);
const JOB_COMMAND: Shape = Enum(&[
    &[List(&Struct(&[JOB_KIND, List(&ORDER)]))],
    &[Unsigned],
    &[Optional(&Unsigned), Optional(&Unsigned), Optional(&DURATION)],
    &[Unsigned],
    &[Unsigned, Unsigned, KEY, SLICES],
    &[Unsigned, OUTCOME, JOB_RESULT],
    &[Unsigned, Unsigned],
    &[Unsigned],
    &[],
]);
const BLOB_COMMAND: Shape =
    Enum(&[&[List(&BLOB)], &[BLOB, Unsigned], &[BLOB, List(&KEY)], &[List(&BLOB)], &[BLOB]]);
const COMMAND: Shape = Enum(&[
    &[TRUST_COMMAND],
    &[NODE_COMMAND],
    &[WORKLOAD_COMMAND],
    &[INSTANCE_COMMAND],
    &[AUDIT_COMMAND],
    &[MEMBER_COMMAND],
    &[RECOVERY_COMMAND],
    &[ADMISSION_COMMAND],
    &[DESIGNATE],
    &[SECRET_COMMAND],
    &[VOLUME_COMMAND],
    &[RETIRE_COMMAND],
    &[Text, CUTOVER_COMMAND],
    &[JOB_COMMAND],
    &[BLOB_COMMAND],
    &[Enum(&[&[HASH], &[KEY]])],
]);
const ASKER: Shape = Struct(&[Text, Optional(&Struct(&[Unsigned, Unsigned, Unsigned]))]);
const FOUNDING: Shape = Struct(&[ID, List(&Tuple(&[KEY, Text])), Unsigned, Struct(&[WRAPS, HELD_KEY])]);
pub(super) const ENTRY: Shape = Struct(&[
    Unsigned,
    Unsigned,
    Enum(&[&[VERSION, Optional(&FOUNDING)], &[Unsigned, List(&Tuple(&[Optional(&ASKER), COMMAND]))]]),
]);
