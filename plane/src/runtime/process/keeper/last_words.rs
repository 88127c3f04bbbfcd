//! The end of a run's output, which may say that its confinement is why it failed.

const KEPT: usize = 4 << 10;
const SIGNS: [&str; 6] = [
    "permission denied",
    "read-only file system",
    "operation not permitted",
    "eacces",
    "erofs",
    "readonly database",
];

const CHANGES_OF_USER: [&str; 7] =
    ["chown", "ownership", "setuid", "setresuid", "setgid", "groups", "switching"];

#[derive(Default)]
pub(super) struct LastWords(Vec<u8>);

impl LastWords {
    pub fn add(&mut self, output: &[u8]) {
        self.0.extend(&output[output.len().saturating_sub(KEPT)..]);
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    pub fn end_a_line(&self) -> bool {
        self.0.last().is_none_or(|last| *last == b'\n')
    }

    pub fn speak_of_a_denial(&self) -> bool {
        self.hold_any(&SIGNS)
    }

    /// As when an entry point cannot give a file to a user, or become one.
    pub fn speak_of_other_users(&self) -> bool {
        self.hold_any(&["invalid argument", "not permitted"]) && self.hold_any(&CHANGES_OF_USER)
    }

    fn hold_any(&self, signs: &[&str]) -> bool {
        let text = String::from_utf8_lossy(&self.0).to_ascii_lowercase();
        signs.iter().any(|sign| text.contains(sign))
    }
}
