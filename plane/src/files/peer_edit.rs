//! Adds to and removes from a peer file, keeping its spelling, its encoding and its comments.

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{PeerEntry, Selector};
use toml_edit::{DocumentMut, InlineTable};

use super::peer_file::{self, Located, Spelling};
use super::text::Text;

pub(crate) enum Edit {
    /// Replaces an entry for the same address.
    Add(PeerEntry),
    Remove(Selector),
}

impl Edit {
    fn drops(&self, entry: &PeerEntry) -> bool {
        match self {
            Self::Add(new) => new.selector() == entry.selector(),
            Self::Remove(selector) => entry.matches(selector),
        }
    }

    fn added(&self) -> Option<&PeerEntry> {
        if let Self::Add(entry) = self { Some(entry) } else { None }
    }
}

pub(crate) fn edit(text: &Text, edit: &Edit) -> Result<Text, Error> {
    let found = peer_file::locate(text)?;
    if let Edit::Remove(selector) = edit
        && !found.iter().any(|located| edit.drops(&located.entry))
    {
        return Err(ErrorCode::NotFound.with(format!("{selector} is not in {}", text.path.display())));
    }
    let kept = found.iter().map(|located| &located.entry).filter(|entry| !edit.drops(entry));
    let wanted: Vec<PeerEntry> = kept.chain(edit.added()).cloned().collect();
    let mut edited = text.clone();
    edited.body = match peer_file::spelling(text) {
        Spelling::Json => json(&wanted),
        Spelling::Plain => plain(&text.body, edit, wanted.is_empty()),
        Spelling::Toml => inline_toml(&text.body, &found, edit)
            .unwrap_or_else(|| toml(&text.body, &found, edit, wanted.is_empty())),
    };
    // Trust rests on this file, so an edit that does not read back as meant is never written.
    let reread = peer_file::locate(&edited)
        .map(|found| found.into_iter().map(|located| located.entry).collect::<Vec<_>>());
    if reread.ok() != Some(wanted) {
        return Err(ErrorCode::Conflict
            .with(format!("{} is laid out in a way that must be edited by hand", text.path.display())));
    }
    Ok(edited)
}

fn fields(entry: &PeerEntry) -> impl Iterator<Item = (&'static str, String)> {
    let fields = [
        ("addr", entry.addr().map(ToString::to_string)),
        ("tier", Some(entry.tier().to_string())),
        ("key", entry.key().map(|k| k.to_string())),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key, value?)))
}

fn json(entries: &[PeerEntry]) -> String {
    let object = |entry| {
        fields(entry).map(|(key, value)| (key.to_owned(), value.into())).collect::<serde_json::Map<_, _>>()
    };
    format!("{:#}\n", serde_json::Value::from_iter(entries.iter().map(object)))
}

/// No address, tier or key holds a `#`, so the first one starts the comment.
fn split_comment(line: &str) -> (&str, &str) {
    line.split_at(line.find('#').unwrap_or(line.len()))
}

fn plain(body: &str, edit: &Edit, empty: bool) -> String {
    let mut lines = Vec::new();
    for line in body.lines() {
        let (content, comment) = split_comment(line);
        let goes = |written: &&str| {
            *written == "[]" || peer_file::plain_entry(written).is_ok_and(|entry| edit.drops(&entry))
        };
        let (gone, kept): (Vec<_>, Vec<_>) =
            content.split(',').map(str::trim).filter(|w| !w.is_empty()).partition(goes);
        let rest = format!("{}  {comment}", kept.join(", "));
        lines.extend(if gone.is_empty() {
            Some(line.to_owned())
        } else {
            Some(rest.trim().to_owned()).filter(|rest| !rest.is_empty())
        });
    }
    lines.extend(edit.added().map(PeerEntry::to_string).or_else(|| empty.then(|| "[]".into())));
    lines.join("\n") + "\n"
}

/// For `[[peer]]` tables. Whole lines go, so that comments between and beside them can stay.
fn toml(body: &str, found: &[Located], edit: &Edit, empty: bool) -> String {
    let gone: Vec<usize> =
        found.iter().filter(|located| edit.drops(&located.entry)).flat_map(|l| l.lines.clone()).collect();
    let keep = |(number, line)| {
        if gone.contains(&number) {
            Some(split_comment(line).1).filter(|c| !c.is_empty())
        } else {
            Some(line)
        }
    };
    let mut text = (1..).zip(body.lines()).filter_map(keep).collect::<Vec<_>>().join("\n").trim().to_owned();
    if let Some(entry) = edit.added() {
        text += "\n\n[[peer]]";
        for (key, value) in fields(entry) {
            text += &format!("\n{key} = \"{value}\"");
        }
    } else if empty {
        text += "\npeer = []";
    }
    text.trim_start().to_owned() + "\n"
}

/// For `peer = [...]`. Nothing is returned for any other layout.
fn inline_toml(body: &str, found: &[Located], edit: &Edit) -> Option<String> {
    let mut document: DocumentMut = body.parse().ok()?;
    let array = document.get_mut("peer")?.as_array_mut()?;
    let mut comments = String::new();
    for index in (0..found.len()).rev().filter(|index| edit.drops(&found[*index].entry)) {
        let removed = array.remove(index);
        comments.insert_str(
            0,
            removed.decor().prefix().and_then(|p| p.as_str()).filter(|p| p.contains('#')).unwrap_or_default(),
        );
    }
    array.set_trailing(comments + array.trailing().as_str().unwrap_or_default());
    array.extend(edit.added().map(|entry| InlineTable::from_iter(fields(entry))));
    Some(document.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(body: &[u8], change: &Edit) -> Vec<u8> {
        edit(&Text::decode("peers".as_ref(), body), change).unwrap().encode().unwrap()
    }

    #[test]
    fn edits_keep_comments_spelling_and_line_ends() {
        let add = Edit::Add(peer_file::plain_entry("c:3 discovered").unwrap());
        let remove = |addr: &str| Edit::Remove(Selector::Addr(addr.parse().unwrap()));
        for body in [
            "# fleet\r\na:1, b:2 # rack\r\n",
            "# fleet\n[[peer]]\naddr = \"a:1\" # rack\n\n[[peer]]\naddr = \"b:2\"\n",
            "# fleet\npeer = [\n  # rack\n  { addr = \"a:1\" },\n  { addr = \"b:2\" },\n]\n",
        ] {
            let emptied = apply(&apply(body.as_bytes(), &remove("A:1")), &remove("b:2"));
            assert_eq!(peer_file::parse(&Text::decode("peers".as_ref(), &emptied)).unwrap().entries(), []);
            let refilled = String::from_utf8(apply(&emptied, &add)).unwrap();
            assert!(
                refilled.starts_with("# fleet") && refilled.contains("# rack") && refilled.contains("c:3"),
                "{refilled}"
            );
            assert_eq!(refilled.contains('\r'), body.contains('\r'));
            assert_eq!(refilled.contains("addr ="), body.contains("addr ="));
        }
    }
}
