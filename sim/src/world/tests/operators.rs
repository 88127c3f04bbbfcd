//! Roles, and what holds an update back.

use moorline_kernel::ledger::{Asker, GateCommand};

use super::*;
use crate::features::operators::actions::Credential;

/// Starts an instance of the latest version, as the replica 1.
fn launch_the_latest(world: &mut World) {
    let template = world.checkers.model.workloads.get(&Name::lossy("web")).unwrap().spec.template.clone();
    world.place(9, 1, H1);
    world.launch(H1, Assignment { template, replica: 1, ..world.first_of_web() }, 9);
}

impl World {
    fn first_of_web(&self) -> Assignment {
        self.machines
            .iter()
            .flat_map(|machine| machine.runtime.instances().values())
            .next()
            .unwrap()
            .assignment
            .clone()
    }
}

#[test]
fn a_version_that_is_held_is_not_started() {
    for (invariant, keys) in [
        ("canaries-hold", "canary=1"),
        ("updates-wait-for-their-job", "before_ms=60000"),
        ("starts-come-after", "after=db"),
    ] {
        fires(invariant, "which was held", |world| {
            world.say(&format!("apply name=web version=2 replicas=2 {keys}"));
            launch_the_latest(world);
        });
    }
    fires("starts-come-after", "`db` did not run", |world| {
        world.say("apply name=web version=2 replicas=1 after=db");
        world.forge(Command::Gate(Name::lossy("web"), GateCommand::Proceed));
    });
}

#[test]
fn roles_hold() {
    for grant in ["role=read prefix=", "role=deploy prefix=d"] {
        fires("roles-hold", "`ann` has the role", |world| {
            world.say(&format!("invite-operator name=ann {grant} life_s=0"));
            let asker = Asker {
                actor: "operator ann".into(),
                call: None,
                operator: Some(Credential::of("ann", true).key),
            };
            let sequence = &world.checkers.model.sequence;
            let commands = vec![(
                Some(asker),
                Command::Workload(WorkloadCommand::Stop { workload: Name::lossy("web") }),
            )];
            let entry = Entry {
                leadership: sequence.leadership(),
                time_ms: 0,
                body: Body::Commands { seq: sequence.next(), commands },
            };
            let bytes = numbered::encode(Kind::Entry, &entry);
            world.check(|checkers, scene, findings| checkers.check_entry(scene, findings, &bytes, scene.now));
        });
    }
}

#[test]
fn access_ends() {
    fires("access-ends", "for a revoked operator", |world| {
        world.say("invite-operator name=ann role=read prefix= life_s=0");
        world.say("revoke-operator name=ann");
        world.checkers.operators.note_call(CallId(99), Credential::of("ann", true).key);
        world.operator.expect(CallId(99), Pending { node: C0, writes: false });
        world.perform(C0, Effect::Reply { id: CallId(99), reply: Ok(Reply::Done) });
    });
}
