"""GPU allocation on the OpenB trace: the mean over ten arrival orders of each task list.

Each result of `moorline sim pack` is replayed here, to check that no node or device is overcommitted and
that no task was left out which fitted somewhere.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

Row = dict[str, str]

# The means that were published with the trace for fragmentation gradient descent.
FGD = {"default": 95.39, "cpu250": 93.41, "gpushare100": 86.90, "gpuspec33": 94.55, "multigpu40": 96.99}


@dataclass
class Node:
    cpu: int
    memory: int
    devices: list[int]
    model: str

    def could_use(self, task: Row) -> list[int] | None:
        """The devices with enough left, or None if the task does not fit."""
        if int(task["cpu_milli"]) > self.cpu or int(task["memory_mib"]) > self.memory:
            return None
        suits = not task.get("gpu_spec") or self.model in task["gpu_spec"].split("|")
        free = [index for index, left in enumerate(self.devices) if suits and left >= int(task["gpu_milli"])]
        return free if len(free) >= int(task["num_gpu"]) else None


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def gpu_milli(task: Row) -> int:
    return int(task["num_gpu"]) * int(task["gpu_milli"])


def arrivals(nodes: list[Row], tasks: list[Row], seed: int) -> list[Row]:
    """The tasks shuffled, and trimmed or topped up with repeats until they ask for 130% of the GPUs."""
    rng = random.Random(seed)
    room = 1300 * sum(int(node["gpu"]) for node in nodes) - sum(map(gpu_milli, tasks))
    order = rng.sample(tasks, len(tasks))
    while room < 0:
        room += gpu_milli(order.pop())
    while gpu_milli(task := rng.choice(tasks)) <= room:
        room -= gpu_milli(task)
        order.append({**task, "name": f"{task['name']}-repeat-{len(order)}"})
    return order


def bound(nodes: list[Row], tasks: list[Row]) -> float:
    """No placement allocates more: a device holds at most one share of over a half, and let the rest fill every gap."""
    devices = sum(int(node["gpu"]) for node in nodes)
    shares = [int(task["gpu_milli"]) for task in tasks for _ in range(int(task["num_gpu"]))]
    large = sorted((share for share in shares if share > 500), reverse=True)[:devices]
    return min(100, (sum(large) + sum(share for share in shares if share <= 500)) / devices / 10)


def replay(rows: list[Row], tasks: list[Row], places: list[Row]) -> float:
    """The percentage of GPU capacity that is allocated at the end."""
    nodes = {r["sn"]: Node(int(r["cpu_milli"]), int(r["memory_mib"]), [1000] * int(r["gpu"]), r["model"]) for r in rows}
    # Nothing leaves, so a shape that once fitted nowhere never fits.
    hopeless = set()
    for task, place in zip(tasks, places, strict=True):
        if not place["node"]:
            shape = tuple(task.get(key) for key in ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "gpu_spec"))
            if shape not in hopeless and any(node.could_use(task) is not None for node in nodes.values()):
                raise ValueError(f"{task['name']} was left out, and fits")
            hopeless.add(shape)
            continue
        node, devices = nodes[place["node"]], {int(index) for index in place["gpus"].split("|") if index}
        free = node.could_use(task)
        if free is None or not devices <= set(free) or len(devices) != int(task["num_gpu"]):
            raise ValueError(f"{task['name']} does not fit where it was put")
        node.cpu -= int(task["cpu_milli"])
        node.memory -= int(task["memory_mib"])
        for index in devices:
            node.devices[index] -= int(task["gpu_milli"])
    return 100 - statistics.fmean(left for node in nodes.values() for left in node.devices) / 10


def pack(moorline: Path, nodes: Path, tasks: list[Row], scratch: Path) -> float:
    order, out = scratch / "arrivals.csv", scratch / "out.csv"
    with order.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(tasks[0]))
        writer.writeheader()
        writer.writerows(tasks)
    reported = json.loads(subprocess.check_output([moorline, "sim", "pack", nodes, order, "--out", out, "--json"]))
    allocated = replay(read(nodes), tasks, read(out))
    if abs(allocated - reported["gpu_allocation_percent"]) > 1e-6:
        raise ValueError(f"{allocated} is allocated, and {reported} was reported")
    return allocated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the trace's CSV files")
    parser.add_argument("--moorline", type=Path, default=Path("target/release/moorline"))
    parser.add_argument("--first-seed", type=int, default=42)
    parser.add_argument("--arrivals", type=Path, help="keep the default list's first arrival order in this file")
    args = parser.parse_args()
    nodes = args.data / "openb_node_list_gpu_node.csv"
    with tempfile.TemporaryDirectory() as scratch:
        for name, published in FGD.items():
            tasks, figures, bounds = read(args.data / f"openb_pod_list_{name}.csv"), [], []
            for seed in range(args.first_seed, args.first_seed + 10):
                order = arrivals(read(nodes), tasks, seed)
                figures.append(pack(args.moorline, nodes, order, Path(scratch)))
                bounds.append(bound(read(nodes), order))
                if args.arrivals and (name, seed) == ("default", args.first_seed):
                    args.arrivals.write_bytes(Path(scratch, "arrivals.csv").read_bytes())
            spread = f"from {min(figures):.2f} to {max(figures):.2f}"
            print(f"{name}: {statistics.fmean(figures):.2f}% ({spread}); FGD {published:.2f}%", end="")
            print(f"; at most {statistics.fmean(bounds):.2f}%", flush=True)


if __name__ == "__main__":
    main()
