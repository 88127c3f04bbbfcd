//! Making room: the fewest instances that have to leave a host, and holding what they leave behind.

use std::sync::Arc;

use super::ask::Ask;
use super::hold::Hold;
use super::outlook::Outlook;
use super::rating::Rater;
use super::room::Need;
use super::score::Unplaced;
use crate::base::NodeId;
use crate::model::Assignment;

/// Sets that are tried on one host for a smaller one than the greedy choice.
const TRIES: usize = 2_000;

#[derive(Debug)]
pub struct Clearing {
    pub node: NodeId,
    /// The positions of the chosen among the candidates, in order.
    pub chosen: Vec<usize>,
    pub hold: Hold,
}

pub(super) fn find(
    rater: &Rater,
    ask: &Ask,
    need: &Need,
    node: NodeId,
    (going, candidates): (&[Assignment], &[Assignment]),
    thorough: bool,
    effort: &mut usize,
) -> Result<Clearing, Unplaced> {
    let slot = rater
        .hosts
        .slot(node)
        .filter(|slot| rater.hosts[*slot].could_ever_take(ask))
        .ok_or(Unplaced::NoHost)?;
    let host = &rater.hosts[slot];
    let mut outlook = Outlook::new(host, ask);
    for hold in host.holds.iter().filter(|hold| hold.is_for(ask.workload, ask.kind)) {
        outlook.assume(hold);
    }
    for other in going.iter().chain(candidates) {
        outlook.lose(other.fence, other.reservation());
    }
    *effort += 1 + candidates.len();
    outlook.check().and_then(|()| rater.is_wanted(ask, host)).map_err(|_| Unplaced::NoHost)?;
    rater.gate(ask, slot).map_err(|_| Unplaced::Gated)?;

    let present: Vec<_> = (0..candidates.len()).filter(|at| outlook.has(candidates[*at].fence)).collect();
    let mut search = Search { outlook, candidates, tries: if thorough { TRIES } else { 0 } };
    let greedy = search.greedy(&present);
    for at in greedy.iter() {
        search.keep(*at);
    }
    let fewer = (1..greedy.len()).find_map(|count| search.exactly(count, &present));
    *effort += if thorough { TRIES - search.tries } else { 0 };
    let chosen = fewer.unwrap_or_else(|| {
        for at in greedy.iter() {
            search.lose(*at);
        }
        greedy
    });

    let gpus = search.outlook.devices(&rater.mix, need);
    let mut leaving: Vec<_> = going.iter().chain(chosen.iter().map(|at| &candidates[*at])).cloned().collect();
    leaving.sort_by_key(|leaving| leaving.fence);
    let workload = ask.workload.clone();
    let template = ask.template.clone();
    Ok(Clearing {
        node,
        chosen,
        hold: Hold { workload, kind: ask.kind, priority: ask.priority, firm: false, template, gpus, leaving },
    })
}

struct Search<'a> {
    outlook: Outlook<'a>,
    candidates: &'a [Assignment],
    tries: usize,
}

impl Search<'_> {
    fn lose(&mut self, at: usize) {
        self.outlook.lose(self.candidates[at].fence, self.candidates[at].reservation());
    }

    fn keep(&mut self, at: usize) {
        self.outlook.keep(self.candidates[at].fence, self.candidates[at].reservation());
    }

    /// With all of them gone, takes back each that can stay, from the last. Returns the others.
    fn greedy(&mut self, all: &[usize]) -> Vec<usize> {
        let mut chosen = Vec::new();
        for &at in all.iter().rev() {
            self.keep(at);
            if self.outlook.check().is_err() {
                self.lose(at);
                chosen.insert(0, at);
            }
        }
        chosen
    }

    /// The earliest `count` of `among` whose leaving is enough. If there are such, they are left gone.
    fn exactly(&mut self, count: usize, among: &[usize]) -> Option<Vec<usize>> {
        if count == 0 {
            return self.outlook.check().is_ok().then(Vec::new);
        }
        let candidates = self.candidates;
        let alike = |a: usize, b: usize| {
            let a = &candidates[a];
            let b = &candidates[b];
            Arc::ptr_eq(&a.template, &b.template) && (&a.workload, &a.gpus) == (&b.workload, &b.gpus)
        };
        for (position, &at) in among.iter().enumerate().take((among.len() + 1).saturating_sub(count)) {
            if position > 0 && alike(among[position - 1], at) {
                continue;
            }
            self.tries = self.tries.checked_sub(1)?;
            self.lose(at);
            if let Some(mut rest) = self.exactly(count - 1, &among[position + 1..]) {
                rest.insert(0, at);
                return Some(rest);
            }
            self.keep(at);
        }
        None
    }
}
