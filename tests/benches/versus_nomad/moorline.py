"""Moorline, through its command. So each submission also pays for starting a process."""

import json
import subprocess
from typing import Any

from cluster import CLIENTS, Cluster
from processes import wait


class Moorline(Cluster):
    def ask(self, *args: str, node: str = "server", stdin: bytes = b"") -> Any:
        command = [self.program, "--json", "--dir", str(self.root / node), *args]
        return json.loads(subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout)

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
        workload = {"name": job, "command": command, "replicas": count, "resources": {"cpu": 0.01, "memory": "16MiB"}}
        self.ask("apply", "/dev/stdin", stdin=json.dumps(workload).encode())

    def stop(self, job: str) -> None:
        self.ask("stop", job, "--wait")

    def client_of(self, job: str) -> str:
        return str(self.ask("ps", job)[0]["node_name"])
