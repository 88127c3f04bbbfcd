//! The secret by which the machines of one application know each other.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use zeroize::Zeroizing;

use crate::base::{Digest, Error, ErrorCode, NodeId};

#[derive(Clone)]
pub struct ClusterSecret(Zeroizing<[u8; 32]>);

impl ClusterSecret {
    /// Shows that `from` has the secret and says `body` to `to`. Connections are authenticated, so no other key can use it.
    pub(crate) fn proof(&self, from: NodeId, to: NodeId, body: &[u8]) -> Digest {
        blake3::Hasher::new_keyed(&self.0)
            .update(from.as_bytes())
            .update(to.as_bytes())
            .update(body)
            .finalize()
            .into()
    }

    /// The comparison takes constant time.
    pub(crate) fn verify(&self, from: NodeId, to: NodeId, body: &[u8], proof: Digest) -> bool {
        blake3::Hash::from(self.proof(from, to, body).0) == blake3::Hash::from(proof.0)
    }
}

/// Whoever answers at a listed address gets a proof to try guesses on. So a secret has to be random bytes in some
/// encoding. This finds the usual ways of not being that.
fn weakness(text: &[u8]) -> Option<&'static str> {
    let start = &text[..text.len().min(64)];
    let pairs: BTreeSet<_> = start.windows(2).collect();
    let steps = start.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) == 1).count();
    let digits = text.iter().filter(|byte| byte.is_ascii_digit()).count();
    let capitals = text.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    if !(32..=1024).contains(&text.len()) {
        Some("it needs 32 to 1,024 characters, with no space")
    } else if pairs.len() * 3 < start.len() * 2 || steps * 2 > start.len() {
        Some("it has a pattern")
    } else if !text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_".contains(byte))
        || digits + capitals == 0
        || reads_like_words(text)
    {
        Some("it is words, and not random bytes")
    } else {
        None
    }
}

/// Mostly small letters, and mostly the commonest ones of English. Of random letters, only two in five are those.
fn reads_like_words(text: &[u8]) -> bool {
    let count = |is: fn(&u8) -> bool| text.iter().filter(|byte| is(byte)).count();
    let common = count(|byte| b"etaoinsrlcu".contains(&byte.to_ascii_lowercase()));
    !text.iter().all(u8::is_ascii_hexdigit)
        && count(u8::is_ascii_lowercase) * 3 >= text.len() * 2
        && common * 10 >= count(u8::is_ascii_alphabetic) * 7
}

/// Space and quotes around it make no difference. No error repeats the text.
impl FromStr for ClusterSecret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim().trim_matches(['"', '\'']).as_bytes();
        match weakness(text) {
            Some(why) => Err(ErrorCode::Invalid.with(format!(
                "the cluster secret is too weak: {why}. Make one with `moorline cluster-secret`"
            ))),
            None => Ok(Self(Zeroizing::new(blake3::derive_key("moorline/cluster-secret/1", text)))),
        }
    }
}

impl fmt::Debug for ClusterSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterSecret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_bytes_are_taken_in_any_encoding_and_what_people_think_up_is_not() {
        for number in 0..2000_u32 {
            let random = *blake3::hash(&number.to_le_bytes()).as_bytes();
            for text in [hex::encode(random), data_encoding::BASE64.encode(&random)] {
                assert!(format!(" \"{text}\"\r\n").parse::<ClusterSecret>().is_ok(), "{text}");
            }
        }
        let sentence = "correct horse battery staple, and then 4 more";
        let run_together = "thisismyverylongclustersecretpassword";
        for weak in [
            "",
            "hunter2",
            &"a".repeat(64),
            &"0123456789abcdef".repeat(4),
            "abcdefghijklmnopqrstuvwxyz0123456789",
            sentence,
            run_together,
            "my-production-cluster-secret-2026-eu-west",
            "CorrectHorseBatteryStaplePurpleMonkey1",
        ] {
            assert!(weak.parse::<ClusterSecret>().is_err(), "{weak}");
        }
    }
}
