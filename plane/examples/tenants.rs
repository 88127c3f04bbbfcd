//! A counter for each of 10,000 tenants, on three identical processes behind axum.
//!
//! `cargo run --example tenants` starts the three, puts them under load, kills one, rolls the other two, and exits with 0 only
//! if every increment that was acknowledged is counted exactly once. [`serve`] is the service; the rest is that trial.

use std::num::NonZeroU64;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{Method, Request, StatusCode};
use axum::routing::{get, post};
use futures::future::join_all;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use moorline::{Actor, ActorContext, ActorType, BoxError, CallError, Node, Plane, Workload};
use tokio::time::{sleep, timeout};

/// Adds so much, and answers with the count.
const TENANT: ActorType<u64, u64> = ActorType::new("tenant");

struct Tenant(u64);

impl Tenant {
    async fn activate(ctx: ActorContext) -> Result<Self, BoxError> {
        Ok(Self(ctx.state().get("count").await?.unwrap_or(0)))
    }
}

impl Actor for Tenant {
    type Request = u64;
    type Reply = u64;

    async fn call(&mut self, ctx: &ActorContext, more: u64) -> Result<u64, BoxError> {
        if more > 0 {
            self.0 += more;
            ctx.state().put("count", &self.0).await?;
        }
        Ok(self.0)
    }
}

fn respond(result: Result<u64, CallError>) -> Result<String, (StatusCode, String)> {
    result
        .map(|count| count.to_string())
        .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
}

async fn serve(dir: &str, listen: &str, http: &str) -> Result<(), BoxError> {
    let node = Node::member(dir)
        .members(std::env::var("MEMBERS")?.split(','))
        .cluster_secret(std::env::var("SECRET")?)
        .listen(listen)
        .actor(TENANT, Tenant::activate)
        .admin_socket()
        .start()
        .await?;
    node.plane().apply(Workload::actors(TENANT).shards(256)).await?;

    let read = async |State(plane): State<Plane>, Path(tenant): Path<String>| {
        respond(plane.actor(TENANT, tenant).call(&0).await)
    };
    let add = async |State(plane): State<Plane>, Path((tenant, id)): Path<(String, String)>| {
        respond(plane.actor(TENANT, tenant).with_id(id).call(&1).await)
    };
    let front = Router::new()
        .route("/{tenant}", get(read))
        .route("/{tenant}/{id}", post(add))
        .with_state(node.plane());
    // It runs until its standard input ends.
    let (stop, asked_to_stop) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| stop.send(std::io::read_to_string(std::io::stdin())));
    let listener = tokio::net::TcpListener::bind(http).await?;
    axum::serve(listener, front).with_graceful_shutdown(async { drop(asked_to_stop.await) }).await?;
    Ok(node.hand_over().await?)
}

const CLIENTS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(600);

/// One of the three processes.
struct Machine {
    command: Command,
    process: Child,
}

impl Machine {
    async fn wait(&mut self) -> Result<bool, BoxError> {
        loop {
            match self.process.try_wait()? {
                Some(status) => return Ok(status.success()),
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

/// The clients, with what they have been told.
struct Load {
    tenants: u64,
    client: Client<HttpConnector, Body>,
    fronts: Vec<String>,
    sent: AtomicU64,
    acknowledged: Vec<AtomicU64>,
    is_over: AtomicBool,
}

impl Load {
    /// Tries one front after another, as a load balancer would.
    async fn ask(&self, method: Method, path: &str, first: u64) -> u64 {
        for front in self.fronts.iter().cycle().skip(first as usize % self.fronts.len()) {
            let answer = async {
                let request = Request::builder()
                    .method(&method)
                    .uri(format!("http://{front}/{path}"))
                    .body(Body::empty())?;
                let body = self.client.request(request).await?.collect().await?.to_bytes();
                Ok::<u64, BoxError>(str::from_utf8(&body)?.parse()?)
            };
            match answer.await {
                Ok(count) => return count,
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
        unreachable!("the fronts go round for ever")
    }

    async fn add_until_over(&self) {
        while !self.is_over.load(Relaxed) {
            let id = self.sent.fetch_add(1, Relaxed);
            self.ask(Method::POST, &format!("{}/{id}", id % self.tenants), id).await;
            self.acknowledged[(id % self.tenants) as usize].fetch_add(1, Relaxed);
        }
    }

    async fn let_pass(&self, increments: u64) {
        let goal = self.sent.load(Relaxed) + increments;
        while self.sent.load(Relaxed) < goal {
            sleep(Duration::from_millis(20)).await;
        }
    }
}

async fn disturb(machines: &mut [Machine], load: &Load) -> Result<(), BoxError> {
    load.let_pass(load.tenants).await;
    for (number, machine) in machines.iter_mut().enumerate() {
        let began = Instant::now();
        if number == 0 {
            machine.process.kill()?;
            machine.wait().await?;
            load.let_pass(load.tenants / 10).await;
            println!("killed one; the load went on after {:.1?}", began.elapsed());
        } else {
            drop(machine.process.stdin.take());
            machine.wait().await?.then_some(()).ok_or("a process failed as it stopped")?;
            println!("rolled one in {:.1?}", began.elapsed());
        }
        machine.process = machine.command.spawn()?;
        while tokio::net::TcpStream::connect(&load.fronts[number]).await.is_err() {
            sleep(Duration::from_millis(20)).await;
        }
        load.let_pass(load.tenants / 5).await;
    }
    Ok(())
}

async fn trial(tenants: u64) -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    // Each process has an address of its own on loopback. These ports stay taken on 127.0.0.1, so nothing else is given them.
    let held = [std::net::TcpListener::bind("127.0.0.1:0")?, std::net::TcpListener::bind("127.0.0.1:0")?];
    let addresses = |port| Vec::from_iter((2..5).map(|host| format!("127.0.0.{host}:{port}")));
    let members = addresses(held[0].local_addr()?.port());
    let fronts = addresses(held[1].local_addr()?.port());
    let secret = Node::new_cluster_secret()?;
    let mut machines = Vec::new();
    for (listen, http) in members.iter().zip(&fronts) {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(dir.path().join(machines.len().to_string())).args([listen, http]).stdin(Stdio::piped());
        command.env("MEMBERS", members.join(",")).env("SECRET", &secret);
        machines.push(Machine { process: command.spawn()?, command });
    }

    let load = Load {
        tenants,
        client: Client::builder(TokioExecutor::new()).build_http(),
        fronts,
        sent: AtomicU64::new(0),
        acknowledged: (0..tenants).map(|_| AtomicU64::new(0)).collect(),
        is_over: AtomicBool::new(false),
    };
    let disturbed = async {
        let result = disturb(&mut machines, &load).await;
        load.is_over.store(true, Relaxed);
        result
    };
    tokio::try_join!(disturbed, async { Ok(join_all((0..CLIENTS).map(|_| load.add_until_over())).await) })?;

    let is_wrong = async |tenant: u64| {
        load.ask(Method::GET, &tenant.to_string(), tenant).await
            != load.acknowledged[tenant as usize].load(Relaxed)
    };
    let verdicts = stream::iter(0..tenants).map(&is_wrong).buffer_unordered(CLIENTS);
    let wrong = verdicts.filter(|wrong| std::future::ready(*wrong)).count().await;
    if wrong > 0 {
        return Err(format!("{wrong} tenants have another count than was acknowledged").into());
    }
    println!("{} increments of {tenants} tenants, each counted once", load.sent.load(Relaxed));
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    match &Vec::from_iter(std::env::args())[1..] {
        [] => timeout(PATIENCE, trial(10_000)).await?,
        [tenants] => timeout(PATIENCE, trial(tenants.parse::<NonZeroU64>()?.get())).await?,
        [dir, listen, http] => serve(dir, listen, http).await,
        _ => {
            Err("usage: tenants [COUNT], or tenants DIR ADDRESS HTTP_ADDRESS with MEMBERS and SECRET set"
                .into())
        }
    }
}
