//! Rules 5 and 12 of `docs/trust.md`, and 1 and 2 of `docs/joining.md`: what each side checks of the other's signed messages.

use std::sync::Arc;

use moorline_kernel::api::{AdmissionRequest, Reply, Request};
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::base::{ClusterId, Identity, Name, Now, Site};
use moorline_kernel::model::{
    Assignment, Chain, Fence, Outcome, Refusal, RuntimeKind, Shortfall, Spec, Tier, Token, Version,
};
use moorline_kernel::port::*;
use moorline_kernel::protocol::Protocol;
use moorline_kernel::wire::*;
use moorline_kernel::{Config, ControllerConfig, Founder, HostConfig, Kernel};

use crate::{facts, key};

const CLUSTER: ClusterId = ClusterId([7; 16]);
const CONTROLLER: u8 = 1;
const HOST: u8 = 2;
const STRANGER: u8 = 3;

/// One kernel on ports that never fail, with a connection to each key under that key's number.
struct Bench {
    kernel: Kernel,
    index: u64,
    sent: Vec<Message>,
    started: Vec<u64>,
    reply: Option<Reply>,
}

impl Bench {
    fn new(me: u8) -> Self {
        Self::with(me, None)
    }

    fn with(me: u8, token: Option<Token>) -> Self {
        let host = HostConfig {
            packages: vec![],
            facts: facts(),
            controllers: Vec::from_iter(token.is_none().then(|| (key(CONTROLLER).id(), None))),
            token,
            discovers: false,
            named: true,
            admit: Some(Arc::new(|work| if work.replica() == 13 { Err("unlucky".into()) } else { Ok(()) })),
            survivors: vec![],
        };
        let founders = Vec::from_iter((me == CONTROLLER).then(|| Founder::new(&key(me), Name::lossy("c"))));
        let (controller, host) = (
            ControllerConfig {
                blobs: vec![],
                founders,
                audit_span: 64,
                piece_bytes: 4096,
                page_bytes: 4096,
                hooks: Default::default(),
            },
            (me == HOST).then_some(host),
        );
        let config = Config {
            identity: key(me),
            site: Site(0),
            protocol: Protocol::CURRENT,
            entropy: [0; 32],
            controller,
            host,
            seeds: vec![],
        };
        let kernel = Kernel::new(Now::default(), config, &Records::new()).unwrap();
        let mut bench = Self { kernel, index: 0, sent: vec![], started: vec![], reply: None };
        bench.handle(Input::Log(LogEvent::Leading { term: 1 }));
        for peer in [CONTROLLER, HOST, STRANGER] {
            bench.handle(Input::Net(NetEvent::Connected {
                conn: ConnId(peer.into()),
                peer: key(peer).id(),
                site: Site(0),
                dial: None,
            }));
        }
        bench.sent.clear();
        bench
    }

    fn handle(&mut self, input: Input) {
        self.kernel.handle(Now::default(), input);
        self.kernel.flush(Now::default());
        while let Some(effect) = self.kernel.poll_effect() {
            match effect {
                Effect::Store(_) => self.handle(Input::Store(StoreEvent::Durable)),
                Effect::Log(LogCommand::Propose(bytes)) => {
                    self.index += 1;
                    self.handle(Input::Log(LogEvent::Committed { index: self.index, bytes }));
                }
                Effect::Log(LogCommand::Confirm { id, .. }) => {
                    self.handle(Input::Log(LogEvent::Confirmed { id, leading: true }))
                }
                Effect::Net(NetCommand::Send { bytes, .. }) => {
                    self.sent.push(Protocol::CURRENT.read(&bytes).unwrap())
                }
                Effect::Runtime { command: RuntimeCommand::Start(launch), .. } => {
                    self.started.push(launch.run.fence.get())
                }
                Effect::Reply { reply, .. } => self.reply = reply.ok(),
                _ => {}
            }
        }
    }

    fn receive(&mut self, from: u8, message: Message) {
        let bytes = Protocol::CURRENT.frame(None, codec::encode(Kind::Message, &message));
        self.handle(Input::Net(NetEvent::Received { conn: ConnId(from.into()), bytes }));
    }

    /// Returns the session, if the host takes the greeting up.
    fn greet(&mut self, from: u8, cluster: ClusterId, reign: u64) -> Option<Session> {
        self.sent.clear();
        self.receive(
            from,
            Message::ToHost(ToHost::Hello {
                reign: at(reign),
                recovery: 0,
                nonce: reign,
                chain: Chain { cluster, links: vec![] },
            }),
        );
        let Message::ToController(ToController::Description(signed)) = self.sent.first()? else {
            return None;
        };
        Some(signed.open(key(HOST).id(), cluster).unwrap().session)
    }

    fn assign(&mut self, from: u8, signer: &Identity, cluster: ClusterId, desired: &Desired) {
        self.receive(from, Message::ToHost(ToHost::Desired(signer.sign(cluster, desired))));
    }
}

fn at(index: u64) -> Version {
    Version { epoch: 0, index }
}

fn desired(session: Session, version: u64, fence: u64, edit: impl FnOnce(&mut Spec)) -> Desired {
    let mut spec = Spec::new(Name::lossy("web"), RuntimeKind::Process);
    edit(&mut spec);
    let (workload, template) = (spec.name, spec.template);
    let run = vec![Assignment {
        attempt: None,
        fence: Fence::new(fence),
        workload,
        replica: fence as u32,
        template,
        lease: None,
        gpus: vec![],
    }];
    Desired {
        host: key(HOST).id(),
        session,
        base: None,
        version: at(version),
        run,
        keep: vec![],
        forget: vec![],
        volumes: vec![],
        owed: None,
    }
}

#[test]
fn rule_12_a_stranger_is_told_only_that_the_host_is_not_enrolled() {
    let mut host = Bench::new(HOST);
    assert_eq!(host.greet(STRANGER, CLUSTER, 1), None);
    host.receive(STRANGER, Message::ToHost(ToHost::ReadLogs { id: 1, fence: Fence::new(1), offset: 0 }));
    assert_eq!(host.sent, [Message::ToController(ToController::NotEnrolled)]);
}

#[test]
fn rule_12_a_host_keeps_to_one_cluster_and_its_latest_reign() {
    let mut host = Bench::new(HOST);
    assert!(host.greet(CONTROLLER, CLUSTER, 5).is_some());
    assert_eq!(host.greet(CONTROLLER, ClusterId([8; 16]), 6), None);
    assert_eq!(host.greet(CONTROLLER, CLUSTER, 4), None);
}

#[test]
fn rule_12_a_host_checks_sender_signer_cluster_addressee_and_session() {
    let mut host = Bench::new(HOST);
    let (old, session) =
        (host.greet(CONTROLLER, CLUSTER, 1).unwrap(), host.greet(CONTROLLER, CLUSTER, 2).unwrap());
    let (good, controller) = (desired(session, 5, 1, |_| {}), &key(CONTROLLER));
    host.assign(STRANGER, controller, CLUSTER, &good);
    host.assign(CONTROLLER, &key(STRANGER), CLUSTER, &good);
    host.assign(CONTROLLER, controller, ClusterId([8; 16]), &good);
    host.assign(CONTROLLER, controller, CLUSTER, &Desired { host: key(STRANGER).id(), ..good.clone() });
    host.assign(CONTROLLER, controller, CLUSTER, &Desired { session: old, ..good.clone() });
    assert_eq!(host.started, [0; 0]);
    host.assign(CONTROLLER, controller, CLUSTER, &good);
    assert_eq!(host.started, [1]);
}

#[test]
fn rule_12_a_replayed_stale_or_gapped_assignment_does_nothing() {
    let mut host = Bench::new(HOST);
    let session = host.greet(CONTROLLER, CLUSTER, 1).unwrap();
    let gapped = Desired { base: Some(at(6)), ..desired(session, 7, 4, |_| {}) };
    for desired in
        [(5, 1), (5, 2), (4, 3)].map(|(v, fence)| desired(session, v, fence, |_| {})).iter().chain([&gapped])
    {
        host.assign(CONTROLLER, &key(CONTROLLER), CLUSTER, desired);
    }
    assert_eq!(host.started, [1]);
}

#[test]
fn rule_12_a_host_refuses_what_it_cannot_run_and_says_why() {
    let gpu = || RuntimeKind::Custom(Name::lossy("gpu"));
    type Change<'a> = &'a dyn Fn(&mut Spec);
    let cases: [(u64, Change, Refusal); 4] = [
        (1, &|spec| spec.template_mut().runtime = gpu(), Refusal::Runtime(gpu())),
        (
            1,
            &|spec| spec.template_mut().placement.require.push("os == macos".parse().unwrap()),
            Refusal::Rule("os == macos".into()),
        ),
        (1, &|spec| spec.template_mut().resources.cpu_millis = 1001, Refusal::Room(Shortfall::Cpu)),
        (13, &|_| {}, Refusal::Owner("unlucky".into())),
    ];
    for (fence, edit, refusal) in cases {
        let mut host = Bench::new(HOST);
        let session = host.greet(CONTROLLER, CLUSTER, 1).unwrap();
        host.assign(CONTROLLER, &key(CONTROLLER), CLUSTER, &desired(session, 5, fence, edit));
        let Some(Message::ToController(ToController::Heartbeat(beat))) = host.sent.pop() else { panic!() };
        assert_eq!(beat.report.unwrap().instances[0].1.activity, Activity::Over(Outcome::Refused(refusal)));
        assert_eq!(host.started, [0; 0]);
    }
}

#[test]
fn rule_5_a_description_counts_only_fresh_and_under_the_nodes_own_signature() {
    let mut leader = Bench::new(CONTROLLER);
    leader.receive(HOST, Message::ToController(ToController::Knock(at(0))));
    let Some(Message::ToHost(ToHost::Hello { chain: Chain { cluster, .. }, nonce, .. })) = leader.sent.pop()
    else {
        panic!()
    };
    for (signer, nonce, learned) in [(STRANGER, nonce, false), (HOST, nonce ^ 1, false), (HOST, nonce, true)]
    {
        let description = Description {
            session: Session { nonce, boot: 1 },
            facts: facts(),
            addr: None,
            listening: vec![],
            opener: key(HOST).opener().id(),
        };
        leader.receive(
            HOST,
            Message::ToController(ToController::Description(key(signer).sign(cluster, &description))),
        );
        let request = Box::new(Request::Node { node: key(HOST).id().to_string() });
        leader.handle(Input::Call { id: CallId(1), actor: "test".into(), request });
        let Some(Reply::Nodes(nodes)) = leader.reply.take() else { panic!() };
        assert_eq!(nodes[0].name == "edge", learned);
    }
}

#[test]
fn joining_rule_1_a_token_is_shown_only_to_its_own_controllers_and_cluster_and_never_whole() {
    let token = Token::new(CLUSTER, &key(8), &key(9), vec![(key(CONTROLLER).id(), vec![])], None);
    let mut host = Bench::with(HOST, Some(token));
    for (from, cluster, shown) in
        [(STRANGER, CLUSTER, false), (CONTROLLER, ClusterId([8; 16]), false), (CONTROLLER, CLUSTER, true)]
    {
        host.greet(from, cluster, 1);
        assert_eq!(
            host.sent.iter().any(|sent| matches!(sent, Message::ToController(ToController::Join { .. }))),
            shown
        );
    }
    let sent = codec::encode(Kind::Message, &host.sent);
    assert!(!sent.windows(32).any(|bytes| bytes == key(9).secret()));
}

#[test]
fn joining_rule_2_a_proof_counts_for_one_key_in_one_cluster() {
    for (applicant, elsewhere, admitted) in
        [(STRANGER, false, false), (HOST, true, false), (HOST, false, true)]
    {
        let mut leader = Bench::new(CONTROLLER);
        leader.handle(Input::Advertise("a:1".parse().unwrap()));
        let mut call = |request| {
            leader.handle(Input::Call {
                id: CallId(1),
                actor: "test".into(),
                request: Box::new(Request::Admission(request)),
            });
            leader.reply.take().unwrap()
        };
        call(AdmissionRequest::NewSecret { tier: Tier::Paired });
        call(AdmissionRequest::SetPolicy("secret".parse().unwrap()));
        let Reply::Token(text) = call(AdmissionRequest::Secret) else { panic!() };
        let token: Token = text.as_str().parse().unwrap();

        leader.receive(HOST, Message::ToController(ToController::Knock(at(0))));
        let Some(Message::ToHost(ToHost::Hello { nonce, .. })) = leader.sent.pop() else { panic!() };
        let (session, cluster) = (Session { nonce, boot: 1 }, token.pass.issuer);
        let description = Description {
            session,
            facts: facts(),
            addr: None,
            listening: vec![],
            opener: key(HOST).opener().id(),
        };
        leader.receive(
            HOST,
            Message::ToController(ToController::Description(key(HOST).sign(cluster, &description))),
        );
        let proof = token.prove(if elsewhere { CLUSTER } else { cluster }, key(applicant).id());
        leader.receive(HOST, Message::ToController(ToController::Join { session, pass: token.pass, proof }));
        assert_eq!(leader.kernel.ledger().unwrap().nodes.contains_key(&key(HOST).id()), admitted);
    }
}

#[test]
fn a_frame_is_in_the_newest_version_that_both_ends_speak() {
    let [old, both, new] = [(1, 1), (1, 3), (2, 2)].map(|(oldest, newest)| Protocol { oldest, newest });
    let frame = |other| both.frame(other, codec::encode(Kind::Message, &Message::Probe(7)));
    assert_eq!(frame(None), [1, 1, 2, 0, 0, 0, 5, 7, 1, 3]);
    assert_eq!([old, both, new].map(|other| frame(Some(other))[0]), [1, 3, 2]);
    assert_eq!((old.agree(new), new.agree(old)), (None, None));
    assert_eq!(new.read(&frame(Some(new))), Ok(Message::Probe(7)));
    assert_eq!(new.read(&frame(None)), Err(codec::DecodeError::Version(1)));
}
