//! Debian's PostgreSQL on a volume, under pgbench.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use moorline_tests::{Fleet, Outcome, until, until_eq};

use crate::support::*;
use crate::trees::arrived;

/// The server listens only on a socket in the fleet's directory. `exec` makes it the process that is signalled.
const SERVER: &str = r#"data="{{volume.data}}/pg"; note
    [ -e "$data/PG_VERSION" ] || "$BIN/initdb" --auth trust --username test --data-checksums "$data" || exit
    exec "$BIN/postgres" -D "$data" -k "$OUT/sockets" -c listen_addresses="#;

struct Database {
    bin: PathBuf,
    sockets: PathBuf,
}

impl Database {
    fn new(fleet: &Fleet) -> Self {
        let versions = fs::read_dir("/usr/lib/postgresql").expect("Debian's postgresql is installed");
        let bin = versions.map(|entry| entry.unwrap().path().join("bin")).max().unwrap();
        let sockets = fleet.path("sockets");
        fs::create_dir(&sockets).unwrap();
        for dir in [&sockets, &fleet.path("")] {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o777)).unwrap();
        }
        Self { bin, sockets }
    }

    fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.bin.join(name));
        command
            .env("PGHOST", &self.sockets)
            .env("PGUSER", "test")
            .env("PGDATABASE", "postgres")
            .stdin(Stdio::null());
        command
    }

    /// Nothing, while the server is down.
    fn ask(&self, query: &str) -> Option<String> {
        let outcome = Outcome::of(self.tool("psql").args(["-XAt", "-c", query]));
        (outcome.status == Some(0)).then(|| outcome.stdout.trim().to_owned())
    }

    /// The ids of the transactions that pgbench has committed, once there are `more_than` so many.
    fn transactions(&self, more_than: usize) -> Vec<String> {
        until("pgbench to commit", || {
            let ids = self.ask("select xmin from pgbench_history")?;
            Some(ids.lines().map(str::to_owned).collect::<Vec<_>>()).filter(|ids| ids.len() > more_than)
        })
    }

    #[track_caller]
    fn assert_sound_with(&self, earlier: &[String]) {
        let now = std::collections::BTreeSet::from_iter(self.transactions(0));
        assert!(earlier.iter().all(|id| now.contains(id)), "a transaction is gone");
        let balanced =
            "select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history)";
        assert_eq!(self.ask(balanced).unwrap(), "t");
        Outcome::of(self.tool("pg_amcheck").args(["--install-missing", "--heapallindexed"])).text();
    }
}

/// Ends the load, however the test ends.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs Debian's PostgreSQL, and root to change user"]
fn postgresql_under_load_is_moved_and_then_restored_after_its_host_is_destroyed() {
    let fleet = fleet();
    let db = Database::new(&fleet);
    let (controller, [first, mut second]) = fleet.cluster(["--run-as nobody", "--run-as nobody"]);
    controller.json("volume create data h0 --wait");
    deploy(
        &fleet,
        &controller,
        "db",
        SERVER,
        &format!("volumes = ['data']\nstop_grace = '2s'\nenv.BIN = {:?}", db.bin),
    );
    until("the server", || db.ask("select 1"));
    Outcome::of(db.tool("pgbench").args(["--initialize", "--quiet"])).text();

    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Ordering::Relaxed) {
                Outcome::of(db.tool("pgbench").args(["--no-vacuum", "--client=2", "--rate=200", "--time=3"]));
                std::thread::sleep(seconds(0.05));
            }
        });
        let before_move = db.transactions(200);
        controller.json("volume move data --to h1 --wait");
        arrived(&controller, &second);
        db.assert_sound_with(&before_move);

        controller.json("volume snapshot data");
        let before_snapshot = db.transactions(db.transactions(0).len() + 200);
        assert_eq!(controller.json("volume snapshot data")["node"], first.id);
        db.transactions(before_snapshot.len() + 100);
        started::<2>(&fleet, "db");

        second.power_off();
        fs::remove_dir_all(&second.dir).unwrap();
        until_eq("offline", || controller.sees(&second)["health"].clone());
        controller.json("volume restore data --wait");
        db.assert_sound_with(&before_snapshot);
    });
}
