//! Ports on loopback that lead to other workloads, for processes, which cannot open streams themselves.

use std::collections::BTreeMap;
use std::io;

use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use moorline_kernel::access::{Access, Credential};
use moorline_kernel::base::{Error, Name, NodeId};
use moorline_kernel::model::{Assignment, Fence, Ports, RuntimeKind, Target, Template};
use moorline_kernel::port::{Launch, RuntimeCommand};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::stream::End;
use super::{Mesh, Source, Stream};
use crate::sys::Task;

/// Connections through one listening socket. Further ones wait to be accepted.
const CONNECTIONS: usize = 4096;

/// The driver's part of the mesh. Dropping it ends every stream.
pub(crate) struct LocalProxies {
    mesh: Mesh,
    open: BTreeMap<(NodeId, Fence, Name), (u16, Task)>,
    gateway: Option<Task>,
    /// The processes that have been given the way into the gateway.
    entrusted: BTreeMap<Fence, Credential>,
}

impl LocalProxies {
    pub fn new(mesh: Mesh) -> Self {
        Self { mesh, open: BTreeMap::new(), gateway: None, entrusted: BTreeMap::new() }
    }

    /// Opens an instance's local proxies before it starts, and puts their numbers among its ports.
    pub fn prepare(&mut self, host: NodeId, launch: &mut Launch) {
        let workload = launch.assignment.workload.clone();
        let template = launch.assignment.template.clone();
        let source = Source { host, fence: launch.run.fence, workload, template: template.clone() };
        for (name, target) in held_by_the_node(&template) {
            let known = self.open.get(&(host, source.fence, name.clone())).map(|(port, _)| *port);
            launch
                .ports
                .extend(known.or_else(|| self.open(&source, &name, target, 0)).map(|port| (name, port)));
        }
    }

    fn open(&mut self, source: &Source, name: &Name, target: &Target, port: u16) -> Option<u16> {
        let (listeners, port) = self.bind(port, &format_args!("`{}` to `{target}`", source.workload))?;
        let serving = serve(&self.mesh, source.clone(), target.clone(), listeners);
        self.open.insert((source.host, source.fence, name.clone()), (port, serving));
        Some(port)
    }

    fn bind(&self, port: u16, what: &dyn std::fmt::Display) -> Option<(Vec<TcpListener>, u16)> {
        let bind = || -> io::Result<_> {
            let bound = crate::sys::loopback::bind(port)?;
            Ok((adopt(bound.listeners)?, bound.port))
        };
        self.mesh
            .0
            .sockets
            .then(bind)?
            .inspect_err(|error| tracing::warn!(port, %error, "cannot open the port for {what}"))
            .ok()
    }

    pub fn distrust(&self, host: NodeId) {
        self.mesh.0.access_table.distrust(host);
    }

    /// Takes a host's new access. Returns what the process runtime is to be told.
    pub fn follow(&mut self, host: NodeId, access: &Arc<Access>) -> Vec<RuntimeCommand> {
        self.open.retain(|(owner, fence, _), _| *owner != host || access.tenants.contains_key(fence));
        for (fence, tenant) in &access.tenants {
            for (name, target) in held_by_the_node(&tenant.template) {
                // An instance that outlived the node's last start still has the numbers from then.
                if let Some(&port) = tenant.ports.get(&name)
                    && self.open.get(&(host, *fence, name.clone())).is_none_or(|(open, _)| *open != port)
                    && let Some(source) = Source::of(host, access, *fence)
                {
                    self.open(&source, &name, target, port);
                }
            }
        }
        if access.ingress.is_some()
            && self.gateway.is_none()
            && let Some((listeners, port)) = self.bind(0, &"the ingress")
        {
            let mesh = self.mesh.clone();
            mesh.0.gateway_port.get_or_init(|| port);
            self.gateway =
                Some(Task::spawn(accept_each(listeners, move |socket| mesh.clone().tunnel(socket))));
        }
        self.mesh.0.access_table.post(host, access.clone());
        if host == self.mesh.0.me { self.entrust(access) } else { Vec::new() }
    }

    fn entrust(&mut self, access: &Access) -> Vec<RuntimeCommand> {
        let Some(&port) = self.mesh.0.gateway_port.get() else { return Vec::new() };
        let mut due = BTreeMap::new();
        for (fence, tenant) in
            access.tenants.iter().filter(|(_, tenant)| tenant.template.runtime == RuntimeKind::Process)
        {
            due.extend(
                access
                    .ingress
                    .iter()
                    .filter(|(name, _)| *name == tenant.workload)
                    .map(|(_, credential)| (*fence, credential.clone())),
            );
        }
        let had = std::mem::replace(&mut self.entrusted, due);
        let taken =
            had.keys().filter(|fence| !self.entrusted.contains_key(fence)).map(|fence| (*fence, None));
        let given = self.entrusted.iter().filter(|(fence, credential)| had.get(fence) != Some(credential));
        let all = taken.chain(given.map(|(fence, credential)| (*fence, Some((port, credential.clone())))));
        all.map(|(fence, gateway)| RuntimeCommand::Entrust { fence, gateway }).collect()
    }
}

impl Drop for LocalProxies {
    fn drop(&mut self) {
        self.mesh.0.access_table.close();
        self.mesh.0.listeners.lock().clear();
        // The handlers hold the mesh in turn.
        let handlers = std::mem::take(&mut *self.mesh.0.handlers.lock());
        let process_calls = self.mesh.0.process_calls.lock().take();
        drop((handlers, process_calls));
    }
}

/// Those of a process are held by its keeper, so that they stay open while the node restarts.
fn held_by_the_node(template: &Template) -> impl Iterator<Item = (Name, &Target)> {
    template
        .local_proxies()
        .filter_map(|(name, target)| Some((name, target?)))
        .filter(|_| template.runtime != RuntimeKind::Process)
}

/// Serves a process's local proxies on the listeners that its keeper has `lent`. A keeper of release 1 has none, so its
/// ports are opened here.
#[cfg(unix)]
pub(crate) fn serve_proxies(
    mesh: &Mesh,
    Assignment { fence, workload, template, .. }: &Assignment,
    ports: &Ports,
    mut lent: BTreeMap<Name, Vec<std::net::TcpListener>>,
) -> Vec<Task> {
    let source =
        Source { host: mesh.0.me, fence: *fence, workload: workload.clone(), template: template.clone() };
    let mut serving = Vec::new();
    for (name, target) in template.local_proxies() {
        let Some(&port) = ports.get(&name) else { continue };
        let open = || crate::sys::loopback::bind(port).map(|bound| bound.listeners);
        match lent.remove(&name).filter(|lent| !lent.is_empty()).map_or_else(open, Ok).and_then(adopt) {
            Ok(listeners) => serving.push(match target {
                Some(target) => serve(mesh, source.clone(), target.clone(), listeners),
                None => serve_calls(mesh.clone(), *fence, listeners),
            }),
            Err(error) => tracing::warn!(port, %error, "cannot open the port `{name}` of `{workload}`"),
        }
    }
    serving
}

#[cfg(unix)]
fn serve_calls(mesh: Mesh, fence: Fence, listeners: Vec<TcpListener>) -> Task {
    Task::spawn(async move {
        // A surviving process is found before the node can answer it.
        let handler = loop {
            if let Some(handler) = mesh.0.process_calls.lock().clone() {
                break handler;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        };
        accept_each(listeners, move |socket| handler(fence, Box::new(socket))).await
    })
}

fn adopt(listeners: Vec<std::net::TcpListener>) -> io::Result<Vec<TcpListener>> {
    let adopt = |listener: std::net::TcpListener| {
        listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))
    };
    listeners.into_iter().map(adopt).collect()
}

fn serve(mesh: &Mesh, source: Source, target: Target, listeners: Vec<TcpListener>) -> Task {
    let mesh = mesh.clone();
    let connect = move || {
        let mesh = mesh.clone();
        let source = source.clone();
        let target = target.clone();
        async move { mesh.connect_from(&source, &target, None).await }
    };
    Task::spawn(forward(listeners, connect))
}

/// Joins each connection to a stream of its own. One for which there is none is reset.
pub(crate) async fn forward<F: Future<Output = Result<Stream, Error>> + Send + 'static>(
    listeners: Vec<TcpListener>,
    connect: impl Fn() -> F,
) {
    accept_each(listeners, move |socket| {
        let connecting = connect();
        async move {
            match connecting.await {
                Ok(stream) => stream.splice(socket).await,
                Err(error) => {
                    tracing::warn!("{error}");
                    socket.reset_on_drop(true);
                }
            }
        }
    })
    .await
}

/// Serves each connection on a task of its own, for ever. Dropping the future ends them all.
async fn accept_each<F: Future<Output = ()> + Send + 'static>(
    listeners: Vec<TcpListener>,
    serve: impl Fn(TcpStream) -> F,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            (accepted, ..) = select_all(listeners.iter().map(|listener| Box::pin(listener.accept()))), if connections.len() < CONNECTIONS => match accepted {
                Ok((socket, _)) => {
                    let _ = socket.set_nodelay(true);
                    connections.spawn(serve(socket));
                }
                // Most likely out of descriptors, which passes.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}
