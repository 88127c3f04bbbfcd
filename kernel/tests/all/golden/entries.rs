//! What the log holds.

use super::*;

fn entries() -> Vec<Entry> {
    let (node, addr, workload) = (key(2).id(), || "edge:1".parse().unwrap(), || spec().name);
    let list = PeerList::new(vec![PeerEntry::FirstUse { addr: addr(), tier: Tier::Paired }]).unwrap();
    let trust = [
        TrustCommand::SetPeers { list: list.clone(), keep: vec![addr()], prune_invited: true },
        TrustCommand::Dismiss(node),
        TrustCommand::SetPeersFromFile { list, watcher: node },
        TrustCommand::AddPeer(PeerEntry::Keyed { addr: Some(addr()), key: node, tier: Tier::Pinned }),
        TrustCommand::RemovePeer(Selector::Key(node)),
        TrustCommand::Forget(addr()),
        TrustCommand::Answered { addr: addr(), key: node },
        TrustCommand::SetTier { node, tier: Tier::Discovered, seen: true },
    ];
    let nodes = [
        NodeCommand::RegisterSeed { node, owner: node, name: workload(), tier: Tier::Paired },
        NodeCommand::Describe { node, facts: Box::new(Facts { level: None, ..facts() }) },
        NodeCommand::SetPresence { node, presence: Presence::Online },
        NodeCommand::SetHold { node, hold: Some(Hold::Draining { deadline: TIME }) },
        NodeCommand::Label { node, set: facts().labels, remove: vec!["rack".into()] },
        NodeCommand::Revoke(node),
        NodeCommand::Arrive { node, site: Site(1), vouched: true },
        NodeCommand::SetTiming(Timing { move_after: MoveAfter::Silence(TIME), lease: TIME }),
    ];
    let workloads = [
        WorkloadCommand::Apply { terms: None, specs: vec![spec()], force: true },
        WorkloadCommand::Scale { workload: workload(), replicas: Replicas::EveryHost },
        WorkloadCommand::Stop { workload: workload() },
        WorkloadCommand::Start { workload: workload() },
        WorkloadCommand::Unload { workload: workload() },
        WorkloadCommand::Rollback { workload: workload() },
        WorkloadCommand::Abandon { workload: workload(), revision: 2, reason: "why".into() },
        WorkloadCommand::Settle { workload: workload(), revision: 2 },
    ];
    let instances = [
        InstanceCommand::Place {
            fence: FENCE,
            workload: workload(),
            replica: 1,
            revision: 2,
            node,
            gpus: slices(),
        },
        InstanceCommand::Preempt { fence: FENCE, by: workload() },
        InstanceCommand::Move(vec![(FENCE, node)]),
        InstanceCommand::Stay(FENCE),
        InstanceCommand::Stop { fence: FENCE, cause: Cause::Rebalanced },
        InstanceCommand::Stop { fence: FENCE, cause: Cause::Failing },
        InstanceCommand::End { fence: FENCE, outcome: Outcome::Stopped },
    ];
    let (data_key, entropy) = (DataKey::new([1; 32]), &mut Entropy::new(&[2; 32]));
    let entitlement = token().pass.entitlement(token().pass.terms().unwrap());
    let Entitlement::Invitation(stub) = entitlement.clone() else { panic!() };
    let keys = vec![serde_json::from_value(serde_json::json!({"key": node, "until_ms": 3})).unwrap()];
    let admission = [
        AdmissionCommand::Invite(stub.clone()),
        AdmissionCommand::Revoke(stub),
        AdmissionCommand::Redeem { node, entitlement },
        AdmissionCommand::Redeem { node, entitlement: Entitlement::Secret(token().id()) },
        AdmissionCommand::Rotate { key: HeldKey::new(&data_key, entropy), grace: TIME },
        AdmissionCommand::SetPolicy(JoinPolicy::Both),
        AdmissionCommand::SetSecret { key: HeldKey::new(&data_key, entropy), tier: Tier::Paired },
        AdmissionCommand::WipeSecret,
        AdmissionCommand::Import {
            name: workload(),
            federation: Federation { cluster: CLUSTER, keys, tier: Tier::Pinned },
        },
        AdmissionCommand::Unfederate(workload()),
    ];
    let designate =
        Designate { after: 1, holder: Some((workload(), 2, data_key.encrypt("p", b"x", entropy))) };
    let (value, wraps) = (data_key.encrypt("p", b"x", entropy), || {
        [(node, data_key.wrap(node, &mut Entropy::new(&[2; 32])))].into()
    });
    let slots = [Slot::SigningKey, Slot::JoinSecret, Slot::Ingress, Slot::Secret(secret())];
    let rotation = [
        RotationCommand::Ask,
        RotationCommand::Begin(wraps()),
        RotationCommand::Move(slots.map(|slot| (slot, value.clone())).into()),
        RotationCommand::Finish(wraps()),
    ];
    let write = SecretWrite {
        name: secret(),
        value: Some(value),
        if_revision: Some(1),
        workloads: Some([workload()].into()),
        hosts: Some([node].into()),
        roll: true,
        if_unused: None,
    };
    let grant = Box::new(Grant { session: SESSION, header: header(), addrs: vec![addr()] });
    let volumes = [
        VolumeCommand::Create { name: workload(), node, path: Some("/srv".into()) },
        VolumeCommand::Move { names: vec![workload()], to: node },
        VolumeCommand::Delete(workload()),
        VolumeCommand::Reclaim { name: workload(), node },
        VolumeCommand::Done { name: workload(), node, fence: 2 },
        VolumeCommand::Grant { name: workload(), fence: 2, grant },
        VolumeCommand::Consume { name: workload(), receipt: receipt() },
    ];
    let retire = [
        RetireCommand::Begin { node, lost: true, if_generation: Some(1), deadline: TIME },
        RetireCommand::Release { node, receipt: parting() },
        RetireCommand::Finish(node),
        RetireCommand::Forget(node),
    ];
    let edits = vec![
        (Subject::Volume(workload()), Some(Destination { to: node, from: Some((node, "/srv".into())) })),
        (Subject::Workload(workload()), None),
    ];
    let cutover = [
        CutoverCommand::Edit {
            mutation: workload(),
            digest: moorline_kernel::base::Digest([3; 32]),
            revision: 1,
            edits,
        },
        CutoverCommand::Start { revision: 2 },
        CutoverCommand::Advance {
            from: CutoverState::Draining,
            challenge: 1,
            evidence: vec![(node, evidence())],
        },
        CutoverCommand::Delete,
    ];
    let seats = [
        MemberCommand::Add {
            node,
            membership: membership(),
            link: chain().links.remove(0),
            wrap: data_key.wrap(node, entropy),
        },
        MemberCommand::Promoted(node),
        MemberCommand::Remove(node),
        MemberCommand::Amend { membership: membership(), link: chain().links.remove(0) },
    ];
    let unknown =
        vec![Adoptee { fence: FENCE, workload: workload(), replica: 1, revision: 2, gpus: slices() }];
    let recovery = [RecoveryCommand::Adopt { node, held: vec![FENCE], unknown }, RecoveryCommand::Finish];
    let (kind, order) = JobKind::of(spec());
    let order = Order {
        input: Payload::of(b"in"),
        attempts: Some(2),
        timeout: Some(TIME),
        delay: TIME,
        key: Some("k".into()),
        ..order
    };
    let ends = [Retry::Unsaid, Retry::Never, Retry::Passing].map(|retry| JobCommand::End {
        fence: FENCE,
        outcome: Outcome::Finished(Exit::Code(1)),
        result: JobResult { retry, ..result() },
    });
    let jobs = [
        JobCommand::Submit(vec![Submission { kind, orders: vec![order] }]),
        JobCommand::Cancel(JOB),
        JobCommand::SetLimits { capacity: Some(1), keep: Some(2), keep_for: Some(TIME) },
        JobCommand::Wake(JOB),
        JobCommand::Claim { job: JOB, fence: FENCE, node, gpus: slices() },
        JobCommand::Preempt { fence: FENCE, by: JOB },
        JobCommand::Condemn(JOB),
        JobCommand::PruneByWallClock,
    ];
    let blobs = [
        BlobCommand::Announce(vec![blob()]),
        BlobCommand::Offer { blob: blob(), fence: FENCE },
        BlobCommand::Stored { blob: blob(), holders: [node].into() },
        BlobCommand::Drop(vec![blob()]),
    ];
    let asker = || Some(Asker { actor: "who".into(), call: Some(caller().call), operator: None });
    let commands = (trust.into_iter().map(Command::Trust))
        .chain(nodes.map(Command::Node))
        .chain(workloads.map(Command::Workload))
        .chain(instances.map(Command::Instance))
        .chain(seats.map(Command::Member))
        .chain(volumes.map(Command::Volume))
        .chain(retire.map(Command::Retire))
        .chain(cutover.map(|command| Command::Cutover(workload(), command)))
        .chain(recovery.map(Command::Recovery))
        .chain(admission.map(Command::Admission))
        .chain([Command::Ingress(designate), Command::Secret(SecretCommand::Write(vec![write]))])
        .chain(rotation.map(SecretCommand::Rotation).map(Command::Secret))
        .chain([Command::Audit(AuditCommand::Refused { subject: "s".into(), detail: "d".into() })])
        .chain(jobs.into_iter().chain(ends).map(Command::Job))
        .chain(blobs.map(Command::Blob))
        .chain([Revocation::Package(blob().digest), Revocation::Signer(node)].map(Command::RevokeCode));
    let keys = Box::new(FirstKeys::new([(node, node)].into_iter(), entropy));
    let founding =
        Some(Founding { cluster: CLUSTER, controllers: vec![(node, workload())], audit_span: 4, keys });
    let bodies = commands.map(|command| Body::Commands { seq: 1, commands: vec![(asker(), command)] });
    let entry = |body| Entry { leadership: 1, time_ms: 2, body };
    [Body::Begin { after: VERSION, founding }].into_iter().chain(bodies).map(entry).collect()
}

/// Those that release 1 did not have.
fn newer_commands() -> Vec<Command> {
    let node = key(2).id();
    let name = || Name::lossy("data");
    let addrs = || vec!["edge:1".parse().unwrap()];
    let volumes = [
        VolumeCommand::Route { name: name(), fence: 2, addrs: addrs() },
        VolumeCommand::Freeze(vec![(name(), 2)]),
        VolumeCommand::Refuse { volumes: vec![(name(), 2)], why: "why".into() },
        VolumeCommand::Thaw(vec![(name(), 2)]),
        VolumeCommand::Remove { name: name(), copy: Some(VolumeId(1)), now: true },
        VolumeCommand::TakeOn { name: name(), node, copy: VolumeId(1) },
        VolumeCommand::Import { name: name(), node },
        VolumeCommand::Restore { snapshot: snapshot(), to: node },
        VolumeCommand::Stock { node, found: holdings(), gone: Holdings::default() },
    ];
    let snapshots = [
        SnapshotCommand::Take { name: name(), on: node, for_export: true },
        SnapshotCommand::Route(snapshot(), addrs()),
        SnapshotCommand::Stored { id: snapshot(), bytes: 1, sent: 2 },
        SnapshotCommand::Abandon { id: snapshot(), why: "why".into() },
        SnapshotCommand::Remove(snapshot()),
        SnapshotCommand::Discarded(snapshot()),
        SnapshotCommand::Schedule { name: name(), every: Some(TIME), keep: 2 },
    ];
    let removal = SecretWrite {
        name: secret(),
        value: None,
        if_revision: None,
        workloads: None,
        hosts: None,
        roll: false,
        if_unused: Some(true),
    };
    let others = [
        Command::RaiseLevel(Level::NUMBERED),
        Command::Tick { passed: TIME, finished_jobs: 1 },
        Command::RevokeFiles { package: blob().digest, files: package().head.list },
        Command::Node(NodeCommand::Evacuate { node, deadline: TIME }),
        Command::Job(JobCommand::Prune),
        Command::Job(JobCommand::GiveUp(JOB)),
        Command::Secret(SecretCommand::Write(vec![removal])),
    ];
    let value = DataKey::new([1; 32]).encrypt("state", b"x", &mut Entropy::new(&[2; 32]));
    let changes = vec![
        (EntryName::Value("a".into()), Some(value)),
        (EntryName::Reminder("b".into()), None),
        (EntryName::Call([3; 16]), None),
    ];
    let writes = vec![KeyWrite { key: b"k".to_vec().into(), changes, wake_ms: Some(4) }];
    let batches = vec![StateBatch { fence: FENCE, after: 1, tag: 2, writes }];
    let state = [StateCommand::Write { machine: node, batches }, StateCommand::Remove(name())];
    let grant = OperatorGrant {
        name: name(),
        role: OperatorRole::Deploy,
        prefix: Some(name()),
        token_expires_ms: 3,
        expires_ms: Some(4),
    };
    let operators = [
        OperatorCommand::Invite(node, grant),
        OperatorCommand::Login { token: node, key: node },
        OperatorCommand::Revoke(name()),
    ];
    let job = Box::new(Before::default().job(&spec()));
    let gates = [GateCommand::Proceed, GateCommand::Run(job), GateCommand::Conclude];
    let daily = [
        Command::Workload(WorkloadCommand::Restart { workload: name(), replica: Some(1) }),
        Command::Workload(WorkloadCommand::Promote { workload: name() }),
        Command::Audit(AuditCommand::Exec { subject: "s".into(), command: "c".into(), host: node }),
    ];
    (others.into_iter())
        .chain(volumes.map(Command::Volume))
        .chain(snapshots.map(Command::Snapshot))
        .chain(state.map(Command::State))
        .chain(operators.map(Command::Operator))
        .chain(gates.map(|command| Command::Gate(name(), command)))
        .chain(daily)
        .collect()
}

#[test]
fn log_entries_keep_their_bytes() {
    let mut entries = entries();
    for command in newer_commands() {
        let body = Body::Commands { seq: 1, commands: vec![(None, command)] };
        entries.push(Entry { leadership: 1, time_ms: 2, body });
    }
    check("entries", Kind::Entry, &entries);
}

#[test]
fn every_kind_of_entry_that_release_1_wrote_reads_as_the_same_value() {
    let old = include_str!("../../golden/release-1/entries.hex");
    assert_eq!(old.lines().count(), entries().len());
    for (line, entry) in old.lines().zip(entries()) {
        let bytes = hex::decode(line).unwrap();
        let converted = release_1::convert_entry(&bytes).unwrap();
        assert_eq!(numbered::decode(Kind::Entry, &converted), Ok(entry));
        assert!((0..bytes.len()).all(|end| release_1::convert_entry(&bytes[..end]).is_err()));
    }
}
