//! The watched peer file.

use std::fs;

use moorline_tests::{Fleet, Member, column, throughout, until, until_eq};

use crate::support::*;

/// A controller that watches `peers`, which lists two running hosts.
fn watching(fleet: &Fleet) -> (Member, [Member; 2]) {
    let controller = fleet.member("controller");
    let hosts = ["a", "b"].map(|name| fleet.host(name, &controller, ""));
    fleet.write("peers", format!("# fleet\n{} # rack 1\n\n{},\n", hosts[0].addr(), hosts[1].addr()));
    let controller = controller.started("up --no-host --listen 127.0.0.1:0 --peers peers");
    until_eq(["paired"; 2], || tiers(&controller, &hosts));
    (controller, hosts)
}

fn tiers(controller: &Member, hosts: &[Member; 2]) -> [serde_json::Value; 2] {
    hosts.each_ref().map(|host| controller.sees(host)["tier"].clone())
}

fn tier_changes(controller: &Member) -> usize {
    column(&controller.json("audit"), "action").iter().filter(|action| *action == "tier").count()
}

#[test]
fn a_truncated_missing_invalid_or_renamed_file_changes_no_tier() {
    let fleet = fleet();
    let (mut controller, hosts) = watching(&fleet);
    let (path, changes) = (fleet.path("peers"), tier_changes(&controller));
    let whole = fs::read(&path).unwrap();
    let reported = |part: &str| until(part, || controller.log().find(part));

    fleet.write("peers", "");
    reported("the file has no entries");
    throughout(seconds(2.0), || assert_eq!(tiers(&controller, &hosts), ["paired"; 2]));
    fs::remove_file(&path).unwrap();
    reported("No such file");
    fleet.write("peers", format!("{}\n{} trusted\n\n\n# five\n", hosts[0].addr(), hosts[1].addr()));
    reported("peers: line 2");
    fs::rename(fleet.write("peers.tmp", &whole), &path).unwrap();
    until_eq(1, || controller.log().matches("nothing new to apply").count());

    controller.terminate();
    fleet.write("peers", "not a peer list");
    controller.restart();
    assert_eq!(tiers(&controller, &hosts), ["paired"; 2]);
    assert_eq!(tier_changes(&controller), changes);
}

#[test]
fn a_change_is_applied_whether_written_in_place_or_renamed_over() {
    let fleet = fleet();
    let (controller, hosts) = watching(&fleet);
    fleet.write("peers", format!("{} pinned {}", hosts[0].addr(), hosts[0].id));
    until_eq(["pinned", "discovered"], || tiers(&controller, &hosts));
    let json = format!(r#"[{{"addr": "{}"}}]"#, hosts[1].addr());
    fs::rename(fleet.write("peers.tmp", json), fleet.path("peers")).unwrap();
    until_eq(["discovered", "paired"], || tiers(&controller, &hosts));
}

#[test]
fn a_new_cluster_does_not_start_on_an_invalid_file() {
    let fleet = fleet();
    fleet.write("peers", "# fleet\n127.0.0.1:99999\n");
    assert_has(
        fleet.run("up --listen 127.0.0.1:0 --peers peers --json").error(2, "invalid-file"),
        &["line 2"],
    );
}

#[test]
fn add_and_remove_edit_the_file_and_keep_its_comments() {
    let fleet = fleet();
    let (controller, hosts) = watching(&fleet);
    let [a, b] = hosts.each_ref().map(Member::addr);
    controller.json(&format!("peers remove {a}"));
    assert_eq!(fleet.lines("peers"), ["# fleet", "# rack 1", "", &format!("{b},")]);
    assert_eq!(tiers(&controller, &hosts), ["discovered", "paired"]);
    controller.json(&format!("peers add {a} pinned {}", hosts[0].id));
    assert_eq!(fleet.lines("peers")[..2], ["# fleet", "# rack 1"]);
    assert_eq!(fleet.lines("peers")[4], format!("{a} pinned {}", hosts[0].id));
    assert_eq!(tiers(&controller, &hosts), ["pinned", "paired"]);
}

#[test]
fn an_edit_keeps_the_encoding_of_the_file_and_of_its_comments() {
    let fleet = fleet();
    let (controller, hosts) = watching(&fleet);
    let [a, b] = hosts.each_ref().map(Member::addr);
    let utf16: fn(String) -> Vec<u8> =
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for encode in [utf16, String::into_bytes] {
        let path = fleet.write("peers", encode(format!("# Büro\r\n{a}\r\n{b}\r\n")));
        controller.json(&format!("peers remove {b}"));
        assert_eq!(fs::read(path).unwrap(), encode(format!("# Büro\r\n{a}\r\n")));
    }
}

#[test]
fn a_list_that_demotes_every_host_and_in_which_nobody_answers_is_held_until_it_is_applied_by_hand() {
    let (fleet, nobody) = (fleet(), moorline_tests::ClosedPort::reserve());
    let (mut controller, hosts) = watching(&fleet);
    let (whole, changes) = (fs::read(fleet.path("peers")).unwrap(), tier_changes(&controller));
    let is_held = |controller: &Member| controller.run("doctor").stdout.contains("peer file is held");

    fleet.write("peers", nobody.addr.to_string());
    until_eq(true, || is_held(&controller));
    assert_has(controller.run(&format!("peers add {}", hosts[0].addr())).error(1, "conflict"), &["is held"]);
    fleet.write("peers", whole);
    until_eq(false, || is_held(&controller));

    controller.terminate();
    fleet.write("peers", nobody.addr.to_string());
    controller.restart();
    until_eq(true, || is_held(&controller));
    assert_eq!(tier_changes(&controller), changes);
    controller.run("peers apply peers");
    assert_eq!(
        (tiers(&controller, &hosts), is_held(&controller)),
        (["discovered"; 2].map(Into::into), false)
    );
}

#[test]
fn a_list_of_other_hosts_that_answer_applies_and_so_does_an_empty_one() {
    let fleet = fleet();
    let (controller, hosts) = watching(&fleet);
    let other = fleet.host("other", &controller, "");
    fleet.write("peers", format!("[\"{}\"]", other.addr()));
    until_eq("paired", || controller.sees(&other)["tier"].clone());
    assert_eq!(tiers(&controller, &hosts), ["discovered"; 2]);
    fleet.write("peers", "[]");
    until_eq("discovered", || controller.sees(&other)["tier"].clone());
}
