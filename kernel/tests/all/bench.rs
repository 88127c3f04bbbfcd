//! A kernel that is given its messages by hand.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{Principal, Reply, Request};
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{ClusterId, Error, Identity, Name, Now, Site};
use moorline_kernel::format::{Level, numbered};
use moorline_kernel::model::{
    Assignment, Chain, Facts, Fence, IsolationInfo, RuntimeKind, Session, Spec, Token, Version,
};
use moorline_kernel::port::*;
use moorline_kernel::protocol::Protocol;
use moorline_kernel::wire::*;
use moorline_kernel::{Config, ControllerConfig, Founder, HostConfig, Kernel};

use crate::{facts, key};

pub const CLUSTER: ClusterId = ClusterId([7; 16]);
pub const CONTROLLER: u8 = 1;
pub const HOST: u8 = 2;
pub const STRANGER: u8 = 3;
pub const PEER_CONTROLLER: u8 = 4;

/// One kernel on ports that never fail, with a connection to each key under that key's number.
pub struct Bench {
    pub kernel: Kernel,
    pub now: Now,
    index: u64,
    pub sent: Vec<Message>,
    pub started: Vec<u64>,
    /// The bytes of each log entry.
    pub entries: Vec<usize>,
    /// Every lease that the runtime was given.
    pub leases: Vec<LeaseEnd>,
    pub replies: Vec<Result<Reply, Error>>,
    /// If present, questions to the quorum gather here unanswered.
    pub rounds: Option<Vec<u64>>,
}

impl Bench {
    pub fn new(me: u8) -> Self {
        Self::with(me, None)
    }

    pub fn with(me: u8, token: Option<Token>) -> Self {
        Self::build(me, token, if me == CONTROLLER { &[CONTROLLER] } else { &[] })
    }

    /// The leader of two controllers.
    pub fn with_peer_controller() -> Self {
        Self::build(CONTROLLER, None, &[CONTROLLER, PEER_CONTROLLER])
    }

    fn build(me: u8, token: Option<Token>, founders: &[u8]) -> Self {
        let host = HostConfig {
            packages: vec![],
            holdings: Default::default(),
            facts: Facts { isolation: Some(Box::new(IsolationInfo::able())), ..facts() },
            controllers: Vec::from_iter(token.is_none().then(|| (key(CONTROLLER).id(), None))),
            token,
            discovers: false,
            named: true,
            admit: Some(Arc::new(|work| if work.replica() == 13 { Err("unlucky".into()) } else { Ok(()) })),
            survivors: vec![],
        };
        let founders = Vec::from_iter(
            founders.iter().zip(["c", "d"]).map(|(n, name)| Founder::new(&key(*n), Name::lossy(name))),
        );
        let (controller, host) = (
            ControllerConfig {
                level: Level::CURRENT,
                blobs: vec![],
                founders,
                audit_span: 64,
                chunk_bytes: 4096,
                entry_bytes: moorline_kernel::limits::ENTRY_BYTES,
                page_bytes: 4096,
                hooks: Default::default(),
            },
            (me == HOST).then_some(host),
        );
        let config = Config {
            member: None,
            identity: key(me),
            site: Site(0),
            protocol: Protocol::CURRENT,
            entropy: [0; 32],
            controller,
            host,
            seeds: vec![],
        };
        let kernel = Kernel::new(Now::default(), config, &Records::new()).unwrap();
        let (now, index, sent, started, entries, leases, replies, rounds) = Default::default();
        let mut bench = Self { kernel, now, index, sent, started, entries, leases, replies, rounds };
        bench.handle(Input::Log(LogEvent::Leading { term: 1 }));
        for peer in [CONTROLLER, HOST, STRANGER, PEER_CONTROLLER] {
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

    pub fn handle(&mut self, input: Input) {
        self.kernel.handle(self.now, input);
        self.wait(0);
    }

    /// Lets time pass in one step, as for a process that was paused.
    pub fn wait(&mut self, ms: u64) {
        self.now.mono = self.now.mono + Duration::from_millis(ms);
        self.kernel.flush(self.now);
        while let Some(effect) = self.kernel.poll_effect() {
            match effect {
                Effect::Store(_) => self.handle(Input::Store(StoreEvent::Durable)),
                Effect::Log(LogCommand::Propose(bytes)) => {
                    self.index += 1;
                    self.entries.push(bytes.len());
                    self.handle(Input::Log(LogEvent::Committed { index: self.index, bytes }));
                }
                Effect::Log(LogCommand::Confirm { id, .. }) => match &mut self.rounds {
                    Some(rounds) => rounds.push(id),
                    None => self.handle(Input::Log(LogEvent::Confirmed { id, leading: true })),
                },
                Effect::Net(NetCommand::Send { bytes, .. }) => {
                    self.sent.push(Protocol::CURRENT.read(&bytes).unwrap())
                }
                Effect::Runtime { command: RuntimeCommand::Start(launch), .. } => {
                    self.started.push(launch.run.fence.get());
                    self.leases.extend(launch.lease);
                }
                Effect::Runtime { command: RuntimeCommand::Renew { lease, .. }, .. } => {
                    self.leases.push(lease)
                }
                Effect::Reply { reply, .. } => self.replies.push(reply),
                _ => {}
            }
        }
    }

    pub fn call(&mut self, request: Request) -> Option<Result<Reply, Error>> {
        self.handle(Input::Call {
            id: CallId(self.index),
            principal: Principal::administrator("test"),
            request: Box::new(request),
        });
        self.replies.pop()
    }

    pub fn receive(&mut self, from: u8, message: Message) {
        let bytes = Protocol::CURRENT.frame(None, numbered::encode(Kind::Message, &message));
        self.handle(Input::Net(NetEvent::Received { conn: ConnId(from.into()), bytes }));
    }

    /// Returns the session, if the host takes the greeting up.
    pub fn greet(&mut self, from: u8, cluster: ClusterId, leadership: u64) -> Option<Session> {
        self.sent.clear();
        self.receive(
            from,
            Message::ToHost(ToHost::Hello {
                leadership: at(leadership),
                recovery: 0,
                nonce: leadership,
                chain: Chain { cluster, links: vec![] },
            }),
        );
        let Message::ToController(ToController::Description(signed)) = self.sent.first()? else {
            return None;
        };
        Some(signed.open(key(HOST).id(), cluster).unwrap().session)
    }

    pub fn assign(&mut self, from: u8, signer: &Identity, cluster: ClusterId, desired: &Desired) {
        self.receive(from, Message::ToHost(ToHost::Desired(signer.sign(cluster, desired))));
    }
}

pub fn at(index: u64) -> Version {
    Version { epoch: 0, index }
}

pub fn desired(session: Session, version: u64, fence: u64, edit: impl FnOnce(&mut Spec)) -> Desired {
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
        withheld: vec![],
        revocations: 0,
        keep: vec![],
        forget: vec![],
        volumes: vec![],
        owed: None,
    }
}
