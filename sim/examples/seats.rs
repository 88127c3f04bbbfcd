//! Sells the seats of any number of shows, and never one twice. `docs/guides/sharded-service.md` runs it, and `faults.md` tests it.

use moorline::{Actor, ActorContext, ActorType, BoxError, Node, NodeBuilder, Workload};

/// Is asked for so many seats, and answers with the number of the first, unless too few are left.
const SHOW: ActorType<u32, Option<u32>> = ActorType::new("show");
const SEATS: u32 = 500;

struct Show {
    sold: u32,
}

impl Show {
    async fn activate(ctx: ActorContext) -> Result<Self, BoxError> {
        Ok(Self { sold: ctx.state().get("sold").await?.unwrap_or(0) })
    }
}

impl Actor for Show {
    type Request = u32;
    type Reply = Option<u32>;

    async fn call(&mut self, ctx: &ActorContext, seats: u32) -> Result<Option<u32>, BoxError> {
        if seats > SEATS - self.sold {
            return Ok(None);
        }
        self.sold += seats;
        ctx.state().put("sold", &self.sold).await?;
        Ok(Some(self.sold - seats))
    }
}

fn program(dir: &str, members: [&str; 3], secret: &str) -> NodeBuilder {
    Node::member(dir).members(members).cluster_secret(secret).actor(SHOW, Show::activate)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let me = std::env::args().nth(1).ok_or("give 1, 2 or 3")?;
    let members = ["127.0.0.1:7421", "127.0.0.1:7422", "127.0.0.1:7423"];
    let node = program(&format!("state-{me}"), members, &std::fs::read_to_string("cluster.secret")?)
        .listen(format!("127.0.0.1:742{me}"))
        .admin_socket()
        .start()
        .await?;
    node.plane().apply(Workload::actors(SHOW).shards(16)).await?.ready().await?;
    println!("copy {me} is ready");
    Ok(node.stopped().await?)
}

#[test]
fn no_seat_is_sold_twice_or_lost() {
    use std::time::Duration;
    const MACHINES: [&str; 3] = ["a", "b", "c"];
    const SECRET: &str = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";

    moorline_sim::Cluster::campaign(0..10, async |cluster| {
        for name in MACHINES {
            cluster.supervise(name, || program("", MACHINES, SECRET)).await?;
        }
        cluster.plane("a").apply(Workload::actors(SHOW).shards(2)).await?;
        let buyer = async {
            for order in 0..100 {
                let first = loop {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    let show = cluster.plane(cluster.pick(&MACHINES)).actor(SHOW, "hamlet");
                    if let Ok(first) = show.with_id(format!("order {order}")).call(&1).await {
                        break first;
                    }
                };
                assert_eq!(first, Some(order));
            }
        };
        tokio::join!(cluster.faults(Duration::from_secs(20)), buyer);
        Ok(())
    })
    .unwrap();
}
