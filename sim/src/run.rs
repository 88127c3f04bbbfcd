//! Running a scenario.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::base::coverage::Coverage;
use crate::base::findings::Violation;
use crate::scenario::Scenario;
use crate::world::World;

use crate::report;

/// What came of a run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The first invariant that broke.
    pub violation: Option<Violation>,
    /// A digest of everything that every node did, and when, in hex.
    pub trace_hash: String,
    /// How long it ran.
    pub virtual_time: Duration,
    /// What it reached.
    pub coverage: Coverage,
}

impl Scenario {
    /// Runs it, until its last action is over or an invariant breaks. A panic is a violation too.
    pub fn run(&self) -> Outcome {
        let world = self.play(false);
        Outcome {
            violation: world.violation().cloned(),
            trace_hash: world.trace_hash().to_string(),
            virtual_time: world.now(),
            coverage: world.coverage().clone(),
        }
    }

    /// Runs it, and draws it as one self-contained HTML page, with a lane for each node.
    pub fn report(&self) -> String {
        report::page(self, &self.play(true))
    }

    fn play(&self, recording: bool) -> World {
        let mut world = World::new(&self.setup, recording);
        world.expect_a_scenario();
        let played = catch_unwind(AssertUnwindSafe(|| {
            world.boot_all();
            for (time, action) in &self.steps {
                world.run_to(*time);
                if world.violation().is_none() {
                    world.act(action);
                }
            }
        }));
        if let Err(panic) = played {
            let text = panic
                .downcast_ref::<&str>()
                .copied()
                .or_else(|| panic.downcast_ref::<String>().map(String::as_str));
            world.violate("no-panic", None, text.unwrap_or("no message").to_owned());
        }
        world
    }
}
