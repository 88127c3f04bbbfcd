"""Nomad, with the raw_exec driver, through its HTTP API."""

import json
import urllib.request
from typing import Any

from cluster import CLIENTS, Cluster
from processes import wait

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
COMMON_CONFIG = """
name = "{name}"
data_dir = "{root}/{name}"
bind_addr = "127.0.0.1"
disable_update_check = true
ports {{
  http = {port}6
  rpc = {port}7
  serf = {port}8
}}
advertise {{
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}}
consul {{
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
"""
SERVER_CONFIG = """
server {
  enabled = true
  bootstrap_expect = 1
}
"""
CLIENT_CONFIG = """
client {
  enabled = true
  servers = ["127.0.0.1:4647"]
  network_interface = "lo"
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "raw_exec"
  }
}
plugin "raw_exec" {
  config {
    enabled = true
  }
}
"""


def api(method: str, path: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:4646/v1/{path}", data, method=method)
    with HTTP.open(request, timeout=30) as response:
        return json.load(response)


class Nomad(Cluster):
    def start(self) -> None:
        self.agent("server", SERVER_CONFIG)
        # A client that registers before the keyring exists is refused and backs off for a long time.
        wait("the server's keyring", lambda: api("GET", "status/leader") and api("GET", "operator/keyring/keys"), 30)
        for name in CLIENTS:
            self.agent(name, CLIENT_CONFIG)

    def agent(self, name: str, role_config: str) -> None:
        config = self.root / f"{name}.hcl"
        config.write_text(COMMON_CONFIG.format(name=name, root=self.root, port=464 + len(self.agents)) + role_config)
        config.chmod(0o644)
        self.launch(name, ["agent", f"-config={config}"])

    def has_all_clients(self) -> bool:
        return [node["Status"] for node in api("GET", "nodes")] == ["ready"] * len(CLIENTS)

    def prepare(self) -> None:
        """The client is this process."""

    def submit(self, job: str, command: list[str], count: int) -> None:
        task = {
            "Name": "sleep",
            "Driver": "raw_exec",
            "Config": {"command": command[0], "args": command[1:]},
            "Resources": {"CPU": 10, "MemoryMB": 16},
            "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
        }
        group = {"Name": "main", "Count": count, "EphemeralDisk": {"SizeMB": 10}, "Tasks": [task]}
        api("POST", "jobs", {"Job": {"ID": job, "Type": "service", "TaskGroups": [group]}})

    def stop(self, job: str) -> None:
        api("DELETE", f"job/{job}")
        over = ("complete", "failed")
        wait(f"{job} to stop", lambda: all(a["ClientStatus"] in over for a in api("GET", f"job/{job}/allocations")))

    def client_of(self, job: str) -> str:
        return str(api("GET", f"job/{job}/allocations")[0]["NodeName"])
