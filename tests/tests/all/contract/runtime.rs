use std::time::Duration;

use moorline::ports::Embedded;
use moorline::{BoxError, Context, Runtime};
use moorline_kernel::base::Name;
use moorline_kernel::model::{Assignment, Exit, Fence, RuntimeKind, Spec};
use moorline_kernel::port::{Input, Launch, LeaseEnd, RunId, RuntimeCommand, RuntimeEvent, Survivor};

use super::{Machine, Rig, on_both};

on_both!(
    processes_start_and_stop_idempotently,
    tasks_start_and_stop_idempotently,
    a_process_survives_its_host_and_is_adopted,
    a_lease_ends_a_process_and_a_renewal_puts_that_off,
);

const RUN: RunId = RunId { fence: Fence::new(1), restarts: 0 };
const GRACE: Duration = Duration::from_secs(5);

/// The same behaviour for a shell, a task and the simulator.
fn launch(kind: &RuntimeKind, run: RunId, crashes: bool) -> Launch {
    let mut spec = Spec::new(Name::lossy("web"), kind.clone());
    let template = spec.template_mut();
    template.args = ["sh", "-c", if crashes { "exit 1" } else { "exec sleep 60" }].map(Into::into).into();
    template.env.extend(crashes.then(|| ("SIM".into(), "crash".into())));
    template.ports.insert(Name::lossy("http"), None);
    let assignment = Assignment {
        attempt: None,
        gpus: Vec::new(),
        fence: run.fence,
        workload: spec.name,
        replica: 0,
        template: spec.template,
        lease: None,
    };
    Launch {
        run,
        assignment,
        ports: Default::default(),
        lease: None,
        secrets: Default::default(),
        survived: false,
        isolation: moorline::Isolation::None,
        backends: Default::default(),
        volumes: Vec::new(),
    }
}

struct Task;

impl Runtime for Task {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        ctx.env("SIM").map_or(Ok(()), Err)?;
        ctx.stopped().await;
        Ok(())
    }
}

impl Machine {
    async fn news(&mut self) -> RuntimeEvent {
        self.next(|input| match input {
            Input::Runtime { event: RuntimeEvent::Measured { .. }, .. } => None,
            Input::Runtime { event, .. } => Some(event),
            _ => None,
        })
        .await
    }

    async fn ask(&mut self, command: RuntimeCommand) -> RuntimeEvent {
        self.runtime.submit(command);
        self.news().await
    }
}

async fn starts_and_stops(mut machine: Machine, kind: RuntimeKind) {
    let start = || RuntimeCommand::Start(launch(&kind, RUN, false));
    let started = machine.ask(start()).await;
    assert!(matches!(&started, RuntimeEvent::Started { run: RUN, ports } if ports["http"] > 0));
    assert_eq!(machine.ask(start()).await, started);
    for _ in 0..2 {
        let answer = machine.ask(RuntimeCommand::Stop { run: RUN, grace: GRACE }).await;
        assert!(matches!(answer, RuntimeEvent::Exited { run: RUN, .. }), "{answer:?}");
    }

    let again = RunId { restarts: 1, ..RUN };
    let answer = machine.ask(RuntimeCommand::Start(launch(&kind, again, true))).await;
    assert!(matches!(answer, RuntimeEvent::Started { run, .. } if run == again));
    assert!(
        matches!(machine.news().await, RuntimeEvent::Exited { run, exit } if run == again && !exit.is_success())
    );
    let answer = machine.ask(RuntimeCommand::ReadLogs { id: 9, fence: RUN.fence, offset: 0 }).await;
    assert_eq!(answer, RuntimeEvent::Logs { id: 9, chunk: Default::default() });
}

async fn processes_start_and_stop_idempotently(rig: &Rig) {
    starts_and_stops(rig.open("host").await, RuntimeKind::Process).await;
}

async fn tasks_start_and_stop_idempotently(rig: &Rig) {
    let (mut machine, kind) = (rig.open("host").await, RuntimeKind::Task(Name::lossy("sim"), None));
    if let Rig::Real(_) = rig {
        machine.runtime = Box::new(Embedded::with(machine.id, machine.inbox.clone(), kind.clone(), Task));
    }
    starts_and_stops(machine, kind).await;
}

async fn a_process_survives_its_host_and_is_adopted(rig: &Rig) {
    let start = || RuntimeCommand::Start(launch(&RuntimeKind::Process, RUN, false));
    let mut machine = rig.open("host").await;
    let started = machine.ask(start()).await;
    machine.close().await;

    let mut machine = rig.open("host").await;
    assert_eq!(machine.survivors, [Survivor::Running { run: RUN, lease: None }]);
    assert_eq!(machine.ask(start()).await, started);
    let exit = Exit::Signal(15);
    let answer = machine.ask(RuntimeCommand::Stop { run: RUN, grace: GRACE }).await;
    assert_eq!(answer, RuntimeEvent::Exited { run: RUN, exit: exit.clone() });
    machine.close().await;
    assert_eq!(rig.open("host").await.survivors, [Survivor::Ended { run: RUN, exit }]);
}

async fn a_lease_ends_a_process_and_a_renewal_puts_that_off(rig: &Rig) {
    let mut machine = rig.open("host").await;
    let now = (machine.clock)().mono;
    let [first, renewed] =
        [3, 4].map(|s| now + Duration::from_secs(s)).map(|at| LeaseEnd { stop_at: at, kill_at: at });
    machine
        .ask(RuntimeCommand::Start(Launch {
            lease: Some(first),
            ..launch(&RuntimeKind::Process, RUN, false)
        }))
        .await;
    let answer = machine.ask(RuntimeCommand::Renew { fence: RUN.fence, lease: renewed }).await;
    assert_eq!(answer, RuntimeEvent::Exited { run: RUN, exit: Exit::LeaseExpired });
    assert!((machine.clock)().mono >= renewed.stop_at);
}
