//! The log port: openraft on redb, with this node as its only voter.

mod format;
mod machine;
mod storage;

use std::collections::BTreeSet;
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::port::{Input, LogCommand, LogEvent};
use openraft::error::{InstallSnapshotError, RPCError, RaftError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{Config, EmptyNode, Raft, RaftNetwork, RaftNetworkFactory, ServerState, SnapshotPolicy};
use tokio::sync::mpsc;

use self::format::Voter;
use self::machine::Machine;
use self::storage::Storage;
use crate::ports::{Inbox, Port, Task, blocking};
use crate::state_dir;

/// Entries that gather before the log is compacted.
const COMPACT_EVERY: u64 = 256;

openraft::declare_raft_types!(Types: D = Vec<u8>, R = (), NodeId = Voter, Node = EmptyNode);

/// The ledger's log.
#[derive(Debug)]
pub struct Log {
    commands: mpsc::UnboundedSender<LogCommand>,
    task: Task,
}

impl Log {
    /// Makes an empty log. This blocks.
    pub fn create(path: &Path) -> Result<(), Error> {
        Storage::create(path)
    }

    /// Opens a log that exists. The store must hold the ledger as of `applied`, an index within it.
    pub async fn open(path: &Path, me: NodeId, applied: u64, inbox: Inbox) -> Result<Self, Error> {
        let failed = |error: &dyn std::fmt::Display| state_dir::damaged(path, error);
        let owned = path.to_owned();
        let storage = blocking(move || Storage::open(&owned)).await?;
        let machine = Machine::new(storage.clone(), inbox.clone()).map_err(|error| failed(&error))?;
        let last = storage.last_index().map_err(|error| failed(&error))?;
        if applied > last || applied < machine.compacted() {
            return Err(failed(&format_args!("it does not continue from {} beside it", state_dir::STORE)));
        }
        let config = Config {
            cluster_name: "moorline".into(),
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: 0,
            // A lone voter has nobody to send heartbeats to, and holds its election below.
            enable_tick: false,
            ..Config::default()
        };
        let me = Voter(*me.as_bytes());
        let raft = Raft::new(me, Arc::new(config), Alone, storage.clone(), machine.clone()).await;
        let raft = raft.map_err(|error| failed(&error))?;
        if !raft.is_initialized().await.map_err(|error| failed(&error))? {
            raft.initialize(BTreeSet::from([me])).await.map_err(|error| failed(&error))?;
        } else if !raft
            .with_raft_state(|state| state.server_state.is_leader())
            .await
            .map_err(|e| failed(&e))?
        {
            raft.trigger().elect().await.map_err(|error| failed(&error))?;
        }
        let (commands, queue) = mpsc::unbounded_channel();
        let what = format!("cannot write to {}", path.display());
        let task = Task::spawn(async move {
            if let Err(error) = serve(&raft, &machine, queue, &inbox).await {
                inbox.send(Input::Log(LogEvent::Failed(ErrorCode::Io.with(format!("{what}: {error}")))));
            }
            let _ = raft.shutdown().await;
            blocking(move || storage.close()).await;
        });
        Ok(Self { commands, task })
    }
}

async fn serve(
    raft: &Raft<Types>,
    machine: &Machine,
    mut commands: mpsc::UnboundedReceiver<LogCommand>,
    inbox: &Inbox,
) -> Result<(), openraft::error::Fatal<Voter>> {
    let mut metrics = raft.metrics();
    metrics.mark_changed();
    let mut leading = None;
    loop {
        tokio::select! {
            biased;
            command = commands.recv() => match command {
                None => return Ok(()),
                Some(LogCommand::Propose(bytes)) => drop(raft.client_write_ff(bytes).await?),
                Some(LogCommand::Confirm { id, term }) => {
                    let confirmed = raft.get_read_log_id().await.is_ok() && metrics.borrow().current_term == term;
                    inbox.send(Input::Log(LogEvent::Confirmed { id, leading: confirmed }));
                }
                Some(LogCommand::Compact { index }) if index >= machine.compacted() + COMPACT_EVERY => {
                    machine.allow_compaction(index);
                    raft.trigger().snapshot().await?;
                }
                Some(LogCommand::Compact { .. }) => {}
            },
            changed = metrics.changed() => {
                let metrics = metrics.borrow_and_update();
                metrics.running_state.clone()?;
                changed.map_err(|_| openraft::error::Fatal::Stopped)?;
                let term = (metrics.state == ServerState::Leader).then_some(metrics.current_term);
                if std::mem::replace(&mut leading, term) != term {
                    let leader = metrics.current_leader.and_then(|voter| NodeId::from_bytes(voter.0).ok());
                    inbox.send(Input::Log(term.map_or(LogEvent::Following { leader }, |term| LogEvent::Leading { term })));
                }
            }
        }
    }
}

impl Port<LogCommand> for Log {
    fn submit(&mut self, command: LogCommand) {
        let _ = self.commands.send(command);
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let Self { mut task, .. } = *self;
        Box::pin(async move { drop((&mut task.0).await) })
    }
}

/// The network of a log with one voter, which openraft never uses.
struct Alone;

type Rpc<T, E = RaftError<Voter>> = Result<T, RPCError<Voter, EmptyNode, E>>;

fn no_peer() -> Unreachable {
    Unreachable::new(&std::io::Error::other("this log has one voter"))
}

impl RaftNetworkFactory<Types> for Alone {
    type Network = Self;

    async fn new_client(&mut self, _: Voter, _: &EmptyNode) -> Self {
        Self
    }
}

impl RaftNetwork<Types> for Alone {
    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<Voter>> {
        Err(no_peer().into())
    }

    async fn install_snapshot(
        &mut self,
        _: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Rpc<InstallSnapshotResponse<Voter>, RaftError<Voter, InstallSnapshotError>> {
        Err(no_peer().into())
    }

    async fn vote(&mut self, _: VoteRequest<Voter>, _: RPCOption) -> Rpc<VoteResponse<Voter>> {
        Err(no_peer().into())
    }
}
