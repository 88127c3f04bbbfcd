//! One node's life, lived again and again, with a fault of its disk that begins at another write each time.
//!
//! By default each fault begins at a few writes, spread over the life. `MOORLINE_EVERY_WRITE=1` tries them all.

use std::time::{Duration, Instant};

use moorline::{Error, ErrorCode, Job, Plane, Secret, read_workloads};
use moorline_tests::{Fault, Fleet, Member, PATIENCE, Process, until_eq};
use tokio::runtime::Runtime;

use crate::support::*;

const SAMPLES: u64 = 6;
/// How long a call is waited for before the node is looked at.
const LOOK: Duration = Duration::from_secs(3);

struct Life {
    fleet: Fleet,
    node: Member,
    runtime: Runtime,
    fault: Fault,
    at: u64,
    power_cuts: u32,
}

/// Large enough to be a blob.
fn input() -> Vec<u8> {
    (0..6000).map(|at| (at % 251) as u8).collect()
}

impl Life {
    fn new(fault: Fault, at: u64) -> Self {
        let fleet = fleet();
        let node = fleet.member("node").on_faulty_disk();
        let lasts = match fault {
            Fault::PowerCut => Duration::MAX,
            // Longer than the lease.
            Fault::Stall => seconds(1.2),
            _ => seconds(0.2),
        };
        node.disk().plan(fault, at, lasts);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { fleet, node, runtime, fault, at, power_cuts: 0 }
    }

    /// Does what a service manager and a machine's firmware would.
    fn revive(&mut self) {
        if self.fault == Fault::PowerCut && self.node.disk().has_struck() {
            self.node.cut_power(self.at % 2 == 1);
            self.power_cuts += 1;
        }
        if !self.node.is_running() {
            self.node.kill();
            if let Err(said) = self.node.try_start("up --listen 127.0.0.1:0", |_| {}) {
                assert!(self.node.disk().has_struck() && said["error"]["code"] != "damaged", "{said}");
            }
        }
    }

    /// Repeats the step until it is acknowledged.
    fn persist<T>(&mut self, step: impl AsyncFn(&Plane) -> Result<T, Error>) -> T {
        let began = Instant::now();
        loop {
            self.revive();
            let tried = async {
                tokio::time::timeout(LOOK, async { step(&Plane::attach(&self.node.dir).await?).await }).await
            };
            match self.runtime.block_on(tried) {
                Ok(Ok(value)) => return value,
                Ok(Err(error)) if [ErrorCode::Damaged, ErrorCode::NotFound].contains(&error.code()) => {
                    panic!("{error}")
                }
                failure => assert!(began.elapsed() < PATIENCE, "{:?}", failure.map(Result::err)),
            }
            std::thread::sleep(seconds(0.03));
        }
    }

    /// Returns how many operations the fault could have begun at.
    fn live(mut self) -> u64 {
        workload(
            &self.fleet,
            "sole",
            &format!("echo hello; {SOLE}"),
            "exclusive = true\nlease = '1s'\nsecrets.KEY = 'key'",
        );
        let sole = read_workloads(self.fleet.path("sole.toml")).unwrap();
        let copy =
            format!("echo ran >>{}; cp $MOORLINE_INPUT $MOORLINE_OUTPUT", self.fleet.path("runs").display());
        // Its output is its input, and so a blob that the controller has.
        let job = Job::command(["sh", "-c", &copy])
            .input(input())
            .key("once")
            .attempts(20)
            .backoff(seconds(0.1), seconds(0.1));

        let secret = self.persist(async |plane| plane.set_secret(Secret::new("key", "hush")).await);
        self.persist(async |plane| plane.apply_all(sole.clone()).await);
        self.persist(async |plane| plane.ready("sole").await);
        let id = self.persist(async |plane| plane.submit(job.clone()).await).id();
        let ended = self.persist(async |plane| plane.job(id).wait().await);
        // A restart that adopts the process, and stores the ledger's rows.
        self.node.process().signal(rustix::process::Signal::TERM);
        self.node.exited();
        self.persist(async |plane| plane.ready("sole").await);
        self.persist(async |plane| plane.stop("sole").await);
        self.persist(async |plane| match plane.instances(Some("sole")).await?.is_empty() {
            true => Ok(()),
            false => Err(Error::new(ErrorCode::Busy, "it is stopping")),
        });
        until_eq(vec![], || {
            self.node
                .workers()
                .into_iter()
                .filter(|process: &Process| process.is_running())
                .collect::<Vec<_>>()
        });
        let operations = self.node.disk().operations();

        // Only what was synced counts.
        self.node.cut_power(false);
        assert_eq!(self.persist(async |plane| plane.secret("key").await).revision, secret.revision);
        assert_eq!(self.persist(async |plane| plane.job(id).info().await).attempts, ended.attempts);
        assert_eq!(self.persist(async |plane| plane.job(id).result().await), input());
        assert_eq!(self.persist(async |plane| plane.jobs().await).len(), 1);
        let stopped = self.persist(async |plane| plane.workload("sole").await);
        assert_eq!((stopped.revision, stopped.replicas), (1, 0));
        self.persist(async |plane| plane.verify_audit().await);

        let fences: Vec<u64> = starts(&self.fleet, "sole").iter().map(|start| start.fence).collect();
        assert!(fences.is_sorted() && self.fleet.lines("overlaps").is_empty(), "{fences:?}");
        assert!(
            self.fleet.lines("runs").len() as u32 <= 1 + self.power_cuts,
            "the job ran again after it had succeeded"
        );
        operations
    }
}

fn sweep(fault: Fault) {
    let operations = Life::new(fault, u64::MAX).live();
    let step = if std::env::var_os("MOORLINE_EVERY_WRITE").is_some() { 1 } else { operations / SAMPLES };
    assert!(step > 0, "the library saw {operations} operations");
    for at in (step / 2..operations).step_by(step as usize) {
        println!("{fault:?} at {at} of {operations}");
        Life::new(fault, at).live();
    }
}

#[test]
fn a_full_disk_loses_and_doubles_nothing() {
    sweep(Fault::Full);
}

#[test]
fn failed_writes_lose_and_double_nothing() {
    sweep(Fault::FailedWrites);
}

#[test]
fn failed_syncs_lose_and_double_nothing() {
    sweep(Fault::FailedSyncs);
}

#[test]
fn a_stall_loses_and_doubles_nothing() {
    sweep(Fault::Stall);
}

#[test]
fn a_power_cut_loses_and_doubles_nothing() {
    sweep(Fault::PowerCut);
}
