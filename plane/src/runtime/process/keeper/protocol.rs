//! What a host and a keeper say to each other. A keeper may be older than the host that adopts it, so
//! this is as frozen as the wire.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::base::{Instant, Name, Plain};
use moorline_kernel::model::{Consumption, Exit, Isolation, Ports, Signal};
use moorline_kernel::port::{LeaseEnd, RunId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

use super::launch_spec::{Account, Ids, LaunchSpec, Layers, Pids};
use crate::runtime::cache::Unpacking;

pub(crate) const SOCKET: &str = "keeper.sock";
/// Holds the `(RunId, Exit)` of the last run, for a host that was not there to hear it.
pub(crate) const EXIT: &str = "exit";
/// Room for a workload's text and all its secrets.
const LONGEST: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Chore {
    Unpack(Box<Unpacking>),
    Remove(PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToKeeper {
    /// The first message, on the keeper's standard input.
    Run(Box<LaunchSpec>),
    Stop {
        grace: Duration,
    },
    Renew(LeaseEnd),
    /// This and all that follow go only to a keeper that has said `Hello`. It is answered by `Paused`.
    Pause {
        until: Instant,
    },
    Resume,
    /// For the main process.
    Signal(Signal),
    /// Answered by `Measured`.
    Measure,
    /// In place of `Run`. Answered by `Probed`.
    Probe {
        state: OsString,
        allowed: Layers,
        account: Account,
    },
    /// In place of `Run`. Answered by `Done`.
    Chore(Ids, Chore),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromKeeper {
    /// Sent once the command has started, and to each host that connects later.
    Running {
        run: RunId,
        ports: Ports,
        lease: Option<LeaseEnd>,
    },
    Exited(Exit),
    /// This and each `Proxy` come before `Running`. Release 1's keepers send neither.
    Hello(Hello),
    /// With so many listeners.
    Proxy(Name, usize),
    Paused {
        until: Instant,
    },
    Measured(Consumption),
    /// Comes before `Exited` if the run took too much of the disk, so that the host can empty its directories.
    Overflowed,
    Probed(Layers),
    Done(Result<(), String>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub pids: Pids,
    pub isolation: Isolation,
}

pub(crate) fn frame(message: &impl Serialize) -> Zeroizing<Vec<u8>> {
    let body = Plain::encode(Kind::Keeper, message);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat().into()
}

/// Takes the first message off `buffer`, if all of it has arrived.
pub(crate) fn take<T: DeserializeOwned>(buffer: &mut Vec<u8>) -> io::Result<Option<T>> {
    let Some(length) = buffer.first_chunk().map(|header| u32::from_le_bytes(*header) as usize) else {
        return Ok(None);
    };
    if length > LONGEST {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let Some(body) = buffer.get(4..4 + length) else { return Ok(None) };
    let message = codec::decode(Kind::Keeper, body).map_err(io::Error::other)?;
    buffer[..4 + length].zeroize();
    buffer.drain(..4 + length);
    Ok(Some(message))
}

#[cfg(test)]
mod tests {
    use moorline_kernel::model::Fence;

    use super::*;

    /// A host sends a launch spec only to a keeper that it has just started, so these are all that cross an upgrade.
    #[test]
    fn the_bytes_between_a_host_and_an_older_keeper_are_frozen() {
        let lease = LeaseEnd { stop_at: Instant::from_micros(5), kill_at: Instant::from_micros(6) };
        let run = RunId { fence: Fence::new(7), restarts: 2 };
        let ports = [("p".parse().unwrap(), 80)].into();
        let orders = [ToKeeper::Stop { grace: Duration::from_secs(3) }, ToKeeper::Renew(lease)];
        let news =
            [FromKeeper::Running { run, ports, lease: Some(lease) }, FromKeeper::Exited(Exit::Code(1))];
        assert_eq!(
            orders.map(|order| hex::encode(frame(&order))),
            ["09000000010703000000010300", "09000000010703000000020506"]
        );
        assert_eq!(
            news.map(|news| hex::encode(frame(&news))),
            ["1000000001070a00000000070201017050010506", "09000000010703000000010002"]
        );
    }
}
