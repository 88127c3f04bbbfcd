//! Takes typed values out of a document, and gathers every problem, so that all are shown at once.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, clip};
use moorline_kernel::model::MoveAfter;

use super::item::{Item, Value};
use super::units;

/// Keys of Compose's that look nothing like ours.
const COMPOSE: [(&str, &str); 6] = [
    ("entrypoint", "command"),
    ("healthcheck", "readiness"),
    ("depends_on", "connects_to"),
    ("links", "connects_to"),
    ("expose", "ports"),
    ("configs", "files"),
];

const SHOWN: usize = 50;

#[derive(Default)]
pub(crate) struct Reader {
    problems: Vec<(usize, String)>,
    hidden: usize,
    /// The folder of the file that is being read.
    folder: PathBuf,
}

/// A value, with the key that it was given under.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub key: &'a str,
    pub item: &'a Item,
}

impl Reader {
    /// A reader whose [paths](Self::path) are relative to the folder of `file`.
    pub fn of(file: &Path) -> Self {
        Self { folder: file.with_file_name(""), ..Self::default() }
    }

    /// A path, relative to the folder of the file that is being read.
    pub fn path(&mut self, field: Field) -> Option<PathBuf> {
        self.text(field).map(|path| self.folder.join(path))
    }

    pub fn problem(&mut self, line: usize, message: impl Display) {
        if self.problems.len() < SHOWN {
            self.problems.push((line, clip(&message.to_string(), 400)));
        } else {
            self.hidden += 1;
        }
    }

    pub fn is_clean(&self) -> bool {
        self.problems.is_empty()
    }

    pub fn has_problem_on(&self, line: usize) -> bool {
        self.problems.iter().any(|(at, _)| *at == line)
    }

    pub fn count(&self) -> usize {
        self.problems.len() + self.hidden
    }

    pub fn finish<T>(mut self, path: &Path, value: T) -> Result<T, Error> {
        if self.is_clean() {
            return Ok(value);
        }
        self.problems.sort_by_key(|(line, _)| *line);
        self.problems.dedup();
        let lines =
            self.problems.iter().map(|(line, message)| format!("{}: line {line}: {message}", path.display()));
        let more = (self.hidden > 0).then(|| format!("and {} more", self.hidden));
        Err(ErrorCode::InvalidFile.with(lines.chain(more).collect::<Vec<_>>().join("\n")))
    }

    pub fn note<T>(&mut self, line: usize, result: Result<T, Error>) -> Option<T> {
        result.map_err(|error| self.problem(line, error)).ok()
    }

    pub fn expected<T>(&mut self, field: Field, what: &str) -> Option<T> {
        self.problem(field.item.line, format!("`{}` must be {what}", field.key));
        None
    }

    /// The members of a table, without those that are null.
    pub fn table<'a>(&mut self, field: Field<'a>) -> Vec<Field<'a>> {
        let Value::Table(members) = &field.item.value else {
            return self.expected(field, "a table").unwrap_or_default();
        };
        let mut seen = BTreeSet::new();
        for (key, item) in members.iter().filter(|(key, _)| !seen.insert(key)) {
            self.problem(item.line, format!("`{key}` is given twice"));
        }
        let present = members.iter().filter(|(_, item)| !matches!(item.value, Value::Null));
        present.map(|(key, item)| Field { key, item }).collect()
    }

    pub fn list<'a>(&mut self, field: Field<'a>) -> Vec<Field<'a>> {
        let Value::List(items) = &field.item.value else {
            return self.expected(field, "a list").unwrap_or_default();
        };
        items.iter().map(|item| Field { key: field.key, item }).collect()
    }

    /// A list, or a single value that stands for a list of one.
    pub fn some<'a>(&mut self, field: Field<'a>) -> Vec<Field<'a>> {
        if matches!(field.item.value, Value::List(_)) { self.list(field) } else { vec![field] }
    }

    pub fn unknown(&mut self, field: Field, known: &[&str]) {
        let key = clip(field.key, 60);
        let likeness =
            |candidate: &&&str| (strsim::jaro_winkler(&key.to_ascii_lowercase(), candidate) * 1000.0) as u32;
        let hint = match known.iter().max_by_key(likeness).filter(|best| likeness(best) >= 800) {
            _ if ["schedule", "cron", "every"].contains(&field.key) => {
                "a schedule's file is for `moorline schedule apply`".into()
            }
            _ if let Some((_, ours)) =
                COMPOSE.iter().find(|(theirs, ours)| *theirs == field.key && known.contains(ours)) =>
            {
                format!("did you mean `{ours}`?")
            }
            Some(best) => format!("did you mean `{best}`?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        self.problem(field.item.line, format!("unknown key `{key}`; {hint}"));
    }

    pub fn text<'a>(&mut self, field: Field<'a>) -> Option<&'a str> {
        match &field.item.value {
            Value::Text(text) => Some(text),
            _ => self.expected(field, "text in quotes"),
        }
    }

    /// Text, or a value whose spelling as text is beyond doubt.
    pub fn word(&mut self, field: Field) -> Option<String> {
        match field.item.value {
            Value::Integer(number) => Some(number.to_string()),
            Value::Bool(flag) => Some(flag.to_string()),
            _ => self.text(field).map(str::to_owned),
        }
    }

    pub fn parsed<T: FromStr<Err = Error>>(&mut self, field: Field) -> Option<T> {
        let text = self.word(field)?;
        self.note(field.item.line, text.trim().parse())
    }

    /// Each of a list, or a single value.
    pub fn each<T: FromStr<Err = Error>>(&mut self, field: Field) -> Vec<T> {
        self.some(field).into_iter().filter_map(|item| self.parsed(item)).collect()
    }

    /// Whether the value is this keyword, in any letter case.
    pub fn is(field: Field, keyword: &str) -> bool {
        matches!(&field.item.value, Value::Text(text) if text.trim().eq_ignore_ascii_case(keyword))
    }

    /// Any value, for the application's own use.
    pub fn json(&mut self, field: Field) -> Option<serde_json::Value> {
        let number = |number: Option<serde_json::Number>| number.map(serde_json::Value::Number);
        let value = match &field.item.value {
            Value::Null => Some(serde_json::Value::Null),
            Value::Bool(flag) => Some((*flag).into()),
            Value::Text(text) => Some(text.as_str().into()),
            Value::Integer(whole) => number(serde_json::Number::from_i128(*whole)),
            Value::Float(float) => number(serde_json::Number::from_f64(*float)),
            Value::List(items) => {
                return items.iter().map(|item| self.json(Field { item, ..field })).collect();
            }
            Value::Table(members) => {
                return members
                    .iter()
                    .map(|(key, item)| Some((key.clone(), self.json(Field { key, item })?)))
                    .collect();
            }
        };
        value.or_else(|| self.expected(field, "a number that JSON can hold"))
    }

    pub fn flag(&mut self, field: Field) -> Option<bool> {
        if let Value::Bool(flag) = field.item.value {
            Some(flag)
        } else {
            self.expected(field, "true or false, without quotes")
        }
    }

    pub fn whole<T: TryFrom<i128>>(&mut self, field: Field, what: &str) -> Option<T> {
        let number = match field.item.value {
            Value::Integer(number) => Some(number),
            Value::Float(number) if number.fract() == 0.0 => Some(number as i128),
            _ => None,
        };
        number.and_then(|number| T::try_from(number).ok()).or_else(|| self.expected(field, what))
    }

    pub fn count_of<T: TryFrom<i128>>(&mut self, field: Field) -> Option<T> {
        self.whole(field, "a whole number from 0, without quotes")
    }

    pub fn number(&mut self, field: Field, of: &str) -> Option<f64> {
        match field.item.value {
            Value::Integer(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            _ => self.expected(field, &format!("a number of {of} without quotes, such as 0.5")),
        }
    }

    pub fn cpu(&mut self, field: Field) -> Option<u64> {
        let cores = self.number(field, "cores")?;
        self.note(field.item.line, units::cpu_millis(cores))
    }

    pub fn size(&mut self, field: Field) -> Option<u64> {
        let text = self.word(field)?;
        self.note(field.item.line, units::parse_size(&text))
    }

    pub fn duration(&mut self, field: Field) -> Option<Duration> {
        let text = self.word(field)?;
        self.note(field.item.line, units::parse_duration(&text))
    }

    pub fn move_after(&mut self, field: Field) -> Option<MoveAfter> {
        if Self::is(field, "never") {
            Some(MoveAfter::Never)
        } else {
            self.duration(field).map(MoveAfter::Silence)
        }
    }
}

/// Stores a value that was read without a problem.
pub(crate) fn set<T>(slot: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *slot = value;
    }
}
