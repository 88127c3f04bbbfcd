use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorCode};

/// The name of a workload, node, task or resource: safe as a file name, and in a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    pub const MAX: usize = 63;

    /// As a part of a variable's name, in which letter case and punctuation no longer tell names apart.
    pub fn as_variable(&self) -> String {
        self.to_ascii_uppercase().replace(['-', '.'], "_")
    }

    /// The nearest valid name, for text such as a machine's host name.
    pub fn lossy(text: &str) -> Self {
        let tidy = text.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
        let tidy: String = tidy.chars().take(Self::MAX).map(|c| if allowed(c) { c } else { '-' }).collect();
        Self(if tidy.is_empty() { "node".into() } else { tidy.into() })
    }
}

fn allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() <= Self::MAX
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(allowed)
        {
            return Ok(Self(text.into()));
        }
        Err(ErrorCode::Invalid.with(format!(
            "`{}` is not a valid name: use 1 to 63 letters, digits, `-`, `_` or `.`, \
             starting with a letter or digit",
            clip(text, 80)
        )))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Foreign text made fit for a message: at most `limit` bytes, with control characters escaped.
pub fn clip(text: &str, limit: usize) -> String {
    let mut clipped = String::new();
    for c in text.chars() {
        if c.is_control() {
            clipped.extend(c.escape_default());
        } else {
            clipped.push(c);
        }
        if clipped.len() > limit {
            clipped.truncate(clipped.floor_char_boundary(limit.saturating_sub(3)));
            clipped.push_str("...");
            break;
        }
    }
    clipped
}
