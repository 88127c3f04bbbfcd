//! Reading logs by time, and passing them on.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use moorline_tests::{Member, Outcome, PATIENCE, until, until_eq};
use serde_json::Value;

use crate::support::*;

/// Each replica prints what is written to its own file.
const ECHO: &str =
    r#"touch "$OUT/in$MOORLINE_REPLICA"; exec tail -s 0.02 -n +1 -f "$OUT/in$MOORLINE_REPLICA""#;

fn append(fleet: &moorline_tests::Fleet, replica: usize, text: &str) {
    let mut file =
        std::fs::File::options().create(true).append(true).open(fleet.path(&format!("in{replica}"))).unwrap();
    std::io::Write::write_all(&mut file, text.as_bytes()).unwrap();
}

fn lines(controller: &Member, args: &str) -> Vec<String> {
    Outcome::of(&mut controller.plain(&format!("logs {args}"), &[]))
        .text()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[test]
fn instances_are_merged_by_time_and_cut_by_count_or_age() {
    let fleet = fleet();
    let (controller, _hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", ECHO, "replicas = 2");
    for (number, replica) in [1, 0, 1, 0].into_iter().enumerate() {
        append(&fleet, replica, &format!("line {number}\n"));
        until_eq(number + 1, || output(&controller, "web").len());
    }
    assert_eq!(
        lines(&controller, "web"),
        ["web/1 | line 0", "web/0 | line 1", "web/1 | line 2", "web/0 | line 3"]
    );
    assert_eq!(lines(&controller, "web -n 2"), ["web/1 | line 2", "web/0 | line 3"]);
    assert_eq!(lines(&controller, "web/1 -n 1"), ["web/1 | line 2"]);
    let timed = lines(&controller, "web -t");
    let (time, rest) = timed[1].split_once(' ').unwrap();
    assert_eq!(rest, "web/0 | line 1");
    assert_eq!(output(&controller, &format!("web --since {time}")), ["line 1", "line 2", "line 3"]);
    assert_eq!(
        [output(&controller, "web --since 1h").len(), output(&controller, "web --since 0s").len()],
        [4, 0]
    );

    append(&fleet, 0, &String::from_iter((0..100_000).map(|number| format!("{number}\n"))));
    until_eq(["99998", "99999"], || output(&controller, "web -n 2"));
    let mut follower = controller.stream("logs web -f -n 1");
    assert_eq!(follower.next().unwrap()["line"], "99999");
    append(&fleet, 1, "new\n");
    assert_eq!(follower.next().unwrap()["line"], "new");
}

#[test]
fn a_shipper_gets_each_line_named_and_timed_and_misses_none_while_it_or_the_node_is_down() {
    let fleet = fleet();
    let shipper = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = fleet.up("boss", &format!("--ship-logs tcp:{}", shipper.local_addr().unwrap()));
    deploy(&fleet, &node, "web", ECHO, "");
    // A line may come twice after a crash.
    let receive = |wanted: &str| {
        let (socket, _) = shipper.accept().unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut records =
            BufReader::new(socket).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        records.find(|record| record["message"] == wanted).unwrap()
    };
    append(&fleet, 0, "say \"one\"\n");
    let record = receive("say \"one\"");
    assert_eq!(
        (&record["workload"], &record["replica"], &record["node"]),
        (&"web".into(), &0.into(), &"boss".into())
    );
    assert!(record["time"].as_str().unwrap().ends_with('Z'));
    append(&fleet, 0, "two\n");
    receive("two");
    node.kill();
    append(&fleet, 0, "three\n");
    node.restart();
    receive("three");
    let id = node.json("job submit --wait -- echo four")["id"].clone();
    assert_eq!(receive("four")["job"], id);
}

#[test]
fn the_journal_gets_an_entry_for_each_line() {
    let fleet = fleet();
    let journal = UnixDatagram::bind(fleet.path("journal")).unwrap();
    journal.set_read_timeout(Some(PATIENCE)).unwrap();
    let node = fleet.up("boss", "--ship-logs journald:journal");
    deploy(&fleet, &node, "web", "echo hello; exec sleep 600", "");
    let mut entry = [0; 4096];
    let length = until("an entry", || journal.recv(&mut entry).ok());
    assert_has(
        String::from_utf8_lossy(&entry[..length]),
        &["hello", "SYSLOG_IDENTIFIER=web\n", "MOORLINE_REPLICA=0\n"],
    );
}
