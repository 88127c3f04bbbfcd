//! Runs an operator's command beside an instance, under a keeper of its own, and carries its input and output.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::ExecOrder;
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{CodePolicy, Exit, Fence};
use moorline_kernel::port::Launch;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use super::keeper::descriptors;
use super::keeper::launch_spec::{Attached, LaunchSpec};
use super::keeper::protocol::{FromKeeper, ToKeeper};
use super::link::{Link, Spawned};
use super::running::Running;
use super::site::Site;
use super::standard_files::{End, Ends};
use super::watcher::Order;
use crate::client::exec::{FromCommand, PIECE, ToCommand};
use crate::mesh::{self, Accesses, Pipe, StreamHandler};
use crate::sys::blocking;

/// Commands at once, on one host.
const COMMANDS: usize = 64;
const IDLE: Duration = Duration::from_secs(2);
/// How long the caller has to take the exit status and hang up.
const LINGER: Duration = Duration::from_secs(30);
/// Pieces that are still read once the command has ended. Something that it has left behind may write without end.
const LAST_PIECES: usize = 64;

pub(super) struct Execs {
    node: NodeId,
    site: Arc<Site>,
    code: CodePolicy,
    accesses: Accesses,
    runs: Mutex<BTreeMap<Fence, Target>>,
    places: tokio::sync::Semaphore,
}

/// A run that commands can join.
#[derive(Clone)]
pub(super) struct Target {
    pub launch: Arc<Launch>,
    pub running: Arc<OnceLock<Arc<Running>>>,
    /// Closed when the run ends.
    pub orders: mpsc::UnboundedSender<Order>,
}

impl Execs {
    pub fn new(node: NodeId, site: Arc<Site>, code: CodePolicy, accesses: Accesses) -> Self {
        Self {
            node,
            site,
            code,
            accesses,
            runs: Mutex::default(),
            places: tokio::sync::Semaphore::new(COMMANDS),
        }
    }

    pub fn add(&self, target: Target) {
        self.runs.lock().insert(target.launch.run.fence, target);
    }

    pub fn remove(&self, fence: Fence) {
        self.runs.lock().remove(&fence);
    }

    async fn start(&self, peer: NodeId, order: ExecOrder) -> Result<(Link, Ends, Target), Error> {
        if peer != self.node && !self.accesses.of(self.node)?.controllers.contains(&peer) {
            return Err(ErrorCode::Forbidden.with("only a controller can have a command run here"));
        }
        self.code.check_exec()?;
        let target = self.runs.lock().get(&order.fence).filter(|target| !target.orders.is_closed()).cloned();
        let Some((running, target)) = target.and_then(|target| Some((target.running.get()?.clone(), target)))
        else {
            return Err(ErrorCode::Conflict.with(format!("instance {} is not running", order.fence)));
        };
        let failed = |why: &dyn std::fmt::Display| {
            ErrorCode::Failed.with(format!("the command cannot be started: {why}"))
        };
        let (site, launch) = (self.site.clone(), target.launch.clone());
        let spawned = blocking(move || spawn(&site, &launch, &running, order)).await;
        let (keeper, launch_spec, ours) = spawned.map_err(|error| failed(&error))?;
        let ends = Ends::new(ours, launch_spec.attached == Some(Attached::Terminal))
            .map_err(|error| failed(&error))?;
        Ok((Link::begin(keeper, launch_spec).await.map_err(|exit| failed(&exit))?, ends, target))
    }
}

/// Returns this side's ends of the command's three files too. This blocks.
fn spawn(
    site: &Site,
    launch: &Launch,
    running: &Running,
    order: ExecOrder,
) -> io::Result<(Spawned, LaunchSpec, [OwnedFd; 3])> {
    if order.command.is_empty() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut launch_spec = site.beside(launch, running)?;
    let program = &mut launch_spec.program;
    program.args = order.command;
    program.env.extend(order.terminal.as_ref().map(|terminal| ("TERM".into(), terminal.kind.clone().into())));
    let (ours, theirs) = super::standard_files::open(order.terminal.as_ref(), program.uid())?;
    launch_spec.attached = Some(if order.terminal.is_some() { Attached::Terminal } else { Attached::Pipes });
    let (near, far) = UnixStream::pair()?;
    descriptors::send(&near, &[0], &theirs)?;
    Ok((site.spawn(order.fence, Some(far.into()))?, launch_spec, ours))
}

impl StreamHandler for Execs {
    fn serve(&self, peer: NodeId, request: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let StreamRequest::Exec(order) = request else { return };
            let place = self.places.try_acquire();
            let started = match place {
                Ok(_) => self.start(peer, order).await,
                Err(_) => {
                    Err(ErrorCode::Busy.with(format!("its host runs {COMMANDS} such commands already")))
                }
            };
            let _ = mesh::send(&mut pipe, &started.as_ref().map(drop)).await;
            let (mut reader, mut writer) = tokio::io::split(pipe);
            let Ok((mut link, Ends { input, outputs }, target)) = started else {
                let _ = tokio::time::timeout(LINGER, mesh::receive::<ToCommand>(&mut reader)).await;
                return;
            };
            let output = async {
                pass_output(&mut writer, &mut link, outputs, &target).await?;
                tokio::time::sleep(LINGER).await;
                io::Result::Ok(())
            };
            tokio::select! {
                _ = pass_input(&mut reader, input) => {}
                _ = output => {}
            }
            // A keeper that loses its link kills the command.
            link.finish();
        })
    }
}

/// Returns when the caller has hung up.
async fn pass_input(caller: &mut (impl AsyncRead + Unpin), input: End) -> io::Result<()> {
    let mut input = Some(input);
    loop {
        match (mesh::receive(caller).await?, &input) {
            (ToCommand::Input(bytes), Some(end)) => _ = end.write_all(&bytes).await,
            (ToCommand::Resize { columns, rows }, Some(end)) => end.resize(columns, rows),
            (ToCommand::EndOfInput, Some(end)) => {
                end.finish().await;
                input = None;
            }
            (_, None) => {}
        }
    }
}

/// Returns once the exit has been sent.
async fn pass_output(
    caller: &mut (impl AsyncWrite + Unpin),
    link: &mut Link,
    mut outputs: [Option<End>; 2],
    target: &Target,
) -> io::Result<()> {
    let frame = |which: usize, bytes| {
        if which == 0 { FromCommand::Stdout(bytes) } else { FromCommand::Stderr(bytes) }
    };
    let read = async |end: &Option<End>| match end {
        Some(end) => end.read(PIECE).await,
        None => std::future::pending().await,
    };
    // Sending waits for the caller, and the command must not outlive its instance meanwhile.
    let exit = async {
        let mut is_stopping = false;
        loop {
            tokio::select! {
                news = link.next() => match news {
                    Some(FromKeeper::Exited(_)) if is_stopping => return Exit::failed("its instance has ended"),
                    Some(FromKeeper::Exited(exit)) => return exit,
                    Some(_) => {}
                    None => return Exit::Lost,
                },
                () = target.orders.closed(), if !is_stopping => {
                    is_stopping = true;
                    link.send(&ToKeeper::Stop { grace: Duration::ZERO }).await;
                }
            }
        }
    };
    let (ended, mut has_ended) = tokio::sync::oneshot::channel();
    let copy = async {
        loop {
            let (which, bytes) = tokio::select! {
                _ = &mut has_ended => break,
                bytes = read(&outputs[0]) => (0, bytes),
                bytes = read(&outputs[1]) => (1, bytes),
                () = tokio::time::sleep(IDLE) => {
                    mesh::send(caller, &FromCommand::Idle).await?;
                    continue;
                }
            };
            match bytes {
                Some(bytes) => mesh::send(caller, &frame(which, bytes)).await?,
                None => outputs[which] = None,
            }
        }
        for (which, end) in outputs.iter().enumerate() {
            for bytes in std::iter::from_fn(|| end.as_ref()?.read_now(PIECE)).take(LAST_PIECES) {
                mesh::send(caller, &frame(which, bytes)).await?;
            }
        }
        io::Result::Ok(())
    };
    let exit = async {
        let exit = exit.await;
        let _ = ended.send(());
        Ok(exit)
    };
    let (exit, ()) = tokio::try_join!(exit, copy)?;
    mesh::send(caller, &FromCommand::Exited(exit)).await
}
