//! Tokens, revocation, copied directories and bootstrap points, through the command.

use std::fs;

use moorline::ports::{Store, inbox};
use moorline_kernel::base::Identity;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::Token;
use moorline_tests::{column, leader, throughout, until, until_eq};
use serde_json::json;

use crate::support::*;

#[test]
fn a_token_works_from_the_line_the_environment_or_a_file_and_only_as_often_as_it_says() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let token = controller.invite("--uses 4 --tier pinned --expires 10y");
    let mailed =
        format!("\u{feff}# for the rack\r\n“{}\r\n  {}”\r\nSent from my phone", &token[..72], &token[72..]);
    fleet.write("mailed", mailed.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    fleet.write("printed", json!({"token": token}).to_string());

    let mut hosts = [format!("--join {token}"), "--join-file mailed".into(), "--join-file printed".into()]
        .into_iter()
        .enumerate()
        .map(|(n, flag)| fleet.member(&format!("h{n}")).started(&format!("host {flag}")))
        .collect::<Vec<_>>();
    hosts.push(fleet.member("h3"));
    hosts[3].start_with("host --listen 127.0.0.1:0", |command| _ = command.env("MOORLINE_JOIN", &token));
    assert!(hosts.iter().all(|host| controller.sees(host)["tier"] == "pinned") && hosts[0].listen.is_empty());
    assert_has(
        fleet.member("late").run(&format!("host --join {token}")).error(1, "invitation-used"),
        &["ask for a new one"],
    );

    fs::remove_file(fleet.path("mailed")).unwrap();
    for host in &mut hosts[..2] {
        host.terminate();
        host.restart();
    }
    deploy(&fleet, &controller, "web", IDLE, "replicas = 'every-host'");
    started::<4>(&fleet, "web");
    assert_eq!(
        ["state", "used"].map(|field| controller.json("invite ls")[0][field].clone()),
        [json!("used"), json!(4)]
    );
    assert!(hosts.iter().chain([&controller]).all(|node| !node.log().contains(&token[9..])));
}

#[test]
fn a_damaged_token_or_one_for_another_cluster_is_refused_before_anything_changes() {
    let fleet = fleet();
    let (home, abroad) = (fleet.up("home", "--no-host"), fleet.up("abroad", "--no-host"));
    let (mut host, token) = (fleet.joined("host", &home, ""), abroad.invite(""));
    host.terminate();

    let message = host.run(&format!("host --join {}", &token[..token.len() - 3])).error(2, "invalid");
    assert!(message.contains("checksum") && !message.contains(&token[9..40]));
    assert_has(fleet.member("new").run("host --join-file nowhere").error(2, "invalid-file"), &["nowhere"]);
    assert_has(host.run(&format!("host --join {token}")).error(1, "conflict"), &["id --reset"]);
    home.run("invite --expires 11y").error(2, "invalid");

    host.restart();
    until_eq("healthy", || home.sees(&host)["health"].clone());
}

#[test]
fn another_clusters_invitations_count_once_its_bundle_is_imported_and_up_to_the_importers_tier() {
    let fleet = fleet();
    let (west, east) = (fleet.up("west", "--no-host"), fleet.up("east", "--no-host"));
    let join = |token: &str| format!("host --join {token} --controller {}", west.contact());
    let import = |tier: &str| {
        fleet.write("east.json", east.json("federation export --name east").to_string());
        west.json(&format!("federation import east.json --tier {tier}"))
    };
    let (token, revoked) = (east.invite("--tier pinned"), east.invite(""));
    assert_has(fleet.member("a").run(&join(&token)).error(1, "token-refused"), &["imported"]);

    import("paired");
    let a = fleet.member("a").started(&join(&token));
    assert_eq!(
        (west.sees(&a)["tier"].clone(), west.json("invite ls")[0]["issuer"].clone()),
        (json!("paired"), json!("east"))
    );
    fleet.member("b").run(&join(&token)).error(1, "invitation-used");
    west.json(&format!("invite revoke {revoked}"));
    fleet.member("b").run(&join(&revoked)).error(1, "invitation-revoked");

    east.json("invite rotate --grace 0");
    let token = east.invite("--tier pinned --uses 2");
    assert_has(fleet.member("b").run(&join(&token)).error(1, "token-refused"), &["again"]);
    assert_eq!(column(&import("pinned"), "tier"), ["pinned"]);
    let b = fleet.member("b").started(&join(&token));
    assert_eq!(west.sees(&b)["tier"], "pinned");

    east.run("federation import east.json").error(1, "conflict");
    for _ in 0..2 {
        assert_eq!(west.json("federation remove east"), json!([]));
    }
    fleet.member("c").run(&join(&token)).error(1, "token-refused");
    fleet.write("east.json", "{}");
    west.run("federation import east.json").error(2, "invalid-file");
}

#[test]
fn a_new_controller_opens_the_data_key_and_no_disk_holds_a_key_or_a_token_bare() {
    let fleet = fleet();
    let mut first = fleet.up("first", "");
    let (secret, token) =
        (first.json("join-secret new")["token"].as_str().unwrap().to_owned(), first.invite(""));
    first.json("join-policy both");
    deploy(&fleet, &first, "edge", IDLE, "");
    first.json("ingress set edge");
    let mut second = fleet.host("second", &first, "");
    first.add_controller(&second);
    first.json("controllers remove first");

    // The older tokens name only the first, which hands the hosts on.
    let hosts = [("a", &secret), ("b", &token), ("c", &second.invite(""))]
        .map(|(name, token)| fleet.member(name).started(&format!("host --join {token}")));
    assert!(hosts.iter().all(|host| second.sees(host)["tier"] == "paired"));
    second.json("backup saved --recovery-key recovery");
    first.terminate();
    second.terminate();

    let (_, records) = Store::open(&second.dir.join("store.redb"), inbox().0).unwrap();
    let (ledger, key) =
        (Ledger::load(&records).unwrap(), fs::read_to_string(second.dir.join("key")).unwrap());
    let identity = Identity::from_secret(&hex::decode(&key[..64]).unwrap().try_into().unwrap());
    let (data_key, join_settings) =
        (ledger.vault.data_key(&identity).unwrap(), &ledger.admissions.settings());
    let credential = data_key
        .decrypt("moorline/ingress-credential/1", &ledger.ingress.holder.as_ref().unwrap().1)
        .unwrap();
    let keys = [join_settings.signer().unwrap(), &join_settings.secret.as_ref().unwrap().0]
        .map(|held| held.open(&data_key).unwrap().secret());
    let encoded = codec::encode(Kind::Token, &token.parse::<Token>().unwrap());
    let bare = [
        &keys[0][..],
        &keys[1],
        &credential,
        &encoded[encoded.len() - 32..],
        &token.as_bytes()[token.len() - 32..],
    ];
    for file in ["first/store.redb", "second/store.redb", "second/log.redb", "saved"] {
        let bytes = fs::read(fleet.path(file)).unwrap();
        assert!(!bytes.windows(32).any(|window| bare.contains(&window)), "{file}");
    }
}

#[test]
fn a_revoked_host_stops_its_work_and_exits_and_its_machine_returns_under_its_name_with_a_new_key() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let mut old = fleet.joined("gpu1", &controller, "");
    deploy(&fleet, &controller, "web", IDLE, "");

    assert_eq!(controller.json("node revoke gpu1")["status"], "revoked");
    assert_eq!((old.exited(), alive(&fleet, "web")), (Some(1), vec![]));
    assert_has(
        old.run(&format!("host --join {}", controller.invite(""))).error(1, "revoked"),
        &["id --reset"],
    );

    old.json("id --reset");
    let new = fleet.joined("gpu1", &controller, "");
    assert_eq!(
        (started::<2>(&fleet, "web")[1].node.clone(), controller.sees(&new)["name"].clone()),
        (new.id.clone(), json!("gpu1"))
    );
}

#[test]
fn a_copied_directory_is_a_named_conflict_until_it_is_reset_and_a_restart_is_none() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let mut original = fleet.joined("pi", &controller, "");
    deploy(&fleet, &controller, "web", IDLE, "");
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true");
    let ([web], [sole]) = (started(&fleet, "web"), started(&fleet, "sole"));
    let mut copy = clone_of(&fleet, &mut original, &controller);
    until_eq("duplicate-identity", || controller.sees(&original)["problem"]["code"].clone());
    until("the copy to give up", || {
        (copy.log().contains("id --reset") && copy.workers().is_empty()).then_some(())
    });
    throughout(seconds(4.0), || {
        assert_eq!((alive(&fleet, "web"), starts(&fleet, "sole")), (vec![web.clone()], vec![sole.clone()]));
        assert_eq!(controller.sees(&original)["problem"]["code"], "duplicate-identity");
    });

    copy.terminate();
    until_eq(json!(null), || controller.sees(&original)["problem"].clone());
    copy.json("id --reset");
    let copy = fleet.joined("copy", &controller, "");
    assert_eq!((controller.sees(&copy)["tier"].clone(), fleet.lines("overlaps").len()), (json!("paired"), 0));
}

#[test]
fn a_host_that_bootstraps_from_its_controller_is_discovered_and_trusted_by_its_name() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let host = fleet.host("found", &controller, &format!("--bootstrap {}", controller.addr()));
    until_eq("found", || controller.sees(&host)["name"].clone());
    assert_eq!(controller.sees(&host)["tier"], "discovered");

    assert_has(controller.json("peers add found")["warnings"].to_string(), &[&host.id]);
    assert_eq!(column(&controller.json("peers ls"), "addr"), ["null"]);
    deploy(&fleet, &controller, "web", IDLE, "");
}

#[test]
fn a_host_that_bootstraps_from_one_controller_outlives_it() {
    let fleet = fleet();
    let mut controllers = fleet.controllers(3);
    let host = fleet.host("found", &controllers[0], &format!("--bootstrap {}", controllers[0].addr()));
    controllers[0].json(&format!("peers add {}", host.id));
    until_eq("healthy", || controllers[0].sees(&host)["health"].clone());
    controllers[0].kill();
    leader(&controllers);
    until_eq("healthy", || controllers[1].sees(&host)["health"].clone());
}

#[test]
fn a_host_that_was_removed_says_so() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let host = fleet.joined("host", &controller, "");
    controller.json("peers remove host");
    until("the warning", || host.log().find("no longer a member"));
}

#[test]
fn a_removed_host_stays_out_with_the_join_secret_and_no_records_until_it_is_invited_again() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let secret = controller.json("join-secret new")["token"].as_str().unwrap().to_owned();
    controller.json("join-policy both");
    let earlier = controller.invite("");
    let mut host = fleet.member("host").started(&format!("host --join {secret}"));
    controller.json(&format!("peers remove {}", host.id));
    host.terminate();

    for token in [secret, earlier] {
        for name in ["store.redb", "store.commits", "format"] {
            std::fs::remove_file(host.dir.join(name)).unwrap();
        }
        let refusal = host.try_start(&format!("host --join {token}"), |_| {}).unwrap_err();
        assert_has(refusal.to_string(), &["token-refused", "was removed"]);
    }
    host.start(&format!("host --join {}", controller.invite("")));
    assert_eq!(controller.sees(&host)["tier"], "paired");
}
