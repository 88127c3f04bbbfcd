//! The life of the process on a machine: boot, inputs, pauses and crashes.

use std::time::Duration;

use moorline::ErrorCode;
use moorline_kernel::Kernel;
use moorline_kernel::base::{Error, Identity};
use moorline_kernel::port::{Input, StoreEvent};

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
                match kernel.log_start() {
                    None => {}
                    Some(start) if start.applied.epoch < self.log.epoch() => {}
                    Some(start) if start.joining && !self.log.is_open(node) => {
                        self.log.open(node, machine.id(), start.applied.index as usize)
                    }
                    Some(_) if self.log.is_open(node) => {}
                    Some(_) => self.violate(
                        "acknowledged-changes-survive",
                        Some(node),
                        "it is a controller, and its log is gone".into(),
                    ),
                }
                self.start_process(node, Process::Kernel(Box::new(kernel)));
            }
            Err(error) => {
                self.violate("acknowledged-changes-survive", Some(node), format!("it cannot start: {error}"))
            }
        }
    }

    pub fn start_process(&mut self, node: Node, process: Process) {
        self.machines[node].start(process);
        self.cx.timeline.state(self.cx.now(), node, None);
        self.trouble(node);
        self.log.schedule_review(&mut self.cx);
        let machine = &self.machines[node];
        machine.disk.report_crowding(&mut self.cx, machine.host());
        self.flush(node, false);
    }

    pub(super) fn deliver(&mut self, node: Node, input: Input) {
        let synced = matches!(input, Input::Store(StoreEvent::Durable));
        let logged = matches!(input, Input::Log(_));
        if self.machines[node].deliver(self.cx.now(), input) {
            self.flush(node, synced);
            if logged {
                self.check_ledger(node, false);
            }
        }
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
    }

    pub(super) fn wake(&mut self, node: Node) {
        if self.machines[node].take_timer(self.cx.now()) {
            self.flush(node, false);
        }
    }

    pub fn pause(&mut self, node: Node, length: Duration) {
        if self.machines[node].is_awake() {
            self.machines[node].pause(&mut self.cx, length);
            self.log.schedule_review(&mut self.cx);
        }
    }

    pub(super) fn resume(&mut self, node: Node) {
        let Some(waiting) = self.machines[node].resume(self.cx.now()) else {
            return;
        };
        self.cx.timeline.state(self.cx.now(), node, None);
        self.trouble(node);
        self.log.schedule_review(&mut self.cx);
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
        self.log.restart(&mut self.cx, node);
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
