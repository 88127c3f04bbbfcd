//! Reads a token, or the cluster secret, from a file.

use std::path::Path;

use moorline_kernel::base::Error;
use moorline_kernel::model::{ClusterSecret, Token};

use super::text::Text;

/// The file holds the token, perhaps wrapped and with comments, or what `moorline invite --json` prints. Also says whether it
/// invites a controller.
pub(crate) fn read(path: &Path) -> Result<(Token, bool), Error> {
    read_word(path, "token", |word| Ok((word.parse()?, Token::offers_a_seat(word))))
}

/// The same, for what `moorline cluster-secret` prints.
pub(crate) fn read_secret(path: &Path) -> Result<ClusterSecret, Error> {
    read_word(path, "secret", str::parse)
}

fn read_word<T>(path: &Path, key: &str, parse: fn(&str) -> Result<T, Error>) -> Result<T, Error> {
    let text = Text::read_up_to(path, 1 << 20)?;
    let json = serde_json::from_str::<serde_json::Value>(&text.body).unwrap_or_default();
    // A line with a space in it is prose, such as the advice that `invite` gives.
    let bare = || text.content().map(|(_, line)| line).filter(|line| !line.contains(' ')).collect();
    let word = json[key].as_str().map_or_else(bare, str::to_owned);
    // Prose around a token may be in any encoding, so stray bytes are blamed only if no token is found.
    parse(&word).or_else(|error| {
        text.check()?;
        Err(super::invalid(path, error))
    })
}
