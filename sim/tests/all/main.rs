//! Moorline's logic, tested in the simulator; and the simulator itself.

mod actors;
mod application;
mod campaign;
mod cluster;
mod controllers;
mod disks;
mod failure;
mod gates;
mod identity;
mod jobs;
mod joining;
mod placement;
mod priority;
mod raft;
mod recovery;
mod retirement;
mod scenario_files;
mod secrets;
mod services;
mod snapshots;
mod state;
mod supervision;
mod trace;
mod trust;
mod trust_model;
mod updates;
mod upgrades;
mod volumes;

use std::time::Duration;

use moorline::{InstanceState, NodeInfo, Tier, Workload, WorkloadState};
use moorline_sim::{Running, Setup, Sim};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A controller and `hosts` paired hosts.
fn fleet(hosts: usize) -> Sim {
    let mut sim = Sim::new(Setup::new(1).hosts(hosts));
    assert_eq!(sim.trust_all().unwrap().failed, []);
    sim
}

/// A process that stays off the controller.
fn web(replicas: u32) -> Workload {
    Workload::process("web", ["web"]).replicas(replicas).require("name != c0")
}

fn count(sim: &Sim, sign: &str) -> u64 {
    sim.coverage().counts().find(|(name, _)| *name == sign).unwrap().1
}

trait Script {
    /// Does what a line of a scenario file says, and lets a second pass.
    fn say(&mut self, line: &str);
    fn node(&mut self, name: &str) -> NodeInfo;
    fn tier(&mut self, name: &str) -> Tier;
    /// The machines on which something really runs, once for each instance.
    fn places(&self) -> Vec<String>;
    fn until_state(&mut self, state: WorkloadState);
    /// Applies the workload, waits until it is ready, and returns what runs.
    fn deploy(&mut self, workload: Workload) -> Vec<Running>;
    /// Why the first waiting replica waits.
    fn why_pending(&mut self) -> String;
}

impl Script for Sim {
    fn say(&mut self, line: &str) {
        self.act(&line.parse().unwrap());
        self.run_for(secs(1)).unwrap();
    }

    fn node(&mut self, name: &str) -> NodeInfo {
        let id = self.id(name);
        self.nodes().unwrap().into_iter().find(|node| node.id == id).expect("the node is known")
    }

    fn tier(&mut self, name: &str) -> Tier {
        let id = self.id(name);
        self.nodes().unwrap().iter().find(|node| node.id == id).map_or(Tier::Discovered, |node| node.tier)
    }

    fn places(&self) -> Vec<String> {
        self.running().into_iter().map(|run| run.node).collect()
    }

    fn until_state(&mut self, state: WorkloadState) {
        let deadline = self.now() + secs(600);
        while !self.workloads().unwrap().iter().all(|workload| workload.state == state) {
            assert!(self.now() < deadline, "not {state}: {:?}", self.workloads());
            self.run_for(Duration::from_millis(100)).unwrap();
        }
    }

    fn deploy(&mut self, workload: Workload) -> Vec<Running> {
        self.apply(workload).unwrap();
        self.until_state(WorkloadState::Ready);
        self.running()
    }

    fn why_pending(&mut self) -> String {
        self.run_for(secs(1)).unwrap();
        let instances = self.instances().unwrap();
        let pending = instances.iter().find(|instance| instance.state == InstanceState::Pending);
        pending.and_then(|instance| instance.reason.clone()).expect("a replica waits")
    }
}
