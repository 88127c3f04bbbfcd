//! The leader's placement engine, kept in step with the ledger and with what is heard from the hosts.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::base::{Name, NodeId};
use crate::cluster::Fleet;
use crate::ledger::Ledger;
use crate::model::{Template, Tier};
use crate::scheduler::placement::{Ask, Choice, Engine, Hooks, Listing, Spread};

#[derive(Debug)]
pub(crate) struct Candidates {
    /// Ahead of the ledger by the plan in hand.
    pub engine: Engine,
    touched: BTreeSet<NodeId>,
}

/// What every replica of one workload asks.
pub(crate) struct Wish<'a> {
    workload: &'a Name,
    template: &'a Arc<Template>,
    priority: i32,
    host: Option<NodeId>,
    entitled: Option<BTreeSet<NodeId>>,
    company: Vec<&'a Spread>,
}

impl<'a> Wish<'a> {
    /// `whereabouts` finds another workload's replicas.
    pub fn new(
        ledger: &Ledger,
        (workload, template, priority): (&'a Name, &'a Arc<Template>, i32),
        whereabouts: impl Fn(&Name) -> Option<&'a Spread>,
    ) -> Self {
        static NOWHERE: Spread = Spread::NONE;
        let placement = &template.placement;
        let host =
            placement.host.as_ref().and_then(|host| ledger.nodes.named(host).or_else(|| host.parse().ok()));
        let company =
            placement.together_with.iter().map(|other| whereabouts(other).unwrap_or(&NOWHERE)).collect();
        Self { workload, template, priority, host, entitled: entitled(ledger, workload, template), company }
    }

    /// `only` is the host of an `every-host` replica.
    pub fn ask(&self, only: Option<NodeId>) -> Ask<'_> {
        Ask {
            priority: self.priority,
            only: only.or(self.host),
            entitled: self.entitled.as_ref(),
            company: &self.company,
            ..Ask::new(self.workload, self.template)
        }
    }
}

impl Candidates {
    /// No host takes work until it has been heard.
    pub fn new(ledger: &Ledger, fleet: &Fleet, hooks: Hooks) -> Self {
        let mut engine = Engine::new(hooks);
        for node in ledger.nodes.keys() {
            sync(&mut engine, ledger, fleet, *node);
        }
        for row in ledger.instances.values().filter(|row| !row.is_ended()) {
            engine.learn(ledger.workloads.template_of(row));
        }
        Self { engine, touched: BTreeSet::new() }
    }

    /// Knows no host.
    pub fn empty() -> Self {
        Self { engine: Engine::new(Hooks::default()), touched: BTreeSet::new() }
    }

    pub fn touch(&mut self, node: NodeId) {
        self.touched.insert(node);
    }

    /// Catches up with the ledger, which by now holds the last plan.
    pub fn begin_plan(&mut self, ledger: &Ledger, fleet: &Fleet) {
        for node in std::mem::take(&mut self.touched) {
            sync(&mut self.engine, ledger, fleet, node);
        }
    }

    pub fn place(&mut self, ask: &Ask, choice: &Choice) {
        self.engine.place(ask, choice);
        // The ledger may yet refuse it.
        self.touch(choice.node);
    }

    /// An engine that agrees with the ledger, to try things out on.
    pub fn fork(&self, ledger: &Ledger, fleet: &Fleet) -> Engine {
        let mut engine = self.engine.fork();
        for node in &self.touched {
            sync(&mut engine, ledger, fleet, *node);
        }
        engine
    }
}

/// The only hosts that its package, its secrets and its volumes leave to it, unless they leave all.
fn entitled(ledger: &Ledger, workload: &Name, template: &Template) -> Option<BTreeSet<NodeId>> {
    if ledger.packages.check(template).is_err() {
        return Some(BTreeSet::new());
    }
    let by_secrets = ledger.secrets.entitled_hosts(workload, template);
    let mut hosts = match ledger.volumes_home(workload, template) {
        _ if template.volumes.is_empty() => return by_secrets,
        Ok(Some(home)) => BTreeSet::from([home]),
        // Only until its first instance is placed.
        Ok(None) => ledger.nodes.keys().copied().collect(),
        Err(_) => BTreeSet::new(),
    };
    hosts.retain(|host| {
        ledger.volume_view().can_start_volumes(template, *host)
            && by_secrets.as_ref().is_none_or(|some| some.contains(host))
    });
    Some(hosts)
}

fn sync(engine: &mut Engine, ledger: &Ledger, fleet: &Fleet, node: NodeId) {
    let Some((row, facts)) = ledger.nodes.get(&node).and_then(|row| Some((row, row.facts.clone()?))) else {
        return;
    };
    let open = row.admits(Tier::Paired) && fleet.get(&node).is_some_and(|contact| contact.is_working());
    let listing = Listing { name: row.name.clone(), tier: row.tier, facts, labels: row.labels.clone(), open };
    let remains = |fence| {
        ledger.instances.get(&fence).is_some_and(|row| !row.is_ended())
            || ledger.jobs.claims().contains_key(&fence)
    };
    engine.set_host(node, listing, ledger.reservations.of(node), remains);
}
