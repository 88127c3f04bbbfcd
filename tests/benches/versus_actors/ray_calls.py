"""Prints the calls a second that one Ray actor takes, with 1,000 of them in flight."""

import time
from typing import Any

import ray


class Probe:
    def call(self) -> None:
        pass


ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
# Ray gives the handle its methods as it runs.
probe: Any = ray.remote(Probe).remote()
ray.get([probe.call.remote() for _ in range(1000)])
began = time.monotonic()
calls = 0
while time.monotonic() < began + 10:
    calls += len(ray.get([probe.call.remote() for _ in range(1000)]))
rate = calls / (time.monotonic() - began)
ray.shutdown()
print(rate)
