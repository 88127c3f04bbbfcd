//! How a generated operator keeps schedules.

use moorline::{CatchUp, Overlap};

use crate::scenario::Action;
use crate::scenario::generator::Generator;

pub(crate) fn schedules(generator: &mut Generator) {
    let name = generator.dice.pick(&["tick", "tock"]).to_string();
    let catch_up = *generator.dice.pick(&[CatchUp::Last, CatchUp::All, CatchUp::None]);
    let overlap = *generator.dice.pick(&[Overlap::Skip, Overlap::Allow, Overlap::Replace]);
    let every_s = *generator.dice.pick(&[3, 7, 30]);
    // A clock that jumps leaves a thousand slots to make up for, which must not take all day.
    let ms = if catch_up == CatchUp::All { 0 } else { *generator.dice.pick(&[20, 4000, 9000]) };
    generator.add(0, Action::Schedule { name: name.clone(), every_s, ms, overlap, catch_up });
    let later_ms = generator.length();
    match generator.dice.range(0..=7) {
        0 => {
            generator.add(later_ms / 2, Action::PauseSchedule { name: name.clone(), paused: true });
            generator.add(later_ms, Action::PauseSchedule { name, paused: false });
        }
        1 => generator.add(later_ms, Action::RunSchedule { name }),
        2 => generator.add(later_ms, Action::RemoveSchedule { name }),
        3 => {
            let node = generator.nodes[0].clone();
            let seconds = *generator.dice.pick(&[-20, 20, 100]);
            generator.add(later_ms, Action::WallJump { node, seconds });
        }
        _ => {}
    }
}
