//! A campaign finds a bug in an application's own code, and shrinks the faults that show it.
//!
//! The client pays into an account, and tries again whenever a call fails. That is wrong, since a call that failed may have
//! run. Giving each payment an id mends it. Put the body of `main` in a `#[test]` of your own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorline::{Actor, ActorContext, ActorType, BoxError, Node, Workload};
use moorline_sim::Cluster;
use tokio::time::sleep;

const ACCOUNT: ActorType<u64, u64> = ActorType::new("account");
const MACHINES: [&str; 3] = ["a", "b", "c"];

struct Account(u64);

impl Account {
    async fn activate(ctx: ActorContext) -> Result<Self, BoxError> {
        Ok(Self(ctx.state().get("balance").await?.unwrap_or(0)))
    }
}

impl Actor for Account {
    type Request = u64;
    type Reply = u64;

    async fn call(&mut self, ctx: &ActorContext, amount: u64) -> Result<u64, BoxError> {
        self.0 += amount;
        ctx.state().put("balance", &self.0).await?;
        Ok(self.0)
    }
}

/// Returns the balance.
async fn pay(cluster: &Cluster, id: Option<String>) -> u64 {
    loop {
        let mut account = cluster.plane(cluster.pick(&MACHINES)).actor(ACCOUNT, "ann");
        if let Some(id) = &id {
            account = account.with_id(id);
        }
        match account.call(&1).await {
            Ok(balance) => return balance,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

pub async fn every_payment_counts_once(cluster: Cluster, with_ids: bool) -> Result<(), BoxError> {
    let secret = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
    for name in MACHINES {
        let program = move || {
            Node::member("").members(MACHINES).cluster_secret(secret).actor(ACCOUNT, Account::activate)
        };
        cluster.supervise(name, program).await?;
    }
    cluster.plane("a").apply(Workload::actors(ACCOUNT).shards(2)).await?;

    let is_over = AtomicBool::new(false);
    let faults = async {
        cluster.faults(Duration::from_secs(30)).await;
        is_over.store(true, Ordering::Relaxed);
    };
    let client = async {
        for paid in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            let balance = pay(&cluster, with_ids.then(|| format!("payment {paid}"))).await;
            assert_eq!(balance, paid, "the balance is not what was paid");
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::join!(faults, client);
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let Err(finding) =
        Cluster::campaign(0..200, async |cluster| every_payment_counts_once(cluster, false).await)
    else {
        return Err("the bug was not found".into());
    };
    std::fs::write("planted_bug.html", &finding.report)?;
    println!("{finding}The timeline is in planted_bug.html.");

    Cluster::replay(finding.seed, &finding.faults, async |cluster| {
        every_payment_counts_once(cluster, true).await
    })?;
    println!("With ids, those faults do no harm.");
    Ok(())
}
