//! The live page, in a browser.

use moorline::{Context, Job, Node, Seed, Tier, Workload};
use moorline_tests::{Browser, Fleet, Lines, Member, Network, leader, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;
use crate::ui::serve;

const MARKUP: &str = "<img/src=x/onerror=alert(1)></script>";

struct Page {
    browser: Browser,
    addr: String,
    command: Option<Lines>,
}

impl Page {
    fn of(fleet: &Fleet, member: &Member) -> Self {
        let (command, addr, token) = serve(member);
        let mut browser = Browser::open(&format!("http://{addr}/?{token}"), &fleet.path("browser"));
        browser.shows("#age", "Live");
        Self { browser, addr, command: Some(command) }
    }

    fn go(&mut self, address: &str) -> &mut Self {
        self.run(&format!("location.hash = '#/{address}'"));
        self
    }

    fn filter(&mut self, words: &str) {
        self.run("document.getElementById('filter').select()");
        self.call("Input.insertText", json!({"text": words}));
    }

    #[track_caller]
    fn lacks(&mut self, selector: &str, part: &str) {
        until(&format!("no `{part}` in `{selector}`"), || {
            (!self.shows(selector, "").contains(part)).then_some(())
        });
    }

    /// Whether anything has the colour of what is well.
    fn has_green(&mut self) -> bool {
        let is_green = "(node) => { const [r, g, b] = getComputedStyle(node).color.match(/\\d+/g); return g - r > 40 && g - b > 40 }";
        self.run(&format!("[...document.querySelectorAll('body *')].some({is_green})")) == true
    }

    /// It asked for nothing but its own address, and had nothing refused or thrown.
    #[track_caller]
    fn assert_quiet(&self) {
        for event in &self.events {
            match event["method"].as_str().unwrap() {
                "Network.requestWillBeSent" => {
                    let url = event["params"]["request"]["url"].as_str().unwrap();
                    assert!(
                        url.starts_with(&format!("http://{}/", self.addr)) || url.starts_with("data:"),
                        "{url}"
                    )
                }
                method => {
                    assert!(!["Runtime.exceptionThrown", "Log.entryAdded"].contains(&method), "{event}")
                }
            }
        }
    }
}

impl std::ops::Deref for Page {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}

impl std::ops::DerefMut for Page {
    fn deref_mut(&mut self) -> &mut Browser {
        &mut self.browser
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_reader_sees_every_view_from_afar_and_its_text_stays_text() {
    let fleet = fleet();
    let controller = fleet.up("boss", &format!("--label note={MARKUP}"));
    controller.feed("secret set key", "hush").json();
    deploy(
        &fleet,
        &controller,
        "web",
        &format!(r"printf '{MARKUP}\033[2J\n'; exec sleep 600"),
        "volumes = ['data']",
    );
    deploy(&fleet, &controller, "resting", IDLE, "");
    controller.json("stop resting --wait");
    controller.json(&format!("job submit --wait -- echo {MARKUP}"));
    fleet.write("nightly.toml", "name = 'nightly'\ncommand = ['true']\nevery = '1d'");
    controller.json("schedule apply nightly.toml");

    let mut page = Page::of(&fleet, &fleet.operator("reader", &controller, "--role read"));
    page.shows("#troubles", "Nothing needs you");
    assert_has(page.shows("#hosts", "version"), &["boss", "leader", "pinned", "healthy", MARKUP]);
    assert_has(page.shows("#workloads", "resting"), &["stopped"]);
    page.run("document.querySelector('#workloads a').click()");
    page.shows("#log", &format!(r"{MARKUP}\u{{1b}}[2J"));
    assert_has(page.shows("main", "Memory of web"), &["Workload web", "web/0 is on boss", "apply"]);
    assert_eq!(page.run("document.querySelector('#plots path').getBBox().y >= 0"), true);
    for (address, part) in [
        ("host/boss", "CPU of boss"),
        ("job/1", "a run began on boss"),
        ("volume/data", "Log of web"),
        ("volumes", "data"),
        ("secrets", "key"),
        ("schedules", "every 1day"),
        ("controllers", "answers"),
        ("actors", "Actors"),
        ("events", "login"),
        ("workload/nothing", "there is no workload"),
    ] {
        assert!(!page.go(address).shows("main", part).contains("hush"));
    }
    assert_eq!(page.run("[document.images.length, document.scripts.length]"), json!([0, 1]));
    page.assert_quiet();
    controller.json("operators revoke reader");
    page.shows("#warning", "revoked");
    page.command = None;
    page.shows("#warning", "no longer live");
}

#[test]
#[ignore = "needs Chromium"]
fn a_hung_controller_is_a_warning_that_stays_in_view_and_a_host_that_dies_afterwards_shows() {
    let fleet = fleet();
    let (controller, [mut host]) = fleet.cluster([""]);
    workload(&fleet, "large", IDLE, "resources.memory = '64TiB'");
    controller.json("apply large.toml");
    let mut page = Page::of(&fleet, &controller);
    page.call(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 390, "height": 700, "deviceScaleFactor": 1, "mobile": true}),
    );
    assert_has(page.shows("#troubles", "large"), &["64", "can never fit", "lower `resources.memory`"]);
    let overflows = "[document.documentElement, ...document.querySelectorAll('section')].some((node) => node.scrollWidth > node.clientWidth)";
    assert_eq!((page.run(overflows), page.run("innerWidth")), (json!(false), json!(390)));
    assert!(page.has_green());

    controller.freeze();
    page.shows("#warning", "out of date");
    page.run("scrollTo(0, 600)");
    let in_view = "(({top, bottom}) => scrollY > 0 && top >= 0 && bottom <= innerHeight)(document.getElementById('warning').getBoundingClientRect())";
    assert_eq!(page.run(in_view), true);
    assert!(!page.has_green());
    page.shows("#age", "Not live, read 8 s ago");
    controller.thaw();
    page.shows("#age", "Live");
    host.power_off();
    assert_has(page.shows("#troubles", "offline"), &["h0"]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_crash_a_failed_job_and_a_waiting_job_stay_in_sight() {
    let fleet = fleet();
    let controller = fleet.up("boss", "--concurrency 8");
    deploy(
        &fleet,
        &controller,
        "web",
        "test -e $OUT/crashed && exec sleep 600; touch $OUT/crashed; exit 3",
        "",
    );
    controller.run("job submit --wait --name doomed -- false");
    fleet.write("large.toml", "name = 'large'\ncommand = ['true']\nresources.cpu = 4096");
    controller.json("job submit large.toml");
    fleet.write("many.json", Value::from(vec![json!({"command": ["true"]}); 520]).to_string());
    controller.json("job submit many.json");
    until_eq(520, || controller.json("job queue")["succeeded"].clone());

    let mut page = Page::of(&fleet, &controller);
    assert_has(page.shows("#troubles", "doomed"), &["was restarted", "code 3", "large", "can never fit"]);
    page.shows("#tiles", "1 failed");
    for (words, found) in [("doomed", "doomed"), ("queued", "large"), ("FAILED", "doomed")] {
        page.filter(words);
        assert_has(page.shows("#jobs", found), &["(1)"]);
    }
    assert_has(page.go("workload/web").shows("#instances", "running"), &["code 3"]);
    page.assert_quiet();
}

#[test]
#[ignore = "needs Chromium"]
fn a_stuck_move_and_dead_controllers_are_named() {
    let fleet = fleet();
    let mut controllers = fleet.controllers(3);
    let mut target = fleet.joined("target", &controllers[0], "");
    until_eq("healthy", || controllers[0].sees(&target)["health"].clone());
    controllers[0].json("volume create data c0 --wait");
    target.freeze();
    controllers[0].json("volume move data --to target");
    target.power_off();
    let mut page = Page::of(&fleet, &controllers[0]);
    assert_has(
        page.shows("#troubles", "move is stuck"),
        &["data", "target is out of reach", "moorline volume show data"],
    );
    page.go("volume/data").shows("#facts", "to target");

    for dead in &mut controllers[1..] {
        dead.power_off();
    }
    let troubles = page.go("").shows("#troubles", "Too few are left");
    assert_has(
        troubles.split_whitespace().collect::<Vec<_>>().join(" "),
        &["c1 controller does not answer", "c2 controller does not answer"],
    );
    page.shows("#tiles", "1 of 3 answer");
    page.shows("#warning", "out of date");
}

#[test]
#[ignore = "needs Chromium"]
fn the_pages_own_command_clears_a_key_mismatch() {
    for pins in [false, true] {
        let fleet = fleet();
        let controller = fleet.up("boss", "");
        let mut first = fleet.host("first", &controller, "");
        controller.json(&format!("peers add {} {}", first.addr(), if pins { &first.id } else { "" }));
        first.kill();
        let second = fleet.member("second").started(&format!(
            "host --listen {} --controller {}",
            first.addr(),
            controller.id
        ));
        let mut page = Page::of(&fleet, &controller);
        let troubles = page.shows("#troubles", "moorline peers ");
        let command = troubles
            .split("moorline ")
            .find(|text| text.starts_with("peers") && !text.contains('`'))
            .unwrap();
        controller.json(command.split(['#', '\n']).next().unwrap());
        until_eq("healthy", || controller.sees(&second)["health"].clone());
        page.lacks("#troubles", "key-mismatch");
        assert_has(page.shows("#troubles", "Nothing needs you"), &["(0)"]);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_focus_and_a_selection_stay_while_rows_come_go_and_change_places() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    for name in ["b", "c", "d"] {
        deploy(&fleet, &controller, name, IDLE, "");
    }
    let mut page = Page::of(&fleet, &controller);
    page.run("const [, c, d] = document.querySelectorAll('#workloads tbody a'); d.focus(); getSelection().selectAllChildren(c)");
    deploy(&fleet, &controller, "a", IDLE, "");
    controller.json("stop c --wait");
    controller.json("scale d 2 --wait");
    controller.json("unload b --wait");
    until_eq(json!(["a", "d", "c"]), || {
        page.run("[...document.querySelectorAll('#workloads tbody a')].map((link) => link.text)")
    });
    assert_eq!(
        page.run("[document.activeElement.hash, String(getSelection())]"),
        json!(["#/workload/d", "c"])
    );
}

#[test]
#[ignore = "needs Chromium"]
fn a_log_follows_marks_what_is_cut_and_separates_runs() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    let script = "test -e $OUT/go && { echo again; exec sleep 600; }; seq 900; printf '%03000d\\n' 0; until test -e $OUT/go; do sleep 0.1; done";
    deploy(&fleet, &controller, "web", script, "");
    controller.json("job submit --wait -- seq 100000");
    let mut page = Page::of(&fleet, &controller);
    let log = page.go("workload/web").shows("#log", "1000 more bytes are cut");
    assert!(log.contains("earlier lines are cut") && !log.contains("a run began"));
    fleet.write("go", "");
    let log = page.shows("#log", "again");
    assert_has(log.lines().nth_back(1).unwrap(), &["web/0: a run began"]);
    assert_eq!(page.run("(({scrollTop, scrollHeight, clientHeight}) => scrollHeight - scrollTop - clientHeight < 2)(shownLog())"), true);
    assert_has(
        page.go("job/1").shows("#log", "100000"),
        &["a run began on boss", "are cut; `moorline job logs 1`"],
    );
    page.assert_quiet();
}

#[test]
#[ignore = "needs Chromium, root and network namespaces"]
fn a_partition_under_an_open_page_is_a_warning_until_it_heals() {
    let (network, fleet) = (Network::new(3), fleet());
    let start = |n: usize, args: &str| {
        fleet
            .member(&format!("c{n}"))
            .at(network.place(n))
            .started(&format!("{args} --listen {}:0", network.place(n).ip))
    };
    let mut controllers = vec![start(0, "up")];
    for n in 1..3 {
        let host = start(n, &format!("host --controller {}", controllers[0].id));
        controllers[0].add_controller(&host);
        controllers.push(host);
    }
    let cut_off = leader(&controllers);
    let mut page = Page::of(&fleet, &controllers[cut_off]);
    page.shows("#tiles", "3 of 3 answer");
    network.partition(&[cut_off]);
    page.shows("#warning", "out of date");
    page.shows("#tiles", "1 of 3 answer");
    assert!(!page.has_green());
    deploy(&fleet, &controllers[(cut_off + 1) % 3], "web", IDLE, "");
    network.heal();
    page.shows("#workloads", "web");
    page.shows("#age", "Live");
    page.shows("#tiles", "3 of 3 answer");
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
fn a_thousand_hosts_and_a_hundred_thousand_jobs_come_a_page_at_a_time_and_can_be_searched() {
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
    for batch in 0..10 {
        let jobs = (0..10_000).map(|n| Job::command(["convert".into(), format!("photo-{batch}-{n}.png")]));
        runtime.block_on(node.plane().submit_all(jobs)).unwrap();
    }
    member.json("node disable host-900");

    let mut page = Page::of(&fleet, &member);
    page.shows("#tiles", "100000 queued");
    page.shows("#hosts h2", "Hosts (1000)");
    page.shows("#hosts tbody tr", "host-900");
    assert!(page.run("document.querySelectorAll('*').length").as_u64().unwrap() < 2_000);
    page.run("document.querySelector('#hosts .pager button:last-child').click()");
    page.shows("#hosts .head", "2 of 40");
    page.filter("RACK=r73.");
    assert_has(page.shows("#hosts", "Hosts (10)"), &["host-730", "host-739"]);
    page.filter("photo-0-17.png");
    page.shows("#jobs", "Jobs (1)");
    page.assert_quiet();
    runtime.block_on(node.stop_all()).unwrap();
}
