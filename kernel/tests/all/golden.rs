//! The encoding is frozen. Each file under `tests/golden` holds what this version writes, a value a line.
//!
//! A released line never changes. To add lines, run the tests with `MOORLINE_BLESS=1` and read the diff.

mod entries;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::access::{Opening, StreamRequest};
use moorline_kernel::api::{CutoverState, Event, Principal, Reply, Request};
use moorline_kernel::base::codec::{self, DecodeError, Kind};
use moorline_kernel::base::{ClusterId, DataKey, Entropy, ErrorCode, Name, Sealed, Signed, Site};
use moorline_kernel::format::{Level, numbered, release_1};
use moorline_kernel::ledger::*;
use moorline_kernel::model::*;
use moorline_kernel::port::LogChunk;
use moorline_kernel::wire::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{facts, key};

const CLUSTER: ClusterId = ClusterId([7; 16]);
const SESSION: Session = Session { nonce: 1, boot: 2 };
const VERSION: Version = Version { epoch: 3, index: 4 };
const FENCE: Fence = Fence::new(5);
const JOB: JobId = JobId::new(7);
const TIME: Duration = Duration::from_millis(6500);

fn check<T: numbered::Value + PartialEq + Debug>(file: &str, kind: Kind, values: &[T]) {
    compare(file, values, |value| numbered::encode(kind, value), |bytes| numbered::decode(kind, bytes));
}

fn check_fixed<T: Serialize + DeserializeOwned + PartialEq + Debug>(file: &str, kind: Kind, values: &[T]) {
    compare(file, values, |value| codec::encode(kind, value), |bytes| codec::decode(kind, bytes));
}

#[expect(clippy::disallowed_methods, reason = "the test keeps its bytes in files")]
fn compare<T: PartialEq + Debug>(
    file: &str,
    values: &[T],
    encode: impl Fn(&T) -> Vec<u8>,
    decode: impl Fn(&[u8]) -> Result<T, DecodeError>,
) {
    let path = format!("tests/golden/{file}.hex");
    let written: Vec<_> = values.iter().map(|value| hex::encode(encode(value))).collect();
    if std::env::var_os("MOORLINE_BLESS").is_some() {
        std::fs::write(&path, written.join("\n") + "\n").unwrap();
    }
    let golden = std::fs::read_to_string(path).unwrap();
    assert_eq!(golden.lines().collect::<Vec<_>>(), written);
    for (line, value) in golden.lines().zip(values) {
        let mut bytes = hex::decode(line).unwrap();
        assert_eq!(decode(&bytes).as_ref(), Ok(value));
        assert!((0..bytes.len()).all(|end| decode(&bytes[..end]).is_err()));
        bytes[0] += 1;
        assert_eq!(decode(&bytes), Err(DecodeError::Version(bytes[0])));
    }
}

fn spec() -> Spec {
    let mut spec = Spec::new(Name::lossy("web"), RuntimeKind::Task(Name::lossy("serve"), None));
    (spec.move_after, spec.update.max_surge) = (Some(MoveAfter::Never), Some(2));
    spec.priority = Priority { level: -3, preempt: true, preemptible: false };
    let template = spec.template_mut();
    template.args = vec!["-v".into()];
    let PackageManifest { head, signatures, .. } = package();
    template.package = Some(Arc::new(PackageRef { head, signatures, blob: blob() }));
    template.env = [("A".into(), "b".into())].into();
    template.secrets = [("B".into(), SecretUse { name: secret(), file: true })].into();
    template.volumes = [Name::lossy("data")].into();
    template.ports = [(Name::lossy("http"), Some(80)), (Name::lossy("any"), None)].into();
    template.connects_to = ["db".parse().unwrap(), "cache:main".parse().unwrap()].into();
    template.resources = facts().capacity;
    (template.memory_limit, template.exclusive, template.lease) = (Some(9), true, Some(TIME));
    template.gpu = Some(GpuAsk { count: 1, millis: 250, memory: 1 << 30, models: vec!["A10".into()] });
    let rules = [
        "os == linux",
        "operator:a exists",
        "b not exists",
        "c < 1",
        "c <= 2",
        "c > 3",
        "probed:gpu.count >= 4",
    ];
    template.placement.require = rules.map(|rule| rule.parse().unwrap()).into();
    let placement = &mut template.placement;
    (placement.host, placement.spread_group) = (Some(Name::lossy("edge")), Some(Name::lossy("all")));
    (placement.together_with, placement.apart_from) = (vec![Name::lossy("cache")], vec![Name::lossy("db")]);
    placement.strategy = Some(Strategy::Spread);
    template.placement.prefer = vec!["zone not in a, b".parse().unwrap()];
    template.placement.spread = Some("zone".into());
    template.readiness = Some(Check::new(Probe::Http { port: Name::lossy("http"), path: "/".into() }).into());
    template.liveness = Some(Check::new(Probe::Command(vec!["true".into()])).into());
    spec
}

fn blob() -> Blob {
    Blob::of(b"blob")
}

fn package() -> PackageManifest {
    let list = [
        ("bin", Packed::Directory),
        ("bin/run", Packed::File { content: blob(), executable: true }),
        ("run", Packed::Link("bin/run".into())),
    ];
    let (entries, list) = (
        [(Name::lossy("linux"), "run".into())].into(),
        list.map(|(path, packed)| (path.into(), packed)).into(),
    );
    let mut manifest =
        PackageManifest::new(Name::lossy("app"), entries, ["MODE".into()].into(), list).unwrap();
    manifest.sign(&key(3));
    manifest
}

fn result() -> JobResult {
    let phases = [
        AttemptPhase::Download,
        AttemptPhase::Secret,
        AttemptPhase::Execute,
        AttemptPhase::Upload,
        AttemptPhase::Submit,
        AttemptPhase::Own(Name::lossy("link")),
    ];
    JobResult {
        output: Payload::of(b"out"),
        retry: Retry::After(TIME),
        phases: phases.map(|lap| (lap, TIME)).into(),
    }
}

fn secret() -> SecretName {
    "db/password".parse().unwrap()
}

/// As in release 1's entries.
fn header() -> Header {
    let digest = hex::decode("6810ca04a14b5b012a88c09dc2bdc27e42b0830d6ad757b79f065816dc058151").unwrap();
    Header {
        volume: VolumeId(1),
        revision: 2,
        pages: 1,
        entries: 4,
        bytes: 1,
        digest: digest.try_into().unwrap(),
    }
}

fn snapshot() -> SnapshotId {
    SnapshotId { name: Name::lossy("data"), number: 3, lineage: VolumeId(1) }
}

fn holdings() -> Holdings {
    Holdings {
        copies: [((Name::lossy("data"), VolumeId(1)), true)].into(),
        snapshots: [(snapshot(), Taken { time_ms: 1, bytes: 2 })].into(),
    }
}

fn manifest() -> Manifest {
    let contents = [
        ("", Content::Directory),
        ("a", Content::File { size: 1, segments: 1 }),
        ("b", Content::Symlink(b"a".into())),
        ("c", Content::HardLink(1)),
        ("d", Content::Fifo),
        ("e", Content::Socket),
    ];
    let entries = contents.map(|(path, content)| ManifestEntry {
        path: path.into(),
        mode: 0o750,
        owner: (3, 4),
        modified: (-1, 2),
        attributes: [(b"user.a".to_vec(), vec![1])].into(),
        content,
    });
    Manifest::new(VolumeId(1), 2, entries.into(), vec![Segment::new(0, b"x")]).unwrap()
}

fn duties() -> Vec<VolumeAssignment> {
    let receive = Part::Receive {
        from: key(1).id(),
        addrs: vec!["edge:1".parse().unwrap()],
        header: header(),
        session: SESSION,
    };
    let peer = key(1).id();
    let feed = || Feed { from: peer, addrs: vec!["edge:1".parse().unwrap()], id: VolumeId(2), fence: 3 };
    let parts = [
        Part::Create,
        Part::Write,
        Part::Lend(peer),
        receive,
        Part::Keep,
        Part::Delete,
        Part::Send { volume: VolumeId(2), to: peer, snapshot: true },
        Part::Mirror(feed()),
        Part::Store(snapshot(), feed()),
        Part::Serve(snapshot(), peer),
        Part::Restore(feed()),
        Part::Import,
        Part::Discard(snapshot()),
        Part::Release,
    ];
    parts
        .map(|part| VolumeAssignment {
            id: VolumeId(1),
            name: Name::lossy("data"),
            fence: 2,
            path: Some("/srv".into()),
            part,
        })
        .into()
}

fn receipt() -> Signed<VolumeReceipt> {
    key(2).sign(CLUSTER, &VolumeReceipt { header: header(), fence: 3 })
}

fn standings() -> Vec<(VolumeId, u64, VolumeProgress)> {
    let all = [
        VolumeProgress::Working(1),
        VolumeProgress::Failed("why".into()),
        VolumeProgress::Done,
        VolumeProgress::Listed(header()),
        VolumeProgress::Received(receipt()),
        VolumeProgress::Offering(1),
        VolumeProgress::CaughtUp,
        VolumeProgress::Refused("why".into()),
        VolumeProgress::Stored { bytes: 1, sent: 2 },
    ];
    all.map(|standing| (VolumeId(1), 2, standing)).into()
}

fn parting() -> Signed<Parting> {
    key(2).sign(CLUSTER, &Parting { removed: vec![FENCE] })
}

fn evidence() -> Signed<Evidence> {
    key(2).sign(CLUSTER, &Evidence { challenge: 1, writable: vec![(VolumeId(1), 2)], ready: vec![FENCE] })
}

fn slices() -> Vec<Slice> {
    vec![Slice { device: Name::lossy("GPU-1"), parts: Gpu::WHOLE / 4 }]
}

fn outcomes() -> Vec<Outcome> {
    let exits = [Exit::Code(1), Exit::Signal(9), Exit::failed("why"), Exit::LeaseExpired, Exit::Lost];
    let lacks = [
        Shortfall::Cpu,
        Shortfall::Memory,
        Shortfall::Custom(Name::lossy("n")),
        Shortfall::Port(1),
        Shortfall::Instances,
        Shortfall::Gpu,
        Shortfall::Apart(Name::lossy("db")),
        Shortfall::Repelled,
        Shortfall::Cache,
    ];
    let refusals = [
        Refusal::Runtime(RuntimeKind::Custom(Name::lossy("vm"))),
        Refusal::Rule("r".into()),
        Refusal::Owner("o".into()),
        Refusal::Withheld("w".into()),
        Refusal::Runtime(RuntimeKind::Handler(Name::lossy("resize"), None)),
        Refusal::Barred(Barred::Bare),
        Refusal::Barred(Barred::Unsigned),
        Refusal::Barred(Barred::Platform),
        Refusal::Barred(Barred::TooLarge),
        Refusal::Disk,
        Refusal::CannotStart("c".into()),
    ];
    let refused = refusals.into_iter().chain(lacks.map(Refusal::Room)).map(Outcome::Refused);
    refused
        .chain(exits.map(Outcome::Finished))
        .chain([Outcome::Stopped, Outcome::LeaseExpired, Outcome::Withdrawn])
        .collect()
}

#[test]
fn messages_keep_their_bytes() {
    let assignment = Assignment {
        attempt: Some(Arc::new(Attempt {
            after: None,
            scheduled_ms: None,
            job: JOB,
            number: 2,
            input: Payload::Blob(blob()),
            timeout: Some(TIME),
        })),
        gpus: slices(),
        fence: FENCE,
        workload: spec().name,
        replica: 1,
        template: spec().template,
        lease: Some(TIME),
    };
    let (host, session, run) = (key(2).id(), SESSION, vec![assignment]);
    let desired = Desired {
        host,
        session,
        base: Some(VERSION),
        version: VERSION,
        run,
        keep: vec![FENCE],
        forget: vec![],
        volumes: duties(),
        owed: Some(vec![FENCE]),
        withheld: vec![(FENCE, "why".into())],
        revocations: 1,
    };
    let activities = [
        Activity::Accepted,
        Activity::Starting,
        Activity::Ready,
        Activity::Unready("refused".into()),
        Activity::Backoff,
        Activity::Stopping,
    ];
    let observed = |activity| {
        let ports = [(Name::lossy("http"), 80)].into();
        (
            FENCE,
            Observed {
                progress: None,
                activity,
                restarts: 1,
                failures: 2,
                last_exit: Some(Exit::Lost),
                ports,
                result: Some(Box::new(result())),
            },
        )
    };
    let instances =
        activities.into_iter().chain(outcomes().into_iter().map(Activity::Over)).map(observed).collect();
    let vitals = Vitals {
        cpu_percent: 1.5,
        disk_free: 2,
        version: "v".into(),
        extra: [("ab".into(), 3.0)].into(),
        ..Vitals::default()
    };
    let heartbeat = Heartbeat {
        session,
        seq: 8,
        received: VERSION,
        routes: 3,
        membership: VERSION,
        presence: Presence::Restarting { grace: TIME },
        report: Some(Report {
            follows: None,
            number: 9,
            stored: VERSION,
            store_failing: true,
            instances,
            volumes: standings(),
            parting: Some(parting()),
            packages: vec![blob().digest],
            holdings: holdings(),
        }),
        vitals: Some(Box::new(vitals)),
    };
    let down = [
        ToHost::Hello { leadership: VERSION, recovery: 2, nonce: 1, chain: chain() },
        ToHost::Standby,
        ToHost::Desired(key(1).sign(CLUSTER, &desired)),
        ToHost::Ack(Ack {
            session,
            report: 9,
            trusted: true,
            presence: Some(Presence::Offline),
            interval: TIME,
        }),
        ToHost::Lease { session, seq: 8, fences: vec![FENCE] },
        ToHost::ReadLogs { id: 1, fence: FENCE, offset: 2 },
        ToHost::Chain(chain()),
        ToHost::Invite(membership()),
        ToHost::Survey,
        ToHost::Verdict { session, result: Err(ErrorCode::InvitationUsed.with("why")) },
        ToHost::Routes(routes()),
        ToHost::Revoked(host),
        ToHost::Duplicate(Site(1)),
        ToHost::Challenge(1),
        ToHost::GrantsStand { session, grants: vec![(VolumeId(1), 2)] },
        ToHost::Secrets {
            session,
            grants: vec![
                (
                    FENCE,
                    Ok(SealedSecrets::new(
                        host,
                        FENCE,
                        &[("B".into(), b"x".to_vec().into())].into(),
                        [1; 32],
                    )),
                ),
                (FENCE, Err("why".into())),
            ],
        },
    ];
    let up = [
        ToController::Knock(VERSION),
        ToController::NotEnrolled,
        ToController::Description(key(2).sign(
            CLUSTER,
            &Description {
                session,
                facts: Facts { level: Some(Level::NUMBERED), ..facts() },
                addr: "edge:1".parse().ok(),
                listening: vec!["[::1]:2".parse().unwrap()],
                opener: key(2).opener().id(),
            },
        )),
        ToController::Heartbeat(heartbeat),
        ToController::Logs { id: 1, chunk: LogChunk { offset: 2, bytes: b"hi".to_vec(), marks: None } },
        ToController::Accept(key(2).sign(CLUSTER, &membership())),
        ToController::Inventory { session, held: vec![FENCE], assignments: desired.run },
        ToController::Superseded { epoch: 1 },
        ToController::Join { session, pass: token().pass, proof: token().prove(CLUSTER, host) },
        ToController::NeedSecrets { session, fences: vec![FENCE] },
        ToController::Evidence(evidence()),
    ];
    check("to-host", Kind::Message, &down.map(Message::ToHost));
    check("to-controller", Kind::Message, &up.map(Message::ToController));
}

fn routes() -> Routes {
    let (host, ports) = (key(2).id(), [(Name::lossy("http"), 80)].into());
    let notice = Notice {
        workload: spec().name,
        replica: 1,
        host,
        machine: host,
        addrs: vec!["edge:1".parse().unwrap()],
        ports,
        shards: None,
    };
    let topics = [Topic::Ingress, Topic::Callers(spec().name), Topic::Instances(spec().name)]
        .map(|topic| (topic, FENCE));
    let entries = topics.into_iter().zip([Route::Gone, Route::AsBefore, Route::Listed(notice)]).collect();
    Routes {
        session: SESSION,
        base: Some(1),
        number: 2,
        entries,
        ingress: Some((spec().name, Sealed::new(host, "p", b"x", [1; 32]))),
    }
}

fn token() -> Token {
    let offer = Offer { name: Some(spec().name), tier: Tier::Paired, expires_ms: 9, uses: 2 };
    Token::new(CLUSTER, &key(1), &key(3), vec![(key(1).id(), vec!["edge:1".parse().unwrap()])], Some(offer))
}

#[test]
fn tokens_and_the_openings_of_streams_keep_their_bytes() {
    check_fixed("token", Kind::Token, &[token()]);
    check_fixed("package", Kind::Package, &[package()]);
    check_fixed(
        "opening",
        Kind::Stream,
        &[
            StreamRequest::Connect(Opening {
                instance: FENCE,
                port: Name::lossy("http"),
                caller: Some(FENCE),
            }),
            StreamRequest::Fetch(header()),
            StreamRequest::Read { blob: blob(), fence: Some(FENCE) },
            StreamRequest::Copy { id: VolumeId(1), fence: 2 },
            StreamRequest::Export(snapshot()),
            StreamRequest::Import(VolumeId(1)),
        ],
    );
    check_fixed("manifest", Kind::Stream, &Vec::from_iter(manifest().pages()));
}

fn membership() -> Membership {
    let seat = Member { since: VERSION, addr: "edge:1".parse().ok() };
    Membership { version: VERSION, recovery: 2, members: [(key(1).id(), seat)].into() }
}

fn chain() -> Chain {
    Chain { cluster: CLUSTER, links: vec![membership().endorsed_by(&key(1), CLUSTER)] }
}

fn caller() -> Caller {
    Caller { node: key(1).id(), call: CallKey { boot: 1, seq: 3, floor: 2 }, operator: None }
}

#[test]
fn messages_between_controllers_keep_their_bytes() {
    let seeds = vec![(key(2).id(), spec().name, Tier::Paired)];
    let messages = [
        ToPeerController::Ping(Ping {
            membership: VERSION,
            applied: Some(VERSION),
            stalled: true,
            addr: "edge:1".parse().ok(),
            seeds,
            lacking: 2,
            level: Level::NUMBERED,
        }),
        ToPeerController::Log(vec![1]),
        ToPeerController::Call {
            caller: caller(),
            principal: Principal::administrator("who"),
            request: serde_json::to_vec(&Request::Stop { workload: spec().name }).unwrap(),
        },
        ToPeerController::Answer { caller: caller(), reply: Ok(Reply::Done) },
        ToPeerController::Events { events: vec![Event::missed(1)], batch: 2 },
        ToPeerController::Fetch,
        ToPeerController::Page(Page {
            snapshot: 7,
            number: 1,
            rows: vec![Row { key: vec![1], value: vec![2] }],
            last: true,
        }),
        ToPeerController::NextPage { snapshot: 7, number: 2 },
        ToPeerController::Chunk { message_id: 1, length: 3, offset: 2, bytes: vec![4] },
        ToPeerController::Got { message_id: 1, offset: 2 },
        ToPeerController::Holding(vec![(blob(), VERSION)]),
    ];
    let relayed = [
        Message::ToSeed(key(2).id(), ToHost::Standby),
        Message::FromSeed(key(2).id(), ToController::NotEnrolled),
        Message::Probe(1),
        Message::Echo(1),
        Message::Inquiry(CLUSTER),
        Message::Standing(Standing { epoch: 1, votes: true, leader: Some(key(1).id()) }),
    ];
    let messages =
        messages.into_iter().map(|message| Message::ToPeerController { cluster: CLUSTER, epoch: 1, message });
    check("to-peer-controller", Kind::Message, &messages.chain(relayed).collect::<Vec<_>>());
}
