"""Waiting times on the OpenB trace, with its own arrivals and departures, beside best fit.

Its tasks never need more than 66 GPUs at once, so none would wait on the whole cluster. Each figure is over ten small
clusters, whose nodes are drawn until they have so many GPUs.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path


def draw(path: Path, gpus: int, seed: int) -> str:
    header, *rows = path.read_text().splitlines()
    column = header.split(",").index("gpu")
    random.Random(seed).shuffle(rows)
    chosen = [header]
    while gpus > 0:
        chosen.append(rows.pop())
        gpus -= int(chosen[-1].split(",")[column])
    return "\n".join(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the trace's CSV files")
    parser.add_argument("--moorline", type=Path, default=Path("target/release/moorline"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        nodes = Path(scratch, "nodes.csv")
        command = [args.moorline, "sim", "pack", nodes, args.data / "openb_pod_list_default.csv", "--replay", "--json"]
        for gpus in (32, 48, 64):
            replays = []
            for seed in range(10):
                nodes.write_text(draw(args.data / "openb_node_list_gpu_node.csv", gpus, seed))
                replays.append(json.loads(subprocess.check_output(command)))
            wins = sum(one["moorline"]["mean_wait_seconds"] < one["best_fit"]["mean_wait_seconds"] for one in replays)
            print(f"{gpus} GPUs: the mean wait is shorter than best fit's on {wins} of {len(replays)} clusters")
            for policy in ("moorline", "best_fit"):
                for figure in ("waited", "mean_wait_seconds", "gpu_allocation_percent"):
                    values = [one[policy][figure] for one in replays if one[policy][figure] is not None]
                    print(f"  {policy} {figure}: median {statistics.median(values):.1f}")


if __name__ == "__main__":
    main()
