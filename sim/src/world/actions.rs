//! What each [`Action`] does.

use std::time::Duration;

use moorline_kernel::api::{Departure, Remote, Request};
use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;

use moorline_kernel::base::{Identity, NodeId};

use moorline_kernel::port::{Input, NetEvent, Records};

use crate::base::coverage::Sign;
use crate::base::{Node, address};
use crate::check::views;
use crate::features::admission::actions::SEAT;
use crate::features::jobs::actions::blobs_of;
use crate::features::operators::actions::Credential;
use crate::features::trust::usurpers;
use crate::features::volumes::actions::reclaim;
use crate::machine::Leaving;
use crate::operator::{Caller, Operator};
use crate::ports::network::Weather;
use crate::ports::scene::TWIN;
use crate::scenario::{Action, Aim, DiskFault};
use crate::world::{World, recovery};

use crate::features;

fn millis(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}

impl World {
    pub fn act(&mut self, action: &Action) {
        let subject = action
            .nodes()
            .first()
            .filter(|_| {
                !matches!(action, Action::Peers { .. } | Action::PeerFile { .. } | Action::Settle { .. })
            })
            .map(|name| self.node(name));
        self.cx.timeline.mark(self.cx.now(), subject, || action.to_string());
        match (self.operation(action), action, subject) {
            (_, Action::AddController { .. }, Some(node))
                if self.checkers.model.damage.is_suspect(self.machines[node].id()) => {}
            (Some(request), ..) => match self.remote_caller(action) {
                Some(caller) if blobs_of(&request).is_empty() => self.ask_as(caller.key, request),
                _ => self.ship(request),
            },
            (None, Action::ActAs { name, token }, _) => {
                self.acting_as = (!name.is_empty()).then(|| Credential::of(name, *token))
            }
            (None, _, _) if self.admit(action) => {}
            (None, Action::ReclaimVolume { name }, _) => {
                if let Some(request) =
                    reclaim(&self.scene(), &self.checkers.model, &self.checkers.volumes, name)
                {
                    self.request_anywhere(request);
                }
            }
            (None, Action::Settle { broken }, _) => {
                self.settle(broken.iter().map(|name| self.node(name)).collect())
            }
            (None, Action::Wipe { .. }, Some(node))
                if self.machines[node].members().is_some()
                    && !self.checkers.formation.can_spare(&self.scene(), node) => {}
            (
                None,
                Action::WriteState { .. } | Action::ReadState { .. } | Action::RepeatStateWrite { .. },
                _,
            ) => self.ask_about_state(action),
            (None, Action::Look { stale }, _) => {
                for read in views::reads(&self.checkers.model) {
                    self.request_anywhere(if *stale { Request::Stale(Box::new(read)) } else { read });
                }
            }
            (None, Action::Usurp { .. }, Some(node)) => self.usurp(node),
            (None, Action::Backup, _) => recovery::back_up(self),
            (None, Action::RestoreBackup, _) => recovery::restore_backup(self),
            (None, _, _) if self.disturb_all(action) => {}
            (None, _, Some(node)) => {
                self.trouble(node);
                self.disturb(node, action);
            }
            (None, _, None) => unreachable!("every other action names a node"),
        }
    }

    /// A real node has been asked to stop in order.
    pub fn note_stop(&mut self, name: &str, action: &Action) {
        let node = self.node(name);
        self.cx.timeline.mark(self.cx.now(), Some(node), || action.to_string());
        self.trouble(node);
        if self.machines[node].is_up() {
            self.machines[node].set_leaving(Some(Leaving::StayDown));
        }
    }

    pub fn partition(&mut self, a: &[&str], b: &[&str]) {
        let names = |group: &[&str]| group.iter().map(|name| (*name).to_owned()).collect();
        self.act(&Action::Partition { a: names(a), b: names(b), one_way: false });
    }

    pub fn isolate(&mut self, node: &str) {
        self.network.isolate(self.node(node));
        self.network_changed();
    }

    /// The call that an operator's action stands for.
    pub(super) fn operation(&self, action: &Action) -> Option<Request> {
        let actor =
            self.remote_caller(action).map_or_else(|| self.operator.next_actor(), |caller| caller.actor());
        features::request(&self.scene(), &self.checkers.queue, &actor, action)
    }

    fn remote_caller(&self, action: &Action) -> Option<Credential> {
        match action {
            Action::Login { name } => Some(Credential::of(name, true)),
            Action::RevokeOperator { .. } => None,
            _ => self.acting_as.clone(),
        }
    }

    fn ask_as(&mut self, key: NodeId, request: Request) {
        let Some(node) = Operator::any_controller(&mut self.cx, &self.log, &self.machines) else { return };
        let call = self.operator.next_call();
        self.check(|checkers, scene, _| checkers.note_call(scene, call, &request));
        self.checkers.operators.note_call(call, key);
        self.operator.call(&mut self.cx, &self.machines, node, request, Caller::Operator(key));
    }

    /// The call may have been on its way for any time, so it arrives whatever has become of its machine.
    fn ask_about_state(&mut self, action: &Action) {
        if let Some(controller) = Operator::any_controller(&mut self.cx, &self.log, &self.machines)
            && let Some((machine, request)) =
                self.checkers.state.request(&self.checkers.model, self.operator.next_call(), action)
        {
            self.operator.call(
                &mut self.cx,
                &self.machines,
                controller,
                Request::State(request),
                Caller::Work(Remote { machine, fence: None }),
            );
        }
    }

    /// Says whether the action is about tokens.
    fn admit(&mut self, action: &Action) -> bool {
        match action {
            Action::Join { node, name } => self.join(self.node(node), name),
            Action::Invite { .. }
            | Action::RevokeInvitation { .. }
            | Action::Rotate { .. }
            | Action::Policy { .. }
            | Action::Secret { .. }
            | Action::Federate { .. } => {
                let now_ms = self.machines[0].clock().read(self.cx.now()).wall_ms;
                let abroad = self.identity_of("abroad");
                if let Some(call) = self.tokens.act(&mut self.cx.dice, now_ms, &abroad, action) {
                    self.ask_for(call);
                }
            }
            _ => return false,
        }
        true
    }

    fn join(&mut self, node: Node, name: &str) {
        let key = self.machines[node].id();
        let Some(token) =
            self.tokens.get(name).filter(|_| !self.operator.controllers().contains(&key)).cloned()
        else {
            return;
        };
        if name == SEAT {
            if self.checkers.model.damage.is_suspect(key) {
                return;
            }
            self.operator.add_controller(key);
        }
        self.checkers.admission.note_given(token.id(), key);
        self.machines[node].set_token(Some(token));
        self.end_process(node, false);
        self.boot(node);
    }

    /// It disturbs nothing, so the invariants about calm clusters go on.
    fn usurp(&mut self, node: Node) {
        let machine = &self.machines[node];
        let key = machine.id();
        let may_be_a_controller = machine.members().is_some()
            || self.operator.controllers().contains(&key)
            || self.checkers.model.members.ever_contained(key);
        let Some(ledger) = self.scene().leader_ledger().filter(|_| !may_be_a_controller) else { return };
        let pretences = usurpers::pretences(machine.identity(), ledger);
        self.checkers.model.damage.note_usurper(key);
        for message in pretences {
            let envelope = numbered::encode(Kind::Message, &message);
            self.network.forge(&mut self.cx, &self.machines, node, &envelope);
        }
        for fence in [None, self.machines[node].runtime.instances().keys().next().copied()] {
            let Some(controller) = Operator::any_controller(&mut self.cx, &self.log, &self.machines) else {
                return;
            };
            self.checkers.usurpers_calls.note_call(self.operator.next_call());
            let caller = Caller::Work(Remote { machine: key, fence });
            self.operator.call(
                &mut self.cx,
                &self.machines,
                controller,
                Request::Workloads { only: None },
                caller,
            );
        }
    }

    /// Faults of the network or the log. Says whether the action is one.
    fn disturb_all(&mut self, action: &Action) -> bool {
        match *action {
            Action::Weather { loss, duplicate, reorder, delay_ms } => {
                self.network.set_weather(Weather { loss, duplicate, reorder, delay_ms })
            }
            Action::Partition { ref a, ref b, one_way } => {
                self.cx.hit(if one_way { Sign::OneWayPartition } else { Sign::Partition });
                for (from, to) in a.iter().flat_map(|from| b.iter().map(move |to| (from, to))) {
                    let from = self.node(from);
                    let to = self.node(to);
                    self.network.cut(from, to);
                    if !one_way {
                        self.network.cut(to, from);
                    }
                }
            }
            Action::Heal => self.network.heal(),
            Action::Replay { count } => self.network.replay(&mut self.cx, count),
            Action::Log { lose, late } => self.log.set_faults(lose, late),
            Action::Elect { unaware_ms } => {
                self.trouble_leader();
                self.checkers.model.calm.trouble_leader_until(self.cx.now() + millis(unaware_ms));
                self.drive_log(|log, cx, links| log.depose(cx, links, millis(unaware_ms)));
                return true;
            }
            _ => return false,
        }
        self.network_changed();
        true
    }

    fn disturb(&mut self, node: Node, action: &Action) {
        let machine = &mut self.machines[node];
        match *action {
            Action::Flap { period_ms, times, .. } => {
                self.cx.hit(Sign::Flap);
                self.flap(self.network.begin_flap(node, millis(period_ms), times));
            }
            Action::Disconnect { .. } => {
                self.cx.hit(Sign::Disconnect);
                self.network.drop_connections(&mut self.cx, &self.machines, node, true);
            }
            Action::Crash { aim, .. } | Action::Reboot { aim, .. } => {
                machine.aim_crash(aim, matches!(action, Action::Reboot { .. }));
                self.strike(node, Aim::Now);
            }
            Action::Shutdown { all, .. } if machine.is_up() => {
                machine.set_leaving(Some(Leaving::StayDown));
                let how = if all {
                    Departure::StopAll
                } else {
                    Departure::Restart { grace: Duration::from_secs(30) }
                };
                self.request_of(node, Request::Shutdown(how));
            }
            Action::HandOver { .. } if machine.is_up() => {
                machine.set_leaving(Some(Leaving::StayDown));
                self.cx.hit(Sign::WorkHandedOver);
                self.request_of(
                    node,
                    Request::HandOver { patience: Duration::from_secs(20), grace: Duration::from_secs(30) },
                );
            }
            Action::Members { ref list, .. } => {
                if self.checkers.formation.is_outside(&self.scene(), list) {
                    return;
                }
                self.checkers.formation.set_list(list.clone());
                self.relist(node);
            }
            Action::Restart { .. } => self.boot(node),
            Action::Recover { .. } => recovery::recover(self, node),
            Action::AskToRecover { .. } => recovery::ask_to_recover(self, node),
            Action::Pause { ms, .. } => self.pause(node, millis(ms)),
            Action::Drift { percent, .. } => {
                machine.drift_clock(self.cx.now(), percent);
                self.cx.hit(Sign::Drift);
            }
            Action::WallJump { seconds, .. } => {
                machine.jump_clock(seconds);
                self.cx.hit(Sign::WallJump);
            }
            Action::Disk { fault, .. } => {
                self.set_disk_fault(node, fault);
            }
            Action::Wipe { keep_key, .. } => self.wipe(node, keep_key),
            Action::Runtime { fault, .. } => machine.runtime.set_fault(fault),
            Action::LoseOutputs { .. } => machine.blob_store.lose_outputs(),
            Action::ForgeReceipt { .. } => {
                machine.forge_receipts(&mut self.cx, self.checkers.admission.cluster())
            }
            Action::Kill { .. } => {
                let host = machine.host();
                if machine.runtime.kill_one(&mut self.cx, host) {
                    self.check_rollouts();
                }
            }
            Action::Swap { ref b, .. } => self.swap(node, self.node(b)),
            Action::Move { .. } => self.relocate(node),
            Action::Upgrade { .. } => self.upgrade(node),
            Action::Clone { .. } => self.clone_disk(node),
            Action::Lie { .. } => {
                machine.falsify_facts();
                self.cx.hit(Sign::Lie);
                self.end_process(node, false);
                self.boot(node);
            }
            Action::Announce { ref at, .. } => {
                let event = NetEvent::Discovered { peer: machine.id(), addr: address(at) };
                self.cx.hit(Sign::Announcement);
                if let Some(leader) = self.log.leader() {
                    self.deliver(leader, Input::Net(event));
                }
            }
            _ => {}
        }
    }

    pub(super) fn set_disk_fault(&mut self, node: Node, fault: DiskFault) {
        let host = self.machines[node].host();
        self.machines[node].disk.set_fault(&mut self.cx, host, fault);
    }

    fn wipe(&mut self, node: Node, keep_key: bool) {
        self.cx.hit(Sign::Wipe);
        self.end_process(node, !keep_key);
        self.log.erase(node);
        self.checkers.model.damage.note_wipe(node);
        self.checkers.formation.note_wipe(node);
        let machine = &mut self.machines[node];
        machine.disk.replace_records(Records::new());
        machine.runtime.forget_tasks();
        if !keep_key {
            self.checkers.model.damage.note_lost_key(machine.id(), node);
            machine.replace_identity(Identity::from_secret(&self.cx.dice.bytes()));
            machine.set_token(None);
        }
        if machine.members().is_some() {
            self.operator.add_controller(machine.id());
        }
    }

    /// Restarts a member that does not have the operator's latest list.
    pub(super) fn relist(&mut self, node: Node) {
        let list = self.checkers.formation.list();
        if self.machines[node].members().is_some_and(|own| own != list) {
            self.machines[node].set_members(list.to_vec());
            self.end_process(node, false);
            self.boot(node);
        }
    }

    fn upgrade(&mut self, node: Node) {
        let common = self.machines.iter().map(|machine| machine.protocol().newest).min().unwrap_or(1);
        let machine = &mut self.machines[node];
        machine.upgrade(common);
        if machine.is_up() {
            self.end_process(node, false);
            self.boot(node);
        }
    }

    fn relocate(&mut self, node: Node) {
        self.cx.hit(Sign::Moved);
        self.network.relocate(&self.machines[node]);
        self.network.drop_connections(&mut self.cx, &self.machines, node, false);
    }

    fn swap(&mut self, a: Node, b: Node) {
        self.cx.hit(Sign::Swap);
        self.network.swap(a, b);
        for node in [a, b] {
            self.trouble(node);
            self.network.drop_connections(&mut self.cx, &self.machines, node, true);
        }
    }

    /// Starts the spare machine with a copy of this one's disk. A controller is left alone, since the manual
    /// forbids copying its disk.
    fn clone_disk(&mut self, node: Node) {
        if self.operator.controllers().contains(&self.machines[node].id()) {
            return;
        }
        self.retire_twin();
        let twin = self.names.get(TWIN).copied().unwrap_or_else(|| self.add_machine(TWIN, false));
        let [original, copy] = self.machines.get_disjoint_mut([node, twin]).expect("the twin is never named");
        copy.become_copy_of(original);
        self.checkers.model.damage.note_clone(copy.id(), node, twin);
        self.cx.hit(Sign::Cloned);
        self.boot(twin);
    }

    pub(super) fn retire_twin(&mut self) {
        let Some(&twin) = self.names.get(TWIN) else { return };
        self.end_process(twin, true);
        self.machines[twin].replace_identity(Identity::from_secret(&self.cx.dice.bytes()));
    }
}
