//! Peer, workload and settings files, as people save them.

use moorline_tests::{Fleet, column};
use serde_json::{Value, json};

use crate::support::*;

/// The text as Unix, Windows and old Mac editors save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let crlf = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    vec![
        text.into(),
        crlf.clone().into(),
        marked.clone().into(),
        text.replace('\n', "\r").into(),
        format!("\n\n{}", text.replace('\n', " \t\n\n  ")).into(),
        text.trim_end().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

fn read(fleet: &Fleet, command: &str, contents: impl AsRef<[u8]>) -> Value {
    fleet.write("file", contents);
    fleet.run(&format!("{command} file --json")).json()
}

#[track_caller]
fn refusal(fleet: &Fleet, command: &str, contents: impl AsRef<[u8]>) -> String {
    fleet.write("file", contents);
    fleet.run(&format!("{command} file --json")).error(2, "invalid-file")
}

#[test]
fn a_missing_file_is_the_same_error_from_every_command() {
    let fleet = fleet();
    fleet.run("package keygen some.key").text();
    let commands = "check gone; peers check gone; job submit gone; pack gone; package verify gone; sim replay gone; \
        sim pack gone gone; backup gone --verify; restore gone --recovery-key some.key; demo gone";
    for command in commands.split("; ") {
        assert_has(fleet.run(&format!("{command} --json")).error(2, "invalid-file"), &["gone"]);
    }
}

#[test]
fn every_spelling_and_saving_of_a_peer_list_reads_the_same() {
    let fleet = fleet();
    let identity = fleet.run("id --json").json();
    let (id, hex) = (identity["id"].as_str().unwrap(), identity["key"].as_str().unwrap());
    let wanted = json!([
        {"addr": "gpu1.example:7420", "tier": "paired", "key": null},
        {"addr": "gpu2.example:4001", "tier": "pinned", "key": hex},
    ]);
    let upper = hex.to_uppercase();
    for text in [
        format!(
            "# Büro\n[[peer]]\naddr = \"gpu1.example\"\n\n[[peer]]\naddr = \"GPU2.example.:4001\"\ntier = \"Pinned\"\nkey = \"{id}\"\n"
        ),
        format!(
            "[\n{{\"addr\": \"gpu1.example:7420\", \"key\": null}},\n{{\"addr\": \"gpu2.example:4001\", \"tier\": \"pinned\", \"key\": \"{upper}\"}}\n]\n"
        ),
        format!(
            "# Büro\nGPU1.example # first\n/dns4/gpu2.example/tcp/4001/p2p/{id}  PINNED\ngpu1.example:7420\n"
        ),
    ] {
        for bytes in savings(&text) {
            assert_eq!(read(&fleet, "peers check", &bytes), wanted, "{}", bytes.escape_ascii());
        }
    }
}

#[test]
fn addresses_have_one_normal_form_and_none_is_ignored() {
    let fleet = fleet();
    let addrs = |text: &str| column(&read(&fleet, "peers check", text), "addr");
    assert_eq!(addrs("\n# two\na:1, b:2,\n\n"), ["a:1", "b:2"]);
    assert_eq!(addrs("::1"), ["[::1]:7420"]);
    assert_eq!(addrs("[::1]"), ["[::1]:7420"]);
    assert_eq!(addrs("[0:0::1]:4001\n[::1]\n::1"), ["[::1]:4001", "[::1]:7420"]);
    for empty in ["[]", "peer = []", "# nobody\n[]"] {
        assert_eq!(addrs(empty), [""; 0]);
    }
}

#[test]
fn a_bad_peer_file_is_refused_with_every_line_at_fault() {
    let fleet = fleet();
    let refused = |text: &str| refusal(&fleet, "peers check", text);
    assert_has(refused("a:1\nb:2 pinnd\nc:3\nd:99999\ne:5\n"), &["file: line 2", "pinnd", "file: line 4"]);
    assert_has(refused("a:1 paired\nA.:1 pinned\n"), &["line 2", "contradicts", "line 1"]);
    assert_has(refused("[[peer]]\naddr = 'a:1'\nteir = 'pinned'\n"), &["line 3", "did you mean `tier`"]);
    assert_has(refused(&format!("a:1 pinned 01{}", "0".repeat(62))), &["line 1", "weak"]);
    for empty in ["", "\n", "# nobody\n", "\u{feff}", "{}"] {
        assert_has(refused(empty), &["no entries"]);
    }
}

#[test]
fn a_stray_byte_is_harmless_in_a_comment_and_an_error_with_its_line_elsewhere() {
    let fleet = fleet();
    assert_eq!(column(&read(&fleet, "peers check", b"# B\xfcro\na:1 # \xff\n"), "addr"), ["a:1"]);
    read(&fleet, "check", b"# B\xfcro\nname = 'a' # \xff\ncommand = ['true']");
    assert_has(refusal(&fleet, "peers check", b"a:1\nb\xfcro:2\n"), &["line 2", "UTF-8"]);
    for line in [&b"env.'\xfc' = 'a'"[..], b"env.A = '#\xfc'", b"env.'#\xfc' = 'a'", b"\xfc"] {
        let file = [b"name = 'a'\ncommand = ['true']\n", line].concat();
        assert_has(refusal(&fleet, "check", file), &["line 3", "UTF-8"]);
    }
    let unmarked: Vec<u8> = "a:1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_has(refusal(&fleet, "peers check", unmarked), &["line 1", "UTF-8"]);
}

#[test]
fn an_edit_that_would_damage_a_peer_file_is_refused() {
    let fleet = fleet();
    let nobody = moorline_tests::ClosedPort::reserve();
    let latin1 = b"# B\xfcro\n[]\n";
    let path = fleet.write("peers", latin1);
    let controller = fleet.up("boss", "--peers peers");
    assert_has(controller.run(&format!("peers add {}", nobody.addr)).error(1, "conflict"), &["UTF-8"]);
    assert_eq!(std::fs::read(path).unwrap(), latin1);
}

const TOML: &str = r#"# Büro
name = "web"
command = ["server", "--port", "{{port.http}}", "grüß $USER"]
ports = { http = "auto" }
replicas = 3
move_after = "1m30s"
env = { RUST_LOG = "info" }

[resources]
cpu = 0.5
memory = "256MiB"

[placement]
min_tier = "Pinned"
require = ["os == linux", "zone in eu-1, eu-2"]
"#;

#[test]
fn every_saving_of_a_workload_reads_the_same_as_does_its_normal_form() {
    let fleet = fleet();
    let normal = read(&fleet, "check", TOML);
    let web = &normal[0];
    assert_eq!(web["command"], json!(["server", "--port", "{{port.http}}", "grüß $USER"]));
    assert_eq!(
        web["resources"],
        json!({"cpu": 0.5, "memory": "256MiB", "gpu": null, "gpu_memory": null, "gpu_model": [], "custom": {}})
    );
    assert_eq!((&web["replicas"], &web["move_after"]), (&json!(3), &json!("90s")));
    assert_eq!(web["placement"]["min_tier"], "pinned");
    assert_eq!(web["placement"]["require"], json!(["os == linux", "zone in eu-1, eu-2"]));
    for bytes in
        [TOML.to_owned(), format!("{normal:#}\n"), format!("{web:#}\n")].iter().flat_map(|t| savings(t))
    {
        assert_eq!(read(&fleet, "check", &bytes), normal, "{}", bytes.escape_ascii());
    }
}

#[test]
fn the_builder_and_the_file_say_the_same_of_checks_and_updates() {
    use moorline::{Check, Update, Workload};
    let fleet = fleet();
    fleet.write(
        "web.toml",
        "name = 'web'\ncommand = ['web']\nports.http = 80\nreadiness = { http = 'http', path = '/up', failures = 5 }\n\
         liveness.command = ['ping']\nupdate = { min_ready = '7s', auto_rollback = false }\n",
    );
    let built = Workload::process("web", ["web"])
        .port("http", 80)
        .readiness(Check::http("http", "/up").failures(5))
        .liveness(Check::command(["ping"]))
        .update(Update::default().min_ready(seconds(7.0)).auto_rollback(false));
    assert_eq!(moorline::read_workloads(fleet.path("web.toml")), Ok(vec![built]));
}

#[test]
fn a_bad_workload_file_shows_all_its_errors_and_changes_nothing() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let good = "[[workload]]\nname = 'good'\ncommand = ['true']\n";
    fleet.write(
        "two.toml",
        format!(
            "{good}[[workload]]\nname = 'bad'\ncommand = 'sleep 1'\nreplica = 2\nresources.memory = '512m'"
        ),
    );
    let message = node.run("apply two.toml").error(2, "invalid-file");
    assert_has(message, &["two.toml: line 6", "no shell", "line 7", "`replicas`", "line 8", "512MiB"]);
    assert_eq!(node.json("workloads"), json!([]));
    assert_has(refusal(&fleet, "check", b"name = 'a'\ncommand = ['gr\xfc\xdf']"), &["line 2", "UTF-8"]);
}

#[test]
fn settings_come_from_a_file_and_flags_outrank_it() {
    let fleet = fleet();
    let text = "name = 'other'\nlisten = '127.0.0.1:0'\n[labels]\nzone = 'eu-1'\ndisk = 'ssd'\n[capacity]\nmemory = '8GiB'\nslots = 2\n";
    fleet.write("node.toml", &savings(text)[6]);
    let node = fleet.up("solo", "--config node.toml --label zone=us-1");
    let row = node.sees(&node);
    assert_eq!([&row["name"], &row["labels"]["zone"], &row["labels"]["disk"]], ["solo", "us-1", "ssd"]);
    assert_eq!([&row["capacity"]["memory"], &row["capacity"]["custom"]["slots"]], [8u64 << 30, 2]);
    assert_has(
        refusal(&fleet, "up --listen 127.0.0.1:0 --config", "\nlable.a = 'b'"),
        &["line 2", "`labels`"],
    );
}

#[test]
fn oversized_and_deeply_nested_files_are_refused_briefly() {
    let fleet = fleet();
    let deep = |open: &str, close: &str| open.repeat(50_000) + &close.repeat(50_000);
    let dotted = vec!["a"; 50_000].join(".");
    let nested = [
        format!("{{\"peer\": {}}}", deep("[", "]")),
        deep("{\"a\":", "}").replace(":}", ":1}"),
        format!("peer = {}", deep("[", "]")),
        format!("peer = {}", deep("{a=", "}")),
        format!("{dotted} = 1"),
        format!("[[{dotted}]]"),
    ];
    for command in ["peers check", "check", "up --listen 127.0.0.1:0 --config"] {
        assert_has(refusal(&fleet, command, "#".repeat((8 << 20) + 1)), &["larger than 8 MiB"]);
        assert_has(fleet.run(&format!("{command} /dev/zero --json")).error(2, "invalid-file"), &["larger"]);
        for text in &nested {
            let message = refusal(&fleet, command, text);
            assert!(message.contains("line 1") && message.len() < 1000, "{message}");
        }
    }
}

#[test]
fn a_near_miss_is_read_or_refused_in_the_terms_that_it_was_written_in() {
    let fleet = fleet();
    let plain = read(&fleet, "peers check", "a.example\n[::1]:7 pinned");
    assert_eq!(read(&fleet, "peers check", r#"["a.example", "[::1]:7 pinned"]"#), plain);
    assert_eq!(read(&fleet, "peers check", "peer = ['a.example', '[::1]:7 pinned']"), plain);
    for (command, text, said) in [
        ("peers check", "gpu1 slots=8", "`slots=8` is no part of an entry"),
        ("peers check", "// ours\n[{\"addr\": \"a.example\"}]", "JSON has no comments"),
        ("peers check", "// ours\na.example", "a comment starts with `#`"),
        ("peers check", "['a.example']", "JSON takes double quotes"),
        ("peers check", "[\"a.example\", 7]", "an address in quotes"),
        ("peers check", "peers:\n  - a.example", "looks like YAML"),
        ("check", "/* the site */\n{\"name\": \"w\"}", "JSON has no comments"),
        ("check", "// the site\nname = 'w'", "in TOML a comment starts with `#`"),
        ("check", "name: w\ncommand: [true]", "looks like YAML"),
    ] {
        assert_has(refusal(&fleet, command, text), &[said]);
    }
}
