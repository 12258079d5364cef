"""Hosts as network namespaces, each on a veth pair to one bridge, and commands that run on them.

The bridge has a namespace of its own, so nothing here can reach the machine's network.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping
from typing import Any


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Host:
    def __init__(self, network: "Network", index: int) -> None:
        self.name = f"{network.name}-{index}"
        self.ip = f"10.77.0.{index + 1}"
        self._network, self._port = network, f"port{index}"

    def start(
        self, *args: object, env: Mapping[str, str] | None = None, **options: Any
    ) -> "subprocess.Popen[Any]":
        """Run Python here, in a process group of its own. By default it is piped, as text."""
        options = {"text": True, "stdout": subprocess.PIPE, "stdin": subprocess.PIPE, **options}
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.name, sys.executable, *map(str, args)],
            env={
                **os.environ,
                "GLOO_SOCKET_IFNAME": "eth0",
                "PYTHONUNBUFFERED": "1",
                **(env or {}),
            },
            start_new_session=True,
            **options,
        )
        self._network.processes.append(process)
        return process

    def wire_bytes(self) -> tuple[int, int]:
        """Received and sent, by the kernel's count."""
        counters = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx")]
        output = subprocess.check_output(["ip", "netns", "exec", self.name, "cat", *counters])
        received, sent = map(int, output.split())
        return received, sent

    def cut(self) -> None:
        ip("-n", self._network.name, "link", "set", self._port, "nomaster")

    def mend(self) -> None:
        ip("-n", self._network.name, "link", "set", self._port, "master", "bridge0")


class Network:
    def __init__(self, size: int) -> None:
        self.name = f"meshstore-{uuid.uuid4().hex[:8]}"
        self.hosts = [Host(self, index) for index in range(size)]
        self.processes: list[subprocess.Popen[Any]] = []

    def build(self) -> None:
        """Raises OSError or CalledProcessError without iproute2 or root. Close it even then."""
        ip("netns", "add", self.name)
        ip("-n", self.name, "link", "add", "bridge0", "up", "type", "bridge")
        for host in self.hosts:
            ip("netns", "add", host.name)
            peer = ["peer", "name", "eth0", "netns", host.name]
            ip("-n", self.name, "link", "add", host._port, "up", "type", "veth", *peer)
            ip("-n", host.name, "address", "add", f"{host.ip}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", host.name, "link", "set", device, "up")
            host.mend()

    def close(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
        for name in [self.name, *(host.name for host in self.hosts)]:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)
