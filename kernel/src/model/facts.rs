use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Resources, RuntimeKind};
use crate::base::{Error, ErrorCode, Name, clip};
use crate::limits;

/// What a host says about itself. Facts steer placement among trusted hosts, and never grant trust.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    /// The name that the host asks for.
    pub name: Name,
    pub os: Name,
    pub arch: Name,
    pub capacity: Resources,
    pub runtimes: BTreeSet<RuntimeKind>,
    pub labels: BTreeMap<String, String>,
}

impl Facts {
    /// The value that a rule sees under `key`, for a host that the cluster calls `name`.
    pub fn get<'a>(&'a self, name: &'a str, key: &str) -> Option<&'a str> {
        match key {
            "name" => Some(name),
            "os" => Some(&self.os),
            "arch" => Some(&self.arch),
            _ => self.labels.get(key).map(String::as_str),
        }
    }

    pub(super) fn is_key_char(c: char) -> bool {
        c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '/')
    }

    pub fn validate(&self) -> Result<(), Error> {
        if self.labels.len().max(self.runtimes.len()).max(self.capacity.custom.len()) > limits::ITEMS {
            let message = format!("a host has at most {} labels, runtimes and resources each", limits::ITEMS);
            return Err(ErrorCode::Limit.with(message));
        }
        for (key, value) in &self.labels {
            let problem = if key.is_empty() || key.len() > Name::MAX || !key.chars().all(Self::is_key_char) {
                "its key needs 1 to 63 letters, digits, `-`, `_`, `.` or `/`"
            } else if matches!(key.as_str(), "name" | "os" | "arch") {
                "that key is a built-in fact"
            } else if value.len() > limits::TEXT_BYTES || value.contains(char::is_control) {
                "its value can have at most 256 bytes, and no control characters"
            } else {
                continue;
            };
            return Err(ErrorCode::Invalid.with(format!("bad label `{}`: {problem}", clip(key, 80))));
        }
        Ok(())
    }
}

/// A host's own word on whether it takes work. It cannot clear a status that an operator set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Online,
    Offline,
    /// Back within `grace`: its ordinary work should stay where it is.
    Restarting {
        grace: Duration,
    },
}
