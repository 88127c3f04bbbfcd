//! `exec`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use moorline::{Error, ErrorCode, ExecEvent, ExecInput, ExecOutput, Plane, Result};
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::output::{Output, io_error, printable, was_read};
use crate::process::interruption;

/// What a shell reports for a command that SIGINT, or SIGPIPE, has ended.
const INTERRUPTED: i32 = 130;
const NO_READER: i32 = 141;

#[derive(Debug, clap::Args)]
pub struct Exec {
    /// Where [default replica: the lowest that runs]
    #[arg(value_name = "WORKLOAD[/REPLICA]")]
    instance: String,
    /// Give it no terminal, even if this command has one
    #[arg(long, short = 'T')]
    no_tty: bool,
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

/// Reads `WORKLOAD` or `WORKLOAD/REPLICA`.
pub fn instance(text: &str) -> Result<(&str, Option<u32>)> {
    let Some((workload, replica)) = text.split_once('/') else { return Ok((text, None)) };
    let invalid = |_| Error::new(ErrorCode::Invalid, format!("`{replica}` is not a replica's number"));
    Ok((workload, Some(replica.parse().map_err(invalid)?)))
}

pub async fn run(args: Exec, plane: &Plane, out: Output) -> Result<ExitCode> {
    let (workload, replica) = instance(&args.instance)?;
    let has_terminal = !args.no_tty && !out.json && io::stdin().is_terminal() && io::stdout().is_terminal();
    let mut exec = replica.into_iter().fold(plane.exec(workload, args.command), moorline::Exec::replica);
    if has_terminal {
        let (columns, rows) = window();
        exec = exec.terminal(&std::env::var("TERM").unwrap_or("xterm".into()), columns, rows);
    }
    let (input, output) = exec.await?;
    let mut interrupted = interruption()?;
    let _raw = has_terminal.then(RawMode::enter).transpose().map_err(io_error)?;
    tokio::spawn(send_input(input));
    let status = tokio::select! {
        status = print_output(output, has_terminal, out) => status?,
        () = interrupted() => INTERRUPTED,
    };
    Ok(ExitCode::from(u8::try_from(status).unwrap_or(u8::MAX)))
}

/// Columns and rows.
fn window() -> (u16, u16) {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
    size.map_or((80, 24), |size| (size.ws_col, size.ws_row))
}

async fn send_input(input: ExecInput) -> io::Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    let (sender, mut typed) = mpsc::channel(1);
    // A read of standard input cannot be cancelled, so it has a thread that nothing waits for.
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    })?;
    loop {
        tokio::select! {
            bytes = typed.recv() => match bytes {
                Some(bytes) => input.write(&bytes).await,
                None => return Ok(()),
            },
            _ = resized.recv() => {
                let (columns, rows) = window();
                input.resize(columns, rows).await;
            }
        }
    }
}

async fn print_output(mut output: ExecOutput, has_terminal: bool, out: Output) -> Result<i32> {
    loop {
        let is_read = match output.next().await? {
            ExecEvent::Exited(status) => {
                if out.json {
                    out.show_unmarked(&json!({"status": status}), String::new);
                }
                return Ok(status);
            }
            ExecEvent::Stdout(bytes) if out.json => as_json("stdout", &bytes, out),
            ExecEvent::Stderr(bytes) if out.json => as_json("stderr", &bytes, out),
            ExecEvent::Stdout(bytes) => was_read(pass(io::stdout(), &bytes, has_terminal)),
            ExecEvent::Stderr(bytes) => pass(io::stderr(), &bytes, has_terminal).is_ok(),
            _ => true,
        };
        if !is_read {
            return Ok(NO_READER);
        }
    }
}

fn as_json(key: &str, bytes: &[u8], out: Output) -> bool {
    out.stream(&json!({key: String::from_utf8_lossy(bytes)}), String::new);
    true
}

/// Only a command that was given the terminal may control it.
fn pass(mut sink: impl Write + IsTerminal, bytes: &[u8], has_terminal: bool) -> io::Result<()> {
    if sink.is_terminal() && !has_terminal {
        sink.write_all(printable(&String::from_utf8_lossy(bytes)).as_bytes())?;
    } else {
        sink.write_all(bytes)?;
    }
    sink.flush()
}

/// While it lives, every key goes to the command, Ctrl-C too.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
