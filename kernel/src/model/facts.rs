use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{AppVersion, CodePolicy, Gpu, IsolationInfo, Origin, Resources, RuntimeKind, SLOT};
use crate::base::{Error, ErrorCode, Name, clip};
use crate::format::Level;
use crate::limits;

pub type Labels = BTreeMap<String, String>;

/// What a host says about itself, under its signature. Facts steer placement among trusted hosts, and
/// never grant trust.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Facts {
    /// The name that the host asks for.
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub os: Name,
    #[n(2)]
    pub arch: Name,
    /// What it offers to instances.
    #[n(3)]
    pub capacity: Resources,
    /// What it has beyond that, and keeps for itself.
    #[n(4)]
    pub reserve: Resources,
    #[n(5)]
    pub gpus: Vec<Gpu>,
    #[n(6)]
    pub runtimes: BTreeSet<RuntimeKind>,
    #[n(7)]
    pub labels: Labels,
    /// The built-in facts that it found out, rather than being told by its owner.
    #[n(8)]
    pub probed: BTreeSet<String>,
    #[n(9)]
    pub code: CodePolicy,
    /// What its build knows. It is given only work that needs no more. Release 1 did not say.
    #[n(10)]
    pub level: Option<Level>,
    /// Absent if it runs no processes.
    #[n(11)]
    pub isolation: Option<Box<IsolationInfo>>,
    #[n(12)]
    pub app_version: Option<AppVersion>,
}

/// All that rules see of a host.
#[derive(Clone, Copy, Debug)]
pub struct Profile<'a> {
    /// The one that the cluster gave the host, not the one that it asked for.
    pub name: &'a str,
    pub facts: &'a Facts,
    /// The operator's.
    pub labels: &'a Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fact<'a> {
    pub value: Value<'a>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// A label keeps its spelling, so that `1.10` does not equal `1.1`. It can still be read as a number.
    Text(&'a str),
    Number(f64),
}

impl Facts {
    pub const BUILT_IN: [&str; 8] =
        ["name", "os", "arch", "cpu.cores", "memory.total", "gpu.count", "gpu.model", "gpu.memory"];

    /// A host that has and claims nothing else.
    pub fn new(name: Name, os: Name, arch: Name) -> Self {
        Self {
            name,
            os,
            arch,
            capacity: Resources::default(),
            reserve: Resources::default(),
            gpus: Vec::new(),
            runtimes: BTreeSet::new(),
            labels: Labels::new(),
            probed: BTreeSet::new(),
            code: CodePolicy::default(),
            level: Some(Level::CURRENT),
            isolation: None,
            app_version: None,
        }
    }

    pub fn isolation(&self) -> &IsolationInfo {
        self.isolation.as_deref().unwrap_or(const { &IsolationInfo::UNABLE })
    }

    pub fn level(&self) -> Level {
        self.level.unwrap_or(Level::FIRST)
    }

    /// How many jobs it runs at once.
    pub fn concurrency(&self) -> u32 {
        self.capacity.slots()
    }

    /// By default, one for each CPU that it offers.
    pub fn set_concurrency(&mut self, given: Option<u32>) {
        let cores = self.capacity.cpu_millis.div_ceil(1000).clamp(1, limits::CONCURRENCY.into());
        self.capacity.custom.insert(SLOT.clone(), given.map_or(cores, u64::from));
    }

    fn validate_jobs(&self) -> Result<(), Error> {
        if self.runtimes.iter().filter(|runtime| matches!(runtime, RuntimeKind::Handler(..))).count()
            > limits::JOB_TYPES
        {
            return Err(ErrorCode::Limit.with(format!("a host has at most {} job types", limits::JOB_TYPES)));
        }
        match self.capacity.custom.get(&*SLOT) {
            Some(count) if !(1..=limits::CONCURRENCY.into()).contains(count) => {
                Err(ErrorCode::Invalid
                    .with(format!("a host's concurrency is from 1 to {}", limits::CONCURRENCY)))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_key_char(c: char) -> bool {
        c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '/')
    }

    pub fn validate(&self) -> Result<(), Error> {
        self.validate_jobs()?;
        self.app_version.iter().try_for_each(AppVersion::validate)?;
        let runtimes =
            self.runtimes.iter().filter(|runtime| !matches!(runtime, RuntimeKind::Handler(..))).count();
        let resources = self.capacity.custom.len() - usize::from(self.concurrency() > 0);
        let counts =
            [runtimes, resources, self.reserve.custom.len(), self.gpus.len(), self.code.signers.len()];
        if counts.into_iter().any(|count| count > limits::ITEMS) {
            let message =
                format!("a host has at most {} runtimes, resources, GPUs and signers each", limits::ITEMS);
            return Err(ErrorCode::Limit.with(message));
        }
        let mut ids = BTreeSet::new();
        for Gpu { id, model, .. } in &self.gpus {
            if !ids.insert(id) {
                return Err(ErrorCode::Invalid.with(format!("two GPUs have the id `{id}`")));
            } else if !is_short_text(model) {
                let message =
                    format!("the model of GPU `{id}` has more than 256 bytes, or a control character");
                return Err(ErrorCode::Invalid.with(message));
            }
        }
        if !self.probed.iter().all(|key| Self::BUILT_IN.contains(&key.as_str())) {
            return Err(ErrorCode::Invalid.with("only a built-in fact can be probed"));
        }
        let IsolationInfo { layers, leaves_open, only_user, containers, .. } = self.isolation();
        if ![layers, leaves_open]
            .into_iter()
            .chain(only_user)
            .chain(containers)
            .all(|text| is_short_text(text))
        {
            return Err(ErrorCode::Invalid.with("a fact has at most 256 bytes, and no control characters"));
        }
        Self::validate_labels(&self.labels)
    }

    pub fn validate_labels(labels: &Labels) -> Result<(), Error> {
        if labels.len() > limits::ITEMS {
            return Err(ErrorCode::Limit.with(format!("a host has at most {} labels", limits::ITEMS)));
        }
        for (key, value) in labels {
            let problem = if key.is_empty() || key.len() > Name::MAX || !key.chars().all(Self::is_key_char) {
                "its key needs 1 to 63 letters, digits, `-`, `_`, `.` or `/`"
            } else if Self::BUILT_IN.contains(&key.as_str()) {
                "that key is a built-in fact"
            } else if !is_short_text(value) {
                "its value can have at most 256 bytes, and no control characters"
            } else {
                continue;
            };
            return Err(ErrorCode::Invalid.with(format!("bad label `{}`: {problem}", clip(key, 80))));
        }
        Ok(())
    }
}

fn is_short_text(text: &str) -> bool {
    text.len() <= limits::TEXT_BYTES && !text.contains(char::is_control)
}

impl<'a> Profile<'a> {
    pub fn fact(self, key: &str) -> Option<Fact<'a>> {
        let Facts { os, arch, capacity, reserve, gpus, labels, probed, .. } = self.facts;
        let value = match key {
            "name" => Value::Text(self.name),
            "os" => Value::Text(os),
            "arch" => Value::Text(arch),
            "cpu.cores" => Value::Number((capacity.cpu_millis as f64 + reserve.cpu_millis as f64) / 1000.0),
            "memory.total" => Value::Number(capacity.memory as f64 + reserve.memory as f64),
            "gpu.count" => Value::Number(gpus.len() as f64),
            "gpu.model" => {
                Value::Text(&gpus.first().filter(|a| gpus.iter().all(|b| a.model == b.model))?.model)
            }
            "gpu.memory" => Value::Number(gpus.iter().map(|gpu| gpu.memory).max()? as f64),
            _ => {
                let set = self.labels.get(key).map(|text| (text, Origin::Operator));
                // Release 1 allowed labels with the keys of these facts, so a label comes first.
                let found = || match key {
                    AppVersion::FACT => Some((self.facts.app_version.as_ref()?.as_str(), Origin::Claimed)),
                    _ => Some((self.facts.isolation.as_ref()?.fact(key)?, Origin::Probed)),
                };
                let label = set.or_else(|| Some((labels.get(key)?, Origin::Claimed)));
                let (text, origin) = label.map(|(text, origin)| (&**text, origin)).or_else(found)?;
                return Some(Fact { value: Value::Text(text), origin });
            }
        };
        Some(Fact { value, origin: if probed.contains(key) { Origin::Probed } else { Origin::Claimed } })
    }

    pub fn all(self) -> BTreeMap<&'a str, Fact<'a>> {
        let labels = self.facts.labels.keys().chain(self.labels.keys()).map(String::as_str);
        labels
            .chain(Facts::BUILT_IN)
            .chain(IsolationInfo::FACTS)
            .chain([AppVersion::FACT])
            .filter_map(|key| Some((key, self.fact(key)?)))
            .collect()
    }
}

impl<'a> Value<'a> {
    pub fn text(&self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Number(number) => number.to_string().into(),
        }
    }

    /// Text is a number if it is a decimal, with or without a unit of size.
    pub fn number(&self) -> Option<f64> {
        let text = match self {
            Self::Text(text) => text,
            Self::Number(number) => return Some(*number),
        };
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = ["B", "KiB", "MiB", "GiB", "TiB", "KB", "MB", "GB", "TB"];
        let scales: [u64; 9] =
            [1, 1 << 10, 1 << 20, 1 << 30, 1 << 40, 1000, 1000u64.pow(2), 1000u64.pow(3), 1000u64.pow(4)];
        let known = units
            .iter()
            .position(|known| known.eq_ignore_ascii_case(unit))
            .or(unit.is_empty().then_some(0))?;
        Some(number.trim_end().parse::<f64>().ok()? * scales[known] as f64)
    }

    pub(super) fn equals(&self, wanted: &str) -> bool {
        match self {
            Self::Text(text) => *text == wanted,
            Self::Number(number) => Value::Text(wanted).number() == Some(*number),
        }
    }
}

/// A host's own word on whether it takes work. It cannot clear a status that an operator set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Presence {
    #[n(0)]
    Online,
    #[n(1)]
    Offline,
    /// Back within `grace`: its ordinary work should stay where it is.
    #[n(2)]
    Restarting {
        #[n(0)]
        grace: Duration,
    },
    /// It is about to stop, and works on until what it runs has moved.
    #[n(3)]
    Leaving,
}

/// The status that an operator set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Hold {
    /// What has not moved after `deadline` is stopped.
    #[n(0)]
    Draining {
        #[n(0)]
        deadline: Duration,
    },
    #[n(1)]
    Disabled,
}
