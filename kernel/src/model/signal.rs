use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, clip};

/// A signal for a process. It is written as `SIGHUP`, and is read without the `SIG` too.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode,
)]
#[cbor(flat)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGTERM`.
    #[default]
    #[n(0)]
    Term,
    /// `SIGINT`.
    #[n(1)]
    Int,
    /// `SIGQUIT`.
    #[n(2)]
    Quit,
    /// `SIGHUP`.
    #[n(3)]
    Hup,
    /// `SIGUSR1`.
    #[n(4)]
    Usr1,
    /// `SIGUSR2`.
    #[n(5)]
    Usr2,
    /// `SIGWINCH`.
    #[n(6)]
    Winch,
    /// `SIGKILL`.
    #[n(7)]
    Kill,
}

const SIGNALS: [(Signal, &str); 8] = [
    (Signal::Term, "SIGTERM"),
    (Signal::Int, "SIGINT"),
    (Signal::Quit, "SIGQUIT"),
    (Signal::Hup, "SIGHUP"),
    (Signal::Usr1, "SIGUSR1"),
    (Signal::Usr2, "SIGUSR2"),
    (Signal::Winch, "SIGWINCH"),
    (Signal::Kill, "SIGKILL"),
];

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(SIGNALS.iter().find(|(one, _)| one == self).expect("each has a name").1)
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wanted = text.trim().to_ascii_uppercase();
        let found = SIGNALS.iter().find(|(_, name)| *name == wanted || name[3..] == wanted);
        found.map(|(signal, _)| *signal).ok_or_else(|| {
            let names = SIGNALS.map(|(_, name)| name).join(", ");
            ErrorCode::Invalid.with(format!("`{}` is not one of the signals {names}", clip(text, 80)))
        })
    }
}
