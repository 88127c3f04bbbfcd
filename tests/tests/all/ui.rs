//! `moorline ui`, over plain HTTP and in a browser.

use moorline::{Context, Node, Seed, Tier, Workload};
use moorline_tests::{Browser, Fleet, Lines, Member, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

const MARKUP: &str = "<img/src=x/onerror=alert(1)></script>";

/// The command, its address, and the query with its token.
fn serve(member: &Member) -> (Lines, String, String) {
    let mut command = member.stream("ui");
    let ready = command.next().unwrap();
    let (_, query) = ready["url"].as_str().unwrap().split_once('?').unwrap();
    (command, ready["listen"].as_str().unwrap().into(), query.into())
}

/// Trusts a first key at an address, and then has another answer there.
fn impostor(fleet: &Fleet, controller: &Member) -> Member {
    let mut first = fleet.host("first", controller, "");
    controller.json(&format!("peers add {}", first.addr()));
    first.kill();
    fleet.member("second").started(&format!("host --listen {} --controller {}", first.addr(), controller.id))
}

#[test]
fn the_page_needs_its_token_and_a_loopback_name_and_changes_nothing() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    let (_command, addr, token) = serve(&controller);
    let status = |line: &str, host: &str| http(&addr, line, host).0;
    for path in ["/", "/state", "/log", "/other"] {
        for query in ["", "token=", "token=0", &token[..token.len() - 1], &format!("{token}0")] {
            assert_eq!(status(&format!("GET {path}?{query}"), &addr), 403, "{path}?{query}");
        }
        for name in [
            "evil.example",
            "localhost.evil.example",
            "127.0.0.1.evil.example:80",
            "",
            "localhost\r\nHost: a",
        ] {
            assert_eq!(status(&format!("GET {path}?{token}"), name), 403, "{name}");
        }
        assert_eq!(status(&format!("POST {path}?{token}"), &addr), 405);
    }
    for name in [&addr, "localhost:8080", "[::1]:9", "LOCALHOST"] {
        assert_eq!(status(&format!("GET /?{token}"), name), 200, "{name}");
    }
    let (_, page) = http(&addr, &format!("GET /?{token}"), &addr);
    assert!(page.contains("default-src 'none'") && !page.contains("://") && !page.contains(&token[6..]));
    assert_eq!(status(&format!("GET /state?{token}&hosts=99999999999999999999&q=%ff"), &addr), 200);
    assert_ne!(serve(&controller).2, token);
    controller.run("ui --listen 0.0.0.0:0").error(2, "invalid");
    host.run("ui").error(1, "not-controller");
}

#[test]
fn without_a_quorum_the_page_shows_what_was_last_known_and_says_so() {
    let fleet = fleet();
    let mut all = fleet.controllers(2);
    all[1].kill();
    let (_command, addr, token) = serve(&all[0]);
    let state = until("the warning", || {
        Some(http(&addr, &format!("GET /state?{token}"), &addr).1)
            .filter(|state| state.contains("out of date"))
    });
    assert_has(state, &["\"c0\"", "\"c1\""]);
}

/// The page asked for nothing but its own address, and had nothing refused or thrown.
#[track_caller]
fn assert_quiet(browser: &Browser, addr: &str) {
    for event in &browser.events {
        match event["method"].as_str().unwrap() {
            "Network.requestWillBeSent" => {
                let url = event["params"]["request"]["url"].as_str().unwrap();
                assert!(url.starts_with(&format!("http://{addr}/")) || url.starts_with("data:"), "{url}")
            }
            method => assert!(!["Runtime.exceptionThrown", "Log.entryAdded"].contains(&method), "{event}"),
        }
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_the_fleet_live_and_its_text_stays_text() {
    let fleet = fleet();
    let controller = fleet.up("boss", &format!("--label note={MARKUP}"));
    let second = impostor(&fleet, &controller);
    deploy(&fleet, &controller, "web", &format!(r"printf '{MARKUP}\033[2J\n'; exec sleep 600"), "");
    workload(&fleet, "large", IDLE, "resources.cpu = 4096");
    controller.json("apply large.toml");
    controller.json(&format!("job submit --wait -- echo {MARKUP}"));

    let (command, addr, token) = serve(&controller);
    let mut browser = Browser::open(&format!("http://{addr}/?{token}"), &fleet.path("browser"));
    assert_has(browser.shows("#hosts", "version"), &["boss", "leader", "pinned", "healthy", MARKUP]);
    browser.shows("#troubles", &format!("moorline peers forget {}", second.addr()));
    assert_has(browser.shows("#waiting", "large"), &["short of cpu"]);
    assert_has(browser.shows("#jobs", "succeeded"), &[MARKUP]);
    browser.shows("#audit", "apply");
    for (table, line) in [("instances", format!(r"{MARKUP}\u{{1b}}[2J")), ("jobs", MARKUP.into())] {
        browser.run(&format!("document.querySelector('#{table} td button').click()"));
        browser.shows("#log", &line);
        browser.run("document.getElementById('close').click()");
    }
    controller.json("scale web 2");
    browser.shows("#instances", "web/1");
    assert_eq!(browser.run("[document.images.length, document.scripts.length]"), json!([0, 1]));
    assert_quiet(&browser, &addr);
    drop(command);
    browser.shows("#warning", "no longer live");
}

struct Idle;

impl moorline::Runtime for Idle {
    async fn run(&self, ctx: Context) -> Result<(), moorline::BoxError> {
        ctx.stopped().await;
        Ok(())
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_thousand_hosts_come_a_page_at_a_time_and_can_be_searched() {
    let (fleet, runtime) = (fleet(), tokio::runtime::Runtime::new().unwrap());
    let member = fleet.member("boss");
    let seed = |n| {
        Seed::new(&format!("host-{n:03}"), Tier::Paired)
            .runtime("idle", Idle)
            .label("rack", format!("r{}.", n / 10))
    };
    let builder = (0..999)
        .map(seed)
        .fold(Node::controller(&member.dir).name("boss").admin_socket(), |node, seed| node.seed(seed));
    let node = runtime.block_on(builder.start()).unwrap();
    runtime.block_on(node.plane().apply(Workload::custom("agent", "idle").every_host())).unwrap();
    member.json("node disable host-900");

    let (_command, addr, token) = serve(&member);
    let mut browser = Browser::open(&format!("http://{addr}/?{token}"), &fleet.path("browser"));
    browser.shows("#hosts h2", "Hosts (1000)");
    browser.shows("#hosts tbody tr", "host-900");
    assert!(browser.run("document.querySelectorAll('*').length").as_u64().unwrap() < 2_000);
    browser.run("document.querySelector('#hosts .head button:last-child').click()");
    browser.shows("#hosts .head", "2 of 40");
    browser.run("document.getElementById('filter').focus()");
    browser.call("Input.insertText", json!({"text": "RACK=r73."}));
    assert_has(browser.shows("#hosts", "Hosts (10)"), &["host-730", "host-739"]);
    until_eq(Value::Bool(true), || browser.run("document.querySelector('#hosts .head > span').hidden"));
    assert_quiet(&browser, &addr);
    runtime.block_on(node.stop_all()).unwrap();
}
