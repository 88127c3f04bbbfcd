//! Reads a peer list in any of its three spellings.

use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId, clip};
use moorline_kernel::limits;
use moorline_kernel::model::{PeerEntry, PeerList, Tier};

use super::document;
use super::item::Value;
use super::reader::{Field, Reader, set};
use super::shape::{self, Described, Shape};
use super::syntax::Syntax;
use super::text::Text;

pub(crate) const KEYS: [Described; 3] = [
    ("addr", Shape::Text, "Where it is dialled"),
    ("tier", Shape::OneOf(&["discovered", "paired", "pinned"]), "How far it is trusted; paired by default"),
    ("key", Shape::Text, "The only key that gets the tier"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Spelling {
    Toml,
    Json,
    Plain,
}

/// An entry, and the lines that it is written on.
pub(super) struct Located {
    pub entry: PeerEntry,
    pub lines: Vec<usize>,
}

pub(super) fn spelling(text: &Text) -> Spelling {
    let first = text.content().next().map(|(_, line)| line).unwrap_or_default();
    match Syntax::of(text).0 {
        // What an edit leaves of a plain list that has comments and no entries.
        Syntax::Json if first == "[]" && text.body.contains('#') => Spelling::Plain,
        Syntax::Json => Spelling::Json,
        // The reader of documents says that it is no TOML.
        Syntax::Toml | Syntax::Yaml => Spelling::Toml,
        Syntax::Other if first.starts_with("[peer") => Spelling::Toml,
        Syntax::Other => Spelling::Plain,
    }
}

pub(crate) fn parse(text: &Text) -> Result<PeerList, Error> {
    let list = PeerList::new(locate(text)?.into_iter().map(|located| located.entry).collect());
    list.map_err(|error| super::invalid(&text.path, error))
}

pub(super) fn locate(text: &Text) -> Result<Vec<Located>, Error> {
    text.check()?;
    let mut reader = Reader::default();
    let found = match spelling(text) {
        Spelling::Plain => plain(text, &mut reader),
        Spelling::Toml | Spelling::Json => structured(text, &mut reader),
    };
    let entries: Vec<_> = found.iter().map(|located| located.entry.clone()).collect();
    for (this, earlier) in found.iter().zip(PeerList::earlier_entries(&entries)) {
        if let Some(first) = earlier.map(|index| &found[index]).filter(|first| first.entry != this.entry) {
            reader.problem(
                this.lines[0],
                format!("`{}` contradicts `{}` on line {}", this.entry, first.entry, first.lines[0]),
            );
        }
    }
    reader.finish(&text.path, found)
}

fn is_full(found: &[Located], line: usize, reader: &mut Reader) -> bool {
    if found.len() >= limits::PEERS {
        reader.problem(line, format!("a peer list holds at most {} entries", limits::PEERS));
    }
    found.len() >= limits::PEERS
}

fn plain(text: &Text, reader: &mut Reader) -> Vec<Located> {
    let mut found = Vec::new();
    let mut spelled_out = false;
    for (line, content) in text.content() {
        if content.starts_with("//") {
            reader.problem(line, "in a list of addresses, a comment starts with `#`");
            continue;
        }
        for written in content.split(',').map(str::trim).filter(|written| !written.is_empty()) {
            if is_full(&found, line, reader) {
                return found;
            } else if written == "[]" {
                spelled_out = true;
            } else if let Some(entry) = reader.note(line, plain_entry(written)) {
                found.push(Located { entry, lines: vec![line] });
            }
        }
    }
    if found.is_empty() && !spelled_out && reader.is_clean() {
        reader.problem(1, "the file has no entries; for an empty list, write `[]`");
    }
    found
}

/// An entry from its parts. A multiaddr may carry the key.
pub(crate) fn entry(addr: Option<&str>, key: Option<NodeId>, tier: Tier) -> Result<PeerEntry, Error> {
    let (addr, pin) = addr.map(Addr::parse).transpose()?.unzip();
    match (addr, pin.flatten(), key) {
        (Some(addr), Some(pin), Some(key)) if pin != key => {
            Err(ErrorCode::Invalid.with(format!("{addr} is given two keys: {pin} and {key}")))
        }
        (addr, Some(key), _) | (addr, _, Some(key)) => Ok(PeerEntry::Keyed { addr, key, tier }),
        (Some(addr), None, None) => Ok(PeerEntry::FirstUse { addr, tier }),
        (None, None, None) => Err(ErrorCode::Invalid.with("an entry needs an address, a key or both")),
    }
}

/// Whether the word is meant as a key, if perhaps a mistyped one, and so must not be dialled as a host.
pub(crate) fn looks_like_key(word: &str) -> bool {
    let plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let prefixed = word.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("12D3Koo"));
    plain && (prefixed || word.len() >= 44)
}

pub(super) fn plain_entry(written: &str) -> Result<PeerEntry, Error> {
    let mut addr = None;
    let mut tier = None;
    let mut key = None;
    for (position, word) in written.split_whitespace().enumerate() {
        let repeated = if looks_like_key(word) {
            key.replace(word.parse::<NodeId>()?).is_some()
        } else if word.contains('=') {
            let message =
                format!("`{}` is no part of an entry; write `address [tier] [key]`", clip(word, 80));
            return Err(ErrorCode::Invalid.with(message));
        } else if position > 0 {
            tier.replace(word.parse::<Tier>()?).is_some()
        } else if ["null", "nil", "none", "undefined"].iter().any(|none| word.eq_ignore_ascii_case(none)) {
            let message = format!(
                "`{word}` is what a script prints when it has no value; for a machine of that name, write its port too"
            );
            return Err(ErrorCode::Invalid.with(message));
        } else if word.parse::<Tier>().is_ok() {
            // Most likely `host, pinned`, which would otherwise dial a machine called "pinned".
            let message = format!("`{word}` is a tier with no address before it; a comma starts a new entry");
            return Err(ErrorCode::Invalid.with(message));
        } else {
            addr.replace(word).is_some()
        };
        if repeated {
            return Err(
                ErrorCode::Invalid.with("an entry has one tier and one key; write `address [tier] [key]`")
            );
        }
    }
    self::entry(addr, key, tier.unwrap_or(Tier::Paired))
}

fn structured(text: &Text, reader: &mut Reader) -> Vec<Located> {
    let Some(root) = document::parse(text, reader) else { return Vec::new() };
    let mut list = Some(Field { key: "peer", item: &root });
    if let Value::Table(_) = root.value {
        let (lists, others): (Vec<_>, Vec<_>) =
            reader.table(Field { key: "", item: &root }).into_iter().partition(|f| f.key == "peer");
        for field in others {
            reader.unknown(field, &["peer"]);
        }
        list = lists.into_iter().next();
    }
    let Some(list) = list else {
        if reader.is_clean() {
            reader.problem(1, "the file has no entries; for an empty list, write `peer = []` or `[]`");
        }
        return Vec::new();
    };
    let mut found = Vec::new();
    for field in reader.list(list) {
        if is_full(&found, field.item.line, reader) {
            break;
        }
        found.extend(match &field.item.value {
            Value::Text(written) => {
                let line = field.item.line;
                reader.note(line, plain_entry(written)).map(|entry| Located { entry, lines: vec![line] })
            }
            Value::Table(_) => table_entry(field, reader),
            _ => {
                reader.problem(
                    field.item.line,
                    "an entry is an address in quotes, or has the keys `addr`, `tier` and `key`",
                );
                None
            }
        });
    }
    found
}

fn table_entry(table: Field, reader: &mut Reader) -> Option<Located> {
    let before = reader.count();
    let mut lines = vec![table.item.line];
    let mut addr = None;
    let mut key = None;
    let mut tier = Tier::Paired;
    let mut blame = table.item.line;
    for field in reader.table(table) {
        lines.push(field.item.line);
        match field.key {
            "addr" => {
                addr = reader.text(field);
                blame = field.item.line;
            }
            "key" => key = reader.parsed(field),
            "tier" => set(&mut tier, reader.parsed(field)),
            _ => reader.unknown(field, &shape::names(&KEYS)),
        }
    }
    let clean = reader.count() == before;
    let entry = (clean || addr.is_some()).then(|| reader.note(blame, self::entry(addr, key, tier)))??;
    clean.then_some(Located { entry, lines })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_failed_script_prints_is_no_host_name() {
        let read = |body: &str| parse(&Text::decode("peers".as_ref(), body.as_bytes()));
        for body in ["null\n", "None", "gpu1\nundefined", "[\"null\"]"] {
            assert!(read(body).unwrap_err().message().contains("a script prints"), "{body}");
        }
        assert_eq!(read("null:7420").unwrap().entries().len(), 1);
    }
}
