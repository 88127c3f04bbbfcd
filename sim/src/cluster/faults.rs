//! A schedule of faults for an application's nodes: drawn from a seed, and written and read as text.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use moorline::{Error, ErrorCode, parse_duration};

use crate::base::dice::Dice;
use crate::scenario::{Action, Aim, DiskFault};

/// What [`Cluster::faults`](crate::Cluster::faults) does, and when. As text, each line is one fault with its time, its length,
/// and an action of a scenario file:
///
/// ```
/// let faults: moorline_sim::Faults = "2s for 5s crash node=b aim=now".parse().unwrap();
/// assert_eq!(faults.len(), 1);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults(pub(super) Vec<Fault>);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    /// Only the time that faults are on counts.
    pub at: Duration,
    pub lasts: Duration,
    pub action: Action,
}

impl Faults {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Each seed turns some kinds on, so that one is not always drowned by the others.
pub(super) fn generate(dice: &mut Dice, nodes: &[String], from: Duration, to: Duration) -> Vec<Fault> {
    let mut kinds = Vec::from_iter((0..KINDS).filter(|_| dice.percent(50)));
    kinds.push(dice.range(0..=KINDS - 1));
    let gap_ms = *dice.pick(&[2000, 6000, 15_000]);
    let mut faults = Vec::new();
    let mut at = from + Duration::from_millis(dice.range(0..=gap_ms));
    while at < to && !nodes.is_empty() {
        // On both sides of an election, and of the usual leases.
        let longest_ms = *dice.pick(&[300, 3000, 8000, 20_000]);
        let lasts = Duration::from_millis(dice.range(1..=longest_ms));
        let kind = *dice.pick(&kinds);
        faults.push(Fault { at, lasts, action: action(dice, kind, nodes, lasts) });
        at += Duration::from_millis(dice.range(0..=gap_ms));
    }
    faults
}

const KINDS: u64 = 10;

fn action(dice: &mut Dice, kind: u64, nodes: &[String], lasts: Duration) -> Action {
    let node = dice.pick(nodes).clone();
    let aim = *dice.pick(&[Aim::Now, Aim::Now, Aim::BeforeSync, Aim::AfterSync]);
    match kind {
        0 => Action::Crash { node, aim },
        1 => Action::Reboot { node, aim },
        2 => Action::Shutdown { node, all: dice.percent(30) },
        3 => Action::HandOver { node },
        4 => Action::Pause { node, ms: lasts.as_millis() as u32 },
        5 => Action::Partition {
            b: nodes.iter().filter(|other| **other != node).cloned().collect(),
            a: vec![node],
            one_way: false,
        },
        6 => {
            let b = nodes.iter().filter(|other| **other != node && dice.percent(60)).cloned().collect();
            Action::Partition { a: vec![node], b, one_way: dice.percent(40) }
        }
        7 => {
            let [loss, duplicate, reorder] = [(); 3].map(|()| *dice.pick(&[0, 5, 30]));
            Action::Weather { loss, duplicate, reorder, delay_ms: *dice.pick(&[2, 50, 900]) }
        }
        8 => Action::Disk {
            node,
            fault: *dice.pick(&[DiskFault::Slow, DiskFault::Full, DiskFault::Failing, DiskFault::Hung]),
        },
        _ if dice.percent(50) => Action::Drift { node, percent: *dice.pick(&[-4, 4]) },
        _ => Action::WallJump { node, seconds: *dice.pick(&[-3600, 3600]) },
    }
}

impl Fault {
    /// What ends it, unless it ends by itself.
    pub fn end(&self) -> Option<Action> {
        Some(match self.action.clone() {
            Action::Crash { node, .. }
            | Action::Reboot { node, .. }
            | Action::Shutdown { node, .. }
            | Action::HandOver { node } => Action::Restart { node },
            Action::Partition { .. } => Action::Heal,
            Action::Weather { .. } => Action::Weather { loss: 0, duplicate: 0, reorder: 0, delay_ms: 0 },
            Action::Disk { node, .. } => Action::Disk { node, fault: DiskFault::None },
            Action::Drift { node, .. } => Action::Drift { node, percent: 0 },
            Action::WallJump { node, seconds } => {
                Action::WallJump { node, seconds: seconds.saturating_neg() }
            }
            _ => return None,
        })
    }

    pub fn shorten(&mut self) {
        self.lasts = Duration::from_millis(self.lasts.as_millis() as u64 / 2);
        if let Action::Pause { ms, .. } = &mut self.action {
            *ms /= 2;
        }
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|Fault { at, lasts, action }| {
            writeln!(f, "{:.3}s for {:.3}s {action}", at.as_secs_f64(), lasts.as_secs_f64())
        })
    }
}

/// `#` starts a comment. The error names the first line that is wrong.
impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(|line| line.split('#').next().unwrap_or_default().trim());
        let read = |(number, line): (usize, &str)| {
            fault(line).map_err(|error| Error::new(ErrorCode::Invalid, format!("line {number}: {error}")))
        };
        (1..).zip(lines).filter(|(_, line)| !line.is_empty()).map(read).collect::<Result<_, _>>().map(Self)
    }
}

fn fault(line: &str) -> Result<Fault, Error> {
    let invalid = |why| Error::new(ErrorCode::Invalid, why);
    let [at, "for", lasts, action @ ..] = &Vec::from_iter(line.split_whitespace())[..] else {
        return Err(invalid("write a fault as in `2s for 5s crash node=b aim=now`"));
    };
    let fault =
        Fault { at: parse_duration(at)?, lasts: parse_duration(lasts)?, action: action.join(" ").parse()? };
    match fault.action {
        Action::Drift { percent, .. } if percent.unsigned_abs() > 90 => {
            Err(invalid("a drift is at most 90 percent"))
        }
        Action::Pause { .. } => Ok(fault),
        _ if fault.end().is_some() => Ok(fault),
        _ => Err(invalid(
            "the faults are crash, reboot, shutdown, hand-over, pause, partition, weather, disk, drift and wall-jump",
        )),
    }
}
