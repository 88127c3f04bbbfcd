//! Turns a seed into a scenario. Each seed picks the cluster's size, which kinds of fault are on, and
//! their rates, so that one kind is not always drowned by the others.

mod faults;

use crate::base::dice::Dice;
use crate::generate::faults::{FAULTS, MEMBERS_FAULTS};
use crate::scenario::generator::Generator;
use crate::scenario::{Action, Batch, Deployment, Scenario, Setup};

use self::faults::leader;
use crate::features::admission::generate::invitations;
use crate::features::calls::generate::reads;
use crate::features::formation::generate::{first_start, relist, wipe_member};
use crate::features::jobs::generate::{families, jobs, packages, racing_cancellations};
use crate::features::operators::generate::operators;
use crate::features::placement::generate::{placement, status};
use crate::features::recovery::generate::{mistaken_recovery, restore};
use crate::features::retirement::generate::retirement;
use crate::features::schedules::generate::schedules;
use crate::features::secrets::generate::secrets;
use crate::features::services::generate::ingress;
use crate::features::state::generate::state;
use crate::features::trust::generate::{controllers, peers, revocation, tiers};
use crate::features::upgrades::generate::upgrades;
use crate::features::volumes::generate::{backup_in_a_move, stranded_moves, volumes};
use crate::features::workloads::generate::{deploy, lifecycle};

/// Each adds one burst of actions at the generator's present time.
type Kind = fn(&mut Generator);

const OPERATIONS: &[Kind] = &[
    peers,
    tiers,
    lifecycle,
    status,
    controllers,
    reads,
    placement,
    invitations,
    revocation,
    ingress,
    secrets,
    volumes,
    retirement,
    jobs,
    packages,
    upgrades,
    mistaken_recovery,
    families,
    schedules,
    operators,
];
const MEMBERS_OPERATIONS: &[Kind] =
    &[lifecycle, reads, wipe_member, wipe_member, relist, relist, families, schedules];

impl Scenario {
    /// The scenario of a seed. What a seed means changes with the code, so keep the scenario instead.
    pub fn generate(seed: u64) -> Self {
        let mut dice = Dice::new(seed, 1);
        let controllers = *dice.pick(&[1, 1, 1, 3, 3, 5]);
        let hosts = dice.range(1..=6) as usize;
        let setup = Setup::new(seed).controllers(controllers).hosts(hosts).stranger();
        let setup = Setup { discovery: dice.percent(40), ..setup };
        Self::generate_for(if dice.percent(12) {
            setup.controllers(*dice.pick(&[1, 2, 3, 3, 3, 5])).members()
        } else {
            setup
        })
    }

    /// The scenario of the setup's seed, on the setup's machines.
    pub fn generate_for(setup: Setup) -> Self {
        let mut generator = Generator::new(setup);
        let restores = generator.dice.percent(15) && !generator.setup.members;
        add_actions(&mut generator, restores);
        generator.end();
        if restores {
            // Half of them restore the backup of a cluster that is still in trouble.
            if generator.dice.percent(50) {
                generator.settle();
            }
            restore(&mut generator);
        } else {
            generator.settle();
            if generator.dice.percent(20) {
                aftermath(&mut generator);
            }
        }
        generator.into_scenario()
    }
}

/// A cluster that looks mended may be unable to take new work, or to let go of the old.
fn aftermath(generator: &mut Generator) {
    for name in generator.applied_names() {
        generator.add(0, Action::Unload { name });
    }
    generator.add(
        0,
        Action::Apply(Deployment { name: "probe".into(), every_host: true, ..Deployment::default() }),
    );
    generator.add(0, Action::Submit(Batch { count: 9, ..Batch::default() }));
    generator.add(0, Action::Settle { broken: Vec::new() });
}

fn add_actions(generator: &mut Generator, backs_up: bool) {
    let (faults, operations) = match generator.setup.members {
        true => (MEMBERS_FAULTS, MEMBERS_OPERATIONS),
        false => (FAULTS, OPERATIONS),
    };
    if generator.setup.members {
        first_start(generator)
    } else {
        peers(generator)
    }
    if Dice::new(generator.setup.seed, 9).percent(1) && !generator.setup.members {
        stranded_moves(generator);
    }
    if Dice::new(generator.setup.seed, 7).percent(3) && !generator.setup.members {
        racing_cancellations(generator);
    }
    for _ in 0..generator.dice.range(1..=3) {
        generator.wait(1000);
        deploy(generator);
    }
    let (kinds, gap_ms): (Vec<Kind>, u64) =
        match generator.dice.range(if generator.setup.members { 2 } else { 0 }..=9) {
            // Two calm climates, for the invariants that only hold while hosts are healthy.
            0 => (vec![deploy, deploy, placement, secrets], 40_000),
            1 => (vec![leader, leader, jobs, mistaken_recovery, volumes], 40_000),
            _ => {
                let share = generator.dice.range(15..=70) as u8;
                let on = faults.iter().chain(operations).copied().filter(|_| generator.dice.percent(share));
                let weighted: Vec<_> = on.chain([deploy as Kind]).collect();
                let kinds = weighted
                    .into_iter()
                    .flat_map(|kind| vec![kind; generator.dice.range(1..=3) as usize])
                    .collect();
                (kinds, *generator.dice.pick(&[1000, 4000, 12_000]))
            }
        };
    let bursts = generator.dice.range(4..=if gap_ms > 12_000 { 6 } else { 40 });
    let backup = backs_up.then(|| generator.dice.range(0..=bursts - 1));
    for burst in 0..bursts {
        generator.wait(gap_ms);
        if backup == Some(burst) {
            match generator.dice.percent(40) {
                true => backup_in_a_move(generator),
                false => generator.add(0, Action::Backup),
            }
        }
        if backs_up && generator.dice.percent(20) {
            volumes(generator);
        }
        generator.dice.pick(&kinds)(generator);
    }
    generator.wait(10_000);
    let mut dice = Dice::new(generator.setup.seed, 8);
    if dice.percent(8) {
        state(generator, &mut dice);
    }
}
