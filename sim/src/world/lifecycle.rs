//! The life of the process on a machine: boot, inputs, pauses and crashes.

use std::time::Duration;

use moorline::ErrorCode;
use moorline::ports::Inbox;
use moorline_kernel::base::{Error, Identity};
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::Version;
use moorline_kernel::port::{Input, LogEvent, StoreEvent};
use moorline_kernel::{Kernel, LogStart};

use crate::base::clock::Clock;
use crate::base::coverage::Sign;
use crate::base::event::Event;
use crate::base::{Node, address};
use crate::machine::{Leaving, Machine, Process};
use crate::scenario::Aim;
use crate::world::World;

use crate::features::admission::actions::introduces;

impl World {
    pub fn add_machine(&mut self, name: &str, controller: bool) -> Node {
        let node = self.machines.len();
        let clock = Clock::new(self.cx.now(), self.cx.dice.millis(0..=100_000_000));
        let machine = Machine::new(node, name, controller, self.identity_of(name), clock);
        self.names.insert(name.into(), node);
        self.network.add_machine(&machine);
        self.cx.findings.add_machine(name);
        if controller {
            self.log.add_founder(node, machine.id());
            self.operator.add_controller(machine.id());
        }
        self.machines.push(machine);
        node
    }

    pub fn identity_of(&self, name: &str) -> Identity {
        Identity::from_secret(blake3::hash(format!("{} {name}", self.seed).as_bytes()).as_bytes())
    }

    pub fn boot_all(&mut self) {
        for node in 0..self.machines.len() {
            self.boot(node);
        }
    }

    pub fn call_off_crash(&mut self, node: Node) {
        self.machines[node].call_off_crash();
    }

    pub fn boot(&mut self, node: Node) {
        let machine = &mut self.machines[node];
        machine.call_off_crash();
        if machine.is_up() {
            if machine.leaving().is_some() {
                machine.set_leaving(Some(Leaving::StartAgain));
            }
            return;
        }
        let machine = &self.machines[node];
        let entropy = self.cx.dice.bytes();
        let founders = self.machines.iter().take_while(|machine| machine.is_founder()).count();
        let introduced = machine.token().is_some_and(introduces);
        let config = machine.config(
            &self.machines[..founders],
            introduced,
            self.network.has_discovery(),
            self.seed,
            entropy,
        );
        match Kernel::new(machine.clock().read(self.cx.now()), config, machine.disk.records()) {
            Ok(mut kernel) => {
                if !machine.is_dial_only() {
                    kernel.handle(
                        machine.clock().read(self.cx.now()),
                        Input::Advertise(address(machine.name())),
                    );
                }
                if let Some(start) = kernel.log_start() {
                    self.log.start(&mut self.cx, machine, start);
                }
                self.start_process(node, Process::Kernel(Box::new(kernel)));
            }
            Err(error) => {
                self.violate("acknowledged-changes-survive", Some(node), format!("it cannot start: {error}"))
            }
        }
    }

    /// Puts a real node on the machine. Its kernel is out of sight, so its store says whether it has a log.
    pub fn start_driver(&mut self, node: Node, inbox: Inbox) {
        let machine = &self.machines[node];
        let ledger = Ledger::load(machine.disk.records()).ok().filter(Ledger::is_founded);
        let joining = !self.log.exists(node);
        if ledger.is_some() || !joining {
            let alone =
                ledger.as_ref().is_some_and(|ledger| ledger.controllers.membership.members.len() <= 1);
            let founders = alone.then(|| machine.id()).into_iter().collect();
            let first = Version { epoch: self.log.epoch(), index: 0 };
            let applied = ledger.map_or(first, |ledger| ledger.cluster.version);
            self.log.start(&mut self.cx, machine, LogStart { applied, founders, joining });
        }
        self.start_process(node, Process::Driver(inbox));
    }

    fn start_process(&mut self, node: Node, process: Process) {
        self.machines[node].start(process);
        self.cx.timeline.state(self.cx.now(), node, None);
        self.trouble(node);
        let machine = &self.machines[node];
        machine.disk.report_crowding(&mut self.cx, machine.host());
        self.flush(node, false);
    }

    pub(super) fn deliver(&mut self, node: Node, input: Input) {
        let synced = matches!(input, Input::Store(StoreEvent::Durable));
        let logged = matches!(input, Input::Log(LogEvent::Committed { .. }));
        if self.machines[node].deliver(self.cx.now(), input) {
            self.flush(node, synced);
            if logged {
                self.check_ledger(node, false);
            } else if synced {
                self.check(|checkers, scene, findings| checkers.check_store(scene, findings, node));
            }
        }
    }

    pub(super) fn deliver_from_log(&mut self, node: Node, events: Vec<LogEvent>) {
        let applies = events.iter().any(|event| matches!(event, LogEvent::Committed { .. }));
        let mut handled = false;
        for event in events {
            handled |= self.machines[node].deliver(self.cx.now(), Input::Log(event));
        }
        if handled {
            self.flush(node, false);
            if applies {
                self.check_ledger(node, false);
            }
        }
    }

    /// Crashes the node if a crash is aimed at the write that its log is making. Says whether it did.
    pub(super) fn strike_in_log(&mut self, node: Node) -> bool {
        let machine = &self.machines[node];
        let Some(aim) = machine.aim().filter(|aim| self.log.is_exposed_to(node, *aim)) else { return false };
        if let Aim::BeforeSync | Aim::AfterSync = aim {
            // The others are left for the store, which writes later.
            if self.cx.dice.percent(70) {
                return false;
            }
            self.log.stop(&mut self.cx, machine, Some(aim == Aim::AfterSync));
        }
        self.strike(node, aim)
    }

    /// Performs the kernel's effects. `synced` says that a write has just become durable.
    fn flush(&mut self, node: Node, synced: bool) {
        if synced && self.strike(node, Aim::BeforeSend) {
            return;
        }
        self.machines[node].flush(&mut self.cx);
        while let Some(effect) = self.machines[node].poll_effect() {
            self.perform(node, effect);
        }
        if self.machines[node].members().is_some() {
            self.check(|checkers, scene, findings| checkers.formation.check_cluster(scene, findings, node));
        }
    }

    pub(super) fn wake(&mut self, node: Node) {
        if self.machines[node].take_timer(self.cx.now()) {
            self.flush(node, false);
        }
    }

    pub fn pause(&mut self, node: Node, length: Duration) {
        if self.machines[node].is_awake() {
            self.machines[node].pause(&mut self.cx, length);
        }
    }

    pub(super) fn resume(&mut self, node: Node) {
        let Some(waiting) = self.machines[node].resume(self.cx.now()) else {
            return;
        };
        self.cx.timeline.state(self.cx.now(), node, None);
        self.trouble(node);
        self.drive_log(|log, cx, links| log.run(cx, links, node));
        // Timers may fire before the waiting inputs are read, or after.
        let life = self.machines[node].life();
        if waiting.is_empty() || self.cx.dice.percent(50) {
            self.flush(node, false);
        }
        for input in waiting {
            if self.machines[node].life() == life {
                self.deliver(node, input);
            }
        }
    }

    /// Crashes the node if a crash is waiting for this moment. Says whether it did.
    pub(super) fn strike(&mut self, node: Node, moment: Aim) -> bool {
        let Some(power) = self.machines[node].take_crash(moment) else {
            return false;
        };
        self.cx.hit(match moment {
            Aim::Now => Sign::Crash,
            Aim::BeforeSync => Sign::CrashBeforeSync,
            Aim::AfterSync => Sign::CrashAfterSync,
            Aim::BeforeSend => Sign::CrashBeforeSend,
            Aim::InSnapshot => Sign::CrashInSnapshot,
            Aim::InMemberChange => Sign::CrashInMemberChange,
        });
        self.end_process(node, power);
        true
    }

    /// The node has shut down in order.
    pub(super) fn exit(&mut self, node: Node) {
        let again = self.machines[node].leaving() == Some(Leaving::StartAgain);
        self.cx.hit(Sign::OrderlyExit);
        self.machines[node].disk.drain();
        self.end_process(node, false);
        if again {
            self.boot(node);
        }
    }

    pub fn end_process(&mut self, node: Node, power: bool) {
        self.machines[node].stop(self.cx.now(), power);
        self.network.forget(node);
        if power {
            self.cx.hit(Sign::Reboot);
        }
        self.cx.timeline.state(self.cx.now(), node, Some(if power { "powered off" } else { "down" }));
        self.trouble(node);
        self.network.drop_connections(&mut self.cx, &self.machines, node, !power);
        self.machines[node].disk.lose_unsynced(&mut self.cx);
        self.machines[node].runtime.orphan(&mut self.cx, node, power);
        self.log.stop(&mut self.cx, &self.machines[node], None);
        self.operator.forget_calls_to(node);
    }

    /// A node has stopped with an error.
    pub(super) fn on_failure(&mut self, node: Node, error: &Error) {
        let machine = &mut self.machines[node];
        if error.code() == ErrorCode::Revoked && self.checkers.model.trust.is_revoked(machine.id()) {
            self.cx.hit(Sign::RevokedHalts);
            machine.set_leaving(None);
        } else if error.message().starts_with("cannot join")
            && self.checkers.admission.was_given_a_token(machine.id())
        {
            // Its owner starts it again without the token.
            self.cx.hit(Sign::JoinRefused);
            machine.set_token(None);
            machine.set_leaving(Some(Leaving::StartAgain));
        } else {
            return self.violate("no-halt", Some(node), error.to_string());
        }
        self.exit(node);
    }

    pub(super) fn kill_host(&mut self, node: Node) {
        self.cx.hit(Sign::JobKillsHost);
        let was_up = self.machines[node].is_up() && self.machines[node].leaving() != Some(Leaving::StayDown);
        self.end_process(node, true);
        if was_up {
            self.cx.after(Duration::from_secs(1), Event::PowerOn(node));
        }
    }
}
