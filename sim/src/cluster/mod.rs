//! Real nodes on simulated ports.

mod carrier;
mod plug;
mod shared;

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use moorline::ports::{self, Environment, Inbox, Inputs, Uplinks};
use moorline::{Error, ErrorCode, Node, NodeBuilder, NodeId};
use moorline_kernel::port::Effect;

use self::carrier::Pipes;
use self::plug::Plug;
use self::shared::Shared;

use crate::{Action, Aim, Violation};

/// A test that has not ended after this much virtual time is waiting for something that will not come.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// Real [`Node`]s, with your tasks, runtimes, Seeds and hooks, on simulated ports in virtual time.
///
/// A node's address is its name, and its directory is not used. `tokio::time` is virtual too, so a
/// test can sleep for an hour at no cost. Processes are simulated, as in a [`Sim`](crate::Sim).
///
/// A method panics if it is given a name that no node was started under.
///
/// ```
/// use moorline::{Node, Peer, Tier, Workload};
/// use moorline_sim::Cluster;
///
/// let placed = Cluster::run_twice(1, async |cluster| {
///     let controller = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
///     let host = Node::host("").obey(controller.id()).task("idle", |ctx| ctx.stopped());
///     let _host = cluster.start("worker", host).await.unwrap();
///
///     let plane = controller.plane();
///     plane.apply_peers([Peer::new("worker", Tier::Paired)]).await.unwrap();
///     plane.apply(Workload::task("idle")).await.unwrap().ready().await.unwrap().ready
/// });
/// assert_eq!(placed, Ok(1));
/// ```
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

thread_local! {
    /// The next port to hand out. A run has its thread to itself.
    static NEXT_PORT: AtomicU16 = const { AtomicU16::new(0) };
}

impl Cluster {
    /// Runs a test on a paused, single-threaded tokio runtime of its own. Call it from a plain `#[test]`.
    ///
    /// # Panics
    ///
    /// Inside another tokio runtime.
    pub fn run<T>(seed: u64, test: impl AsyncFnOnce(Self) -> T) -> Result<T, Violation> {
        Self::traced(seed, test).map(|(value, _)| value)
    }

    /// Runs a test twice. It is a violation, `deterministic`, if the runs differ in their result, in
    /// what they [`record`](Self::record), or in anything that a node sends or stores, or when.
    pub fn run_twice<T: Debug>(seed: u64, test: impl AsyncFn(Self) -> T) -> Result<T, Violation> {
        let (first, first_trace) = Self::traced(seed, &test)?;
        let (second, second_trace) = Self::traced(seed, &test)?;
        let first_text = format!("{first:?}");
        let second_text = format!("{second:?}");
        let parted = first_trace.iter().zip(&second_trace).position(|(a, b)| a != b);
        let (at, what) = match parted.map(|second| Duration::from_secs(second as u64)) {
            Some(at) => (at, "the nodes did different things within the next second".to_owned()),
            None if first_text != second_text => {
                (Duration::from_secs(first_trace.len() as u64), format!("{first_text} became {second_text}"))
            }
            None => return Ok(second),
        };
        let causes = "Look for the system's clock, random numbers, the order of a HashMap, threads, and `select!` without `biased;`";
        Err(Violation {
            invariant: "deterministic".into(),
            at,
            node: None,
            message: format!("two runs differ: {what}. {causes}"),
        })
    }

    /// Also returns the trace's hash at the end of each virtual second.
    fn traced<T>(seed: u64, test: impl AsyncFnOnce(Self) -> T) -> Result<(T, Vec<blake3::Hash>), Violation> {
        NEXT_PORT.with(|port| port.store(0, Ordering::Relaxed));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime without I/O needs nothing from the system").block_on(async {
            let cluster = Self(Arc::new(Shared::new(seed)));
            let mut trace = Vec::new();
            let value = tokio::select! {
                biased;
                violation = cluster.run_events(&mut trace) => return Err(violation),
                value = test(cluster.clone()) => value,
            };
            let world = cluster.0.world();
            trace.push(world.trace_hash());
            world.violation().cloned().map_or(Ok((value, trace)), Err)
        })
    }

    async fn run_events(&self, trace: &mut Vec<blake3::Hash>) -> Violation {
        loop {
            let next = {
                let mut world = self.0.catch_up();
                if world.now().as_secs() as usize > trace.len() {
                    trace.resize(world.now().as_secs() as usize, world.trace_hash());
                }
                if world.now() >= LONGEST {
                    world.violate("test-ends", None, "the test was still running after a virtual day".into());
                }
                if let Some(violation) = world.violation().cloned() {
                    return violation;
                }
                world.next_event().unwrap_or(LONGEST).min(Duration::from_secs(world.now().as_secs() + 1))
            };
            self.0.wait_for_change(next).await;
        }
    }

    /// Starts a node on the machine of this name, which is made if it is new. After a crash or a
    /// shutdown, the node finds its store again. A cluster has one controller.
    pub async fn start(&self, name: &str, builder: NodeBuilder) -> Result<Node, Error> {
        let (environment, inbox, uplinks) = self.plug_in(name, builder.is_controller())?;
        let started = builder.start_in(environment, inbox, uplinks).await;
        match &started {
            Ok(node) => drop(self.0.drivers.lock().insert(name.into(), node.abort_handle())),
            Err(_) => self.crash(name),
        }
        started
    }

    /// A machine's ports, with no node on them yet.
    #[doc(hidden)]
    pub fn plug_in(
        &self,
        name: &str,
        controller: bool,
    ) -> Result<(Environment, (Inbox, Inputs), Uplinks), Error> {
        let mut world = self.0.world();
        let conflict =
            |why: &str| Err(Error::new(ErrorCode::Conflict, format!("cannot start `{name}`: {why}")));
        let node = match world.scene().names.get(name).map(|node| (*node, &world.machines()[*node])) {
            Some((_, machine)) if machine.is_up() => return conflict("it is running"),
            Some((_, machine)) if machine.is_founder() != controller => {
                return conflict("its role is stored");
            }
            Some((node, _)) => node,
            None if controller && world.scene().log.voters().next().is_some() => {
                return conflict("a cluster has one founder; add further controllers");
            }
            None => {
                name.parse::<moorline_kernel::base::Addr>().map(|_| world.add_machine(name, controller))?
            }
        };
        let (inbox, inputs) = ports::inbox();
        world.start_driver(node, inbox.clone());
        let entropy = world.entropy();
        let shared = self.0.clone();
        let machine = &world.machines()[node];
        let plug = Plug::new(self.0.clone(), node, machine.life());
        let host = machine.id();
        let environment = Environment {
            identity: machine.identity().clone(),
            site: machine.site(),
            entropy,
            clock: Arc::new(move || shared.read_clock(node)),
            machine: moorline_kernel::model::Facts {
                runtimes: Default::default(),
                labels: Default::default(),
                gpus: Vec::new(),
                ..machine.facts().clone()
            },
            sampler: Box::new(|_| {}),
            pick_port: |previous| {
                Ok(previous.unwrap_or_else(|| {
                    40_000 + NEXT_PORT.with(|port| port.fetch_add(1, Ordering::Relaxed)) % 20_000
                }))
            },
            records: machine.disk.records().clone(),
            store: plug.port(true, Effect::Store),
            processes: plug.port(false, move |command| Effect::Runtime { host, command }),
            survivors: machine.runtime.survivors(),
        };
        let uplinks = Uplinks {
            network: plug.port(false, Effect::Net),
            listening: vec![format!("/dns/{name}/tcp/7420")],
            log: plug.port(false, Effect::Log),
            carrier: Arc::new(Pipes::new(self.0.clone(), node)),
        };
        Ok((environment, (inbox, inputs), uplinks))
    }

    /// For tests that drive the ports by hand, which no invariant about the kernel allows for.
    #[doc(hidden)]
    pub fn ignore_invariants(&self) {
        self.0.world().ignore_violations();
    }

    /// The key that the machine of this name has, or will have once it is started.
    pub fn id(&self, name: &str) -> NodeId {
        let world = self.0.catch_up();
        world
            .scene()
            .names
            .get(name)
            .map_or_else(|| world.identity_of(name).id(), |node| world.machines()[*node].id())
    }

    /// Cuts every link between two groups of nodes.
    pub fn partition(&self, a: &[&str], b: &[&str]) {
        self.0.world().partition(a, b);
    }

    /// Cuts a node off from all others.
    pub fn isolate(&self, node: &str) {
        self.0.world().isolate(node);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        self.0.world().act(&Action::Heal);
    }

    /// Has the network lose, repeat and reorder this percentage of messages, and delay each by up to `delay`.
    pub fn degrade(&self, percent: u8, delay: Duration) {
        let delay_ms = delay.as_millis().try_into().unwrap_or(u32::MAX);
        self.0.world().act(&Action::Weather {
            loss: percent,
            duplicate: percent,
            reorder: percent,
            delay_ms,
        });
    }

    /// Sets how a node's disk behaves.
    pub fn disk(&self, node: &str, fault: crate::DiskFault) {
        self.0.world().act(&Action::Disk { node: node.into(), fault });
    }

    /// Ends a node as a kill would: its tasks are dropped, and what it has not synced is lost.
    pub fn crash(&self, node: &str) {
        if let Some(driver) = self.0.drivers.lock().remove(node) {
            driver.abort();
        }
        self.0.world().act(&Action::Crash { node: node.into(), aim: Aim::Now });
    }

    /// Adds a value of your own to what [`run_twice`](Self::run_twice) compares.
    pub fn record(&self, value: impl Debug) {
        self.0.catch_up().add_to_trace(format!("{value:?}").as_bytes());
    }

    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        self.0.now()
    }
}

impl Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cluster").field("now", &self.now()).finish_non_exhaustive()
    }
}
