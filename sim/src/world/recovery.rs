//! An operator recovers the cluster from one controller's own copy.

use moorline_kernel::backup::Recovery;
use moorline_kernel::ledger::Ledger;

use super::{Node, World};
use crate::coverage::Sign;

impl World {
    /// Stops every controller first, as the operator is told to. The survivor is taken to have the whole
    /// log, so the checkers can go on demanding that nothing is lost.
    pub(super) fn recover(&mut self, node: Node) {
        let Ok(ledger) = Ledger::load(&self.machines[node].disk.records) else { return };
        let seated = self.checkers.model.seats.now.contains_key(&self.machines[node].id);
        if !seated || !ledger.is_founded() || !self.log.voters().any(|voter| voter == node) {
            return;
        }
        for other in 0..self.machines.len() {
            if self.checkers.model.seats.ever.contains(&self.machines[other].id)
                && self.machines[other].is_up()
            {
                self.end_process(other, false);
            }
        }
        let machine = &mut self.machines[node];
        let ledger = Ledger::load(&machine.disk.records).expect("it was just read");
        let tail = self.log.after(ledger.cluster.version.index);
        let recovery = Recovery {
            identity: &machine.identity,
            epoch: None,
            random: self.dice.range(1..=u64::MAX - 1),
            time_ms: 0,
        };
        let (batch, recovered) = recovery.run(ledger, &tail).expect("it has a seat");
        machine.disk.sync(batch);
        self.log.begin_epoch(recovered.epoch, node, recovered.id);
        self.checkers.model.recover(recovered.id);
        self.recover_queue(recovered.epoch);
        self.coverage.hit(Sign::Recovery);
        self.trouble_network();
        self.boot(node);
    }
}
