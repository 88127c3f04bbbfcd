//! Putting a real node on a simulated machine, and starting it again after a fault.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};

use moorline::ports::{self, Environment, Found, Inbox, Inputs, Simulation, Uplinks};
use moorline::{Error, ErrorCode, Node, NodeBuilder, Plane};
use moorline_kernel::model::Facts;
use moorline_kernel::port::Effect;
use parking_lot::Mutex;

use super::carrier::Pipes;
use super::plug::Plug;
use super::processes::Processes;
use super::shared::Shared;
use crate::{Action, Aim};

thread_local! {
    /// The next port to hand out. A run has its thread to itself.
    static NEXT_PORT: AtomicU16 = const { AtomicU16::new(0) };
}

pub(super) type Program = Arc<dyn Fn() -> NodeBuilder + Send + Sync>;

pub(super) struct Machines {
    shared: Arc<Shared>,
    processes: Arc<Processes>,
    supervised: Mutex<BTreeMap<String, Supervised>>,
    memory_is_short: Mutex<BTreeMap<String, Arc<AtomicBool>>>,
}

struct Supervised {
    program: Program,
    node: Option<Node>,
    /// Of its latest start.
    plane: Plane,
}

impl Machines {
    pub fn new(shared: Arc<Shared>, processes: Arc<Processes>) -> Self {
        NEXT_PORT.with(|port| port.store(0, Ordering::Relaxed));
        Self { shared, processes, supervised: Mutex::default(), memory_is_short: Mutex::default() }
    }

    pub async fn start(&self, name: &str, builder: NodeBuilder) -> Result<Node, Error> {
        let (environment, inbox, uplinks) = self.plug_in(name, builder.is_controller())?;
        let (node, life) = self.life_of(name);
        let started =
            self.processes.add(node, life).spawn(builder.start_in(environment, inbox, uplinks)).await;
        let started = started.unwrap_or_else(|_| {
            Err(Error::new(ErrorCode::NotRunning, format!("`{name}` crashed as it started")))
        });
        if started.is_err() && self.life_of(name).1 == life {
            self.shared.world().act(&Action::Crash { node: name.into(), aim: Aim::Now });
        }
        started
    }

    fn life_of(&self, name: &str) -> (usize, u64) {
        let world = self.shared.catch_up();
        let node = world.node(name);
        (node, world.machines()[node].life())
    }

    pub async fn supervise(&self, name: &str, program: Program) -> Result<Plane, Error> {
        let node = self.start(name, program()).await?;
        let plane = node.plane();
        self.supervised
            .lock()
            .insert(name.into(), Supervised { program, node: Some(node), plane: plane.clone() });
        Ok(plane)
    }

    pub fn supervised(&self) -> Vec<String> {
        self.supervised.lock().keys().cloned().collect()
    }

    fn with<T>(&self, name: &str, act: impl FnOnce(&mut Supervised) -> T) -> T {
        act(self
            .supervised
            .lock()
            .get_mut(name)
            .unwrap_or_else(|| panic!("no node is supervised as `{name}`")))
    }

    pub fn plane(&self, name: &str) -> Plane {
        self.with(name, |supervised| supervised.plane.clone())
    }

    /// Nothing, if it is being stopped already.
    pub fn take_node(&self, name: &str) -> Option<Node> {
        self.with(name, |supervised| supervised.node.take())
    }

    /// Does nothing if it is up.
    pub async fn restart(&self, name: &str) -> Result<(), Error> {
        let is_up = {
            let mut world = self.shared.catch_up();
            let node = world.node(name);
            world.call_off_crash(node);
            world.machines()[node].is_up()
        };
        if is_up {
            Ok(())
        } else {
            self.supervise(name, self.with(name, |supervised| supervised.program.clone())).await.map(drop)
        }
    }

    pub fn memory_is_short(&self, name: &str) -> Arc<AtomicBool> {
        self.memory_is_short.lock().entry(name.into()).or_default().clone()
    }

    /// The programs may hold the cluster.
    pub fn clear(&self) {
        let supervised = std::mem::take(&mut *self.supervised.lock());
        drop(supervised);
    }

    pub fn plug_in(
        &self,
        name: &str,
        controller: bool,
    ) -> Result<(Environment, (Inbox, Inputs), Uplinks), Error> {
        let mut world = self.shared.world();
        let conflict =
            |why: &str| Err(Error::new(ErrorCode::Conflict, format!("cannot start `{name}`: {why}")));
        let node = match world.scene().names.get(name).map(|node| (*node, &world.machines()[*node])) {
            Some((_, machine)) if machine.is_up() => return conflict("it is running"),
            Some((_, machine)) if machine.is_founder() != controller => {
                return conflict("its role is stored");
            }
            Some((node, _)) => node,
            None if controller && world.scene().log.voters().next().is_some() => {
                return conflict("a cluster has one founder; add further controllers");
            }
            None => {
                name.parse::<moorline_kernel::base::Addr>().map(|_| world.add_machine(name, controller))?
            }
        };
        let (inbox, inputs) = ports::inbox();
        world.start_driver(node, inbox.clone());
        let entropy = world.entropy();
        let shared = self.shared.clone();
        let machine = &world.machines()[node];
        let plug = Plug::new(self.shared.clone(), node, machine.life());
        let host = machine.id();
        let environment = Environment {
            identity: machine.identity().clone(),
            site: machine.site(),
            entropy,
            clock: Arc::new(move || shared.read_clock(node)),
            machine: Facts {
                runtimes: Default::default(),
                labels: Default::default(),
                gpus: Vec::new(),
                ..machine.facts().clone()
            },
            sampler: Box::new(|_| {}),
            pick_port: |previous| {
                Ok(previous.unwrap_or_else(|| {
                    40_000 + NEXT_PORT.with(|port| port.fetch_add(1, Ordering::Relaxed)) % 20_000
                }))
            },
            records: machine.disk.records().clone(),
            store: plug.port(true, Effect::Store),
            processes: plug.port(false, move |command| Effect::Runtime { host, command }),
            survivors: machine.runtime.survivors(),
            memory_is_short: self.memory_is_short(name),
            simulation: Some(Simulation {
                simulator: Arc::new(plug.clone()),
                blobs: plug.port(false, Effect::Blob),
                found: Found {
                    packages: machine.blob_store.packages().to_vec(),
                    blobs: machine.blob_store.blobs().iter().copied().collect(),
                    holdings: machine.volumes.holdings(),
                },
            }),
        };
        let uplinks = Uplinks {
            network: plug.port(false, Effect::Net),
            listening: vec![format!("/dns/{name}/tcp/7420")],
            log: plug.port(false, Effect::Log),
            carrier: Arc::new(Pipes::new(self.shared.clone(), node)),
        };
        Ok((environment, (inbox, inputs), uplinks))
    }
}
