"""The `actors` benchmark beside Ray's actor calls and etcd's writes, in one private network namespace."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isolation import isolate

PORTS = (23790, 23792, 23794)


def moorline(bench: str) -> dict[str, float]:
    *lines, last = subprocess.run([bench], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    print(*lines, sep="\n", flush=True)
    figures: dict[str, float] = json.loads(last)
    return figures


def ray_calls(python: str, home: Path) -> float:
    """Ray looks for a cloud unless its home directory says that there is none."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(home)}
    script = Path(__file__).with_name("ray_calls.py")
    run = subprocess.run(
        [python, "-B", script],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | quiet | {"HOME": str(home)},
    )
    return float(run.stdout.splitlines()[-1])


def etcd_writes(scratch: Path) -> float:
    """`check perf --load=xl` has 1,000 clients write 1 KiB values for a minute."""
    peers = ",".join(f"n{port}=http://127.0.0.1:{port + 1}" for port in PORTS)

    def start(port: int) -> subprocess.Popen[bytes]:
        client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        flags = {
            "name": f"n{port}",
            "data-dir": scratch / f"etcd-{port}",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": peers,
        }
        return subprocess.Popen(
            ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())], stderr=subprocess.DEVNULL
        )

    nodes = [start(port) for port in PORTS]
    try:
        etcdctl = ["etcdctl", "--endpoints", ",".join(f"127.0.0.1:{port}" for port in PORTS)]
        for _ in range(30):
            if subprocess.run([*etcdctl, "endpoint", "health"], capture_output=True, check=False).returncode == 0:
                break
            time.sleep(1)
        # It fails when the rate is below what it hopes for, and says what it was.
        report = subprocess.run(
            [*etcdctl, "check", "perf", "--load=xl"], capture_output=True, text=True, check=False
        ).stdout
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    rate = re.search(r"Throughput\D+(\d+) writes/s", report)
    return float(rate[1]) if rate else sys.exit(f"etcdctl gave no rate:\n{report}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", required=True, help="the binary that `cargo bench --bench actors --no-run` names")
    parser.add_argument("--ray-python", default=sys.executable, help="a Python that has Ray")
    args = parser.parse_args()
    isolate()
    ours = moorline(args.bench)
    with tempfile.TemporaryDirectory() as scratch:
        calls = ray_calls(args.ray_python, Path(scratch))
        print(
            f"Ray: {calls:.0f} calls a second; Moorline {ours['calls_per_second'] / calls:.1f} times that", flush=True
        )
        writes = etcd_writes(Path(scratch))
        print(f"etcd: {writes:.0f} writes a second; Moorline {ours['writes_per_second'] / writes:.1f} times that")


main()
