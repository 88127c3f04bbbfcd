//! One contract for each port, which its real and its simulated implementation must both keep.

mod log;
mod network;
mod replicated_log;
mod runtime;
mod store;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use moorline::ports::{self, Carrier, Clock, Inbox, Inputs, Log, Network, Port, Processes, Store};
use moorline::{Keeper, NodeId};
use moorline_kernel::LogStart;
use moorline_kernel::base::{Addr, Identity, Site};
use moorline_kernel::port::{Batch, Input, LogCommand, NetCommand, Records, RuntimeCommand, Survivor};
use moorline_sim::Cluster;

/// Makes two tests of each `async fn(&Rig)`.
macro_rules! on_both {
    ($($contract:ident),* $(,)?) => {$(
        mod $contract {
            #[tokio::test]
            async fn real() {
                let dir = tempfile::tempdir().unwrap();
                super::$contract(&super::Rig::Real(dir.path().into())).await;
            }

            #[test]
            fn simulated() {
                for seed in 0..10 {
                    moorline_sim::Cluster::run(seed, async |cluster| {
                        cluster.ignore_invariants();
                        super::$contract(&super::Rig::Simulated(cluster)).await
                    })
                    .unwrap();
                }
            }
        }
    )*};
}
use on_both;

const SITE: Site = Site(7);

enum Rig {
    Real(PathBuf),
    Simulated(Cluster),
}

/// A machine's ports, with the test in the kernel's place.
struct Machine {
    id: NodeId,
    addr: Addr,
    site: Site,
    carrier: Arc<dyn Carrier>,
    clock: Clock,
    inbox: Inbox,
    inputs: Inputs,
    unread: VecDeque<Input>,
    network: Box<dyn Port<NetCommand>>,
    log: Box<dyn Port<LogCommand>>,
    store: Box<dyn Port<Batch>>,
    records: Records,
    runtime: Box<dyn Port<RuntimeCommand>>,
    survivors: Vec<Survivor>,
}

impl Rig {
    /// Opens the machine of this name, as it was left. A name that starts with `c` founds a log.
    async fn open(&self, name: &str) -> Machine {
        let controller = name.starts_with('c');
        match self {
            Self::Real(root) => Self::open_real(root.join(name), name, controller).await,
            Self::Simulated(cluster) => {
                let (environment, (inbox, inputs), uplinks) = cluster.plug_in(name, controller).unwrap();
                Machine {
                    id: environment.identity.id(),
                    addr: uplinks.listening[0].parse().unwrap(),
                    site: environment.site,
                    carrier: uplinks.carrier,
                    clock: environment.clock,
                    inbox,
                    inputs,
                    unread: VecDeque::new(),
                    network: uplinks.network,
                    log: uplinks.log,
                    store: environment.store,
                    records: environment.records,
                    runtime: environment.processes,
                    survivors: environment.survivors,
                }
            }
        }
    }

    async fn open_real(dir: PathBuf, name: &str, controller: bool) -> Machine {
        if std::fs::create_dir(&dir).is_ok() {
            Store::create(&dir.join("store")).unwrap();
            if controller {
                Log::create(&dir.join("log"), 0).unwrap();
            }
        }
        let identity = Identity::from_secret(&std::array::from_fn(|at| name.as_bytes()[at % name.len()]));
        let ((inbox, inputs), id) = (ports::inbox(), identity.id());
        let listen = [Addr::parse_listen("127.0.0.1:0").unwrap()];
        let network = Network::start(&identity, SITE, &listen, &Default::default(), &inbox).await.unwrap();
        let (store, records) = Store::open(&dir.join("store"), inbox.clone()).unwrap();
        let keeper = Keeper::at(env!("CARGO_BIN_EXE_moorline-under-test"));
        let (runtime, survivors) =
            Processes::open(&dir, id, Some(keeper), Default::default(), inbox.clone()).await.unwrap();
        let start = dir.join("log").exists().then_some(LogStart {
            applied: Default::default(),
            founders: controller.then_some(id).into_iter().collect(),
            joining: false,
        });
        let log = Box::new(Log::start(&dir.join("log"), id, start, inbox.clone()).await.unwrap());
        Machine {
            id,
            addr: network.listening()[0].parse().unwrap(),
            site: SITE,
            carrier: network.carrier(),
            clock: Arc::new(ports::now),
            inbox,
            inputs,
            unread: VecDeque::new(),
            network: Box::new(network),
            log,
            store: Box::new(store),
            records,
            runtime: Box::new(runtime),
            survivors,
        }
    }
}

impl Machine {
    /// The first input that `pick` takes. The others stay, in order.
    async fn next<T>(&mut self, pick: impl Fn(Input) -> Option<T>) -> T {
        loop {
            if let Some((at, found)) =
                self.unread.iter().enumerate().find_map(|(at, i)| Some((at, pick(i.clone())?)))
            {
                self.unread.remove(at);
                return found;
            }
            let input = tokio::time::timeout(Duration::from_secs(30), self.inputs.next()).await;
            self.unread.extend(input.unwrap_or_else(|_| panic!("nothing more came after {:?}", self.unread)));
        }
    }

    async fn close(self) {
        self.network.close().await;
        self.log.close().await;
        self.runtime.close().await;
        self.store.close().await;
    }
}
