//! Once a volume's hosts are mended, whatever was asked for it is done.

use moorline::Tier;
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::ledger::{Ledger, Stage};

use crate::features::placement::rules::suits;
use crate::features::volumes::check::answers_for_volumes;
use crate::machine::Machine;
use crate::model::Model;

/// The leader's ledger, and the machines that it hears.
pub(crate) struct Mended<'a> {
    pub model: &'a Model,
    pub ledger: &'a Ledger,
    pub core: &'a [&'a Machine],
}

impl Mended<'_> {
    fn sound(&self, host: NodeId) -> Option<&Machine> {
        self.core
            .iter()
            .copied()
            .find(|machine| machine.id() == host && answers_for_volumes(self.model, machine))
    }

    /// One that is not trusted gets no relay, and is not asked what it holds.
    pub(super) fn trusted(&self, host: NodeId) -> Option<&Machine> {
        self.sound(host).filter(|_| self.model.trust.tier(host) > Tier::Discovered)
    }

    /// Its host, if nothing is being done to the volume, and it can be copied from there.
    pub(super) fn at_hand(&self, name: &Name) -> Option<&Machine> {
        let row = self.ledger.volumes.get(name).filter(|row| row.stage == Stage::Ready && !row.unchecked)?;
        self.trusted(row.home).filter(|machine| machine.volumes.copies().contains_key(&row.id))
    }

    /// Only where that is certain: the host is open, suits all that names the volume, and has no doubtful copy of it.
    pub(super) fn could_keep(&self, host: NodeId, name: &Name) -> bool {
        let (Some(machine), Some(node)) = (self.trusted(host), self.model.trust.nodes().get(&host)) else {
            return false;
        };
        let templates = self.ledger.workloads.values().flat_map(|row| row.templates.values());
        node.hold.is_none()
            && self.ledger.volumes.loose().named(name).next().is_none()
            && templates.filter(|template| template.volumes.contains(name)).all(|template| {
                template.volumes.len() == 1 && template.secrets.is_empty() && suits(machine, node, template)
            })
    }

    /// A host other than its own that could keep the volume, or a snapshot of it.
    pub(super) fn other_keeper(&self, name: &Name) -> Option<&Machine> {
        let home = self.at_hand(name)?.id();
        self.core.iter().copied().find(|machine| machine.id() != home && self.could_keep(machine.id(), name))
    }

    pub fn unsettled_volumes(&self) -> Result<(), String> {
        for (name, row) in self.ledger.volumes.iter() {
            let at_rest =
                matches!(row.stage, Stage::Ready | Stage::Quarantined(_)) && row.leftovers.is_empty();
            let has_it = |machine: &Machine| machine.volumes.copies().contains_key(&row.id);
            let stranded = match &row.stage {
                Stage::Restoring { from, snapshot, .. } => {
                    let has = |machine: &Machine| machine.volumes.holdings().snapshots.contains_key(snapshot);
                    !(self.trusted(*from).is_some_and(has) && self.trusted(row.home).is_some())
                }
                _ => row.target().is_some() && !self.trusted(row.home).is_some_and(has_it),
            };
            let keeps_a_copy = |machine: &&&Machine| {
                machine.id() != row.home && answers_for_volumes(self.model, machine) && has_it(machine)
            };
            // After a recovery, a copy that the ledger does not know is kept on purpose.
            if at_rest
                && row.stage == Stage::Ready
                && self.ledger.cluster.version.epoch == 0
                && let Some(machine) = self.core.iter().find(keeps_a_copy)
            {
                return Err(format!("{} has been left with a copy of the volume `{name}`", machine.name()));
            }
            if !at_rest && !stranded && row.hosts().all(|host| self.sound(host).is_some()) {
                return Err(format!(
                    "the volume `{name}` is still {:?}, with old copies on {:?}",
                    row.stage, row.leftovers
                ));
            }
            if self.ledger.nodes.get(&row.home).is_some_and(|home| home.evacuating.is_some())
                && let Some(machine) = self.other_keeper(name)
            {
                return Err(format!("`{name}` has not been evacuated, and {} could take it", machine.name()));
            }
        }
        Ok(())
    }
}
