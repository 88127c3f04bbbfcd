use std::time::Duration;

use moorline::{
    Applied, Endpoint, Error, Explanation, Fence, InstanceInfo, JobId, JobInfo, Move, NodeId, NodeInfo, Peer,
    SecretInfo, SyncReport, Tier, VolumeInfo, Workload, WorkloadInfo,
};
use moorline_kernel::api::{JobRequest, Reply, Request, SecretRequest, VolumeRequest};
use moorline_kernel::base::Name;

use crate::machine::Machine;
use crate::machine::runtime::Instance;
use crate::world::World;
use crate::{Action, Aim, Coverage, Setup, Violation};

type Invariant = Box<dyn FnMut(&Sim) -> Result<(), String>>;

/// A cluster in virtual time, driven by a script.
///
/// Time passes only in `run_for`, `run_until` and `settle`, and while a call waits for its answer.
/// The built-in invariants are checked throughout. A verb panics if it names a node that does not exist.
///
/// Instances run no code. A process, or the task `sim`, does what its [`Behaviour`](crate::Behaviour)
/// says. To run code of your own, use a [`Cluster`](crate::Cluster).
pub struct Sim {
    world: World,
    invariants: Vec<(String, Invariant)>,
}

/// An instance that is really executing, whatever any controller believes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Running {
    /// Its machine's name.
    pub node: String,
    /// Its workload's name.
    pub workload: String,
    /// The job, if it is an attempt at one.
    pub job: Option<JobId>,
    /// Its replica's number.
    pub replica: u32,
    /// Its fence.
    pub fence: Fence,
    /// How often its host has restarted it.
    pub restarts: u32,
    /// Whether it would pass a readiness check, and has not been told to stop.
    pub serving: bool,
    /// The ids of its devices.
    pub gpus: Vec<String>,
    /// Its workload's variables.
    pub env: std::collections::BTreeMap<String, String>,
}

/// Makes a call, and takes the payload out of its reply.
macro_rules! ask {
    ($sim:expr, $request:expr, $variant:ident) => {
        $sim.call($request)
            .map(|reply| if let Reply::$variant(value) = reply { value } else { unreachable!() })
    };
}

impl Sim {
    /// Boots the machines. No host is listed yet.
    pub fn new(setup: Setup) -> Self {
        let mut world = World::new(&setup, false);
        world.boot_all();
        Self { world, invariants: Vec::new() }
    }

    /// Adds an invariant of your own, which is checked after every event while time is run.
    pub fn invariant(&mut self, name: &str, check: impl FnMut(&Self) -> Result<(), String> + 'static) {
        self.invariants.push((name.into(), Box::new(check)));
    }

    /// Does anything that a scenario can. An operator's action is sent, and not waited for.
    pub fn act(&mut self, action: &Action) {
        self.world.act(action);
    }

    /// Cuts every link between two groups of nodes.
    pub fn partition(&mut self, a: &[&str], b: &[&str]) {
        self.world.partition(a, b);
    }

    /// Cuts a node off from all others.
    pub fn isolate(&mut self, node: &str) {
        self.world.isolate(node);
    }

    /// Ends every partition.
    pub fn heal(&mut self) {
        self.act(&Action::Heal);
    }

    /// Kills a node's process. Its processes carry on, and its tasks do not.
    pub fn crash(&mut self, node: &str) {
        self.act(&Action::Crash { node: node.into(), aim: Aim::Now });
    }

    /// Cuts a machine's power.
    pub fn power_off(&mut self, node: &str) {
        self.act(&Action::Reboot { node: node.into(), aim: Aim::Now });
    }

    /// Starts a node that is down.
    pub fn restart(&mut self, node: &str) {
        self.act(&Action::Restart { node: node.into() });
    }

    /// Freezes a node's process for a while.
    pub fn pause(&mut self, node: &str, length: Duration) {
        self.world.trouble(self.world.node(node));
        self.world.pause(self.world.node(node), length);
    }

    /// Lets time pass.
    pub fn run_for(&mut self, length: Duration) -> Result<(), Violation> {
        self.run(length, |_| false).map(drop)
    }

    /// Lets time pass until `done`. It is a violation, `run-until`, if that takes longer than `limit`.
    pub fn run_until(&mut self, limit: Duration, done: impl FnMut(&Self) -> bool) -> Result<(), Violation> {
        if !self.run(limit, done)? {
            self.world.violate("run-until", None, format!("the condition did not hold within {limit:?}"));
        }
        self.verdict()
    }

    fn run(&mut self, length: Duration, mut done: impl FnMut(&Self) -> bool) -> Result<bool, Violation> {
        let end = self.world.now().saturating_add(length);
        while !done(self) {
            if !self.step(end) {
                self.world.run_to(end);
                return self.verdict().map(|()| done(self));
            }
        }
        self.verdict().map(|()| true)
    }

    fn step(&mut self, limit: Duration) -> bool {
        let stepped = self.world.step(limit);
        let mut invariants = std::mem::take(&mut self.invariants);
        for (name, check) in &mut invariants {
            if let Err(message) = check(self) {
                self.world.violate(name, None, message);
            }
        }
        self.invariants = invariants;
        stepped
    }

    /// Mends every fault, and checks that all feasible work then runs and stays put.
    pub fn settle(&mut self) -> Result<(), Violation> {
        self.act(&Action::Settle { broken: Vec::new() });
        self.step(Duration::ZERO);
        self.verdict()
    }

    fn verdict(&self) -> Result<(), Violation> {
        self.world.violation().cloned().map_or(Ok(()), Err)
    }

    #[doc(hidden)]
    pub fn call(&mut self, request: Request) -> Result<Reply, Error> {
        self.world.call(request)
    }

    /// Lists every host but `x0` as `paired`: by address, or by key if it can only dial out.
    pub fn trust_all(&mut self) -> Result<SyncReport, Error> {
        let hosts = self.world.machines().iter().filter(|machine| machine.name().starts_with('h'));
        let peer = |m: &Machine| {
            if m.is_dial_only() {
                Peer::by_key(m.id(), Tier::Paired)
            } else {
                Peer::new(m.name(), Tier::Paired)
            }
        };
        self.apply_peers(hosts.map(peer).collect::<Vec<_>>())
    }

    /// Replaces the peer list. A node's address is its name.
    pub fn apply_peers(&mut self, peers: impl IntoIterator<Item = Peer>) -> Result<SyncReport, Error> {
        let entries = peers.into_iter().map(|peer| peer.entry()).collect::<Result<_, _>>()?;
        ask!(
            self,
            Request::ApplyPeers { entries, keep: Vec::new(), prune_invited: false, dry_run: false },
            Synced
        )
    }

    /// Applies a workload.
    pub fn apply(&mut self, workload: Workload) -> Result<Applied, Error> {
        let request =
            Request::Apply { specs: vec![workload.into_spec()?], force: false, dry_run: false, terms: None };
        ask!(self, request, Applied).map(|mut applied| applied.remove(0))
    }

    /// A secret, as the leader shows it.
    pub fn secret(&mut self, name: &str) -> Result<SecretInfo, Error> {
        ask!(self, Request::Secret(SecretRequest::Show(name.parse()?)), Secrets).map(|mut one| one.remove(0))
    }

    /// The jobs, oldest first, as the leader shows them: at most the newest thousand.
    pub fn jobs(&mut self) -> Result<Vec<JobInfo>, Error> {
        let newest = ask!(
            self,
            Request::Job(JobRequest::List { state: None, before: None, limit: usize::MAX, matching: None }),
            Jobs
        )?;
        Ok(newest.into_iter().rev().collect())
    }

    /// The volumes, as the leader shows them.
    pub fn volumes(&mut self) -> Result<Vec<VolumeInfo>, Error> {
        ask!(self, Request::Volume(VolumeRequest::List { only: None }), Volumes)
    }

    /// The nodes, as the leader shows them.
    pub fn nodes(&mut self) -> Result<Vec<NodeInfo>, Error> {
        ask!(self, Request::Nodes, Nodes)
    }

    /// The workloads, as the leader shows them.
    pub fn workloads(&mut self) -> Result<Vec<WorkloadInfo>, Error> {
        ask!(self, Request::Workloads { only: None }, Workloads)
    }

    /// The current instances, as the leader shows them.
    pub fn instances(&mut self) -> Result<Vec<InstanceInfo>, Error> {
        ask!(self, Request::Instances { workload: None, ended: false }, Instances)
    }

    /// Why a replica waits, or how the hosts compare for it.
    pub fn explain(&mut self, workload: &str, replica: impl Into<Option<u32>>) -> Result<Explanation, Error> {
        ask!(self, Request::Explain { workload: workload.parse()?, replica: replica.into() }, Explained)
            .map(|found| *found)
    }

    /// Evens out the cluster, and returns the moves that have begun.
    pub fn rebalance(&mut self) -> Result<Vec<Move>, Error> {
        ask!(self, Request::Rebalance { only: None, dry_run: false }, Moves)
    }

    /// The ready instances of a workload that a machine's own instances have been told of.
    pub fn endpoints(&self, node: &str, workload: &str) -> Vec<Endpoint> {
        self.world.machines()[self.world.node(node)].access().resolve(&Name::lossy(workload))
    }

    /// What really runs, by machine and fence.
    pub fn running(&self) -> Vec<Running> {
        let all = self
            .world
            .machines()
            .iter()
            .flat_map(|machine| machine.runtime.instances().values().map(move |i| (machine, i)));
        let view = |(machine, instance): (&Machine, &Instance)| Running {
            node: machine.name().to_owned(),
            workload: instance.assignment.workload.to_string(),
            job: instance.assignment.attempt.as_ref().map(|attempt| attempt.job),
            replica: instance.assignment.replica,
            fence: instance.run.fence,
            restarts: instance.run.restarts,
            serving: instance.is_serving(self.world.now()),
            gpus: instance.assignment.gpus.iter().map(|slice| slice.device.to_string()).collect(),
            env: instance.assignment.template.env.clone(),
        };
        all.filter(|(_, instance)| instance.is_live()).map(view).collect()
    }

    /// A node's key.
    pub fn id(&self, node: &str) -> NodeId {
        self.world.machines()[self.world.node(node)].id()
    }

    /// The name of the controller that the log has chosen.
    pub fn leader(&self) -> Option<&str> {
        self.world.scene().log.leader().map(|node| self.world.machines()[node].name())
    }

    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        self.world.now()
    }

    /// The faults that have fired, and the rare states that have been reached.
    pub fn coverage(&self) -> &Coverage {
        self.world.coverage()
    }

    /// The bytes in a node's store.
    pub fn disk_bytes(&self, node: &str) -> usize {
        self.world.machines()[self.world.node(node)]
            .disk
            .records()
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum()
    }
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sim")
            .field("now", &self.now())
            .field("running", &self.running())
            .finish_non_exhaustive()
    }
}
