//! Files of variables, as they are written for Docker, Compose, systemd or a shell. Nothing in them is substituted.

use std::path::Path;

use moorline_kernel::base::{Error, clip};

use super::text::Text;

const LARGEST: u64 = 1 << 20;

/// In the file's order.
pub(crate) fn read(path: &Path) -> Result<Vec<(String, String)>, Error> {
    let text = Text::read_valid(path, LARGEST)?;
    parse(&text.body).map_err(|(line, why)| super::invalid(path, format_args!("line {line}: {why}")))
}

/// The error has the number of its line.
fn parse(text: &str) -> Result<Vec<(String, String)>, (usize, String)> {
    let mut variables = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let number = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        let after = if rest.starts_with(['#', ';']) {
            end_of_line(rest).1
        } else {
            let (key, value, after) = variable(rest).map_err(|why| (number(), why))?;
            variables.push((key.to_owned(), value));
            after
        };
        rest = after.trim_start();
    }
    Ok(variables)
}

fn end_of_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The first variable, and what follows it. No error quotes a value, which may be a password.
fn variable(text: &str) -> Result<(&str, String, &str), String> {
    let text = text.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(text);
    let equals = end_of_line(text).0.find('=').ok_or("write NAME=VALUE")?;
    let key = text[..equals].trim();
    if key.is_empty() || !key.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c)) {
        return Err("write NAME=VALUE, with only letters, digits, `_`, `.` and `-` in the name".into());
    }
    let raw = &text[equals + 1..];
    let value = raw.trim_start_matches([' ', '\t']);
    let Some(quote) = value.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        let (line, after) = end_of_line(raw);
        let comment = [" #", "\t#"].iter().filter_map(|start| line.find(start)).min();
        return Ok((key, line[..comment.unwrap_or(line.len())].trim().to_owned(), after));
    };
    let name = clip(key, 80);
    let (value, after) =
        quoted(&value[1..], quote).ok_or_else(|| format!("the quote after `{name}=` is never closed"))?;
    let (trailing, after) = end_of_line(after);
    if trailing.trim().is_empty() || trailing.trim().starts_with('#') {
        Ok((key, value, after))
    } else {
        Err(format!("there is more after the closing quote of `{name}`; quote the whole value"))
    }
}

/// It may span lines. Only double quotes have escapes, and a backslash that begins none stays.
fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut letters = text.chars();
    loop {
        match letters.next()? {
            letter if letter == quote => return Some((value, letters.as_str())),
            '\\' if quote == '"' => match letters.next()? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                't' => value.push('\t'),
                letter @ ('"' | '\\' | '$') => value.push(letter),
                letter => value.extend(['\\', letter]),
            },
            letter => value.push(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn values_are_read_as_people_write_them() {
        let text = "# top\n\nexport A=1\n B = two words # why\nC='it $HOME \\n'\nD=\"a\\\"b\\nc\" # note\nE=\nF=a#b=c\nG=\"x\ny\"\nH= # none\nexported=C:\\dir";
        let read: Vec<_> =
            parse(text).unwrap().into_iter().map(|(key, value)| format!("{key}:{value}")).collect();
        let expected = [
            "A:1",
            "B:two words",
            "C:it $HOME \\n",
            "D:a\"b\nc",
            "E:",
            "F:a#b=c",
            "G:x\ny",
            "H:",
            "exported:C:\\dir",
        ];
        assert_eq!(read, expected);
    }

    #[test]
    fn an_error_has_its_line_and_no_value() {
        for (text, line) in
            [("A=1\nhunter2", 2), ("A=\"x\ny\"\n\nB='hunter2", 4), ("A='a'hunter2", 1), ("a b=hunter2", 1)]
        {
            let (at, why) = parse(text).unwrap_err();
            assert!(at == line && !why.contains("hunter2"), "{at}: {why}");
        }
    }
}
