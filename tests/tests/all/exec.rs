//! `moorline exec`.

use std::fs::File;
use std::io::{Read, Write};

use moorline_tests::{Member, Outcome, until, until_eq};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::support::*;

pub fn shell(operator: &Member, instance: &str, script: &str) -> Outcome {
    Outcome::of(&mut operator.plain(&format!("exec {instance} -- sh -c"), &[script]))
}

#[test]
fn a_command_has_its_replicas_variables_and_its_own_streams_and_status_and_is_audited() {
    let fleet = fleet();
    let controller = fleet.up("boss", "--no-host");
    let _host = fleet.joined("far", &controller, "");
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2\nenv.COLOUR = 'red'");
    let ann = fleet.operator("ann", &controller, "--role admin");
    for operator in [&controller, &ann] {
        let ran = shell(operator, "web/1", "echo $COLOUR $MOORLINE_REPLICA; echo oops >&2; exit 7");
        assert_eq!((ran.status, &*ran.stdout, &*ran.stderr), (Some(7), "red 1\n", "oops\n"));
    }
    assert_eq!(shell(&ann, "web", "kill -9 $$").status, Some(137));
    let bytes = Vec::from_iter((0..3_000_000u32).map(|number| (number % 251) as u8));
    let copied = ann
        .plain("exec web -- cat", &[])
        .stdin(File::open(fleet.write("input", &bytes)).unwrap())
        .output()
        .unwrap();
    assert!(copied.status.success() && copied.stdout == bytes);
    assert_has(ann.run("exec web -- no-such-program").error(1, "failed"), &["no-such-program"]);
    ann.run("exec web/5 -- true").error(1, "not-found");
    let audit = controller.json("audit");
    let record = audit.as_array().unwrap().iter().filter(|record| record["action"] == "exec").nth(1).unwrap();
    assert_has(record.to_string(), &["operator ann", "web/1", "exit 7"]);
}

#[test]
fn a_command_ends_with_its_caller_and_with_its_instance() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    deploy(&fleet, &controller, "web", IDLE, "");
    let caller = controller.stream("exec web -- sleep 600");
    until_eq(2, || controller.workers().len());
    drop(caller);
    until_eq(1, || controller.workers().len());
    let mut caller = controller.stream("exec web -- sleep 600");
    until_eq(2, || controller.workers().len());
    controller.json("stop web --wait");
    assert_ne!(caller.status(), Some(0));
    assert_eq!(controller.workers(), []);
}

#[test]
fn a_terminal_is_passed_on_with_its_size_and_left_as_it_was() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    deploy(&fleet, &controller, "web", IDLE, "");
    let mut ours =
        File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
    pty::unlockpt(&ours).unwrap();
    let resize = |ours: &File, ws_row| {
        termios::tcsetwinsize(ours, Winsize { ws_row, ws_col: 90, ws_xpixel: 0, ws_ypixel: 0 }).unwrap()
    };
    resize(&ours, 30);
    let theirs = File::from(
        pty::ioctl_tiocgptpeer(&ours, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
            .unwrap(),
    );
    let script = "trap 'exit 3' INT; trap 'stty size' WINCH; stty size; while :; do sleep 0.1; done";
    let mut command = controller.plain("exec web -- sh -c", &[script]);
    let mut child =
        command.stdin(theirs.try_clone().unwrap()).stdout(theirs.try_clone().unwrap()).spawn().unwrap();
    rustix::io::ioctl_fionbio(&ours, true).unwrap();
    let shows = |mut ours: &File, part: &str| {
        let mut screen = Vec::new();
        until(part, || {
            let _ = ours.read_to_end(&mut screen);
            String::from_utf8_lossy(&screen).contains(part).then_some(())
        })
    };
    shows(&ours, "30 90");
    resize(&ours, 40);
    moorline_tests::Process(child.id()).signal(rustix::process::Signal::WINCH);
    shows(&ours, "40 90");
    ours.write_all(b"\x03").unwrap();
    assert_eq!(until("its end", || child.try_wait().unwrap()).code(), Some(3));
    assert!(termios::tcgetattr(&theirs).unwrap().local_modes.contains(LocalModes::ECHO | LocalModes::ICANON));
}

#[test]
fn a_hosts_owner_can_refuse_it_and_that_is_remembered() {
    let fleet = fleet();
    let mut node = fleet.up("boss", "--no-exec");
    deploy(&fleet, &node, "web", IDLE, "");
    assert_has(node.run("exec web -- true").error(1, "forbidden"), &["--no-exec"]);
    node.kill();
    node.start("up --listen 127.0.0.1:0");
    node.run("exec web -- true").error(1, "forbidden");
    node.kill();
    node.start("up --listen 127.0.0.1:0 --lift no-exec");
    until_eq(Some(0), || node.run("exec web -- true").status);

    let strict = fleet.up("strict", "--packages-only");
    std::fs::create_dir(fleet.path("app")).unwrap();
    let program = fleet.write("app/run", "#!/bin/sh\nexec sleep 600\n");
    std::fs::set_permissions(program, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    strict.json("pack app");
    fleet.write("app.toml", "name = 'app'\npackage = 'app.moor'");
    strict.json("apply app.toml --wait --timeout 60s");
    strict.run("exec app -- true").error(1, "forbidden");
}

#[test]
#[ignore = "needs root"]
fn a_command_is_confined_as_its_instance_is() {
    let fleet = confined_fleet();
    let node = fleet.up("boss", "");
    let probe = format!(
        "id -u; cat {}/key >/dev/null 2>&1 || echo no key; touch /etc/probe 2>/dev/null || echo no write",
        node.dir.display()
    );
    for isolation in ["standard", "strict"] {
        let command =
            serde_json::json!(["sh", "-c", format!("echo mine >/tmp/mark; {probe}; exec sleep 600")]);
        fleet.write(
            "web.toml",
            format!("name = '{isolation}'\nisolation = '{isolation}'\ncommand = {command}"),
        );
        node.json("apply web.toml --wait --timeout 60s");
        let own =
            until("its own answers", || Some(output(&node, isolation)).filter(|lines| lines.len() == 3));
        assert_ne!(own[0], "0");
        assert_eq!(
            shell(&node, isolation, &format!("{probe}; cat /tmp/mark")).text(),
            format!("{}\nmine\n", own.join("\n"))
        );
    }
}
