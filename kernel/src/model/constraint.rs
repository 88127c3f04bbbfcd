use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use super::app_version::compare_versions;
use super::{Facts, Gpu, Origin, Profile, Value};
use crate::base::{Error, ErrorCode, clip};
use crate::limits;

/// A rule about one of a host's facts.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Constraint {
    /// The rule insists on this origin: a fact of another one does not exist for it.
    #[n(0)]
    pub origin: Option<Origin>,
    #[n(1)]
    pub key: String,
    #[n(2)]
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Test {
    #[n(0)]
    In(#[n(0)] Vec<String>),
    #[n(1)]
    NotIn(#[n(0)] Vec<String>),
    #[n(2)]
    Exists,
    #[n(3)]
    Missing,
    /// With the number as it was written.
    #[n(4)]
    Compare(#[n(0)] Comparison, #[n(1)] String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Comparison {
    #[n(0)]
    AtMost,
    #[n(1)]
    AtLeast,
    #[n(2)]
    Below,
    #[n(3)]
    Above,
}

impl Comparison {
    /// No sign comes after one that it begins with.
    const ALL: [(Self, &str); 4] =
        [(Self::AtMost, "<="), (Self::AtLeast, ">="), (Self::Below, "<"), (Self::Above, ">")];
}

impl Constraint {
    pub fn holds(&self, host: Profile) -> bool {
        let fact = host.fact(&self.key).filter(|fact| self.origin.is_none_or(|origin| origin == fact.origin));
        let Some(value) = fact.map(|fact| fact.value) else {
            // A host could otherwise pass `operator:zone != x` by never having been labelled.
            return self.test == Test::Missing
                || (matches!(self.test, Test::NotIn(_)) && self.origin.is_none());
        };
        let is = |wanted: &String| match value {
            Value::Text(model) if self.key == "gpu.model" => Gpu::is_model(model, wanted),
            _ => value.equals(wanted),
        };
        match &self.test {
            Test::In(values) => values.iter().any(is),
            Test::NotIn(values) => !values.iter().any(is),
            Test::Exists => true,
            Test::Missing => false,
            Test::Compare(how, limit) => self.compare(&value, limit).is_some_and(|order| match how {
                Comparison::AtMost => order.is_le(),
                Comparison::AtLeast => order.is_ge(),
                Comparison::Below => order.is_lt(),
                Comparison::Above => order.is_gt(),
            }),
        }
    }

    /// As versions if the key says that they are, or if either is no number. So `1.10` is above `1.9`, and a price of `0.5` above `0.25`.
    fn compare(&self, value: &Value, limit: &str) -> Option<Ordering> {
        let as_versions = || compare_versions(&value.text(), limit);
        let as_numbers = || value.number()?.partial_cmp(&Value::Text(limit).number()?);
        match self.key.to_ascii_lowercase().ends_with("version") {
            true => as_versions().or_else(as_numbers),
            false => as_numbers().or_else(as_versions),
        }
    }

    /// Whether a host can check it by itself. Only the cluster knows its name and the operator's labels.
    pub fn is_about_the_machine(&self) -> bool {
        self.key != "name" && Facts::BUILT_IN.contains(&self.key.as_str())
    }

    fn values(&self) -> &[String] {
        match &self.test {
            Test::In(values) | Test::NotIn(values) => values,
            Test::Exists | Test::Missing => &[],
            Test::Compare(_, limit) => std::slice::from_ref(limit),
        }
    }

    pub(super) fn weight(&self) -> usize {
        self.key.len() + self.values().iter().map(|value| value.len() + 4).sum::<usize>() + 12
    }

    /// Why it cannot be what its writer meant.
    fn mistake(&self) -> Option<String> {
        let key = self.key.as_str();
        let values = self.values();
        let numeric = matches!(key, "cpu.cores" | "memory.total" | "gpu.count" | "gpu.memory");
        let compares = matches!(self.test, Test::Compare(..));
        let number = |value: &String| Value::Text(value).number();
        let small =
            |value: &&String| number(value).is_some_and(|bytes| bytes > 0.0 && bytes < f64::from(1 << 20));
        if let Some((wrong, right)) = values.iter().find_map(|value| Some((value, rust_name(key, value)?))) {
            Some(format!("no host has the {key} `{wrong}`: write `{right}`"))
        } else if compares && !numeric && Facts::BUILT_IN.contains(&key) {
            Some(format!("`{key}` is text, and cannot be compared with a number"))
        } else if let Some(value) = values.iter().find(|value| {
            number(value).is_none() && (numeric || (compares && compare_versions(value, value).is_none()))
        }) {
            Some(format!("`{value}` is not a number: write one such as 8, 0.5 or 16GiB"))
        } else if let Some(value) = values.iter().find(small).filter(|_| numeric && key.contains("memory")) {
            Some(format!("`{key}` is in bytes, so `{value}` needs a unit, such as GiB"))
        } else {
            match (self.origin, Facts::BUILT_IN.contains(&key)) {
                (Some(Origin::Operator), true) => {
                    Some(format!("the operator cannot set `{key}`, which is built in"))
                }
                (Some(Origin::Probed), false) => Some(format!("`{key}` is a label, and so is never probed")),
                _ => None,
            }
        }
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

fn test(text: &str) -> Option<Test> {
    let list = |text: &str| -> Vec<String> {
        text.split(',').map(|value| value.trim().trim_matches(['"', '\'']).to_owned()).collect()
    };
    let one = |text: &str| Some(list(text)).filter(|values| values.len() == 1);
    let compared =
        |(how, sign): (Comparison, &str)| Some(Test::Compare(how, one(text.strip_prefix(sign)?)?.pop()?));
    // `in a b` has most likely lost its comma.
    let several = |text: &str| {
        let unquoted = |value: &str| value.contains(char::is_whitespace) && !value.starts_with(['"', '\'']);
        (!text.split(',').map(str::trim).any(unquoted)).then(|| list(text))
    };
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["exists"] => Some(Test::Exists),
        ["not", "exists"] => Some(Test::Missing),
        ["in", ..] => several(&text[2..]).map(Test::In),
        ["not", "in", ..] => several(&text[3..].trim_start()[2..]).map(Test::NotIn),
        _ if let Some(value) = text.strip_prefix("==") => one(value).map(Test::In),
        _ if let Some(value) = text.strip_prefix("!=") => one(value).map(Test::NotIn),
        _ => Comparison::ALL.into_iter().find_map(compared),
    }
}

impl FromStr for Constraint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            ErrorCode::Invalid.with(format!(
                "`{}` is not a rule: write `key == value`, `key != value`, `key in a, b`, `key not in a, b`, \
                 `key >= 8` (or <, <=, >), `key exists` or `key not exists`",
                clip(text, 80)
            ))
        };
        let insisted =
            |origin: Origin| Some((Some(origin), text.trim().strip_prefix(&format!("{origin}:"))?));
        let (origin, rule) =
            [Origin::Operator, Origin::Probed].into_iter().find_map(insisted).unwrap_or((None, text));
        let rule = rule.trim();
        let (key, rest) = rule.split_at(rule.find(|c| !Facts::is_key_char(c)).ok_or_else(invalid)?);
        let rule = Self { origin, key: key.to_owned(), test: test(rest.trim_start()).ok_or_else(invalid)? };
        // Brackets and operators in a value are nearly always another tool's syntax.
        let bad = |value: &String| {
            value.is_empty()
                || value.len() > limits::TEXT_BYTES
                || value.contains(['=', '<', '>', '[', ']', '(', ')'])
                || value.contains(char::is_control)
        };
        if key.is_empty() || rule.values().iter().any(bad) {
            return Err(invalid());
        }
        rule.mistake().map_or(Ok(rule), |why| Err(ErrorCode::Invalid.with(why)))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.origin.iter().try_for_each(|origin| write!(f, "{origin}:"))?;
        let sign = match (&self.test, self.values().len()) {
            (Test::Exists, _) => return write!(f, "{} exists", self.key),
            (Test::Missing, _) => return write!(f, "{} not exists", self.key),
            (Test::In(_), 1) => "==",
            (Test::In(_), _) => "in",
            (Test::NotIn(_), 1) => "!=",
            (Test::NotIn(_), _) => "not in",
            (Test::Compare(how, _), _) => Comparison::ALL[*how as usize].1,
        };
        let quoted = |value: &String| match sign.ends_with("in") && value.contains(char::is_whitespace) {
            true => format!("\"{value}\""),
            false => value.clone(),
        };
        write!(f, "{} {sign} {}", self.key, self.values().iter().map(quoted).collect::<Vec<_>>().join(", "))
    }
}
