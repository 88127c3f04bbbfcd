//! Lets a builder take bad input without failing, and report all of it at the end.

use moorline_kernel::base::{Error, ErrorCode, Name};

/// What went wrong while something was being built.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mistakes(Vec<String>);

impl Mistakes {
    pub fn note<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        result.map_err(|error| self.0.push(error.to_string())).ok()
    }

    pub fn name(&mut self, text: &str) -> Name {
        self.note(text.parse()).unwrap_or_else(|| Name::lossy(text))
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.0.is_empty() { Ok(()) } else { Err(ErrorCode::Invalid.with(self.0.join("\n"))) }
    }
}
