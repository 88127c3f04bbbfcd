//! `secret`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use moorline::{Error, ErrorCode, Plane, Result, Secret, SecretInfo, SecretReceipt, parse_duration};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex};
use zeroize::Zeroizing;

use crate::output::{Output, date, note, or_dash, table};
use crate::wait::{Wait, settle};

/// Enough to see that a value is too large.
const MOST: usize = 65 << 10;

#[derive(Debug, Subcommand)]
pub enum SecretVerb {
    /// Store a value from standard input, or several from files in one transaction
    Set(Set),
    /// List the secrets. No command shows a value
    Ls,
    /// Show whether a secret is set, its revision and its receipts
    Show { name: String },
    /// Remove a secret that nothing names
    #[command(alias = "remove")]
    Rm {
        name: String,
        /// Only if it is at this revision
        #[arg(long, value_name = "N")]
        if_revision: Option<u64>,
        /// Even if it is in use. What runs is left alone, and nothing starts with the value again
        #[arg(long)]
        force: bool,
    },
    /// Encrypt everything under a new generation of the cluster's data key
    Rotate,
}

#[derive(Debug, clap::Args)]
pub struct Set {
    /// NAME or SCOPE/NAME
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    name: Option<String>,
    /// Taken so that the refusal need not repeat it.
    #[arg(hide = true)]
    value: Vec<String>,
    /// Read a secret from a file instead. Repeatable
    #[arg(long, value_name = "NAME=PATH", value_parser = named_path)]
    file: Vec<(String, PathBuf)>,
    /// Only if it is at this revision; 0 if it must not be set
    #[arg(long, value_name = "N")]
    if_revision: Option<u64>,
    /// Limit it to these workloads. Repeatable [default: the limit that it has]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    workload: Vec<String>,
    /// Limit it to these hosts. Repeatable [default: the limit that it has]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    host: Vec<String>,
    /// Lift the limits that are not given again
    #[arg(long)]
    reset_limits: bool,
    /// Replace the instances that name it, under their update limits
    #[arg(long)]
    roll: bool,
    /// Wait until they have been replaced
    #[arg(long, requires = "roll")]
    wait: bool,
    /// Wait for at most this long. Running out cancels nothing
    #[arg(long, value_name = "TIME", requires = "roll", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Keep every byte. Otherwise a value that is one line of text loses its line end and byte-order mark
    #[arg(long)]
    raw: bool,
}

fn named_path(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("write NAME=PATH")
}

pub async fn run(verb: SecretVerb, plane: &Plane, out: Output) -> Result<()> {
    let info = match verb {
        SecretVerb::Set(set) if set.name.is_some() => set.store(plane).await?.remove(0),
        SecretVerb::Set(set) => return set.store(plane).await.map(|all| out.show(&all, || list(&all))),
        SecretVerb::Ls => return plane.secrets().await.map(|all| out.show(&all, || list(&all))),
        SecretVerb::Show { name } => {
            return plane.secret(&name).await.map(|info| out.show(&info, || history(&info)));
        }
        SecretVerb::Rm { name, if_revision, force: true } => {
            plane.force_remove_secret(&name, if_revision).await?
        }
        SecretVerb::Rm { name, if_revision, force: false } => plane.remove_secret(&name, if_revision).await?,
        SecretVerb::Rotate => {
            let info = plane.rotate_data_key().await?;
            out.show(&info, || format!("everything is under generation {} of the data key", info.generation));
            return Ok(());
        }
    };
    out.show(&info, || summary(&info));
    Ok(())
}

impl Set {
    async fn store(&self, plane: &Plane) -> Result<Vec<SecretInfo>> {
        let secrets = self.read(plane).await?;
        let wait = Wait { wait: self.wait, timeout: self.timeout };
        if !wait.is_asked() {
            return plane.set_secrets(secrets).await;
        }
        // The roll gives a new revision to each workload that names one of them.
        let before = plane.workloads().await?;
        let stored = plane.set_secrets(secrets).await?;
        let before = BTreeMap::from_iter(before.iter().map(|one| (&one.name, one.revision)));
        let after = plane.workloads().await?;
        let rolled = after.iter().filter(|one| before.get(&one.name).is_some_and(|old| *old != one.revision));
        settle(plane, &Vec::from_iter(rolled.map(|one| one.name.as_str())), wait).await?;
        Ok(stored)
    }

    async fn read(&self, plane: &Plane) -> Result<Vec<Secret>> {
        if !self.value.is_empty() {
            let why = "the value comes from standard input, since other users can see a command's arguments";
            return Err(Error::new(ErrorCode::Invalid, why));
        }
        let mut secrets = Vec::new();
        if let Some(name) = &self.name {
            // A wrong name is reported before anyone has typed a value.
            plane.secret(name).await?;
            let value = from_stdin(name).map_err(crate::output::io_error)?;
            secrets.push(self.secret(name, &value));
        }
        for (name, path) in &self.file {
            let unreadable = |error| {
                Error::new(ErrorCode::InvalidFile, format!("cannot read the file for `{name}`: {error}"))
            };
            secrets.push(self.secret(name, &File::open(path).and_then(bounded).map_err(unreadable)?));
        }
        Ok(secrets)
    }

    fn secret(&self, name: &str, value: &[u8]) -> Secret {
        let mut secret = Secret::new(name, if self.raw { value } else { tidied(value) }).roll(self.roll);
        if self.reset_limits || !self.workload.is_empty() {
            secret = secret.only_for(&self.workload);
        }
        if self.reset_limits || !self.host.is_empty() {
            secret = secret.only_on(&self.host);
        }
        self.if_revision.into_iter().fold(secret, Secret::if_revision)
    }
}

fn bounded(source: impl Read) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut value = Zeroizing::new(Vec::with_capacity(2 * MOST));
    source.take(MOST as u64).read_to_end(&mut value).map(|_| value)
}

/// A terminal gives one line, which it does not show.
fn from_stdin(name: &str) -> io::Result<Zeroizing<Vec<u8>>> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        return bounded(stdin);
    }
    let before = termios::tcgetattr(&stdin)?;
    let mut quiet = before.clone();
    // An interrupt ends the line instead of the process, which could then not turn the echo on again.
    let interrupt = before.special_codes[SpecialCodeIndex::VINTR];
    quiet.local_modes.remove(LocalModes::ECHO | LocalModes::ISIG);
    quiet.special_codes[SpecialCodeIndex::VEOL] = interrupt;
    termios::tcsetattr(&stdin, OptionalActions::Flush, &quiet)?;
    note(format_args!("type the value of `{name}` on one line, which is not shown"));
    let mut line = Zeroizing::new(vec![0; MOST]);
    let length = rustix::io::read(&stdin, &mut line[..]);
    // Further lines of a paste are dropped, or the shell would run them.
    termios::tcsetattr(&stdin, OptionalActions::Flush, &before)?;
    line.truncate(length?);
    match line.last() {
        Some(last) if *last == interrupt => Err(io::Error::other("interrupted; nothing was changed")),
        // A terminal drops the rest of a long line, and some hold no more than this.
        _ if line.len() >= 1024 => {
            Err(io::Error::other("a terminal may have cut a value this long; pipe it in"))
        }
        _ => Ok(line),
    }
}

/// What `echo` or an editor adds to a password is no part of it. Anything longer is kept as it is.
fn tidied(value: &[u8]) -> &[u8] {
    let Ok(text) = str::from_utf8(value) else { return value };
    let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text);
    let is_one_line = !line.contains(|c: char| c.is_control() && c != '\t');
    if is_one_line { line.trim_start_matches('\u{feff}').as_bytes() } else { value }
}

fn limit(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).reduce(|all, next| all + "," + &next).unwrap_or("any".into())
}

fn summary(info: &SecretInfo) -> String {
    let SecretInfo { name, revision, workloads, hosts, .. } = info;
    match info.present {
        true => format!(
            "{name} is set, at revision {revision}; workloads: {}; hosts: {}",
            limit(workloads),
            limit(hosts)
        ),
        false => format!("{name} is not set, at revision {revision}"),
    }
}

fn history(info: &SecretInfo) -> String {
    let row = |one: &SecretReceipt| {
        [
            one.revision.to_string(),
            if one.removed { "removed" } else { "set" }.into(),
            date(one.time_ms),
            one.actor.clone(),
        ]
    };
    format!(
        "{}\n{}",
        summary(info),
        table(["REVISION", "WHAT", "WHEN", "WHO"], info.receipts.iter().map(row))
    )
}

fn list(all: &[SecretInfo]) -> String {
    let row = |info: &SecretInfo| {
        let written = or_dash(info.receipts.last().map(|last| date(last.time_ms)));
        [info.name.clone(), info.revision.to_string(), written, limit(&info.workloads), limit(&info.hosts)]
    };
    table(["NAME", "REVISION", "WRITTEN", "WORKLOADS", "HOSTS"], all.iter().map(row))
}
