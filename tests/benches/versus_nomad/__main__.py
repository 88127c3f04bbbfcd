"""Measure Moorline and Nomad in one run: one server and three clients each, with the same task.

Needs unshare and ip on PATH, and 12 GiB of free memory for Nomad's replicas. Runs in a new
loopback-only network namespace, because Nomad by default probes cloud metadata addresses. Under root,
agents run as uid 65534, which must be able to execute both programs. The last line of output is JSON.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cluster import CLIENTS, NOBODY, Cluster
from isolation import isolate
from moorline import Moorline
from nomad import Nomad
from processes import kill_tree, memory_mib, process_tree, wait

Samples = defaultdict[str, list[float]]


@contextlib.contextmanager
def cold_start(system: type[Cluster], program: str, samples: Samples) -> Iterator[Cluster]:
    """Time empty directories to first task, then yield the cluster with no task running."""
    with tempfile.TemporaryDirectory(prefix="versus-") as root:
        if os.geteuid() == 0:
            os.chown(root, NOBODY, NOBODY)
        cluster = system(Path(root), program)
        try:
            began = time.time()
            cluster.start()
            cluster.run("first")
            samples["cold_start_to_first_task_s"].append(cluster.starts("first", 1)[0] - began)
            wait("all clients", cluster.has_all_clients)
            cluster.stop("first")
            yield cluster
        except Exception:
            for log in sorted(cluster.root.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-2000:]}", file=sys.stderr)
            raise
        finally:
            for agent in cluster.agents.values():
                kill_tree(agent)


def measure(system: type[Cluster], program: str, args: argparse.Namespace) -> dict[str, float]:
    samples: Samples = defaultdict(list)
    for run in range(args.runs):
        print(f"{system.__name__}: run {run + 1} of {args.runs}", file=sys.stderr)
        with cold_start(system, program, samples) as cluster:
            time.sleep(args.idle_seconds)
            for name, agent in cluster.agents.items():
                role = "client" if name in CLIENTS else "server"
                samples[f"idle_{role}_rss_mib"].append(memory_mib(agent.pid, "Rss"))
                samples[f"idle_{role}_anonymous_mib"].append(memory_mib(agent.pid, "Anonymous"))
            for number in range(args.submits):
                for name, prepared in [("submit_to_start_ms", True), ("new_client_to_start_ms", False)]:
                    job = f"one{number}-{int(prepared)}"
                    samples[name].append(1000 * cluster.run(job, prepared=prepared)[0])
                    cluster.stop(job)
            cluster.run("victim")
            time.sleep(args.idle_seconds)
            victim, killed = cluster.agents[cluster.client_of("victim")], time.time()
            kill_tree(victim)
            samples["kill_to_replacement_s"].append(cluster.starts("victim", 2)[1] - killed)

        with cold_start(system, program, samples) as cluster:
            samples["replicas_all_started_s"].append(cluster.run("many", args.replicas)[-1])
            agents = {agent.pid for agent in cluster.agents.values()}
            below = set().union(*map(process_tree, agents)) - agents
            samples["pss_per_replica_mib"].append(sum(memory_mib(pid, "Pss") for pid in below) / args.replicas)
    return {name: round(statistics.median(values), 3) for name, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--moorline", default="target/release/moorline", help="a release build")
    parser.add_argument("--nomad", help="without it, only Moorline is measured")
    parser.add_argument("--runs", type=int, default=1, help="repetitions, each on two new clusters")
    parser.add_argument("--submits", type=int, default=30, help="single-task submissions per run")
    parser.add_argument("--replicas", type=int, default=200, help="size of the large job")
    parser.add_argument("--idle-seconds", type=float, default=15, help="pause before reading RSS and before the kill")
    args = parser.parse_args()
    if min(args.runs, args.submits, args.replicas) < 1:
        parser.error("counts must be at least 1")
    isolate()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    results = {"moorline": measure(Moorline, os.path.abspath(args.moorline), args)}
    if args.nomad:
        results["nomad"] = measure(Nomad, os.path.abspath(args.nomad), args)
        results["ratio"] = {name: round(results["nomad"][name] / ours, 1) for name, ours in results["moorline"].items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
