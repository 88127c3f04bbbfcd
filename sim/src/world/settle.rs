//! The end of a run: faults are mended, and the cluster is given time to converge.

use std::time::Duration;

use moorline::{ErrorCode, InstanceInfo, NodeInfo};
use moorline_kernel::api::{Reply, Request, ScheduleRequest};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::check::Checkers;
use crate::check::rest::Unrest;
use crate::check::views::{self, Truth};
use crate::scenario::{DiskFault, RuntimeFault};
use crate::world::{World, recovery};

/// How long the cluster has to converge: enough for the backoff from a failing host to end.
const DEADLINE: Duration = Duration::from_secs(15 * 60);

/// In step with no schedule, or each look might find a scheduled snapshot under way.
const LOOK_EVERY: Duration = Duration::from_millis(5300);

const STILLNESS: Duration = Duration::from_secs(15);

impl World {
    /// Mends everything but `broken`, and checks liveness.
    pub(super) fn settle(&mut self, mut broken: Vec<Node>) {
        self.acting_as = None;
        // The scenario cannot know who makes a quorum once the controllers have changed, so mend them all.
        if self.checkers.model.members.has_changed() {
            broken.retain(|node| !self.checkers.model.members.ever_contained(self.machines[*node].id()));
        }
        self.network.mend(&broken);
        self.log.set_faults(0, 0);
        for node in (0..self.machines.len())
            .filter(|node| !broken.contains(node) && !self.scene().is_spare(*node))
            .collect::<Vec<_>>()
        {
            self.set_disk_fault(node, DiskFault::None);
            let machine = &mut self.machines[node];
            machine.runtime.set_fault(RuntimeFault::None);
            machine.cut_pause_short(self.cx.now());
            self.resume(node);
            self.relist(node);
            self.boot(node);
        }
        for node in 0..self.machines.len() {
            self.network.restore_address(&mut self.cx, &self.machines, node);
        }
        self.log.inform_all();
        self.network_changed();
        if self.checkers.is_restored() {
            self.retire_twin();
            return recovery::check_listing(self);
        }
        self.check_twins(&broken);
        self.retire_twin();
        self.check_liveness(&broken);
    }

    /// Members have a quorum to come even before they have a log.
    fn can_make_progress(&self, broken: &[Node]) -> bool {
        if self.log.last_index() == 0
            && self.checkers.formation.has_lost_its_founders(&self.scene(), &self.checkers.model)
        {
            return false;
        }
        let is_forming =
            self.log.last_index() == 0 && broken.is_empty() && self.machines[0].members().is_some();
        is_forming || self.log.is_quorum(|voter| !broken.contains(&voter))
    }

    /// Each schedule is seen to reach a slot, and is then removed, since the queue would never be at rest.
    fn end_schedules(&mut self, broken: &[Node]) {
        let began = self.cx.now();
        while let Some(name) = self.checkers.schedules.names().pop()
            && self.violation().is_none()
            && self.can_make_progress(broken)
        {
            let silent = self.checkers.schedules.silent(&self.scene(), &self.checkers.queue, began).cloned();
            if self.cx.now() >= began + DEADLINE {
                return self.violate(
                    "schedules-go-on",
                    None,
                    format!("`{}` makes no jobs, or cannot be removed", silent.unwrap_or(name)),
                );
            } else if silent.is_some() || self.call(Request::Schedule(ScheduleRequest::Remove(name))).is_err()
            {
                self.run_to(self.cx.now() + LOOK_EVERY);
            }
        }
    }

    /// An update that waits for the operator would never end.
    fn promote_canaries(&mut self) {
        let scene = self.scene();
        let rows = scene.leader_ledger().into_iter().flat_map(|ledger| ledger.workloads.iter());
        let held = rows.filter(|(_, row)| row.gate.as_ref().is_some_and(|gate| !gate.holds_all()));
        for workload in Vec::from_iter(held.map(|(name, _)| name.clone())) {
            self.request_anywhere(Request::Promote { workload });
        }
    }

    /// Once two live machines with one key both reach the leader, it says so, and only one has work.
    pub(super) fn check_twins(&mut self, broken: &[Node]) {
        let Some(twin) = self.scene().twin() else { return };
        let key = self.machines[twin].id();
        let Some(original) =
            self.machines[..twin].iter().position(|machine| machine.id() == key && machine.dials())
        else {
            return;
        };
        let deadline = self.cx.now() + Duration::from_secs(300);
        let mut agreed = 0;
        let mut worker = None;
        while agreed < 4 && self.violation().is_none() {
            self.run_to(self.cx.now() + Duration::from_secs(10));
            let model = &self.checkers.model;
            // A job may have killed the twin, which nobody starts again.
            let moot = self.scene().twin().is_none()
                || broken.contains(&original)
                || !model.trust.nodes().contains_key(&key)
                || model.trust.is_revoked(key)
                || model.members.has_changed();
            if moot || !self.log.is_quorum(|voter| !broken.contains(&voter)) {
                return;
            }
            let shown = self.call(Request::Node { node: key.to_string() });
            let named = matches!(&shown, Ok(Reply::Nodes(nodes)) if nodes[0].problem.as_ref().is_some_and(|p| p.code() == ErrorCode::DuplicateIdentity));
            let busy: Vec<_> = [original, twin]
                .into_iter()
                .filter(|node| self.machines[*node].runtime.instances().values().any(|i| i.is_live()))
                .collect();
            let steady = named
                && busy.len() < 2
                && busy.first().is_none_or(|node| *worker.get_or_insert(*node) == *node);
            if !steady && self.cx.now() >= deadline {
                self.violate(
                    "twins-do-no-double-work",
                    Some(twin),
                    format!("the conflict is named: {named}; machines with work: {busy:?}"),
                );
            }
            if steady {
                agreed += 1;
            } else {
                agreed = 0;
                worker = None;
            }
        }
        self.cx.hit(Sign::TwinsSettled);
    }

    fn check_liveness(&mut self, broken: &[Node]) {
        let deadline = self.cx.now() + DEADLINE;
        while self.violation().is_none() {
            // With most voters wiped, only a recovery helps.
            if !self.can_make_progress(broken) {
                return;
            }
            // A call that was under way may have applied another.
            self.end_schedules(broken);
            self.promote_canaries();
            self.run_to(self.cx.now() + LOOK_EVERY);
            let verdict = self.look_at_rest(broken);
            match verdict {
                Ok(()) => {
                    let voters: Vec<Node> = self.log.voters().collect();
                    for node in voters {
                        self.check_ledger(node, true);
                    }
                    return;
                }
                Err((invariant, why)) if self.cx.now() >= deadline => self.violate(invariant, None, why),
                Err(_) => {}
            }
        }
    }

    /// Says what is not yet as it should be, or has not stayed so.
    fn look_at_rest(&mut self, broken: &[Node]) -> Result<(), Unrest> {
        let looked_at = self.cx.now();
        // A parent whose children no host can take goes on asking.
        let first_call = self.operator.next_call();
        let (nodes, instances, restless) = self.unsettled(broken).map_err(|why| ("work-converges", why))?;
        let Checkers { model, queue, rest, .. } = &self.checkers;
        rest.check_shown(&self.scene(), (model, queue), &nodes, &instances)?;
        self.run_to(self.cx.now() + STILLNESS / 2);
        self.check(|checkers, scene, _| checkers.rest.begin_watch(scene, &nodes, restless));
        self.run_to(self.cx.now() + STILLNESS / 2);
        self.check(|checkers, scene, _| checkers.rest.end_watch(scene))?;

        let mut waiting = self.operator.waiting().iter();
        if let Some((call, _)) =
            waiting.find(|(call, pending)| !broken.contains(&pending.node) && **call < first_call)
        {
            return Err(("calls-are-answered", format!("call {} is still waiting", call.0)));
        }
        if !restless && self.checkers.model.placements.changed_at() > looked_at {
            return Err(("placement-settles", "replicas keep moving".into()));
        }
        if let Some(node) =
            self.log.voters().find(|node| !broken.contains(node) && self.log.is_overgrown(*node))
        {
            return Err((
                "state-is-bounded",
                format!("the log of {} is not compacted", self.machines[node].name()),
            ));
        }
        self.read_from_every_controller(broken)?;
        // What keeps changing may be shown as it was a moment ago.
        if restless {
            return Ok(());
        }
        self.check_views(broken, &nodes).map_err(|why| ("views-are-true", why))
    }

    fn check_views(&mut self, broken: &[Node], nodes: &[NodeInfo]) -> Result<(), String> {
        for request in views::reads(&self.checkers.model) {
            let reply = match self.call(request.clone()) {
                Err(error) if error.code() == ErrorCode::NotFound => continue,
                // Its host may be gone, or what it names.
                Err(_) if matches!(request, Request::Logs { .. } | Request::Apply { .. }) => continue,
                reply => reply.map_err(|error| format!("{request:?} fails: {error}"))?,
            };
            let Checkers { model, queue, .. } = &self.checkers;
            Truth { scene: &self.scene(), model, queue, broken, nodes }.check(&request, &reply)?;
        }
        Ok(())
    }

    pub(super) fn read_from_every_controller(&mut self, broken: &[Node]) -> Result<(), Unrest> {
        for node in Vec::from_iter(self.log.voters().filter(|node| !broken.contains(node))) {
            if self.machines[node].ledger().is_some()
                && let Err(error) = self.call_on(node, Request::Timing)
            {
                return Err(("every-controller-serves", format!("{}: {error}", self.machines[node].name())));
            }
        }
        Ok(())
    }

    /// Fails with what has yet to converge. Otherwise returns what the leader shows, and whether some workload can never be at rest.
    pub(super) fn unsettled(
        &mut self,
        broken: &[Node],
    ) -> Result<(Vec<NodeInfo>, Vec<InstanceInfo>, bool), String> {
        let model = &self.checkers.model;
        model.members.unsettled(&self.scene(), &model.damage, broken)?;
        let nodes = self.call(Request::Nodes);
        let instances = self.call(Request::Instances { workload: None, ended: false });
        let (Ok(Reply::Nodes(nodes)), Ok(Reply::Instances(instances))) = (nodes, instances) else {
            return Err("no leader answers".into());
        };
        let restless = self.check(|checkers, scene, findings| {
            if broken.is_empty() {
                checkers.formation.unsettled(scene, &checkers.model, findings)?;
            }
            checkers.liveness(scene).unsettled(findings, broken, &nodes, &instances)
        })?;
        Ok((nodes, instances, restless))
    }
}
