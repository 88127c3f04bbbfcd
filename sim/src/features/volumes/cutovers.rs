//! A cutover steps only on its hosts' evidence, is done only once everything has arrived, and does get done.

use std::collections::BTreeMap;

use moorline::CutoverState;
use moorline_kernel::base::{ClusterId, Name};
use moorline_kernel::ledger::{CutoverCommand, Ledger, Subject};
use moorline_kernel::model::Version;

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::volumes::mended::Mended;
use crate::model::Model;
use crate::ports::scene::Scene;

/// The entry in which the leader first said that each plan was done.
#[derive(Default)]
pub(crate) struct Cutovers(BTreeMap<Name, Version>);

impl Cutovers {
    /// Evidence is signed by the hosts that it is said to be from, for the challenge that it is said to answer.
    pub fn check_command(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        cluster: ClusterId,
        (name, command): (Name, CutoverCommand),
    ) {
        let CutoverCommand::Advance { from, challenge, evidence } = command else {
            self.0.remove(&name);
            return;
        };
        if evidence
            .iter()
            .any(|(node, signed)| signed.open(*node, cluster).is_none_or(|said| said.challenge != challenge))
        {
            let message = "a step rests on evidence for another challenge".into();
            findings.violate("cutovers-rest-on-evidence", None, message);
        }
        if from == CutoverState::Draining {
            findings.hit(Sign::CutoverDone);
            self.0.entry(name).or_insert(scene.next_entry());
        }
    }

    /// What is not at its destination, in a ledger that has just ended a plan.
    pub fn left_behind(&self, model: &Model, ledger: &Ledger) -> Option<String> {
        let ended = self.0.iter().filter(|(_, entry)| **entry == ledger.cluster.version);
        let done = ended.filter_map(|(name, _)| ledger.cutovers.get(name));
        let mut items = done.filter(|row| row.state == CutoverState::Done).flat_map(|row| &row.items);
        let (subject, _) = items.find(|(subject, item)| match subject {
            Subject::Volume(name) => ledger.volumes.get(name).is_some_and(|row| row.home != item.to),
            Subject::Workload(name) => {
                let mut own = model.placements.all().values().filter(|one| one.replica.0 == *name);
                own.any(|one| {
                    one.launched && !one.ended && !one.retracted && !one.recovered && one.node != item.to
                })
            }
        })?;
        Some(format!("a cutover is done, and `{}` is not at its destination", subject.name()))
    }
}

/// A plan that was started, and has only volumes, all of which can be where it takes them.
pub(crate) fn unsettled_cutovers(mended: &Mended) -> Result<(), String> {
    let Mended { model, ledger, .. } = *mended;
    let is_served = |name: &Name| {
        let mut users = model.workloads.all().values();
        let mut writers = mended.at_hand(name).into_iter().flat_map(|home| home.runtime.instances().values());
        !users.any(|user| user.running && user.spec.template.volumes.contains(name))
            || writers.any(|one| one.is_live() && one.assignment.template.volumes.contains(name))
    };
    for (plan, row) in
        ledger.cutovers.iter().filter(|(_, row)| row.started && row.state != CutoverState::Done)
    {
        let can_go_on = row.items.iter().all(|(subject, item)| {
            matches!(subject, Subject::Volume(name) if mended.at_hand(name).is_some()
                && ledger.volumes[name].leftovers.is_empty()
                && mended.could_keep(item.to, name)
                && is_served(name))
        });
        if can_go_on {
            return Err(format!("the cutover `{plan}` is still {}", row.state));
        }
    }
    Ok(())
}
