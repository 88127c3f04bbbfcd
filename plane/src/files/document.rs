//! Parses TOML or JSON into a tree of [`Item`]s.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::item::{Item, Value};
use super::reader::Reader;
use super::syntax::Syntax;
use super::text::{NOT_TEXT, Text};

const DEEPEST: usize = 8;

struct Source<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
    reader: &'a mut Reader,
}

/// Reads the text as JSON or as TOML. Nothing is returned if its syntax is wrong.
pub(crate) fn parse(text: &Text, reader: &mut Reader) -> Option<Item> {
    let line_ends = text.body.match_indices('\n').map(|(at, _)| at).collect();
    let mut source = Source { text: &text.body, line_ends, reader };
    let item = match Syntax::of(text) {
        (Syntax::Json, _) => source.whole_json(),
        (Syntax::Toml | Syntax::Other, _) => source.whole_toml(),
        (Syntax::Yaml, line) => {
            source
                .reader
                .problem(line, "this looks like YAML, which Moorline does not read; write TOML or JSON");
            None
        }
    };
    let mut item = item.filter(|_| reader.is_clean())?;
    // It tells an editor where the schema is.
    if let Value::Table(members) = &mut item.value {
        members.retain(|(key, _)| key != "$schema");
    }
    Some(item)
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    /// A key or a string. [`Text::check`] takes every `#` for a comment, and so misses what follows one in quotes.
    fn string(&mut self, line: usize, text: &str) -> String {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            self.reader.problem(line, NOT_TEXT);
        }
        text.to_owned()
    }

    fn too_deep(&mut self, line: usize) -> Value {
        self.reader.problem(line, format!("values are nested more than {DEEPEST} deep"));
        Value::Null
    }

    fn whole_toml(&mut self) -> Option<Item> {
        let (table, errors) = DeTable::parse_recoverable(self.text);
        for error in errors {
            let line = self.line(error.span().map_or(0, |span| span.start));
            let written = &self.text[line.checked_sub(2).map_or(0, |before| self.line_ends[before])
                ..self.line_ends.get(line - 1).copied().unwrap_or(self.text.len())];
            let hint = written.chars().take(400).find_map(|c| match c {
                '“' | '”' | '‘' | '’' => Some("; use straight quotes"),
                '\u{a0}' => Some("; replace the no-break space with a plain one"),
                _ => None,
            });
            let comment =
                written.trim_start().starts_with('/').then_some("; in TOML a comment starts with `#`");
            let hint = hint.or(comment).unwrap_or_default();
            self.reader.problem(line, format!("{}{hint}", error.message()));
        }
        Some(self.toml(&Spanned::new(0..0, DeValue::Table(table.into_inner())), 0))
    }

    fn toml(&mut self, value: &Spanned<DeValue>, depth: usize) -> Item {
        let line = self.line(value.span().start);
        let value = match value.get_ref() {
            _ if depth > DEEPEST => self.too_deep(line),
            DeValue::String(text) => Value::Text(self.string(line, text)),
            DeValue::Integer(n) => i128::from_str_radix(n.as_str(), n.radix())
                .map_or(Value::Float(f64::INFINITY), Value::Integer),
            DeValue::Float(number) => Value::Float(number.as_str().parse().unwrap_or(f64::NAN)),
            DeValue::Boolean(flag) => Value::Bool(*flag),
            DeValue::Datetime(_) => Value::Text(self.text[value.span()].to_owned()),
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| self.toml(item, depth + 1)).collect())
            }
            DeValue::Table(table) => Value::Table(
                table
                    .iter()
                    .map(|(key, item)| {
                        (self.string(self.line(key.span().start), key.get_ref()), self.toml(item, depth + 1))
                    })
                    .collect(),
            ),
        };
        Item { line, value }
    }

    fn whole_json(&mut self) -> Option<Item> {
        match serde_json::from_str::<&RawValue>(self.text) {
            Ok(raw) => Some(self.json(raw, 0)),
            Err(error) => {
                let line = error.line().max(1);
                let written = self.text.lines().nth(line - 1).unwrap_or_default();
                let hint = match written.as_bytes().get(error.column().saturating_sub(1)) {
                    Some(b'/' | b'#') => "; JSON has no comments",
                    Some(b'\'') => "; JSON takes double quotes",
                    _ => "",
                };
                self.reader.problem(line, format!("this is not JSON: {error}{hint}"));
                None
            }
        }
    }

    /// serde_json keeps no positions, but a raw value is a slice of the text, which tells where it is.
    fn json(&mut self, raw: &RawValue, depth: usize) -> Item {
        let raw = raw.get();
        let line = self.line(raw.as_ptr().addr() - self.text.as_ptr().addr());
        let value = match raw.as_bytes()[0] {
            _ if depth > DEEPEST => Ok(self.too_deep(line)),
            b'[' => serde_json::from_str::<Vec<&RawValue>>(raw)
                .map(|items| Value::List(items.into_iter().map(|item| self.json(item, depth + 1)).collect())),
            b'{' => serde_json::from_str::<Members>(raw).map(|members| {
                Value::Table(
                    members
                        .0
                        .into_iter()
                        .map(|(k, v)| (self.string(line, &k), self.json(v, depth + 1)))
                        .collect(),
                )
            }),
            b'"' => serde_json::from_str(raw).map(|text: String| Value::Text(self.string(line, &text))),
            b'n' => Ok(Value::Null),
            b't' | b'f' => Ok(Value::Bool(raw == "true")),
            _ => raw.parse().map(Value::Integer).or_else(|_| serde_json::from_str(raw).map(Value::Float)),
        };
        let value = value.unwrap_or_else(|error| {
            self.reader.problem(line, error.to_string());
            Value::Null
        });
        Item { line, value }
    }
}

/// An object's members in order, with repeats, which a map would hide.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
