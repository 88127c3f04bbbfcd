//! How generated operators are invited, do what they like, and lose their access.

use moorline::OperatorRole;

use crate::features::jobs::generate::jobs;
use crate::features::placement::generate::status;
use crate::features::schedules::generate::schedules;
use crate::features::secrets::generate::secrets;
use crate::features::services::generate::ingress;
use crate::features::trust::generate::tiers;
use crate::features::volumes::generate::volumes;
use crate::features::workloads::generate::{deploy, lifecycle};
use crate::scenario::Action;
use crate::scenario::generator::Generator;

/// For a while, every call is that of a new operator.
pub(crate) fn operators(generator: &mut Generator) {
    let name = format!("op-{}", generator.now_ms());
    let dice = &mut generator.dice;
    let role =
        *dice.pick(&[OperatorRole::Read, OperatorRole::Deploy, OperatorRole::Deploy, OperatorRole::Admin]);
    let prefix = if role == OperatorRole::Deploy { *dice.pick(&["", "w", "d", "v", "s", "t"]) } else { "" };
    let life_s = *dice.pick(&[0, 0, 2, 10]);
    let logs_in = dice.percent(60);
    // Some go on with a token that they have spent.
    let token = !logs_in || dice.percent(15);
    generator.add(0, Action::InviteOperator { name: name.clone(), role, prefix: prefix.into(), life_s });
    generator.wait(600);
    if logs_in {
        generator.add(0, Action::Login { name: name.clone() });
        generator.wait(600);
    }
    generator.spell(
        Action::ActAs { name: name.clone(), token },
        Action::ActAs { name: String::new(), token: false },
    );
    let revoked_before = generator.dice.range(0..=7);
    for turn in 0..4 {
        if turn == revoked_before {
            generator.add(0, Action::RevokeOperator { name: name.clone() });
        }
        let longest_ms = *generator.dice.pick(&[0, 2, 1500]);
        generator.wait(longest_ms);
        match generator.dice.range(0..=9) {
            0 | 1 => deploy(generator),
            2 => generator.add(0, Action::Read),
            3 => secrets(generator),
            4 => volumes(generator),
            5 => generator.dice.pick(&[jobs, schedules])(generator),
            6 => generator.dice.pick(&[tiers, status, ingress])(generator),
            _ => lifecycle(generator),
        }
    }
}
