"""What the benchmark asks of each system: one server and three clients that run the same task."""

import os
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from processes import wait

CLIENTS = ["client1", "client2", "client3"]
NOBODY = 65534


class Cluster(ABC):
    def __init__(self, root: Path, program: str) -> None:
        self.root = root
        self.program = program
        self.stamps = root / "stamps"
        self.stamps.mkdir()
        self.stamps.chmod(0o777)
        self.agents: dict[str, subprocess.Popen[bytes]] = {}

    @abstractmethod
    def start(self) -> None:
        """Start the agents, and return once work can be submitted."""

    @abstractmethod
    def has_all_clients(self) -> bool: ...

    @abstractmethod
    def submit(self, job: str, command: list[str], count: int) -> None: ...

    @abstractmethod
    def prepare(self) -> None:
        """Have a client ready to submit, so that starting one is not timed."""

    @abstractmethod
    def stop(self, job: str) -> None:
        """Return once the job's tasks have exited."""

    @abstractmethod
    def client_of(self, job: str) -> str: ...

    def launch(self, name: str, args: list[str]) -> None:
        user: dict[str, Any] = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        env = {"PATH": os.environ["PATH"], "HOME": str(self.root), "TMPDIR": str(self.root)}
        with open(self.root / f"{name}.log", "wb") as log:
            self.agents[name] = subprocess.Popen(
                [self.program, *args], cwd=self.root, stdout=log, stderr=log, env=env, start_new_session=True, **user
            )

    def starts(self, job: str, count: int) -> list[float]:
        """Wait for `count` task starts; return the times that the tasks recorded."""
        stamps = self.stamps / job
        wait(f"{count} starts of {job}", lambda: stamps.read_text().count("\n") >= count, 300)
        return sorted(map(float, stamps.read_text().split()))

    def run(self, job: str, count: int = 1, prepared: bool = False) -> list[float]:
        """Submit a service; return the seconds from submission to each task start."""
        script = f"date +%s.%N >> '{self.stamps}/{job}'; exec sleep 3600"
        if prepared:
            self.prepare()
        submitted = time.time()
        self.submit(job, ["/bin/sh", "-c", script], count)
        return [start - submitted for start in self.starts(job, count)]
