//! This build beside one that has a field more. `MOORLINE_NEXT_RELEASE` names that binary, and without it
//! `tests/build-next-release.sh` builds one.

use moorline_tests::{Member, column, leader, until, until_eq};

use crate::support::*;

fn upgrade(node: &mut Member, program: &std::path::Path) {
    node.terminate();
    node.switch_to(program);
    node.restart();
}

#[test]
#[ignore = "builds a changed copy of the source"]
fn a_field_that_one_build_lacks_is_never_dropped_and_halts_no_node() {
    let next = other_release("MOORLINE_NEXT_RELEASE", "build-next-release.sh");
    let fleet = fleet();
    let mut controllers = fleet.controllers(3);
    let old_host = fleet.joined("old", &controllers[0], "");
    let mut new_host = fleet.joined("new", &controllers[0], "");
    upgrade(&mut new_host, &next);
    let on = |host: &str| format!("placement.host = '{host}'\n");
    deploy(&fleet, &controllers[0], "plain", IDLE, &on("old"));
    let [plain] = started(&fleet, "plain");
    workload(&fleet, "red", IDLE, &format!("colour = 'red'\n{}", on("new")));
    let from_newer_command =
        |dir: &str| fleet.with_program(&next).run(&format!("apply red.toml --json --dir {dir}"));

    // No controller knows the field, and then all but one do. Whichever is asked, and whichever leads, it is refused.
    from_newer_command("c0").error(1, "incompatible");
    for upgraded in 0..2 {
        upgrade(&mut controllers[upgraded], &next);
        for controller in &controllers {
            until("a write", || (controller.run("scale plain 1").status == Some(0)).then_some(()));
            from_newer_command(&controller.name).error(1, "incompatible");
            assert_eq!(column(&controller.json("workloads"), "name"), ["plain"]);
        }
    }
    until("a newer leader", || {
        if leader(&controllers) != 2 {
            return Some(());
        }
        controllers[2].terminate();
        leader(&controllers[..2]);
        controllers[2].restart();
        None
    });
    until("the leader to hear from c1", || {
        controllers[0].run("apply red.toml").error(1, "incompatible").ends_with("upgrade c2").then_some(())
    });

    // The level rises by itself with the last controller.
    upgrade(&mut controllers[2], &next);
    until("the field to be taken", || (from_newer_command("c2").status == Some(0)).then_some(()));
    let [red] = started(&fleet, "red");
    assert_eq!(red.node, new_host.id);

    // An older host is not given what it cannot read, and goes on with what it can.
    workload(&fleet, "blue", IDLE, &format!("colour = 'blue'\n{}", on("old")));
    controllers[0].json("apply blue.toml");
    deploy(&fleet, &controllers[0], "later", IDLE, &on("old"));
    assert_has(controllers[0].json("explain blue").to_string(), &["upgrade"]);
    assert_eq!(starts(&fleet, "blue"), []);
    assert_eq!(alive(&fleet, "plain"), [plain]);
    assert_eq!(controllers[0].sees(&old_host)["health"], "healthy");

    // The field outlasts an older command's change, and a restart of every controller.
    fleet.run("scale red 2 --dir c0").text();
    fleet.run("scale red 1 --dir c0").text();
    for controller in &mut controllers {
        controller.kill();
    }
    for controller in &mut controllers {
        controller.restart();
    }
    let change = || controllers[1].json("apply red.toml --dry-run")[0]["change"].clone();
    leader(&controllers);
    until_eq("unchanged", change);
    workload(&fleet, "red", IDLE, &on("new"));
    assert_eq!(change(), "updated");

    // A controller cannot go back to a build that would drop it.
    controllers[2].terminate();
    controllers[2].switch_to(fleet.program());
    let refusal = controllers[2].try_start("up --listen 127.0.0.1:0", |_| {}).expect_err("it started");
    assert_eq!(refusal["error"]["code"], "incompatible", "{refusal}");
}
