//! The wiring between a leader's parts that move volumes, take their snapshots, and carry cutovers through.

use crate::base::NodeId;
use crate::cluster::Fleet;
use crate::features::cutovers::{CutoverStep, Inquiries};
use crate::features::volumes::{ChooseHome, Handoffs, Snapshotter, VolumeCommand, lost_writers};
use crate::features::workloads::InstanceCommand;
use crate::io::Io;
use crate::ledger::{Command, Ledger};
use crate::model::{Holdings, Outcome};

#[derive(Default)]
pub(super) struct VolumeWork {
    handoffs: Handoffs,
    snapshotter: Snapshotter,
}

impl VolumeWork {
    pub fn on_node_row(&mut self, ledger: &Ledger, node: NodeId) {
        self.handoffs.on_node_row(ledger.volume_view(), node);
    }

    /// Something may have changed about the host's volumes.
    pub fn touch(&mut self, ledger: &Ledger, fleet: &Fleet, host: NodeId) {
        let seen = fleet.get(&host).and_then(|contact| contact.seen.as_ref());
        if ledger.volumes.involves(host) || seen.is_some_and(|seen| seen.holdings != Holdings::default()) {
            self.handoffs.touch(host);
            self.snapshotter.touch(host);
        }
    }

    /// These have to precede any placement.
    pub fn take_stock(&mut self, ledger: &Ledger, fleet: &Fleet) -> Vec<Command> {
        self.handoffs.take_stock(ledger.volume_view(), fleet).into_iter().map(Command::Volume).collect()
    }

    pub fn plan(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        fleet: &Fleet,
        inquiries: &mut Inquiries,
        choose: ChooseHome,
    ) -> Vec<Command> {
        let now = io.now;
        let view = ledger.volume_view();
        let addresses = &|host| fleet.addresses(io, ledger.cluster_view(), host);
        let mut plan =
            Vec::from_iter(self.handoffs.plan(now, view, fleet, addresses).into_iter().map(Command::Volume));
        plan.extend(self.snapshotter.plan(now, view, fleet, addresses).into_iter().map(Command::Snapshot));
        for fence in lost_writers(view, fleet) {
            plan.push(Command::Instance(InstanceCommand::End { fence, outcome: Outcome::Stopped }));
        }
        for step in inquiries.plan(io, view, &ledger.cutovers) {
            plan.push(match step {
                CutoverStep::MoveVolume(name, to)
                    if self.handoffs.refusers().bars(now, &name, ledger.volumes[&name].home, to) =>
                {
                    continue;
                }
                CutoverStep::MoveVolume(name, to) => {
                    Command::Volume(VolumeCommand::Move { names: vec![name], to })
                }
                CutoverStep::MoveInstances(moves) => Command::Instance(InstanceCommand::Move(moves)),
                CutoverStep::Advance(name, command) => Command::Cutover(name, command),
            });
        }
        plan.extend(self.handoffs.evacuate(now, view, choose).into_iter().map(Command::Volume));
        plan
    }
}
