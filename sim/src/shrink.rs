//! Makes a failing scenario as short as it can be while it breaks the same invariant.

use std::time::{Duration, Instant};

use crate::scenario::{Action, Deployment, Scenario, Setup};

/// The real time that one shrink takes at most, unless it is told another.
const PATIENCE: Duration = Duration::from_secs(60);

struct Shrinker {
    best: Scenario,
    invariant: String,
    began: Instant,
    patience: Duration,
}

impl Scenario {
    /// A smaller scenario that breaks the same invariant; the same one if it breaks none. It gives up after a minute.
    #[must_use]
    pub fn shrink(&self) -> Self {
        self.shrink_within(PATIENCE)
    }

    /// As [`shrink`](Self::shrink), and returns the smallest so far once this much real time has passed.
    #[must_use]
    pub fn shrink_within(&self, patience: Duration) -> Self {
        let began = Instant::now();
        let Some(violation) = self.run().violation else { return self.clone() };
        let mut shrinker = Shrinker { best: self.clone(), invariant: violation.invariant, began, patience };
        shrinker.attempt(|scenario| scenario.steps.retain(|(time, _)| *time <= violation.at));
        loop {
            let before = shrinker.best.clone();
            shrinker.drop_steps();
            shrinker.drop_nodes();
            shrinker.simplify_steps();
            if shrinker.best == before {
                shrinker.close_gaps();
                return shrinker.best;
            }
        }
    }
}

impl Shrinker {
    fn attempt(&mut self, change: impl FnOnce(&mut Scenario)) -> bool {
        let mut candidate = self.best.clone();
        change(&mut candidate);
        // A run ends with its last action, so one is needed to give the failure time to show.
        if let Some(end @ (_, Action::Settle { .. })) = self.best.steps.last()
            && !matches!(candidate.steps.last(), Some((_, Action::Settle { .. })))
        {
            candidate.steps.push(end.clone());
        }
        if candidate == self.best {
            return false;
        }
        // Any change shifts every later chance, so a failure that hangs on one gets a few more seeds.
        for offset in 0..3 {
            let mut reseeded = candidate.clone();
            reseeded.setup.seed = candidate.setup.seed.wrapping_add(offset);
            if self.began.elapsed() < self.patience
                && reseeded.run().violation.is_some_and(|found| found.invariant == self.invariant)
            {
                self.best = reseeded;
                return true;
            }
        }
        false
    }

    fn drop_steps(&mut self) {
        let mut size = self.best.steps.len() / 2;
        while size > 0 {
            let mut start = 0;
            while start < self.best.steps.len() {
                let end = (start + size).min(self.best.steps.len());
                if !self.attempt(|scenario| drop(scenario.steps.drain(start..end))) {
                    start = end;
                }
            }
            size /= 2;
        }
    }

    fn drop_nodes(&mut self) {
        let changes: [fn(&mut Setup); 5] = [
            |setup| setup.stranger = false,
            |setup| setup.controllers = 1,
            |setup| setup.hosts = setup.hosts.saturating_sub(1),
            |setup| setup.dial_out.clear(),
            |setup| setup.dial_only.clear(),
        ];
        for change in changes {
            while self.attempt(|scenario| {
                change(&mut scenario.setup);
                scenario.forget_missing_nodes();
            }) {}
        }
    }

    fn simplify_steps(&mut self) {
        let plainer: [fn(&mut Deployment); 11] = [
            |d| d.replicas = d.replicas.min(1),
            |d| (d.cpu, d.port) = (0, 0),
            |d| (d.pinned, d.zone) = (false, String::new()),
            |d| (d.task, d.checked, d.behaviour) = (false, false, Default::default()),
            |d| (d.surge, d.unavailable, d.move_after_s) = (0, 0, 0),
            |d| d.gpu = 0,
            |d| (d.priority, d.preempt, d.protected) = (0, false, false),
            |d| (d.pack, d.grouped, d.reserved) = (false, false, false),
            |d| (d.with, d.apart) = Default::default(),
            |d| d.lease_s = 0,
            |d| d.every_host = false,
        ];
        for (index, simplify) in
            (0..self.best.steps.len()).flat_map(|index| plainer.map(|simplify| (index, simplify)))
        {
            self.attempt(|scenario| match &mut scenario.steps[index].1 {
                Action::Apply(deployment) => simplify(deployment),
                Action::Settle { broken } => broken.clear(),
                _ => {}
            });
        }
    }

    fn close_gaps(&mut self) {
        for index in 0..self.best.steps.len() {
            let earlier = index.checked_sub(1).map_or(Duration::ZERO, |earlier| self.best.steps[earlier].0);
            let slack = (self.best.steps[index].0 - earlier).saturating_sub(Duration::from_secs(1));
            self.attempt(|scenario| {
                for (time, _) in &mut scenario.steps[index..] {
                    *time -= slack;
                }
            });
        }
    }
}

impl Scenario {
    fn forget_missing_nodes(&mut self) {
        let names = self.setup.names();
        let prune = |list: &mut Vec<String>| {
            list.retain(|item| names.iter().any(|name| item.split('/').next() == Some(name)))
        };
        prune(&mut self.setup.dial_out);
        prune(&mut self.setup.dial_only);
        self.steps.retain_mut(|(_, action)| {
            match action {
                Action::Partition { a, b, .. } | Action::Peers { list: a, keep: b } => {
                    prune(a);
                    prune(b);
                }
                Action::Settle { broken: list } | Action::PeerFile { list, .. } => prune(list),
                _ => {}
            }
            action.check(&names).is_ok()
        });
    }
}
