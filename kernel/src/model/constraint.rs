use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Facts;
use crate::base::{Error, ErrorCode, clip};
use crate::limits;

/// A rule about a host's `os`, `arch`, `name` or labels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Constraint {
    In { key: String, values: Vec<String> },
    NotIn { key: String, values: Vec<String> },
}

impl Constraint {
    /// `name` is the one that the cluster gave the host, not the one that it asked for.
    pub fn holds(&self, name: &str, facts: &Facts) -> bool {
        let (Self::In { key, values } | Self::NotIn { key, values }) = self;
        let found = facts.get(name, key).is_some_and(|value| values.iter().any(|wanted| wanted == value));
        found == matches!(self, Self::In { .. })
    }

    pub fn key(&self) -> &str {
        let (Self::In { key, .. } | Self::NotIn { key, .. }) = self;
        key
    }

    pub(super) fn weight(&self) -> usize {
        let (Self::In { key, values } | Self::NotIn { key, values }) = self;
        key.len() + values.iter().map(|value| value.len() + 4).sum::<usize>() + 8
    }
}

/// What Rust calls an `os` or `arch` that was written another way.
fn rust_name(key: &str, value: &str) -> Option<String> {
    let name = match (key, value.to_ascii_lowercase().as_str()) {
        ("os", "darwin" | "osx") => "macos",
        ("arch", "amd64" | "x64" | "x86-64") => "x86_64",
        ("arch", "arm64") => "aarch64",
        ("os" | "arch", lower) => lower,
        _ => value,
    }
    .to_owned();
    (name != value).then_some(name)
}

impl FromStr for Constraint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            ErrorCode::Invalid.with(format!(
                "`{}` is not a rule: write `key == value`, `key != value`, `key in a, b` or `key not in a, b`",
                clip(text, 80)
            ))
        };
        let rule = text.trim();
        let (key, rest) = rule.split_at(rule.find(|c| !Facts::is_key_char(c)).ok_or_else(invalid)?);
        let rest = rest.trim_start();
        let (operator, list) = ["==", "!=", "in ", "not in "]
            .into_iter()
            .find_map(|operator| Some((operator, rest.strip_prefix(operator)?)))
            .ok_or_else(invalid)?;
        let values: Vec<String> =
            list.split(',').map(|value| value.trim().trim_matches(['"', '\'']).to_owned()).collect();
        // Brackets and operators in a value are nearly always another tool's syntax.
        let bad = |value: &String| {
            value.is_empty() || value.len() > limits::TEXT_BYTES || value.contains(['=', '[', ']', '(', ')'])
        };
        if key.is_empty() || values.iter().any(bad) || (operator.ends_with('=') && values.len() > 1) {
            return Err(invalid());
        }
        if let Some((wrong, right)) = values.iter().find_map(|value| Some((value, rust_name(key, value)?))) {
            return Err(ErrorCode::Invalid.with(format!("no host has the {key} `{wrong}`: write `{right}`")));
        }
        let key = key.to_owned();
        Ok(if matches!(operator, "==" | "in ") {
            Self::In { key, values }
        } else {
            Self::NotIn { key, values }
        })
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::In { key, values } | Self::NotIn { key, values }) = self;
        let operator = match (self, values.len()) {
            (Self::In { .. }, 1) => "==",
            (Self::In { .. }, _) => "in",
            (Self::NotIn { .. }, 1) => "!=",
            (Self::NotIn { .. }, _) => "not in",
        };
        write!(f, "{key} {operator} {}", values.join(", "))
    }
}
