//! Packages, from `pack` to the hosts that run them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use moorline::Package;
use moorline_tests::{Fleet, Member, column, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

/// Makes the directory `name`, whose script reads a file of its own through a link, and packs it.
fn pack(fleet: &Fleet, name: &str, ballast: usize, flags: &str) -> Value {
    fs::create_dir_all(fleet.path(&format!("{name}/share/empty"))).unwrap();
    let script =
        "#!/bin/sh\necho $(cat \"$MOORLINE_PACKAGE/motto\") $@\n[ -n \"$MOORLINE_JOB\" ] || exec sleep 600\n";
    fs::set_permissions(fleet.write(&format!("{name}/run"), script), fs::Permissions::from_mode(0o755))
        .unwrap();
    fleet.write(&format!("{name}/share/motto"), format!("I am {name}"));
    fleet.write(&format!("{name}/ballast"), vec![7; ballast]);
    let _ = symlink("share/motto", fleet.path(&format!("{name}/motto")));
    for key in flags.split(' ').filter(|word| word.ends_with(".key") && !fleet.path(word).exists()) {
        fleet.run(&format!("package keygen {key} --json")).json();
    }
    fleet.run(&format!("pack {name} --json {flags}")).json()
}

fn cached(host: &Member) -> usize {
    fs::read_dir(host.dir.join("packages")).unwrap().count()
}

#[test]
fn a_package_is_the_same_each_time_and_no_altered_byte_verifies() {
    let fleet = fleet();
    let made = pack(&fleet, "app", 10, "");
    let (bytes, signer) = (fs::read(fleet.path("app.moor")).unwrap(), made["signers"][0].as_str().unwrap());
    assert_eq!((&made["entry_points"], pack(&fleet, "app", 10, "")), (&json!({"any": "run"}), made.clone()));
    assert_eq!(fs::read(fleet.path("app.moor")).unwrap(), bytes);
    assert_eq!(fleet.run(&format!("package verify app.moor --json --signer {signer}")).json(), made);
    let twice = pack(&fleet, "app", 10, "--key a.key --key b.key --out other.moor");
    assert_eq!((&twice["id"], twice["signers"].as_array().unwrap().len()), (&made["id"], 2));
    fleet.run(&format!("package verify other.moor --json --signer {signer}")).error(1, "key-mismatch");

    for at in 0..bytes.len() {
        let mut altered = bytes.clone();
        altered[at] ^= 1;
        assert!(Package::open(fleet.write("altered", altered)).is_err(), "byte {at}");
        assert!(Package::open(fleet.write("altered", &bytes[..at])).is_err(), "cut at {at}");
    }
    fleet.write("altered", [&bytes[..], b"x"].concat());
    fleet.run("package verify altered --json").error(2, "invalid-file");

    let refused = |flags: &str| fleet.run(&format!("pack app --json {flags}"));
    assert_has(refused("--entry ballast").error(2, "invalid"), &["not an executable file"]);
    assert_has(refused("--key mistyped.key").error(2, "invalid-file"), &["keygen"]);
    assert_has(refused("--entry linux-x86_46=run").error(2, "invalid"), &["no platform"]);
    assert_has(refused("--entry motto").error(2, "invalid"), &["link to no executable"]);
    fs::copy(fleet.path("a.key"), fleet.path("app/share/notes")).unwrap();
    assert_has(refused("").error(2, "invalid"), &["share/notes", "would be shipped"]);
    fs::remove_file(fleet.path("app/share/notes")).unwrap();
    fleet.write("tiny", "x");
    refused("--out tiny").error(1, "conflict");
    refused("--out a.key").error(1, "conflict");
    symlink("../../a.key", fleet.path("app/share/loot")).unwrap();
    assert_has(refused("").error(2, "invalid"), &["`share/loot`, to `../../a.key`, may lead out"]);
    assert_eq!(fs::read(fleet.path("app.moor")).unwrap(), bytes);
}

#[test]
fn a_host_runs_only_what_its_owner_trusts_and_a_revocation_reaches_it_when_it_returns() {
    let fleet = fleet();
    let (trusted, _) = (
        pack(&fleet, "app", 3 << 20, "--key good.key --env MODE"),
        pack(&fleet, "rogue", 0, "--key bad.key"),
    );
    let signer = trusted["signers"][0].as_str().unwrap();
    let (controller, [mut host]) = fleet.cluster([&format!("--trust-signer {signer} --packages-only")]);
    fleet.write("web.toml", "name = 'web'\npackage = 'app.moor'\nargs = ['serving']\nmove_after = 'never'");
    controller.json("apply web.toml --wait --timeout 60s");
    until_eq(vec!["I am app serving"], || output(&controller, "web"));
    assert_eq!(column(&controller.json("package ls"), "id"), [trusted["id"].as_str().unwrap()]);
    assert_has(
        controller.run("job submit --wait --package app.moor --env MODE=x -- testing").stderr,
        &["I am app testing"],
    );

    pack(&fleet, "app", 0, "--key good.key --out mac.moor --entry darwin/arm64=run");
    for (what, why) in [
        ("--package rogue.moor", "trusting none"),
        ("-- true", "only packages"),
        ("--package app.moor --env BASH_ENV=x", "only packages"),
        ("--package mac.moor", "no entry point"),
    ] {
        assert_has(controller.json(&format!("job submit {what}"))["reason"].to_string(), &[why]);
    }

    // It needs no controller to start again what it has.
    host.power_off();
    controller.freeze();
    host.restart();
    until("its instance", || host.workers().pop());
    host.kill();
    controller.thaw();
    until_eq(Some(0), || controller.run(&format!("package revoke --signer {signer}")).status);
    assert!(!host.workers().is_empty());
    host.restart();
    until_eq(0, || host.workers().len());
    until("the reason", || controller.json("ps").to_string().contains("was revoked").then_some(()));
    controller.run("job submit --package app.moor").error(1, "revoked");
    assert_eq!(controller.json("package revoked"), json!({"packages": [], "signers": [signer]}));
}

#[test]
fn the_cache_is_bounded_and_any_controller_serves_even_after_its_copy_has_rotted() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    let host = fleet.joined("small", &all[0], "--package-cache 5MiB");
    let run = |controller: &Member, name: &str| {
        controller.json(&format!("job submit --wait --require name==small --package {name}.moor"))
    };
    for name in ["a", "b", "c"] {
        pack(&fleet, name, 2 << 20, "");
        run(&all[0], name);
    }
    until_eq(2, || cached(&host));
    pack(&fleet, "huge", 6 << 20, "");
    assert_has(
        all[0].json("job submit --require name==small --package huge.moor")["reason"].to_string(),
        &["smaller than the package"],
    );

    let copies = |member: &Member| {
        fs::read_dir(member.dir.join("blobs"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_none())
            .collect::<Vec<_>>()
    };
    until_eq(12, || all.iter().map(|member| copies(member).len()).sum::<usize>());
    all[0].power_off();
    copies(&all[1])
        .iter()
        .for_each(|path| fs::write(path, vec![0; fs::metadata(path).unwrap().len() as usize]).unwrap());
    until_eq(Some(0), || all[1].run("nodes").status);
    run(&all[1], "a");
    until_eq(2, || cached(&host));
}

#[test]
fn an_altered_copy_is_fetched_again_and_no_rollback_returns_to_a_revoked_package() {
    let fleet = fleet();
    let mut node = fleet.up("node", "");
    let run = |node: &Member| node.run("job submit --wait --package old.moor").stderr;
    for name in ["old", "new"] {
        pack(&fleet, name, 0, "");
        fleet.write("web.toml", format!("name = 'web'\npackage = '{name}.moor'"));
        node.json("apply web.toml --wait --timeout 60s");
    }
    node.kill();
    for entry in fs::read_dir(node.dir.join("packages")).unwrap() {
        let motto = entry.unwrap().path().join("share/motto");
        fs::remove_file(&motto).and_then(|()| fs::write(&motto, "I am odd")).unwrap();
    }
    node.restart();
    assert_has(run(&node), &["I am old"]);

    assert_has(
        node.run(&format!("package revoke {}", "ab".repeat(32))).stderr,
        &["no package with that id or signer"],
    );
    assert_eq!(node.run("package revoke old.moor").stderr, "");
    node.run("rollback web").error(1, "revoked");
    fleet.write("web.toml", "name = 'web'\npackage = 'old.moor'");
    node.run("apply web.toml --dry-run").error(1, "revoked");
}

#[test]
fn revoked_files_are_refused_under_any_name_and_hosts_delete_them() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    let id = pack(&fleet, "app", 10, "")["id"].as_str().unwrap().to_owned();
    pack(&fleet, "app", 10, "--name other --key other.key --out other.moor");
    controller.json("job submit --wait --package other.moor");
    controller.json("job submit --wait --package app.moor");
    assert_eq!(cached(&host), 2);

    controller.json(&format!("package revoke {id}"));
    controller.run("job submit --package other.moor").error(1, "revoked");
    until_eq(0, || cached(&host));
}
