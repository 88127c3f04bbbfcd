//! What commands print.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use serde_json::Value;

use crate::{PATIENCE, Process, until};

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// Absent if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs the command to its end. One that hangs is killed, and so has no status.
    pub fn of(command: &mut Command) -> Self {
        Self::within(PATIENCE * 2, command)
    }

    /// As [`Self::of`], for a command that is known to be slow.
    pub fn within(patience: Duration, command: &mut Command) -> Self {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
        let process = Process(child.id());
        let (send, ended) = mpsc::channel();
        std::thread::spawn(move || send.send(child.wait_with_output()));
        let output = ended.recv_timeout(patience).or_else(|_| {
            process.signal(rustix::process::Signal::KILL);
            ended.recv()
        });
        let output = output.expect("the thread answers").expect("the output can be read");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// The standard output of a command that succeeded.
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    /// The one JSON value of a command that succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).expect("the output is one JSON value")
    }

    /// The message of a `--json` command that failed with this exit status and error code.
    #[track_caller]
    pub fn error(self, status: i32, code: &str) -> String {
        let value: Value = serde_json::from_str(&self.stdout).unwrap_or_default();
        assert_eq!((self.status, value["error"]["code"].as_str()), (Some(status), Some(code)), "{self:#?}");
        value["error"]["message"].as_str().expect("an error has a message").to_owned()
    }
}

/// One field of each object in a JSON array, as text.
#[track_caller]
pub fn column(rows: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let cell = |row: &Value| text(row.get(field).unwrap_or_else(|| panic!("{row} has no `{field}`")));
    rows.as_array().expect("it is an array").iter().map(cell).collect()
}

/// A running command that prints one JSON value a line. Dropping it kills the command.
#[derive(Debug)]
pub struct Lines {
    child: Child,
    lines: Receiver<String>,
}

impl Lines {
    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().expect("it starts");
        let stdout = child.stdout.take().expect("it is piped");
        let (send, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                if send.send(line).is_err() {
                    break;
                }
            }
        });
        Self { child, lines }
    }

    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    /// The next value, if one comes within `patience`.
    pub fn next_within(&mut self, patience: Duration) -> Option<Value> {
        self.lines.recv_timeout(patience).ok().map(|line| parse(&line))
    }

    /// The command's exit status, once it has ended by itself.
    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        until("the command to end", || self.child.try_wait().expect("it is our child")).code()
    }
}

fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|error| panic!("`{line}` is not JSON: {error}"))
}

/// Ends with the command's output, and panics if the command falls silent instead.
impl Iterator for Lines {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => Some(parse(&line)),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("gave up waiting for a line of output"),
        }
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
