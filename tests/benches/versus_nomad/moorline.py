"""Moorline, through its command."""

import json
import subprocess
from pathlib import Path
from typing import Any

from cluster import CLIENTS, Cluster
from processes import wait


def answer(client: subprocess.Popen[bytes], stdin: bytes) -> Any:
    output = client.communicate(stdin)[0]
    if client.returncode:
        raise subprocess.CalledProcessError(client.returncode, client.args, output)
    return json.loads(output)


class Moorline(Cluster):
    waiting: subprocess.Popen[bytes] | None = None

    def client(self, *args: str) -> subprocess.Popen[bytes]:
        command = [self.program, "--json", "--dir", str(self.root / "server"), *args]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, *args: str, stdin: bytes = b"") -> Any:
        return answer(self.client(*args), stdin)

    def prepare(self) -> None:
        self.waiting = self.client("apply", "/dev/stdin")
        descriptors = Path(f"/proc/{self.waiting.pid}/fd")
        pipe = (descriptors / "0").readlink()
        wait("apply to open its file", lambda: [fd.readlink() for fd in descriptors.iterdir()].count(pipe) > 1)

    def agent(self, name: str, args: list[str]) -> None:
        listen = f"127.0.0.1:{7420 + len(self.agents)}"
        self.launch(name, [*args, "--dir", name, "--name", name, "--listen", listen])

    def await_ready(self, name: str) -> None:
        wait(name, lambda: " is ready on " in (self.root / f"{name}.log").read_text())

    def start(self) -> None:
        self.agent("server", ["up", "--no-host"])
        self.await_ready("server")
        controller = self.ask("id")["id"]
        for name in CLIENTS:
            self.agent(name, ["host", "--controller", controller])
        for name in CLIENTS:
            self.await_ready(name)
        peers = "".join(f"127.0.0.1:{7421 + number}\n" for number in range(len(CLIENTS)))
        self.ask("peers", "apply", "/dev/stdin", stdin=peers.encode())

    def has_all_clients(self) -> bool:
        return [node["health"] for node in self.ask("nodes")] == ["healthy"] * (1 + len(CLIENTS))

    def submit(self, job: str, command: list[str], count: int) -> None:
        workload = {
            "name": job,
            "command": command,
            "replicas": count,
            "resources": {"cpu": 0.01, "memory": "16MiB"},
            "writable": [str(self.stamps)],
        }
        client, self.waiting = self.waiting or self.client("apply", "/dev/stdin"), None
        answer(client, json.dumps(workload).encode())

    def stop(self, job: str) -> None:
        self.ask("stop", job, "--wait")

    def client_of(self, job: str) -> str:
        return str(self.ask("ps", job)[0]["node_name"])
