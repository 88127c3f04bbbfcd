//! `moorline ui`, over plain HTTP.

use moorline_tests::{Lines, Member, until};

use crate::support::*;

/// The command, its address, and the query with its token.
pub fn serve(member: &Member) -> (Lines, String, String) {
    let mut command = member.stream("ui");
    let ready = command.next().unwrap();
    let (_, query) = ready["url"].as_str().unwrap().split_once('?').unwrap();
    (command, ready["listen"].as_str().unwrap().into(), query.into())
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
    assert_has(state, &["\"c0\"", "c1 controller does not answer", "unknown"]);
}
