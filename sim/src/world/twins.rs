//! A host's disk is copied to another machine, which starts with it.

use moorline_kernel::base::Identity;

use super::{Node, World};
use crate::coverage::Sign;

const TWIN: &str = "t0";

impl World {
    /// The copy, while it has another machine's key.
    pub fn twin(&self) -> Option<Node> {
        self.names.get(TWIN).copied().filter(|twin| self.machines[*twin].is_up())
    }

    pub fn is_spare(&self, node: Node) -> bool {
        self.machines[node].name == TWIN
    }

    /// A controller's disk is never copied, which the operator is told not to do.
    pub(super) fn clone_disk(&mut self, node: Node) {
        if self.operator.seated.contains(&self.machines[node].id) {
            return;
        }
        self.retire_twin();
        let twin = self.names.get(TWIN).copied().unwrap_or_else(|| self.add_machine(TWIN, false));
        let [original, copy] = self.machines.get_disjoint_mut([node, twin]).expect("the twin is never named");
        (copy.identity, copy.id, copy.facts) =
            (original.identity.clone(), original.id, original.facts.clone());
        (copy.dials, copy.dial_only, copy.token) = (true, original.dial_only, original.token.clone());
        copy.disk.records = original.disk.records.clone();
        // Connections to the machine's last life may linger, so it goes on reading what it did then.
        (copy.protocol.oldest, copy.protocol.newest) =
            (original.protocol.oldest, original.protocol.newest.max(copy.protocol.newest));
        self.checkers.cloned.insert(copy.id);
        // Each will miss what the other is told.
        (self.checkers.machines[node].wiped, self.checkers.machines[twin].wiped) = (true, true);
        self.coverage.hit(Sign::Cloned);
        self.boot(twin);
    }

    pub(super) fn retire_twin(&mut self) {
        let Some(&twin) = self.names.get(TWIN) else { return };
        self.end_process(twin, true);
        let machine = &mut self.machines[twin];
        machine.runtime.instances.clear();
        (machine.runtime.shelf, machine.depot) = Default::default();
        machine.identity = Identity::from_secret(&self.dice.bytes());
        machine.id = machine.identity.id();
    }
}
