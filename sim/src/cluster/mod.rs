//! Real nodes on simulated ports.

mod carrier;
mod faults;
mod machines;
mod panics;
mod plug;
mod processes;
mod run;
mod search;
mod shared;
mod striker;

use std::fmt::Debug;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use moorline::ports::{Environment, Inbox, Inputs, Uplinks};
use moorline::{BoxError, Error, Node, NodeBuilder, NodeId, Plane};

pub use self::faults::Faults;
use self::run::{Parts, Run, Settings};
use self::search::Failed;
pub use self::search::Finding;
use crate::{Action, Aim, Violation, report};

/// Real [`Node`]s, with your tasks, runtimes, Seeds and hooks, on simulated ports in virtual time.
///
/// A node's address is its name, and its directory is not used. `tokio::time` is virtual too, so a
/// test does not wait for its sleeps. Processes are simulated, as in a [`Sim`](crate::Sim).
///
/// Each node has a tokio runtime of its own, as a process would. Its timers are up to 5 ms late, and its `Instant`s up to 1 ms
/// behind. To compare times between nodes, use [`now`](Self::now).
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
pub struct Cluster(Arc<Parts>);

impl Cluster {
    /// Runs a test on a paused, single-threaded tokio runtime of its own. Call it from a plain `#[test]`.
    /// It fails if one of Moorline's invariants breaks, or one of yours, or if any task panics.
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

    fn traced<T>(seed: u64, test: impl AsyncFnOnce(Self) -> T) -> Result<(T, Vec<blake3::Hash>), Violation> {
        let run = Run::new(Settings { seed, ..Settings::default() });
        run.play(async { test(Self(run.parts.clone())).await })
    }

    /// Runs a test under each of these seeds, on every core, until it fails. It then looks for the fewest
    /// [faults](Self::faults) that break the same invariant, for a minute at most.
    ///
    /// An `Err` from the test, or a failed assertion in it, breaks the invariant `test-passes`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use moorline::{Node, Workload};
    /// use moorline_sim::Cluster;
    ///
    /// Cluster::campaign(0..2, async |cluster| {
    ///     let plane = cluster.supervise("solo", || Node::controller("").task("idle", |ctx| ctx.stopped())).await?;
    ///     plane.apply(Workload::task("idle")).await?;
    ///     cluster.faults(Duration::from_secs(10)).await;
    ///     assert_eq!(cluster.plane("solo").workloads().await?.len(), 1);
    ///     Ok(())
    /// })
    /// .unwrap();
    /// ```
    pub fn campaign(
        seeds: Range<u64>,
        test: impl AsyncFn(Self) -> Result<(), BoxError> + Sync,
    ) -> Result<(), Box<Finding>> {
        let quietly = |seed, faults| {
            Self::trial(Settings { seed, faults, is_quiet: true, ..Settings::default() }, &test).1
        };
        let Some(first) = search::first_failure(seeds, |seed| quietly(seed, None)) else { return Ok(()) };
        let smallest = search::shrink(first, |seed, faults| quietly(seed, Some(faults)));
        let settings = Settings {
            seed: smallest.seed,
            faults: Some(smallest.faults.clone()),
            is_quiet: true,
            is_recorded: true,
        };
        Err(Self::finding(&Self::trial(settings, &test).0, smallest))
    }

    /// Runs a campaign's test once, with these faults in place of the seed's own. It keeps a [`Finding`] as a regression.
    pub fn replay(
        seed: u64,
        faults: &Faults,
        test: impl AsyncFn(Self) -> Result<(), BoxError>,
    ) -> Result<(), Box<Finding>> {
        let (run, failed) = Self::trial(
            Settings { seed, faults: Some(faults.clone()), is_quiet: false, is_recorded: true },
            &test,
        );
        failed.map_or(Ok(()), |failed| Err(Self::finding(&run, failed)))
    }

    fn trial(settings: Settings, test: impl AsyncFn(Self) -> Result<(), BoxError>) -> (Run, Option<Failed>) {
        let seed = settings.seed;
        let run = Run::new(settings);
        let failure = match catch_unwind(AssertUnwindSafe(|| run.play(test(Self(run.parts.clone()))))) {
            Ok(Ok((result, _))) => result.err().map(|error| format!("the test failed: {error}")),
            Ok(Err(_)) => None,
            Err(_) => Some(format!("the test {}", panics::take().unwrap_or("panicked".into()))),
        };
        let mut world = run.parts.shared.catch_up();
        if let Some(message) = failure {
            world.violate("test-passes", None, message);
        }
        let failed = world.violation().cloned().map(|violation| Failed {
            seed,
            faults: run.parts.striker.faults(),
            violation,
        });
        drop(world);
        (run, failed)
    }

    fn finding(run: &Run, Failed { seed, faults, violation }: Failed) -> Box<Finding> {
        let report = report::page(&format!("seed {seed}\n{faults}"), &run.parts.shared.catch_up());
        Box::new(Finding { seed, faults, violation, report })
    }

    /// Starts a node on the machine of this name, which is made if it is new. After a crash or a shutdown, the node finds its
    /// store again. For several controllers, start [members](Node::member), or one founder that adds the others.
    pub async fn start(&self, name: &str, builder: NodeBuilder) -> Result<Node, Error> {
        self.0.machines.start(name, builder).await
    }

    /// Starts a node that [`faults`](Self::faults) may strike, and then start again from `program`. It runs until the test ends.
    pub async fn supervise(
        &self,
        name: &str,
        program: impl Fn() -> NodeBuilder + Send + Sync + 'static,
    ) -> Result<Plane, Error> {
        self.0.machines.supervise(name, Arc::new(program)).await
    }

    /// The plane of a supervised node's latest start. While the node is down, its calls fail with `not-running`.
    pub fn plane(&self, name: &str) -> Plane {
        self.0.machines.plane(name)
    }

    /// Strikes the supervised nodes at random for this long: crashes, power cuts, orderly stops, pauses, partitions, poor
    /// links, failing disks and wrong clocks. It returns the schedule, once the last is over and every node has been started again, which may
    /// be some time before the cluster is well. Run your clients beside it.
    pub async fn faults(&self, length: Duration) -> Faults {
        self.0.striker.run(&self.0.shared, &self.0.machines, length).await;
        self.0.striker.faults()
    }

    /// Has `check` asked every 5 ms while nodes run, and at the end. An `Err` ends the run, as a violation of this name.
    pub fn invariant(&self, name: &str, check: impl FnMut() -> Result<(), String> + Send + 'static) {
        self.0.invariants.lock().push((name.into(), Box::new(check)));
    }

    /// Lets tasks panic from now on, for a test of what follows.
    pub fn allow_panics(&self) {
        self.0.allows_panics.store(true, Ordering::Relaxed);
    }

    /// One of these, by the seed. It panics if there are none.
    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        self.0.dice.lock().pick(items).clone()
    }

    /// A machine's ports, with no node on them yet.
    #[doc(hidden)]
    pub fn plug_in(
        &self,
        name: &str,
        controller: bool,
    ) -> Result<(Environment, (Inbox, Inputs), Uplinks), Error> {
        self.0.machines.plug_in(name, controller)
    }

    /// For tests that drive the ports by hand, which no invariant about the kernel allows for.
    #[doc(hidden)]
    pub fn ignore_invariants(&self) {
        self.0.shared.world().ignore_violations();
    }

    /// The key that the machine of this name has, or will have once it is started.
    pub fn id(&self, name: &str) -> NodeId {
        let world = self.0.shared.catch_up();
        world
            .scene()
            .names
            .get(name)
            .map_or_else(|| world.identity_of(name).id(), |node| world.machines()[*node].id())
    }

    /// Cuts every link between two groups of nodes.
    pub fn partition(&self, a: &[&str], b: &[&str]) {
        self.0.shared.world().partition(a, b);
    }

    /// Cuts a node off from all others.
    pub fn isolate(&self, node: &str) {
        self.0.shared.world().isolate(node);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        self.0.shared.world().act(&Action::Heal);
    }

    /// Has the network lose, repeat and reorder this percentage of messages, and delay each by up to `delay`.
    pub fn degrade(&self, percent: u8, delay: Duration) {
        let delay_ms = delay.as_millis().try_into().unwrap_or(u32::MAX);
        self.0.shared.world().act(&Action::Weather {
            loss: percent,
            duplicate: percent,
            reorder: percent,
            delay_ms,
        });
    }

    /// Sets how a node's disk behaves.
    pub fn disk(&self, node: &str, fault: crate::DiskFault) {
        self.0.shared.world().act(&Action::Disk { node: node.into(), fault });
    }

    /// Sets whether a node takes its machine's memory to be short, and so puts idle actors away.
    pub fn set_memory_short(&self, node: &str, is_short: bool) {
        self.0.machines.memory_is_short(node).store(is_short, Ordering::Relaxed);
    }

    /// Freezes a node for this long, with all its tasks.
    pub fn pause(&self, node: &str, length: Duration) {
        self.0
            .shared
            .world()
            .act(&Action::Pause { node: node.into(), ms: length.as_millis().try_into().unwrap_or(u32::MAX) });
    }

    /// Ends a node as a kill would: its tasks are dropped, with all that they have spawned, and what it has not synced is lost.
    pub fn crash(&self, node: &str) {
        self.0.shared.world().act(&Action::Crash { node: node.into(), aim: Aim::Now });
    }

    /// Adds a value of your own to what [`run_twice`](Self::run_twice) compares.
    pub fn record(&self, value: impl Debug) {
        self.0.shared.catch_up().add_to_trace(format!("{value:?}").as_bytes());
    }

    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        self.0.shared.now()
    }
}

impl Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cluster").field("now", &self.now()).finish_non_exhaustive()
    }
}
