//! The wiring of the simulated world: it hands events and effects to the parts, and shows the checkers what
//! came of them.
//!
//! This file routes events, effects and calls. `lifecycle` starts and ends processes, `actions` does what a
//! scenario says, `recovery` what is done to a stopped controller, and `settle` ends a run.

mod actions;
mod lifecycle;
mod recovery;
mod settle;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::{Error, ErrorCode};
use moorline_kernel::api::{BlobRequest, Remote, Reply, Request};
use moorline_kernel::model::{Assignment, Blob, Exit, Fence, Part, VolumeAssignment, VolumeId};
use moorline_kernel::port::{
    BlobCommand, CallId, Effect, Input, Launch, LogChunk, RuntimeCommand, RuntimeEvent,
};

use crate::base::Node;
use crate::base::context::Context;
use crate::base::coverage::Coverage;
use crate::base::coverage::Sign;
use crate::base::event::{
    BlobStep, Event, Flap, LogStep, NetworkStep, RuntimeStep, Shipment, Transfer, VolumeStep,
};
use crate::base::findings::{Findings, Violation};
use crate::base::timeline::Timeline;
use crate::check::Checkers;
use crate::features::admission::actions::{TokenCall, Tokens};
use crate::features::jobs::actions::{Shipments, blobs_of};
use crate::features::jobs::check::{check_cache, check_deletion};
use crate::features::jobs::parents::{self, Parents};
use crate::features::jobs::sharing::{Asker, Introductions};
use crate::features::operators::actions::Credential;
use crate::features::recovery::Backup;
use crate::machine::Machine;
use crate::machine::blobs::Read;
use crate::machine::runtime::{Change, Stage, children};
use crate::machine::volume_files::VolumeFiles;
use crate::machine::volumes::Deed;
use crate::operator::{Caller, Operator, Pending};
use crate::ports::log::{Links, Log, News};
use crate::ports::network::Network;
use crate::ports::scene::Scene;
use crate::scenario::{Aim, Setup};

/// Events at one instant, for each machine, beyond which time is taken to have stopped.
const EVENTS_PER_INSTANT: usize = 10_000;

/// Events for each machine, at first and then in each second, beyond which a scenario is taken to be in a storm.
/// Controllers need about a third of that.
const EVENTS_AT_FIRST: u64 = 50_000;
const EVENTS_PER_SECOND: u64 = 200;

/// How long a script waits for an answer: longer than any chain of the kernel's own deadlines.
const PATIENCE: Duration = Duration::from_secs(40);

pub(crate) struct World {
    seed: u64,
    cx: Context,
    machines: Vec<Machine>,
    names: BTreeMap<String, Node>,
    network: Network,
    log: Log,
    operator: Operator,
    /// The remote operator who makes the calls that actions stand for.
    acting_as: Option<Credential>,
    tokens: Tokens,
    shipments: Shipments,
    introductions: Introductions,
    parents: Parents,
    volume_files: VolumeFiles,
    backup: Option<Backup>,
    checkers: Checkers,
    /// The events so far, if a storm of them is to end the run. A script's own calls may need any number.
    events: Option<u64>,
}

impl World {
    pub fn new(setup: &Setup, recording: bool) -> Self {
        let mut world = Self::empty(setup.seed, recording);
        world.network = Network::new(setup.discovery);
        for name in setup.names() {
            let node = world.add_machine(&name, name.starts_with('c') && !setup.members);
            if setup.members {
                let list = setup.names()[..setup.controllers].to_vec();
                world.machines[node].set_members(list.clone());
                world.checkers.formation.set_list(list);
                world.operator.add_controller(world.machines[node].id());
            }
            if setup.dial_only.contains(&name) {
                world.machines[node].dial_out_only();
            } else if setup.dial_out.contains(&name) {
                world.machines[node].dial_out();
            }
        }
        world
    }

    pub fn empty(seed: u64, recording: bool) -> Self {
        Self {
            seed,
            cx: Context::new(seed, recording),
            machines: Vec::new(),
            names: BTreeMap::new(),
            network: Network::default(),
            log: Log::default(),
            operator: Operator::default(),
            acting_as: None,
            tokens: Tokens::default(),
            shipments: Shipments::default(),
            introductions: Introductions::default(),
            parents: Parents::default(),
            volume_files: VolumeFiles::default(),
            backup: None,
            checkers: Checkers::default(),
            events: None,
        }
    }

    pub fn scene(&self) -> Scene<'_> {
        Scene {
            now: self.now(),
            machines: &self.machines,
            names: &self.names,
            network: &self.network,
            log: &self.log,
            log_len: self.log.last_index(),
        }
    }

    pub fn now(&self) -> Duration {
        self.cx.now()
    }

    pub fn machines(&self) -> &[Machine] {
        &self.machines
    }

    pub fn node(&self, name: &str) -> Node {
        self.scene().node(name)
    }

    pub fn violation(&self) -> Option<&Violation> {
        self.cx.findings.violation()
    }

    pub fn violate(&mut self, invariant: &str, node: Option<Node>, message: String) {
        self.cx.findings.violate(invariant, node, message);
    }

    pub fn ignore_violations(&mut self) {
        self.cx.findings.ignore_violations();
    }

    /// Turns on the checks that hold only while nothing but a scenario's actions is done to the cluster.
    pub fn expect_a_scenario(&mut self) {
        self.checkers.watch_the_pace();
        self.events = Some(0);
    }

    pub fn coverage(&self) -> &Coverage {
        self.cx.findings.coverage()
    }

    pub fn timeline(&self) -> &Timeline {
        &self.cx.timeline
    }

    pub fn trace_hash(&self) -> blake3::Hash {
        self.cx.trace.finalize()
    }

    pub fn add_to_trace(&mut self, bytes: &[u8]) {
        self.cx.trace.update(bytes);
    }

    pub fn entropy(&mut self) -> [u8; 32] {
        self.cx.dice.bytes()
    }

    pub fn next_event(&self) -> Option<Duration> {
        self.cx.next_event()
    }

    /// Shows the checkers the world as it is now.
    fn check<T>(&mut self, look: impl FnOnce(&mut Checkers, &Scene, &mut Findings) -> T) -> T {
        let scene = Scene {
            now: self.cx.now(),
            machines: &self.machines,
            names: &self.names,
            network: &self.network,
            log: &self.log,
            log_len: self.log.last_index(),
        };
        look(&mut self.checkers, &scene, &mut self.cx.findings)
    }

    /// Runs one event if one is due by `limit` and nothing has broken. Says whether it did.
    pub fn step(&mut self, limit: Duration) -> bool {
        let Some(event) = self.cx.pop(limit) else { return false };
        if self.cx.events_this_instant() > EVENTS_PER_INSTANT * self.machines.len() {
            self.violate("time-passes", None, "events follow each other without end at one instant".into());
        }
        if let Some(events) = &mut self.events {
            *events += 1;
            if *events
                > (EVENTS_AT_FIRST + EVENTS_PER_SECOND * self.cx.now().as_secs()) * self.machines.len() as u64
            {
                self.violate("no-storm", None, "the nodes keep each other busy without end".into());
            }
        }
        match event {
            Event::Input { node, life, .. }
            | Event::Disk { node, life }
            | Event::Log(LogStep::Disk { node, life } | LogStep::Tell { node, life, .. })
            | Event::Blob(BlobStep { node, life, .. })
                if life != self.machines[node].life() => {}
            Event::Input { node, input, .. } => self.deliver(node, input),
            Event::Disk { node, .. } => self.finish_write(node),
            Event::Wake(node) => self.wake(node),
            Event::Resume(node) => self.resume(node),
            Event::PowerOn(node) if self.scene().is_spare(node) => {}
            Event::PowerOn(node) => self.boot(node),
            Event::Network(step) => self.network_step(step),
            Event::Flap(flap) => self.flap(flap),
            Event::Log(LogStep::Tell { node, events, .. }) => self.deliver_from_log(node, events),
            Event::Log(LogStep::Disk { node, .. }) if self.strike_in_log(node) => {}
            Event::Log(step) => self.drive_log(|log, cx, links| log.step(cx, links, step)),
            Event::Runtime(step) => self.runtime_step(step),
            Event::Volume(step) => self.volume_step(step),
            Event::Blob(step) => self.blob_step(step),
            Event::Ask(shipment) => self.ask_about(*shipment),
            Event::Parent(node, fence) => self.parent_step(node, fence),
        }
        true
    }

    pub fn run_to(&mut self, time: Duration) {
        while self.step(time) {}
        if self.violation().is_none() {
            self.cx.advance_to(time);
        }
    }

    /// Hands one of a node's effects to its port.
    pub fn perform(&mut self, node: Node, effect: Effect) {
        self.add_to_trace(&(self.now().as_micros() as u64 ^ (node as u64) << 48).to_le_bytes());
        self.check(|checkers, scene, findings| checkers.check_effect(scene, findings, node, &effect));
        let machine = &mut self.machines[node];
        let host = machine.host();
        match effect {
            Effect::Net(command) => self.network.command(&mut self.cx, &self.machines, node, command),
            Effect::Log(command) => self.drive_log(|log, cx, links| log.command(cx, links, node, command)),
            Effect::Store(batch) => machine.disk.begin_write(&mut self.cx, host, batch),
            Effect::Blob(BlobCommand::Fetch { blob, sources }) => machine.blob_store.begin_transfer(
                &mut self.cx,
                host,
                machine.disk.fault(),
                sources,
                Transfer::Fetch(blob),
            ),
            Effect::Blob(BlobCommand::Delete(blob)) => {
                if machine.blob_store.delete(&mut self.cx, host, blob) && !self.checkers.is_restored() {
                    self.check(|checkers, scene, findings| {
                        check_deletion(scene, &checkers.model, &checkers.queue, findings, node, blob)
                    });
                }
            }
            Effect::Runtime { command, .. } => self.runtime_command(node, command),
            Effect::Reply { id, reply } => self.on_reply(id, reply),
            Effect::Halt(Ok(())) => self.exit(node),
            Effect::Halt(Err(error)) => self.on_failure(node, &error),
            Effect::Access { host, access } if host == machine.id() => machine.set_access(access),
            Effect::Access { .. } | Effect::Event(_) | Effect::Distrust(_) | Effect::Operators(_) => {}
        }
    }

    fn finish_write(&mut self, node: Node) {
        if self.strike(node, Aim::BeforeSync) {
            return;
        }
        let host = self.machines[node].host();
        if let Some(event) = self.machines[node].disk.finish_write(&mut self.cx, host)
            && !self.strike(node, Aim::AfterSync)
        {
            self.deliver(node, Input::Store(event));
        }
    }

    fn network_step(&mut self, step: NetworkStep) {
        let arrivals = self.network.step(&mut self.cx, &self.machines, step);
        if let Some((from, addr, key)) = arrivals.answered {
            let dialler = &self.machines[from];
            let model = &mut self.checkers.model;
            if dialler.is_founder() || model.members.ever_contained(dialler.id()) {
                model.trust.answered(&addr, key);
            }
        }
        for (node, input) in arrivals.inputs {
            self.deliver(node, input);
        }
    }

    fn flap(&mut self, flap: Flap) {
        if !self.network.flap(&flap) {
            return;
        }
        self.network_changed();
        if flap.left > 1 {
            self.cx.after(flap.period, Event::Flap(Flap { left: flap.left - 1, ..flap }));
        }
    }

    fn network_changed(&mut self) {
        self.checkers.model.calm.trouble_network(self.cx.now());
    }

    /// Something has been done to the machine, so it no longer counts as calm.
    pub fn trouble(&mut self, node: Node) {
        self.check(|checkers, scene, findings| {
            checkers.secrets.note_erasures(scene, &checkers.model, findings);
            checkers.model.calm.trouble(scene, findings, node)
        });
    }

    fn trouble_leader(&mut self) {
        self.check(|checkers, scene, findings| checkers.model.calm.trouble_leader(scene, findings));
    }

    /// Lets the log act, and shows the checkers what it did.
    fn drive_log(&mut self, act: impl FnOnce(&mut Log, &mut Context, Links)) {
        act(&mut self.log, &mut self.cx, Links { machines: &self.machines, network: &self.network });
        for news in self.log.take_news() {
            match news {
                News::Committed { index, made_at } => {
                    let counted = self.check(|checkers, scene, findings| {
                        let before = Scene { log_len: index - 1, ..*scene };
                        checkers.check_entry(&before, findings, scene.log.entry(index), made_at)
                    });
                    if counted {
                        let tiers =
                            self.machines.iter().map(|machine| self.checkers.model.trust.tier(machine.id()));
                        self.cx.timeline.tiers(self.cx.now(), tiers);
                    }
                }
                News::MembersChanged { old } => {
                    self.check(|checkers, scene, findings| checkers.check_members(scene, findings, &old));
                    self.trouble_leader();
                }
                News::SteppingDown => self.trouble_leader(),
                News::Reelected(node) => self.check(|checkers, scene, findings| {
                    checkers.model.calm.check_election(scene, findings, node)
                }),
            }
        }
    }

    fn check_ledger(&mut self, node: Node, thorough: bool) {
        let waiting = self.operator.waiting().len();
        self.check(|checkers, scene, findings| {
            checkers.check_ledger(scene, findings, node, waiting, thorough)
        });
    }

    fn check_rollouts(&mut self) {
        self.check(|checkers, scene, findings| checkers.check_rollouts(scene, findings));
    }

    fn check_cache(&mut self, node: Node) {
        if !self.checkers.is_restored() {
            self.check(|checkers, scene, findings| check_cache(scene, &checkers.model, findings, node));
        }
    }

    fn runtime_command(&mut self, node: Node, command: RuntimeCommand) {
        let cx = &mut self.cx;
        let machine = &mut self.machines[node];
        let host = machine.host();
        let disk = machine.disk.fault();
        let soon = Duration::from_micros(100);
        match command {
            RuntimeCommand::Start(Launch { run, assignment, .. })
                if machine.runtime.has_lost_a_port(&assignment) =>
            {
                cx.hit(Sign::PortHeld);
                cx.report(soon, host, RuntimeEvent::Refused { run, why: "its port is held".into() });
                cx.report(soon * 2, host, RuntimeEvent::Exited { run, exit: Exit::Lost });
            }
            RuntimeCommand::Reconfigure(launch) => machine.runtime.reconfigure(launch.assignment),
            RuntimeCommand::Start(Launch { run, assignment, lease, secrets, volumes, .. }) => {
                let ids = volumes.iter().map(|assignment| assignment.id).collect();
                if machine.runtime.start(cx, host, run, assignment, lease, ids) {
                    let written = self.check(|checkers, scene, findings| {
                        checkers.check_start(scene, findings, node, run.fence, &secrets, &volumes)
                    });
                    for id in written {
                        self.machines[node].volumes.write(id);
                    }
                }
            }
            RuntimeCommand::Stop { run, grace } => {
                if machine.runtime.stop(cx, host, run, grace) {
                    self.check_rollouts();
                }
            }
            RuntimeCommand::Renew { fence, lease } => {
                machine.runtime.renew(host.clock.mono(cx.now()), fence, lease)
            }
            RuntimeCommand::Pause { run, until } => machine.runtime.pause(cx, host, run, until),
            RuntimeCommand::Resume { run } => machine.runtime.resume(run.fence),
            RuntimeCommand::Capture { id, until } => machine.volumes.capture(cx, host, disk, id, until),
            RuntimeCommand::Check { run, purpose, .. } => {
                let result =
                    if machine.runtime.is_serving(cx.now(), run.fence) { Ok(()) } else { Err("no".into()) };
                cx.report(soon, host, RuntimeEvent::Checked { run, purpose, result });
            }
            RuntimeCommand::Release { fence } | RuntimeCommand::Forget { fence, .. } => {
                machine.runtime.release(fence)
            }
            RuntimeCommand::Volume(assignment) => machine.volumes.assign(cx, host, disk, assignment),
            RuntimeCommand::Supply { assignment, sources } => {
                let what = Transfer::Supply { assignment: Box::new(assignment.clone()), round: 1 };
                machine.blob_store.begin_transfer(cx, host, disk, sources, what);
                self.ask_for_sharers(node, &assignment);
            }
            RuntimeCommand::Collect { fence, succeeded } => {
                let result = machine.runtime.job_result(fence, succeeded);
                if succeeded && let Some(result) = &result {
                    if let Some(blob) = result.output.blob() {
                        machine.blob_store.keep_output(fence, blob);
                    }
                    self.checkers.queue.claims.note_result(fence, result.output.clone());
                }
                let delay = cx.dice.micros(0..=2000);
                cx.report(
                    delay,
                    host,
                    RuntimeEvent::Collected { fence, result: Ok(result.unwrap_or_default()) },
                );
            }
            RuntimeCommand::Clear { fence } => machine.blob_store.clear(fence),
            RuntimeCommand::Evict(package) => {
                machine.blob_store.evict(cx, package);
                self.check_cache(node);
            }
            RuntimeCommand::Entrust { .. } => {}
            RuntimeCommand::ReadLogs { id, .. } => {
                cx.report(soon, host, RuntimeEvent::Logs { id, chunk: LogChunk::default() })
            }
        }
    }

    fn runtime_step(&mut self, step: RuntimeStep) {
        let RuntimeStep { node, fence, .. } = step;
        let host = self.machines[node].host();
        match self.machines[node].runtime.step(&mut self.cx, host, step) {
            Some(Change::Began) => {
                self.check(|checkers, scene, findings| checkers.check_running(scene, findings, node, fence));
                self.parent_step(node, fence);
            }
            Some(Change::Stopped) => {
                self.check(|checkers, scene, findings| checkers.check_stopped(scene, findings, node, fence))
            }
            Some(Change::KilledHost) => self.kill_host(node),
            None => {}
        }
    }

    fn parent_step(&mut self, node: Node, fence: Fence) {
        let machine = &self.machines[node];
        let running = machine
            .runtime
            .instances()
            .get(&fence)
            .filter(|instance| matches!(instance.stage, Stage::Running { .. }));
        let Some(assignment) =
            running.map(|instance| &instance.assignment).filter(|assignment| children(assignment) > 0)
        else {
            return self.parents.forget(node, fence);
        };
        let host = machine.host();
        match self.parents.next(node, assignment, |call| self.operator.waiting().contains_key(&call)) {
            parents::Step::Wait => {}
            parents::Step::End(exit) => self.machines[node].runtime.finish(&mut self.cx, host, fence, exit),
            parents::Step::Call(request) => {
                let controller = Operator::any_controller(&mut self.cx, &self.log, &self.machines);
                if let Some(controller) = controller
                    .filter(|controller| machine.is_awake() && self.network.carries(node, *controller))
                {
                    let origin = Remote { machine: host.id, fence: Some(fence) };
                    let call = self.operator.call(
                        &mut self.cx,
                        &self.machines,
                        controller,
                        request,
                        Caller::Work(origin),
                    );
                    self.parents.expect(node, fence, call);
                }
            }
        }
        self.cx.after(parents::LOOK_EVERY, Event::Parent(node, fence));
    }

    fn volume_step(&mut self, step: VolumeStep) {
        let node = step.node;
        // A run writes all the time, which matters only while its volume is being copied.
        for id in self.check(|checkers, scene, _| checkers.volumes.note_writes(scene, &checkers.model, node))
        {
            self.machines[node].volumes.write(id);
        }
        let source = self.scene().volume_source(node, step.id);
        let machine = &mut self.machines[node];
        let host = machine.host();
        let offer = source.map(|(_, offer)| offer);
        match (machine.volumes.step(&mut self.cx, host, machine.disk.fault(), step, offer), source) {
            (Some((_, Deed::CaughtUp(feed))), Some((source, _))) => {
                let sender = &mut self.machines[source];
                let host = sender.host();
                sender.volumes.on_caught_up(&mut self.cx, host, &feed);
            }
            (Some((assignment, deed)), source) => {
                let sender = source.and_then(|(source, _)| self.sender_of(source, &assignment));
                self.volume_files
                    .follow(&assignment, sender, &deed)
                    .expect("a temporary directory can be copied");
                self.check(|checkers, scene, findings| {
                    checkers.check_deed(scene, findings, node, &assignment, deed)
                })
            }
            (None, _) => {}
        }
    }

    fn sender_of(&self, source: Node, taker: &VolumeAssignment) -> Option<&VolumeAssignment> {
        let (Part::Store(_, feed) | Part::Restore(feed)) = &taker.part else { return None };
        self.machines[source].volumes.assignment(feed.id)
    }

    pub fn volume_dir(&mut self, volume: VolumeId) -> std::io::Result<std::path::PathBuf> {
        self.volume_files.dir(volume)
    }

    /// A real node has been given a blob, as a controller.
    pub fn put_blob(&mut self, node: Node, blob: Blob) {
        let machine = &mut self.machines[node];
        let host = machine.host();
        machine.blob_store.put(&mut self.cx, host, machine.disk.fault(), blob);
    }

    /// A job in a real node has left an output.
    pub fn keep_output(&mut self, node: Node, fence: Fence, blob: Blob) {
        self.machines[node].blob_store.keep_output(fence, blob);
    }

    /// Draws a run inside a real node.
    pub fn show_run(&mut self, node: Node, assignment: &Assignment, is_running: bool) {
        match is_running {
            true => self.cx.timeline.begin(self.cx.now(), node, assignment),
            false => self.cx.timeline.end(self.cx.now(), assignment.fence, node),
        }
    }

    /// A host asks the leader for others that have the code which it lacks.
    fn ask_for_sharers(&mut self, node: Node, assignment: &Assignment) {
        let machine = &self.machines[node];
        let (id, fence) = (machine.id(), assignment.fence);
        if machine.kernel().is_none_or(|kernel| kernel.ledger().is_some()) {
            return;
        }
        for (_, blob) in machine.blob_store.lacking(&assignment.template) {
            if let Some(call) =
                self.request_anywhere(Request::Blob(BlobRequest::Sharers { host: id, blob, fence }))
            {
                self.introductions.expect(call, Asker { node, id, fence, blob });
            }
        }
    }

    fn blob_step(&mut self, step: BlobStep) {
        let sources = self.scene().blob_sources(&step);
        let machine = &mut self.machines[step.node];
        let host = machine.host();
        let progress = machine.blob_store.step(&mut self.cx, host, machine.disk.fault(), step, &sources);
        // A copy does not wait for the controller's verdict, which is asked for only to be checked.
        for Read { source, blob, fence } in progress.reads {
            // A real node numbers its calls itself.
            if self.machines[source].kernel().is_none() {
                continue;
            } else if !self.machines[source].blob_store.blobs().contains(&blob) {
                self.cx.hit(Sign::FetchedFromAPeer);
                self.request_anywhere(Request::Blob(BlobRequest::MayShare { peer: host.id, blob, fence }));
            } else {
                self.request_of(
                    source,
                    Request::Blob(BlobRequest::MayRead { peer: host.id, blob, fence: Some(fence) }),
                );
            }
        }
        if let Some(fence) = progress.supplied {
            self.check_cache(host.node);
            self.cx.report(Duration::ZERO, host, RuntimeEvent::Supplied { fence, result: Ok(()) });
        }
    }

    /// Makes a call without waiting.
    fn request_of(&mut self, node: Node, request: Request) -> CallId {
        let call = self.operator.next_call();
        self.check(|checkers, scene, _| checkers.note_call(scene, call, &request));
        self.operator.call(&mut self.cx, &self.machines, node, request, Caller::Local)
    }

    /// Makes a call on any controller. Nothing comes of it if none is up.
    fn request_anywhere(&mut self, request: Request) -> Option<CallId> {
        let node = Operator::any_controller(&mut self.cx, &self.log, &self.machines)?;
        Some(self.request_of(node, request))
    }

    /// Makes a call, and runs the world until it is answered.
    pub fn call(&mut self, request: Request) -> Result<Reply, Error> {
        // A cluster that has just been made has yet to elect anyone.
        let deadline = self.now() + PATIENCE;
        while self.log.leader().is_none() && self.step(deadline) {}
        let node = Operator::likely_leader(&self.log, &self.machines)
            .ok_or_else(|| Error::new(ErrorCode::NotRunning, "no controller is up"))?;
        self.call_on(node, request)
    }

    /// Makes a call on that controller, and lets time pass until it is answered.
    fn call_on(&mut self, node: Node, request: Request) -> Result<Reply, Error> {
        let deadline = self.now() + PATIENCE;
        let id = self.request_of(node, request);
        self.operator.await_answer(id);
        while self.operator.waiting().contains_key(&id) && self.step(deadline) {}
        match (self.operator.take_answer(), self.violation()) {
            (_, Some(violation)) => Err(Error::new(ErrorCode::Failed, violation.to_string())),
            (Some(reply), None) => reply,
            (None, None) => Err(Error::new(ErrorCode::Unconfirmed, "the controller did not answer")),
        }
    }

    fn on_reply(&mut self, id: CallId, reply: Result<Reply, Error>) {
        let Some(Pending { node, writes }) = self.operator.finish(id) else {
            return self.violate("calls-are-answered", None, format!("call {} was answered twice", id.0));
        };
        if !self.checkers.is_restored() {
            let findings = &mut self.cx.findings;
            self.checkers.calls.check_reply(findings, node, id, writes, &reply);
            self.checkers.queue.claims.check_read(findings, self.operator.controllers(), node, id, &reply);
            self.checkers.queue.check_job_reply(findings, node, &reply);
            self.checkers.state.check_reply(findings, node, id, &reply);
            self.checkers.operators.check_reply(findings, node, id, &reply);
            self.checkers.usurpers_calls.check_reply(findings, node, id, &reply);
            self.check(|checkers, scene, findings| {
                checkers.effects.check_reply(scene, findings, (node, id), &reply)
            });
        }
        if let Some((asker, sharers)) = self.introductions.on_reply(&mut self.cx.findings, id, &reply) {
            self.machines[asker.node].blob_store.set_sharers(asker.fence, asker.blob, sharers);
        }
        if self.parents.on_reply(id, &reply) {
            return;
        }
        if let Some(call) = self.tokens.follow_up(id, &reply) {
            self.ask_for(call);
        }
        if let Some(request) = self.shipments.follow_up(&mut self.cx, &mut self.machines[node], id, &reply) {
            self.request_of(node, request);
        }
        self.operator.keep_if_awaited(id, reply);
    }

    fn ask_for(&mut self, TokenCall { ask, token }: TokenCall) {
        if let Some(call) = self.request_anywhere(Request::Admission(ask))
            && let Some(name) = token
        {
            self.tokens.expect(call, name);
        }
    }

    /// Makes a call once a quorum has the blobs that it names.
    fn ship(&mut self, request: Request) {
        let blobs = blobs_of(&request);
        if blobs.is_empty() {
            self.request_anywhere(request);
        } else if let Some(node) = Operator::any_controller(&mut self.cx, &self.log, &self.machines) {
            self.ask_about(Shipment { node, blobs, request, asks: 0 });
        }
    }

    fn ask_about(&mut self, shipment: Shipment) {
        let node = shipment.node;
        if self.machines[node].is_up()
            && let Some(question) = self.shipments.ask(self.operator.next_call(), shipment)
        {
            self.request_of(node, question);
        }
    }
}
