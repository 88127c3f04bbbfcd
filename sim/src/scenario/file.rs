//! A scenario as text: a line for the setup, then a line for each action.
//!
//! ```text
//! setup seed=7 controllers=1 hosts=2
//! 0.500s peers list=[h0/paired,h1/pinned/key] keep=[]
//! 3.200s crash node=h1 aim=after-sync
//! ```
//!
//! The words come from the types' serde names, so a new action needs nothing here.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use moorline::{Error, ErrorCode};
use moorline_kernel::model::{Facts, SecretName};
use serde_json::{Map, Value, json};

use super::{Action, Scenario, Setup};

const CONTROLLERS: usize = 7;
const HOSTS: usize = 20_000;
const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(word).collect::<Vec<_>>().join(",")),
        other => other.to_string(),
    }
}

/// `key=value` for each field that differs from `defaults`.
fn fields(value: &Value, defaults: &Value) -> String {
    let shown = value
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, value)| *key != "do" && defaults[key] != **value);
    shown.map(|(key, value)| format!(" {key}={}", word(value))).collect()
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let defaults = match self {
            Self::Apply(_) => json!(super::Deployment::default()),
            Self::Submit(_) => json!(super::Batch::default()),
            _ => Value::Null,
        };
        let value = json!(self);
        write!(f, "{}{}", word(&value["do"]), fields(&value, &defaults))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "setup{}",
            fields(
                &json!(self.setup),
                &json!({"dial_out": [], "dial_only": [], "stranger": false, "discovery": false, "members": false})
            )
        )?;
        self.steps.iter().try_for_each(|(time, action)| writeln!(f, "{:.3}s {action}", time.as_secs_f64()))
    }
}

fn object<'a>(words: impl Iterator<Item = &'a str>) -> Result<Map<String, Value>, String> {
    let value = |text: &str| match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(items) => items.split(',').filter(|item| !item.is_empty()).map(Value::from).collect(),
        None => text
            .parse()
            .ok()
            .filter(|value: &Value| value.is_number() || value.is_boolean())
            .unwrap_or_else(|| text.into()),
    };
    let field = |word: &str| word.split_once('=').map(|(key, text)| (key.to_owned(), value(text)));
    words.map(|word| field(word).ok_or_else(|| format!("`{word}` is not KEY=VALUE"))).collect()
}

impl FromStr for Action {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut words = text.split_whitespace();
        let verb = words.next().unwrap_or_default().to_ascii_lowercase();
        let parsed = object(words).and_then(|mut fields| {
            fields.insert("do".into(), verb.into());
            serde_json::from_value(fields.into()).map_err(|error| error.to_string())
        });
        parsed.map_err(|why| Error::new(ErrorCode::Invalid, why))
    }
}

fn setup(line: &str) -> Result<Setup, String> {
    let fields =
        line.strip_prefix("setup").ok_or("a scenario starts with `setup seed=N controllers=N hosts=N`")?;
    let setup: Setup = serde_json::from_value(object(fields.split_whitespace())?.into())
        .map_err(|error| error.to_string())?;
    if !(1..=CONTROLLERS).contains(&setup.controllers) || setup.hosts > HOSTS {
        return Err(format!("there can be 1 to {CONTROLLERS} controllers, and up to {HOSTS} hosts"));
    }
    let names = setup.names();
    match setup.dial_out.iter().chain(&setup.dial_only).find(|name| !names.contains(name)) {
        Some(name) => Err(format!("there is no node `{name}`")),
        None => Ok(setup),
    }
}

fn step(line: &str, names: &[String]) -> Result<(Duration, Action), String> {
    let (time, action) = line.split_once(char::is_whitespace).ok_or("write a time, then an action")?;
    let time = moorline::parse_duration(time).map_err(|error| error.to_string())?;
    let action: Action = action.parse().map_err(|error: Error| error.to_string())?;
    if time > LONGEST {
        return Err("a scenario lasts at most 30 days".into());
    }
    action.check(names).map(|()| (time, action))
}

impl Action {
    /// The nodes that it names.
    pub(crate) fn nodes(&self) -> Vec<String> {
        let value = json!(self);
        let named = ["node", "a", "b", "at", "list", "keep", "broken"].map(|key| word(&value[key]));
        let names = named
            .iter()
            .filter(|text| *text != "null")
            .flat_map(|text| text.trim_matches(['[', ']']).split(','));
        names
            .filter(|name| !name.is_empty())
            .map(|name| name.split('/').next().unwrap_or(name).to_owned())
            .collect()
    }

    pub(crate) fn check(&self, names: &[String]) -> Result<(), String> {
        if let Some(name) = self.nodes().iter().find(|name| !names.contains(name)) {
            return Err(format!("there is no node `{name}`"));
        }
        match self {
            Self::Apply(deployment) => deployment.spec().map(drop).map_err(|error| error.to_string()),
            Self::Schedule { name, every_s, .. }
                if *every_s == 0 || name.parse::<moorline_kernel::base::Name>().is_err() =>
            {
                Err("a schedule needs a name, and a period of a second or more".into())
            }
            Self::Members { list, .. } if !(1..=CONTROLLERS).contains(&list.len()) => {
                Err(format!("a list has 1 to {CONTROLLERS} members"))
            }
            Self::Submit(batch) => batch.submission().map(drop).map_err(|error| error.to_string()),
            Self::Peers { list, .. } | Self::PeerFile { list, .. } => {
                list.iter().try_for_each(|entry| super::parse_entry(entry).map(drop))
            }
            Self::Label { key, value, .. } => Facts::validate_labels(&[(key.clone(), value.clone())].into())
                .map_err(|error| error.to_string()),
            Self::SetSecret { name, .. } | Self::RemoveSecret { name } => {
                name.parse::<SecretName>().map(drop).map_err(|error| error.to_string())
            }
            Self::Drift { percent, .. } if percent.unsigned_abs() > 90 => {
                Err("a drift is at most 90 percent".into())
            }
            Self::Lie { node } | Self::Move { node } | Self::Clone { node } | Self::Join { node, .. }
                if node.starts_with('c') =>
            {
                Err("that is for hosts only".into())
            }
            _ => Ok(()),
        }
    }
}

/// `#` starts a comment. The error lists every problem with its line.
impl FromStr for Scenario {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |problems: Vec<String>| Error::new(ErrorCode::InvalidFile, problems.join("\n"));
        let content = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(|line| line.split('#').next().unwrap_or_default().trim());
        let mut lines = (1..).zip(content).filter(|(_, line)| !line.is_empty());
        let (number, first) = lines.next().unwrap_or((1, ""));
        let mut scenario = Self::new(setup(first).map_err(|why| {
            invalid(vec![format!("line {number}: {}", moorline_kernel::base::clip(&why.to_string(), 400))])
        })?);
        let names = scenario.setup.names();
        let mut problems = Vec::new();
        for (number, line) in lines {
            let fits = |step: (Duration, Action)| match &step.1 {
                Action::Wipe { node, .. } if node.starts_with('c') && !scenario.setup.members => {
                    Err("that is for hosts only".into())
                }
                Action::Members { .. } if !scenario.setup.members => {
                    Err("that needs `members=true` in the setup".into())
                }
                _ => Ok(step),
            };
            match step(line, &names).and_then(fits) {
                Ok((time, action)) => scenario.push(time, action),
                Err(why) if problems.len() < 50 => problems
                    .push(format!("line {number}: {}", moorline_kernel::base::clip(&why.to_string(), 400))),
                Err(_) => break,
            }
        }
        if problems.is_empty() { Ok(scenario) } else { Err(invalid(problems)) }
    }
}

impl Scenario {
    /// Reads a scenario file, in any encoding that a peer file may have.
    pub fn read(path: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        moorline::ports::read_text(path, 8 << 20)?.parse().map_err(|error: Error| {
            let lines: Vec<_> =
                error.message().lines().map(|line| format!("{}: {line}", path.display())).collect();
            Error::new(error.code(), lines.join("\n"))
        })
    }
}
