//! `{{port.http}}` and its kin, in commands, variables and config files.

/// Stands for `{{`.
const BRACES: &str = r#"{{"{{"}}"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder<'a> {
    Port(&'a str),
    Volume(&'a str),
    Package,
    /// This and the next are only for config files.
    Secret(&'a str),
    Backend(&'a str),
}

impl<'a> Placeholder<'a> {
    /// Replaces each that `value` knows, and leaves any other `{{...}}` as it is. What is put in is not looked at again.
    pub fn expand(text: &'a str, mut value: impl FnMut(Self) -> Option<String>) -> String {
        let mut expanded = String::with_capacity(text.len());
        let mut rest = text;
        while let Some(at) = rest.find("{{") {
            expanded.push_str(&rest[..at]);
            rest = &rest[at..];
            if let Some(after) = rest.strip_prefix(BRACES) {
                expanded.push_str("{{");
                rest = after;
            } else if let Some((found, after)) = Self::at_start_of(rest)
                && let Some(value) = value(found)
            {
                expanded.push_str(&value);
                rest = after;
            } else {
                expanded.push('{');
                rest = &rest[1..];
            }
        }
        expanded + rest
    }

    pub fn all_in(text: &'a str) -> Vec<Self> {
        let mut all = Vec::new();
        Self::expand(text, |found| {
            all.push(found);
            Some(String::new())
        });
        all
    }

    fn at_start_of(text: &'a str) -> Option<(Self, &'a str)> {
        if let Some(after) = text.strip_prefix("{{package}}") {
            return Some((Self::Package, after));
        }
        let kinds = [
            ("{{port.", Self::Port as fn(&'a str) -> Self),
            ("{{volume.", Self::Volume),
            ("{{secret.", Self::Secret),
            ("{{backend.", Self::Backend),
        ];
        let (rest, kind) =
            kinds.into_iter().find_map(|(start, kind)| Some((text.strip_prefix(start)?, kind)))?;
        // A name ends at the first brace, which keeps the search linear.
        let (name, after) = rest.split_at(rest.find(['{', '}'])?);
        Some((kind(name), after.strip_prefix("}}")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_placeholders_expand_and_only_once() {
        let expand = |text| {
            Placeholder::expand(text, |found| match found {
                Placeholder::Port("a") => Some("80".into()),
                Placeholder::Secret("S") => Some("{{port.a}}".into()),
                _ => None,
            })
        };
        assert_eq!(
            expand("{{port.a}}:{{{port.a}}} {{port.b}} {{ x }} {{{{"),
            "80:{80} {{port.b}} {{ x }} {{{{"
        );
        assert_eq!(expand(r#"{{"{{"}}port.a}} {{secret.S}}"#), "{{port.a}} {{port.a}}");
        assert_eq!(Placeholder::all_in(r#"{{"{{"}}port.a}} é{{package}}"#), [Placeholder::Package]);
    }
}
