//! What each [`Action`] does.

use std::time::Duration;

use moorline_kernel::api::{
    CutoverRequest, Departure, Heading, JobRequest, NewSecret, PackageRequest, Request, SecretRequest,
    VolumeRequest,
};
use moorline_kernel::base::{Identity, Name};
use moorline_kernel::ledger::{Hold, Subject};
use moorline_kernel::model::{MoveAfter, Replicas, Revocation, SecretName, Timing};
use moorline_kernel::port::{Input, NetEvent};
use moorline_kernel::protocol::Protocol;

use super::network::Weather;
use super::{Node, World, address};
use crate::check::secret_value;
use crate::coverage::Sign;
use crate::scenario::{package, signer};
use crate::{Action, Aim, DiskFault, RuntimeFault};

fn millis(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}

impl World {
    pub fn act(&mut self, action: &Action) {
        let subject = action
            .nodes()
            .first()
            .filter(|_| !matches!(action, Action::Peers { .. } | Action::Settle { .. }))
            .map(|name| self.node(name));
        self.timeline.mark(self.now, subject, || action.to_string());
        match (self.operation(action), action, subject) {
            // A key that is on two machines is never made a controller's.
            (_, Action::AddController { .. }, Some(node))
                if self.checkers.cloned.contains(&self.machines[node].id) => {}
            (Some(request), ..) => self.ship(request),
            (None, _, _) if self.admit(action) => {}
            (None, Action::ReclaimVolume { name }, _) => self.reclaim(name),
            (None, Action::Settle { broken }, _) => {
                self.settle(broken.iter().map(|name| self.node(name)).collect())
            }
            (None, _, _) if self.disturb_all(action) => {}
            (None, _, Some(node)) => {
                self.trouble(node);
                self.disturb(node, action);
            }
            (None, _, None) => unreachable!("every other action names a node"),
        }
    }

    pub fn partition(&mut self, a: &[&str], b: &[&str]) {
        let names = |group: &[&str]| group.iter().map(|name| (*name).to_owned()).collect();
        self.act(&Action::Partition { a: names(a), b: names(b), one_way: false });
    }

    pub fn isolate(&mut self, node: &str) {
        self.network.isolated.insert(self.node(node));
        self.network_changed();
    }

    /// The call that an operator's action stands for.
    pub fn operation(&self, action: &Action) -> Option<Request> {
        let id = |name: &str| self.machines[self.node(name)].id;
        let secret = |name: &str| name.parse::<SecretName>().unwrap_or_else(|error| panic!("{error}"));
        let hold = |node: &str, hold| Request::SetHold { node: id(node).to_string(), hold };
        Some(match action {
            Action::Peers { list, keep } => Request::ApplyPeers {
                entries: list.iter().map(|entry| self.entry(entry)).collect(),
                keep: keep.iter().map(|name| address(name)).collect(),
                prune_invited: false,
                dry_run: false,
            },
            Action::Forget { node } => Request::ForgetPeer(address(node)),
            Action::SetTier { node, tier } => Request::SetTier { node: id(node), tier: *tier },
            Action::Apply(deployment) => {
                let spec = deployment.spec().unwrap_or_else(|error| panic!("{error}"));
                Request::Apply { specs: vec![spec], force: false, dry_run: false }
            }
            Action::Submit(batch) => Request::Job(JobRequest::Submit(vec![
                batch.submission().unwrap_or_else(|error| panic!("{error}")),
            ])),
            Action::CancelJob { back } => Request::Job(JobRequest::Cancel(self.latest_job(*back))),
            Action::Queue { capacity, finished, keep_for_s } => Request::Job(JobRequest::SetLimits {
                capacity: Some(*capacity),
                keep: Some(*finished),
                keep_for: Some(millis(*keep_for_s) * 1000),
            }),
            Action::RevokePackage { name } => Request::Package(PackageRequest::Revoke(match name.as_str() {
                "alice" | "bob" => Revocation::Signer(signer(name).id()),
                _ => Revocation::Package(package(name).head.id()),
            })),
            Action::Scale { name, replicas } => {
                Request::Scale { workload: Name::lossy(name), replicas: Replicas::Count(*replicas) }
            }
            Action::Stop { name } => Request::Stop { workload: Name::lossy(name) },
            Action::Start { name } => Request::Start { workload: Name::lossy(name) },
            Action::Unload { name } => Request::Unload { workload: Name::lossy(name) },
            Action::Rollback { name } => Request::Rollback { workload: Name::lossy(name) },
            Action::Rebalance => Request::Rebalance { only: None, dry_run: false },
            Action::Explain { name } => Request::Explain { workload: Name::lossy(name), replica: None },
            Action::Label { node, key, value } => {
                let set = (!value.is_empty()).then(|| (key.clone(), value.clone())).into_iter().collect();
                Request::Label { node: id(node).to_string(), set, remove: vec![key.clone()] }
            }
            Action::Drain { node, deadline_s } => {
                hold(node, Some(Hold::Draining { deadline: millis(*deadline_s) * 1000 }))
            }
            Action::AddController { node } => Request::AddController { node: id(node).to_string() },
            Action::RemoveController { node } => Request::RemoveController { node: id(node).to_string() },
            Action::Dismiss { node } => Request::Dismiss(id(node)),
            Action::Revoke { node } => Request::RevokeNode { node: id(node).to_string() },
            Action::Ingress { name } => {
                let ledger = self.log.leader.and_then(|leader| self.machines[leader].kernel()?.ledger());
                let revision =
                    ledger.and_then(|ledger| ledger.workloads.get(&name[..])).map_or(1, |row| row.revision);
                let designation = ledger.map_or(0, |ledger| ledger.cluster.ingress.designation);
                Request::SetIngress { workload: Some((Name::lossy(name), revision)), designation }
            }
            Action::SetSecret { name, workload, list, quoted, roll } => {
                let name = secret(name);
                let ledger = self.log.leader.and_then(|leader| self.machines[leader].kernel()?.ledger());
                let revision =
                    ledger.and_then(|ledger| ledger.secrets.get(&name)).map_or(0, |row| row.revision);
                Request::Secret(SecretRequest::Set(vec![NewSecret {
                    value: secret_value(&name, &self.operator.next_actor()).into(),
                    name,
                    if_revision: quoted.then_some(revision),
                    workloads: Some(
                        (!workload.is_empty()).then(|| Name::lossy(workload)).into_iter().collect(),
                    ),
                    hosts: Some(list.iter().map(|host| id(host).to_string()).collect()),
                    roll: *roll,
                }]))
            }
            Action::RemoveSecret { name } => {
                Request::Secret(SecretRequest::Remove { name: secret(name), if_revision: None })
            }
            Action::RotateDataKey => Request::Secret(SecretRequest::Rotate),
            Action::MoveVolume { name, node } => Request::Volume(VolumeRequest::Move {
                names: vec![Name::lossy(name)],
                to: id(node).to_string(),
            }),
            Action::DeleteVolume { name } => Request::Volume(VolumeRequest::Delete(Name::lossy(name))),
            Action::PlanCutover { name, volume, workload, node } => {
                let subjects =
                    [(volume, Subject::Volume as fn(Name) -> Subject), (workload, Subject::Workload)];
                let edit = |(name, kind): (&String, fn(Name) -> Subject)| {
                    (kind(Name::lossy(name)), Some(Heading { to: id(node).to_string(), from: None }))
                };
                let edits = subjects.into_iter().filter(|(name, _)| !name.is_empty()).map(edit).collect();
                Request::Cutover(CutoverRequest::Edit {
                    name: Name::lossy(name),
                    mutation: Name::lossy("first"),
                    revision: 0,
                    edits,
                })
            }
            Action::StartCutover { name } => {
                Request::Cutover(CutoverRequest::Start { name: Name::lossy(name), revision: 1 })
            }
            Action::DeleteCutover { name } => Request::Cutover(CutoverRequest::Delete(Name::lossy(name))),
            Action::Retire { node, lost } => Request::Retire {
                node: id(node).to_string(),
                lost: *lost,
                if_generation: None,
                deadline: millis(20_000),
            },
            Action::ForgetRetired { node } => Request::ForgetRetired { node: id(node).to_string() },
            Action::Read => Request::Timing,
            Action::Disable { node } => hold(node, Some(Hold::Disabled)),
            Action::Enable { node } => hold(node, None),
            Action::Timing { move_after_s, lease_s } => Request::SetTiming(Timing {
                move_after: MoveAfter::Silence(millis(*move_after_s) * 1000),
                lease: millis(*lease_s) * 1000,
            }),
            _ => return None,
        })
    }

    /// Faults of the network or the log. Says whether the action is one.
    fn disturb_all(&mut self, action: &Action) -> bool {
        match *action {
            Action::Weather { loss, duplicate, reorder, delay_ms } => {
                self.network.weather = Weather { loss, duplicate, reorder, delay_ms }
            }
            Action::Partition { ref a, ref b, one_way } => {
                self.coverage.hit(if one_way { Sign::OneWayPartition } else { Sign::Partition });
                for (from, to) in a.iter().flat_map(|from| b.iter().map(move |to| (from, to))) {
                    let (from, to) = (self.node(from), self.node(to));
                    self.network
                        .cuts
                        .extend([(from, to)].into_iter().chain((!one_way).then_some((to, from))));
                }
            }
            Action::Heal => (self.network.cuts, self.network.isolated) = Default::default(),
            Action::Replay { count } => self.replay(count),
            Action::Log { lose, late } => (self.log.lose, self.log.late) = (lose, late),
            Action::Elect { unaware_ms } => {
                self.trouble_leader();
                self.depose(millis(unaware_ms));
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
            Action::Flap { period_ms, times, .. } => self.flap(node, millis(period_ms), times),
            Action::Disconnect { .. } => {
                self.coverage.hit(Sign::Disconnect);
                self.drop_connections(node, true);
            }
            Action::Crash { aim, .. } | Action::Reboot { aim, .. } => {
                machine.aim = Some((aim, matches!(action, Action::Reboot { .. })));
                self.strike(node, Aim::Now);
            }
            Action::Shutdown { all, .. } if machine.is_up() => {
                machine.leaving = Some(false);
                let how = if all {
                    Departure::StopAll
                } else {
                    Departure::Restart { grace: Duration::from_secs(30) }
                };
                self.request_of(node, Request::Shutdown(how));
            }
            Action::Restart { .. } => self.boot(node),
            Action::Recover { .. } => self.recover(node),
            Action::Pause { ms, .. } => self.pause(node, millis(ms)),
            Action::Drift { percent, .. } => {
                machine.clock.drift(self.now, percent);
                self.coverage.hit(Sign::Drift);
            }
            Action::WallJump { seconds, .. } => {
                machine.clock.jump(seconds);
                self.coverage.hit(Sign::WallJump);
            }
            Action::Disk { fault, .. } => {
                self.set_disk_fault(node, fault);
            }
            Action::Wipe { keep_key, .. } => self.wipe(node, keep_key),
            Action::Runtime { fault, .. } => machine.runtime.fault = fault,
            Action::LoseOutputs { .. } => machine.depot.outputs.clear(),
            Action::Kill { .. } => self.kill_one(node),
            Action::Swap { ref b, .. } => self.swap(node, self.node(b)),
            Action::Move { .. } => self.relocate(node),
            Action::Upgrade { .. } => self.upgrade(node),
            Action::Clone { .. } => self.clone_disk(node),
            Action::Lie { .. } => {
                machine.facts.name = Name::lossy("c0");
                machine.facts.capacity.cpu_millis = 40_000;
                machine.facts.labels.insert("tier".into(), "pinned".into());
                self.coverage.hit(Sign::Lie);
                self.end_process(node, false);
                self.boot(node);
            }
            Action::Announce { ref at, .. } => {
                let event = NetEvent::Discovered { peer: machine.id, addr: address(at) };
                self.coverage.hit(Sign::Announcement);
                self.log
                    .leader
                    .into_iter()
                    .for_each(|leader| self.deliver(leader, Input::Net(event.clone())));
            }
            _ => {}
        }
    }

    fn wipe(&mut self, node: Node, keep_key: bool) {
        self.coverage.hit(Sign::Wipe);
        self.end_process(node, !keep_key);
        let machine = &mut self.machines[node];
        machine.disk.records.clear();
        self.log.erase(node);
        machine.runtime.instances.retain(|_, instance| instance.is_process());
        self.checkers.machines[node].wiped = true;
        if !keep_key {
            machine.identity = Identity::from_secret(&self.dice.bytes());
            (machine.id, machine.token) = (machine.identity.id(), None);
            machine.runtime.instances.clear();
            (machine.runtime.shelf, machine.depot) = Default::default();
        }
    }

    fn upgrade(&mut self, node: Node) {
        let common = self.machines.iter().map(|machine| machine.protocol.newest).min().unwrap_or(1);
        let machine = &mut self.machines[node];
        machine.protocol = match machine.protocol {
            old if old.oldest < common => Protocol { oldest: common, ..old },
            old => Protocol { newest: common.saturating_add(1), ..old },
        };
        if machine.is_up() {
            self.end_process(node, false);
            self.boot(node);
        }
    }

    fn relocate(&mut self, node: Node) {
        self.coverage.hit(Sign::Moved);
        self.network.addresses.retain(|_, at| *at != node);
        self.network.addresses.insert(address(&format!("{}-new", self.machines[node].name)), node);
        self.drop_connections(node, false);
    }

    fn swap(&mut self, a: Node, b: Node) {
        self.coverage.hit(Sign::Swap);
        for node in self.network.addresses.values_mut().filter(|node| [a, b].contains(node)) {
            *node = if *node == a { b } else { a };
        }
        for node in [a, b] {
            self.trouble(node);
            self.drop_connections(node, true);
        }
    }

    /// Mends everything but `broken`, and checks liveness.
    pub fn settle(&mut self, mut broken: Vec<Node>) {
        // Who makes a quorum is not known when the scenario is written, and may be changing now.
        if self.checkers.model.seats.changed {
            broken.retain(|node| !self.checkers.model.seats.ever.contains(&self.machines[*node].id));
        }
        self.operator.settles += 1;
        (self.network.weather, self.network.cuts, self.log.lose, self.log.late) = Default::default();
        self.network.isolated = broken.iter().copied().collect();
        for node in (0..self.machines.len())
            .filter(|node| !broken.contains(node) && !self.is_spare(*node))
            .collect::<Vec<_>>()
        {
            self.set_disk_fault(node, DiskFault::None);
            let machine = &mut self.machines[node];
            machine.runtime.fault = RuntimeFault::None;
            if let Some((until, _)) = &mut machine.paused {
                *until = self.now;
            }
            self.resume(node);
            self.boot(node);
        }
        for node in 0..self.machines.len() {
            // Where there is discovery, a host that has moved stays there, and has to be found.
            let new = address(&format!("{}-new", self.machines[node].name));
            if self.network.discovery && self.network.addresses.contains_key(&new) {
                self.network.addresses.insert(new, node);
                self.network.addresses.remove(&address(&self.machines[node].name));
                continue;
            }
            self.network.addresses.remove(&new);
            if self.network.addresses.insert(address(&self.machines[node].name), node) != Some(node) {
                self.drop_connections(node, true);
            }
        }
        self.inform_all();
        self.network_changed();
        self.check_twins(&broken);
        self.retire_twin();
        self.check_liveness(&broken);
    }
}
