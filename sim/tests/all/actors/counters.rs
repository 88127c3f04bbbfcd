//! Counters as actors, under random faults: one activation for a key, no lost acknowledged write, linearizable calls, ids
//! that take effect once, and reminders that come once. The `actor_seeds` benchmark runs many more seeds of this.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use moorline::{Actor, ActorContext, ActorType, BoxError, Fence, Node, Workload};
use moorline_sim::Cluster;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

const SECRET: &str = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
const KEYS: [&str; 4] = ["ann", "bob", "cy", "di"];
const COUNTER: ActorType<Ask, Counts> = ActorType::new("counter");

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Ask {
    Read,
    Add,
    AddAndRemind,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Counts {
    value: u64,
    reminders_owed: i64,
}

/// What the test knows of one key.
#[derive(Default)]
struct Record {
    /// The number of its latest activation, and the fence of that.
    latest: (u64, Option<Fence>),
    /// The highest value that any caller has been given.
    seen: u64,
    /// The additions that were acknowledged, by the value that they made.
    acknowledged: Vec<u64>,
    /// Those that have been asked for, and are not known not to have run.
    possible: u64,
}

type Records = Arc<Mutex<BTreeMap<Vec<u8>, Record>>>;

struct Counter {
    counts: Counts,
    number: u64,
    records: Records,
}

impl Counter {
    async fn activate(ctx: ActorContext, records: Records) -> Result<Self, BoxError> {
        let counts = ctx.state().get("counts").await?.unwrap_or_default();
        let mut all = records.lock().unwrap();
        let latest = &mut all.entry(ctx.key().into()).or_default().latest;
        assert!(latest.1 <= Some(ctx.fence()), "a former owner activated the key");
        *latest = (latest.0 + 1, Some(ctx.fence()));
        Ok(Self { counts, number: latest.0, records: records.clone() })
    }

    fn assert_alone(&self, ctx: &ActorContext) {
        let latest = self.records.lock().unwrap()[ctx.key()].latest.0;
        assert_eq!(self.number, latest, "two activations of one key are at work");
    }
}

impl Actor for Counter {
    type Request = Ask;
    type Reply = Counts;

    const IDLE: Duration = Duration::from_secs(2);

    async fn call(&mut self, ctx: &ActorContext, ask: Ask) -> Result<Counts, BoxError> {
        self.assert_alone(ctx);
        if let Ask::AddAndRemind = ask {
            self.counts.reminders_owed += 1;
            ctx.remind_after(&self.counts.value.to_string(), Duration::from_secs(1))?;
        }
        if let Ask::Add | Ask::AddAndRemind = ask {
            self.counts.value += 1;
            ctx.state().put("counts", &self.counts).await?;
        }
        sleep(Duration::from_millis(self.counts.value % 3 * 40)).await;
        self.assert_alone(ctx);
        Ok(self.counts)
    }

    async fn remind(&mut self, ctx: &ActorContext, _: &str) -> Result<(), BoxError> {
        self.assert_alone(ctx);
        self.counts.reminders_owed -= 1;
        Ok(ctx.state().put("counts", &self.counts).await?)
    }
}

/// One call after another, each through any node. One with an id is made again until it is answered.
async fn client(cluster: &Cluster, names: &[&str], records: &Records, me: u32, is_over: &AtomicBool) {
    for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let key = cluster.pick(&KEYS);
        let ask = cluster.pick(&[Ask::Read, Ask::Read, Ask::Add, Ask::Add, Ask::AddAndRemind]);
        let adds = u64::from(!matches!(ask, Ask::Read));
        let has_id = adds == 1 && cluster.pick(&[true, false]);
        let with = |act: &mut dyn FnMut(&mut Record) -> u64| {
            act(records.lock().unwrap().entry(key.into()).or_default())
        };
        let floor = with(&mut |record| {
            record.possible += adds;
            record.seen
        });
        let result = loop {
            let actor = cluster
                .plane(cluster.pick(names))
                .actor(COUNTER, key)
                .timeout(Duration::from_secs(cluster.pick(&[1, 10])));
            let result =
                if has_id { actor.with_id(format!("{me} {number}")) } else { actor }.call(&ask).await;
            if result.is_ok() || !has_id {
                break result;
            }
            sleep(Duration::from_millis(200)).await;
        };
        with(&mut |record| {
            match &result {
                Ok(Counts { value, .. }) => {
                    assert!(*value >= floor + adds, "`{key}` went back from {floor} to {value}");
                    assert!(
                        *value <= record.possible,
                        "`{key}` is {value} after {} additions",
                        record.possible
                    );
                    assert!(
                        adds == 0 || !record.acknowledged.contains(value),
                        "two additions made `{key}` {value}"
                    );
                    record.acknowledged.extend((adds == 1).then_some(*value));
                    record.seen = record.seen.max(*value);
                }
                Err(error) if error.may_have_run() => {}
                Err(_) => record.possible -= adds,
            }
            0
        });
        sleep(Duration::from_millis(cluster.pick(&[0, 100, 1000]))).await;
    }
}

pub async fn counters_under_faults(cluster: Cluster) -> Result<(), BoxError> {
    let (names, listed) = cluster.pick(&[(&["a", "b", "c"][..], 3), (&["a", "b", "c"], 1), (&["a", "b"], 1)]);
    let records = Records::default();
    for name in names {
        let records = records.clone();
        let program = move || {
            let records = records.clone();
            Node::member("")
                .members(&names[..listed])
                .cluster_secret(SECRET)
                .actor(COUNTER, move |ctx| Counter::activate(ctx, records.clone()))
        };
        cluster.supervise(name, program).await?;
    }
    cluster.plane("a").apply(Workload::actors(COUNTER).shards(3)).await?;

    let is_over = AtomicBool::new(false);
    let faults = async {
        let faults = cluster.faults(Duration::from_secs(12)).await;
        is_over.store(true, Ordering::Relaxed);
        faults
    };
    let clients =
        futures::future::join_all([0, 1, 2].map(|me| client(&cluster, names, &records, me, &is_over)));
    let (faults, _) =
        tokio::time::timeout(Duration::from_secs(280), futures::future::join(faults, clients)).await?;

    let has_jumped = faults.to_string().contains("wall-jump");
    for key in KEYS {
        let actor = cluster.plane("a").actor(COUNTER, key).timeout(Duration::from_secs(120));
        let began = cluster.now();
        let counts = loop {
            match actor.call(&Ask::Read).await {
                // One that was set while its host's clock was an hour ahead is not due yet, so none is waited for after that.
                Ok(counts) if counts.reminders_owed <= 0 || has_jumped => break counts,
                last if cluster.now() > began + Duration::from_secs(120) => {
                    return Err(format!("`{key}` ends as {last:?}").into());
                }
                _ => sleep(Duration::from_millis(500)).await,
            }
        };
        let all = records.lock().unwrap();
        let Record { seen, possible, .. } = all[key.as_bytes()];
        assert!(
            (seen..=possible).contains(&counts.value),
            "`{key}` ends as {counts:?}, not in {seen}..={possible}"
        );
        assert!(counts.reminders_owed >= 0, "a reminder of `{key}` came twice");
    }
    Ok(())
}
