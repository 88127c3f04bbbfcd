//! Carries out a schedule of faults on the supervised nodes, and mends each.

use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::faults::{self, Fault, Faults};
use super::machines::Machines;
use super::shared::Shared;
use crate::base::dice::Dice;
use crate::{Action, Aim};

/// A node that takes longer to stop in order is killed, as its supervisor would.
const STOP_PATIENCE: Duration = Duration::from_secs(30);
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Striker(Mutex<Plan>);

struct Plan {
    dice: Dice,
    /// With those that are still to come, if it was given.
    faults: Faults,
    is_given: bool,
    /// For how long faults have been on.
    passed: Duration,
    /// The partitions that stand. Healing one heals all, so the others are then made again.
    partitions: Vec<Action>,
}

impl Striker {
    pub fn new(seed: u64, given: Option<Faults>) -> Self {
        Self(Mutex::new(Plan {
            dice: Dice::new(seed, 3),
            is_given: given.is_some(),
            faults: given.unwrap_or_default(),
            passed: Duration::ZERO,
            partitions: Vec::new(),
        }))
    }

    pub fn faults(&self) -> Faults {
        self.0.lock().faults.clone()
    }

    pub async fn run(&self, shared: &Shared, machines: &Machines, length: Duration) {
        let (from, due) = self.0.lock().take(&machines.supervised(), length);
        let strikes = due.into_iter().map(|fault| async move {
            sleep(fault.at - from).await;
            self.strike(shared, machines, fault).await
        });
        futures::join!(sleep(length), join_all(strikes));
        // A start may have failed under another fault.
        for name in machines.supervised() {
            if let Err(error) = machines.restart(&name).await {
                let mut world = shared.world();
                let node = world.node(&name);
                world.violate("nodes-start-again", Some(node), error.to_string());
            }
        }
    }

    async fn strike(&self, shared: &Shared, machines: &Machines, fault: Fault) {
        match &fault.action {
            Action::Shutdown { node: name, .. } | Action::HandOver { node: name } => {
                stop(shared, machines, name, &fault.action).await
            }
            action => shared.world().act(action),
        }
        if let Action::Partition { .. } = fault.action {
            self.0.lock().partitions.push(fault.action.clone());
        }
        sleep(fault.lasts).await;
        match fault.end() {
            Some(Action::Restart { node }) => drop(machines.restart(&node).await),
            Some(Action::Heal) => {
                let partitions = &mut self.0.lock().partitions;
                let own =
                    partitions.iter().position(|other| *other == fault.action).expect("it was added above");
                partitions.remove(own);
                for action in [&Action::Heal].into_iter().chain(&*partitions) {
                    shared.world().act(action);
                }
            }
            Some(end) => shared.world().act(&end),
            None => {}
        }
    }
}

impl Plan {
    /// The faults of the next `length` of time, and when that begins.
    fn take(&mut self, nodes: &[String], length: Duration) -> (Duration, Vec<Fault>) {
        let span = self.passed..self.passed + length;
        self.passed = span.end;
        if !self.is_given {
            self.faults.0.extend(faults::generate(&mut self.dice, nodes, span.start, span.end));
        }
        (span.start, self.faults.0.iter().filter(|fault| span.contains(&fault.at)).cloned().collect())
    }
}

async fn stop(shared: &Shared, machines: &Machines, name: &str, action: &Action) {
    let Some(node) = machines.take_node(name) else { return };
    shared.world().note_stop(name, action);
    let stopped = async {
        match action {
            Action::Shutdown { all: true, .. } => node.stop_all().await,
            Action::Shutdown { .. } => node.shutdown().await,
            _ => node.hand_over_within(HAND_OVER_PATIENCE).await,
        }
    };
    if timeout(STOP_PATIENCE, stopped).await.is_err() {
        shared.world().act(&Action::Crash { node: name.into(), aim: Aim::Now });
    }
}
