//! How a generated operator confines workloads, and edits their config files.

use crate::base::dice::Dice;
use crate::scenario::Deployment;

pub(crate) fn vary(deployment: Deployment, dice: &mut Dice) -> Deployment {
    if deployment.task {
        return deployment;
    }
    let isolation = dice.pick(&["", "", "", "", "", "", "none", "strict"]).to_string();
    Deployment { isolation, config: dice.percent(35).into(), ..deployment }
}

/// The same workload with other text in its config file, now and then.
pub(crate) fn reload(old: &Deployment, dice: &mut Dice) -> Option<Deployment> {
    (old.config > 0 && dice.percent(50)).then(|| Deployment { config: old.config + 1, ..old.clone() })
}
