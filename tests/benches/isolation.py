"""Keeps a benchmark off the network. Each driver's folder links to this file."""

import os
import socket
import subprocess
import sys


def isolate() -> None:
    """Re-execute in a new network namespace and bring up its loopback."""
    if os.environ.get("BENCH_NETNS_PID") != str(os.getpid()):
        os.environ["BENCH_NETNS_PID"] = str(os.getpid())
        user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *user, sys.executable, *sys.argv])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the network namespace has interfaces other than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
