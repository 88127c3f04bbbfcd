//! Tells from its first lines what a file was written in, so that an error can speak in those terms.

use super::text::Text;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Syntax {
    Json,
    Toml,
    Yaml,
    /// None of those, as a list of addresses is.
    Other,
}

impl Syntax {
    /// With the line that shows it. Comments of any of these languages are passed over.
    pub fn of(text: &Text) -> (Self, usize) {
        let mut in_comment = false;
        let mut lines = text.content().filter_map(|(number, line)| {
            let line = match line.rsplit_once("*/") {
                _ if !in_comment && !line.starts_with("/*") => line,
                end => {
                    in_comment = end.is_none();
                    end?.1.trim()
                }
            };
            (!line.is_empty() && !line.starts_with("//")).then_some((number, line))
        });
        let Some((number, first)) = lines.next() else { return (Self::Other, 1) };
        let key = first.trim_start_matches(|c: char| c.is_alphanumeric() || "_-.\"'“”".contains(c));
        let syntax = match first.split_whitespace().collect::<String>().as_bytes() {
            [b'{', ..] | [b'['] | [b'[', b'{' | b'"' | b'\'' | b']', ..] => Self::Json,
            [b'[', b'[', ..] => Self::Toml,
            _ if key.trim_start().starts_with('=') => Self::Toml,
            _ if first == "---" || first.starts_with("- ") => Self::Yaml,
            _ if key.len() < first.len() && (key == ":" || key.starts_with(": ")) => Self::Yaml,
            _ => Self::Other,
        };
        (syntax, number)
    }
}

#[cfg(test)]
mod tests {
    use super::Syntax::*;
    use super::*;

    #[test]
    fn a_near_miss_is_taken_for_what_it_was_meant_to_be() {
        for (body, syntax) in [
            ("// ours\n/* all\n of them */ [{\"addr\": \"a\"}]", Json),
            ("# ours\n{\"name\": \"w\"}", Json),
            ("['a', 'b']", Json),
            ("// ours\nname = 'w'", Toml),
            ("env.A=1", Toml),
            ("[[peer]]", Toml),
            ("---\nname: w", Yaml),
            ("peers:\n  - a", Yaml),
            ("- a:7420", Yaml),
            ("gpu1 slots=8", Other),
            ("a:7420 pinned", Other),
            ("[::1]:7420", Other),
            ("/ip4/127.0.0.1/tcp/1", Other),
        ] {
            assert_eq!(Syntax::of(&Text::decode("file".as_ref(), body.as_bytes())).0, syntax, "{body}");
        }
    }
}
