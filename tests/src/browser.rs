//! Headless Chromium, driven over its debugging pipe. It can reach nothing but loopback.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::until;

/// Dropping it ends the browser.
#[derive(Debug)]
pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
    /// Everything that it has said unasked.
    pub events: Vec<Value>,
}

impl Browser {
    /// Runs `chromium`, or `MOORLINE_TEST_BROWSER`, with its files in `profile`.
    pub fn open(url: &str, profile: &Path) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "${MOORLINE_TEST_BROWSER:-chromium}" "$@" 3<&0 4>&1 >/dev/null"#, "sh"]);
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe --window-size=1440,1000";
        command
            .args(flags.split_whitespace())
            .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.display())).stderr(Stdio::null());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("there is a shell");
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut browser = Self { child, answers, session: Value::Null, calls: 0, events: Vec::new() };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].clone();
        browser.session = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))
            ["sessionId"]
            .clone();
        for domain in ["Network", "Runtime", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({"url": url}));
        browser
    }

    /// A method of the DevTools protocol.
    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if !self.session.is_null() {
            call["sessionId"] = self.session.clone();
        }
        let _ = self.child.stdin.as_mut().expect("it is piped").write_all(format!("{call}\0").as_bytes());
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).expect("the pipe can be read");
            assert!(bytes.pop().is_some(), "the browser has ended; is Chromium installed?");
            match serde_json::from_slice::<Value>(&bytes).expect("it speaks JSON") {
                answer if answer["id"] == self.calls => return answer["result"].clone(),
                event => self.events.push(event),
            }
        }
    }

    /// The value of an expression in the page; null if it throws.
    pub fn run(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}))["result"]["value"]
            .clone()
    }

    /// Waits until the first element that matches shows this text, and returns all that it shows.
    #[track_caller]
    pub fn shows(&mut self, selector: &str, part: &str) -> String {
        until(&format!("`{part}` in `{selector}`"), || {
            let text = self.run(&format!("document.querySelector({selector:?})?.innerText"));
            text.as_str().filter(|text| text.contains(part)).map(str::to_owned)
        })
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends its own helpers when its pipe closes.
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}
