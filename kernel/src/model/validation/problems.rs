use std::fmt;
use std::time::Duration;

use crate::base::units;
use crate::limits;

/// What is wrong, each with the key of the workload file that it concerns.
#[derive(Default)]
pub(super) struct Problems(pub Vec<(&'static str, String)>);

impl Problems {
    pub fn flag(&mut self, wrong: bool, key: &'static str, why: impl fmt::Display) {
        if wrong {
            self.0.push((key, why.to_string()));
        }
    }

    pub fn duration(&mut self, key: &'static str, value: Duration, least: Duration) {
        if value < least || value > limits::DURATION {
            self.0.push((key, format!("`{key}` takes times from {} to 365d", units::duration(least))));
        }
    }
}
