//! A machine, and the ports that are its own: its disk, its runtime, its blob store and its volumes.

pub(crate) mod blobs;
pub(crate) mod disk;
pub(crate) mod runtime;
pub(crate) mod volume_files;
pub(crate) mod volumes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use moorline::ports::Inbox;
use moorline_kernel::access::Access;
use moorline_kernel::base::{ClusterId, Identity, Name, NodeId, Site};
use moorline_kernel::format::Level;
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::{
    Blob, CodePolicy, Facts, Gpu, Isolation, IsolationInfo, Resources, RuntimeKind, Token,
};
use moorline_kernel::port::{Effect, Input, NetEvent};
use moorline_kernel::protocol::Protocol;
use moorline_kernel::{AdmissionHook, Config, ControllerConfig, Founder, HostConfig, Kernel, MemberConfig};

use crate::base::clock::Clock;
use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::Event;
use crate::base::{Node, address};
use crate::machine::blobs::BlobStore;
use crate::machine::disk::Disk;
use crate::machine::runtime::Runtime;
use crate::machine::volumes::VolumeStore;
use crate::scenario::{Aim, PACKAGE_BYTES, signer};

/// Few audit records between checkpoints, so that runs reach checkpoints and the pruning behind them.
pub(crate) const AUDIT_SPAN: u32 = 12;

/// Small, so that ledgers travel in several pages, and those in chunks.
const CHUNK_BYTES: usize = 1024;

const PAGE_BYTES: usize = 1536;

/// A small limit on an entry, so that plans take several. Half of the seeds use it.
const ENTRY_BYTES: usize = 512;

pub(crate) struct Machine {
    node: Node,
    name: String,
    /// Whether it is a founding controller, which every host is configured to obey.
    controller: bool,
    identity: Identity,
    id: NodeId,
    /// What the machine tells the cluster about itself.
    facts: Facts,
    /// Whether it dials its controllers, and whether that is the only way to meet it.
    dials: bool,
    dial_only: bool,
    /// The join token that its owner starts it with.
    token: Option<Token>,
    /// The protocol versions of the release that is installed on it.
    protocol: Protocol,
    /// The list that its owner starts it with, if it is a member.
    members: Option<Vec<String>>,
    /// Tells this boot of the machine from its others, and from a clone.
    site: Site,
    /// The routes and permissions that its process last published.
    access: Arc<Access>,
    process: Process,
    /// Counts the processes that have run here.
    life: u64,
    powered: bool,
    /// When a pause ends, and the inputs that wait for that.
    paused: Option<(Duration, Vec<Input>)>,
    /// A crash that is to happen at the given moment, and whether it cuts the power too.
    aim: Option<(Aim, bool)>,
    /// Set while it shuts down.
    leaving: Option<Leaving>,
    clock: Clock,
    pub disk: Disk,
    pub blob_store: BlobStore,
    pub runtime: Runtime,
    pub volumes: VolumeStore,
    wake_at: Option<Duration>,
}

pub(crate) enum Process {
    Down,
    Kernel(Box<Kernel>),
    /// A real `Node`, whose driver calls the ports itself.
    Driver(Inbox),
    /// A command that uses only the network, with the events that it has yet to read.
    Command(Vec<NetEvent>),
}

/// What follows a shutdown.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaving {
    StayDown,
    StartAgain,
}

impl Machine {
    pub fn new(node: Node, name: &str, controller: bool, identity: Identity, clock: Clock) -> Self {
        let gpu =
            |index| Gpu { id: Name::lossy(&format!("GPU-{index}")), model: "sim".into(), memory: 12 << 30 };
        let signers = (name == "h2").then(|| signer("alice").id()).into_iter().collect();
        let mut isolation = IsolationInfo::able();
        match name {
            "h1" => isolation.min = Isolation::Standard,
            "h3" => isolation.strongest = Isolation::Standard,
            _ => {}
        }
        let mut facts = Facts {
            isolation: Some(Box::new(isolation)),
            code: CodePolicy { signers, packages_only: false, cache: 2 * PACKAGE_BYTES, no_exec: None },
            gpus: (0..if is_odd(name) { 2 } else { 0 }).map(gpu).collect(),
            capacity: Resources { cpu_millis: 4000, memory: 8 << 30, custom: Default::default() },
            runtimes: [
                RuntimeKind::Process,
                RuntimeKind::Task(Name::lossy("sim"), None),
                RuntimeKind::Handler(Name::lossy("sim"), None),
            ]
            .into(),
            labels: [("zone".into(), if is_odd(name) { "b" } else { "a" }.into())].into(),
            ..Facts::new(Name::lossy(name), Name::lossy("linux"), Name::lossy("x86_64"))
        };
        facts.set_concurrency(Some(2));
        Self {
            node,
            name: name.into(),
            controller,
            id: identity.id(),
            identity,
            facts,
            dials: false,
            dial_only: false,
            token: None,
            members: None,
            protocol: Protocol::CURRENT,
            site: Site((node as u64) << 32),
            access: Arc::default(),
            process: Process::Down,
            life: 0,
            powered: true,
            paused: None,
            aim: None,
            leaving: None,
            clock,
            disk: Disk::default(),
            blob_store: BlobStore::default(),
            runtime: Runtime::default(),
            volumes: VolumeStore::default(),
            wake_at: None,
        }
    }

    pub fn node(&self) -> Node {
        self.node
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_founder(&self) -> bool {
        self.controller
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn dials(&self) -> bool {
        self.dials
    }

    pub fn is_dial_only(&self) -> bool {
        self.dial_only
    }

    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    pub fn members(&self) -> Option<&[String]> {
        self.members.as_deref()
    }

    pub fn set_members(&mut self, list: Vec<String>) {
        self.members = Some(list);
    }

    /// The stranger has another secret than the rest.
    pub fn has_the_cluster_secret(&self) -> bool {
        self.members.is_some() && !self.name.starts_with('x')
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn site(&self) -> Site {
        self.site
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn leaving(&self) -> Option<Leaving> {
        self.leaving
    }

    pub fn host(&self) -> Host {
        Host { node: self.node, life: self.life, id: self.id, clock: self.clock }
    }

    pub fn life(&self) -> u64 {
        self.life
    }

    pub fn is_powered(&self) -> bool {
        self.powered
    }

    pub fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    pub fn is_up(&self) -> bool {
        !matches!(self.process, Process::Down)
    }

    /// Whether a node runs here, and is not paused.
    pub fn is_awake(&self) -> bool {
        matches!(self.process, Process::Kernel(_) | Process::Driver(_)) && self.paused.is_none()
    }

    /// Whether a crash is waiting for its moment, or a shutdown has begun.
    pub fn is_about_to_stop(&self) -> bool {
        self.aim.is_some() || self.leaving.is_some()
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        if let Process::Kernel(kernel) = &self.process { Some(kernel) } else { None }
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.kernel()?.ledger()
    }

    /// Whether its owner's hook refuses the workload.
    pub fn refuses(&self, workload: &str) -> bool {
        workload == "picky" && is_odd(&self.name) && !matches!(self.process, Process::Driver(_))
    }

    /// What the kernel starts with. `founders` are the controllers that every owner names, unless a token does.
    pub fn config(
        &self,
        founders: &[Machine],
        introduced: bool,
        discovers: bool,
        seed: u64,
        entropy: [u8; 32],
    ) -> Config {
        let named = founders.iter().filter(|voter| voter.id != self.id && !introduced);
        let hook: AdmissionHook =
            Arc::new(|admission| if admission.workload() == "picky" { Err("no".into()) } else { Ok(()) });
        Config {
            identity: self.identity.clone(),
            site: self.site,
            protocol: self.protocol,
            entropy,
            controller: ControllerConfig {
                level: self.facts.level(),
                founders: founders
                    .iter()
                    .filter(|_| self.controller)
                    .map(|voter| Founder::new(&voter.identity, voter.facts.name.clone()))
                    .collect(),
                audit_span: AUDIT_SPAN,
                chunk_bytes: CHUNK_BYTES,
                entry_bytes: if seed.is_multiple_of(2) {
                    ENTRY_BYTES
                } else {
                    moorline_kernel::limits::ENTRY_BYTES
                },
                page_bytes: PAGE_BYTES,
                hooks: Default::default(),
                blobs: self.blob_store.blobs().iter().copied().collect(),
            },
            host: Some(HostConfig {
                facts: self.facts.clone(),
                controllers: named
                    .map(|v| (v.id, (self.dials || self.controller).then(|| address(&v.name))))
                    .collect(),
                discovers,
                token: self.token.clone(),
                named: true,
                admit: self.refuses("picky").then_some(hook),
                survivors: self.runtime.survivors(),
                packages: self.blob_store.packages().to_vec(),
                holdings: self.volumes.holdings(),
            }),
            member: self.members.as_ref().map(|list| MemberConfig {
                members: list.iter().map(|name| address(name)).collect(),
                secret: blake3::hash(&[self.has_the_cluster_secret().into()])
                    .to_hex()
                    .parse()
                    .expect("it is strong"),
            }),
            seeds: Vec::new(),
        }
    }

    /// Has it dial its controllers.
    pub fn dial_out(&mut self) {
        self.dials = true;
    }

    /// Has it dial its controllers, and take no dial itself.
    pub fn dial_out_only(&mut self) {
        self.dials = true;
        self.dial_only = true;
    }

    pub fn set_token(&mut self, token: Option<Token>) {
        self.token = token;
    }

    pub fn set_access(&mut self, access: Arc<Access>) {
        self.access = access;
    }

    #[cfg(test)]
    pub fn set_protocol(&mut self, protocol: Protocol) {
        self.protocol = protocol;
    }

    /// Installs the next release. `common` is the newest protocol that every machine has.
    pub fn upgrade(&mut self, common: u8) {
        self.protocol = match self.protocol {
            old if old.oldest < common => Protocol { oldest: common, ..old },
            old => Protocol { newest: common.saturating_add(1), ..old },
        };
        // Each release that brings a protocol brings a level too.
        let releases = self.protocol.newest - Protocol::CURRENT.newest;
        self.facts.level = Some(Level(Level::CURRENT.0 + u32::from(releases)));
    }

    /// Has it claim a controller's name, more CPU than it has, and a tier.
    pub fn falsify_facts(&mut self) {
        self.facts.name = Name::lossy("c0");
        self.facts.capacity.cpu_millis = 40_000;
        self.facts.labels.insert("tier".into(), "pinned".into());
    }

    /// Gives the spare machine the key, the settings and the records of another.
    pub fn become_copy_of(&mut self, original: &Machine) {
        self.identity = original.identity.clone();
        self.id = original.id;
        self.facts = original.facts.clone();
        self.dials = true;
        self.dial_only = original.dial_only;
        self.token = original.token.clone();
        self.disk.replace_records(original.disk.records().clone());
        // Connections to the spare's previous process may linger, so it must still read that protocol.
        self.protocol.oldest = original.protocol.oldest;
        self.protocol.newest = original.protocol.newest.max(self.protocol.newest);
    }

    pub fn forge_receipts(&self, cx: &mut Context, cluster: ClusterId) {
        self.volumes.forge_receipts(cx, self.host(), &self.identity, cluster);
    }

    pub fn drift_clock(&mut self, now: Duration, percent: i8) {
        self.clock.drift(now, percent);
    }

    pub fn jump_clock(&mut self, seconds: i64) {
        self.clock.jump(seconds);
    }

    /// Has a crash wait for this moment. `power` says whether it cuts the power too.
    pub fn aim_crash(&mut self, moment: Aim, power: bool) {
        self.aim = Some((moment, power));
    }

    pub fn aim(&self) -> Option<Aim> {
        self.aim.map(|(aim, _)| aim)
    }

    pub fn call_off_crash(&mut self) {
        self.aim = None;
    }

    /// Takes the crash that waits for this moment, if there is one, and says whether it cuts the power.
    pub fn take_crash(&mut self, moment: Aim) -> Option<bool> {
        self.aim.take_if(|(aim, _)| *aim == moment).map(|(_, power)| power)
    }

    pub fn set_leaving(&mut self, leaving: Option<Leaving>) {
        self.leaving = leaving;
    }

    pub fn start(&mut self, process: Process) {
        self.process = process;
        self.powered = true;
    }

    /// Ends the process and, if `power` is cut too, resets the clock.
    pub fn stop(&mut self, now: Duration, power: bool) {
        self.process = Process::Down;
        self.paused = None;
        self.aim = None;
        self.leaving = None;
        self.wake_at = None;
        self.life += 1;
        self.access = Arc::default();
        if power {
            self.powered = false;
            self.site.0 += 1;
            self.clock.reboot(now);
        }
    }

    /// Gives the machine a new key, and nothing that it ran or kept under the old one but its records.
    pub fn replace_identity(&mut self, identity: Identity) {
        self.id = identity.id();
        self.identity = identity;
        self.runtime.clear();
        self.volumes = VolumeStore::default();
        self.blob_store = BlobStore::default();
    }

    /// Puts an empty machine with the same key and these blobs in its place.
    pub fn replace_hardware(&mut self, blobs: BTreeSet<Blob>) {
        self.replace_identity(self.identity.clone());
        self.token = None;
        self.disk = Disk::default();
        self.blob_store = BlobStore::holding(blobs);
    }

    /// Marks the kernel's log lines with their node and virtual time.
    fn span(&self, now: Duration) -> tracing::span::EnteredSpan {
        tracing::error_span!("sim", at = ?now, node = %self.name).entered()
    }

    /// Gives the process an input. Says whether a kernel has handled it, and so has to be flushed.
    pub fn deliver(&mut self, now: Duration, input: Input) -> bool {
        let _span = self.span(now);
        match (&mut self.process, &mut self.paused) {
            (Process::Down, _) => {}
            (_, Some((_, waiting))) => waiting.push(input),
            (Process::Driver(inbox), _) => inbox.send(input),
            (Process::Command(events), _) => {
                if let Input::Net(event) = input {
                    events.push(event);
                }
            }
            (Process::Kernel(kernel), _) => {
                kernel.handle(self.clock.read(now), input);
                return true;
            }
        }
        false
    }

    /// Flushes the kernel, and sets a timer for its next deadline.
    pub fn flush(&mut self, cx: &mut Context) {
        let now = cx.now();
        let _span = self.span(now);
        let Process::Kernel(kernel) = &mut self.process else { return };
        kernel.flush(self.clock.read(now));
        if let Some(delay) = kernel.deadline().map(|at| self.clock.until(now, at))
            && self.wake_at.is_none_or(|set| now + delay < set)
        {
            self.wake_at = Some(now + delay);
            cx.after(delay, Event::Wake(self.node));
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        match &mut self.process {
            Process::Kernel(kernel) => kernel.poll_effect(),
            Process::Down | Process::Driver(_) | Process::Command(_) => None,
        }
    }

    /// Nothing, unless a command is running.
    pub fn take_net_events(&mut self) -> Option<Vec<NetEvent>> {
        if let Process::Command(events) = &mut self.process { Some(std::mem::take(events)) } else { None }
    }

    /// Says whether the timer has run out, and the process is awake to notice.
    pub fn take_timer(&mut self, now: Duration) -> bool {
        self.wake_at.take_if(|at| *at <= now).is_some() && self.is_awake()
    }

    pub fn pause(&mut self, cx: &mut Context, length: Duration) {
        self.paused = Some((cx.now() + length, Vec::new()));
        self.runtime.freeze_tasks();
        cx.after(length, Event::Resume(self.node));
        cx.hit(Sign::Pause);
        cx.timeline.state(cx.now(), self.node, Some("paused"));
    }

    pub fn cut_pause_short(&mut self, now: Duration) {
        if let Some((until, _)) = &mut self.paused {
            *until = now;
        }
    }

    /// Ends a pause whose time is up, and returns the inputs that have waited.
    pub fn resume(&mut self, now: Duration) -> Option<Vec<Input>> {
        self.paused.take_if(|(until, _)| *until <= now).map(|(_, waiting)| waiting)
    }
}

fn is_odd(name: &str) -> bool {
    name.ends_with(['1', '3', '5', '7', '9'])
}
