"""Hosts as network namespaces on one bridge, and commands that run on them."""

import asyncio
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import uuid

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Host:
    def __init__(self, network, index):
        self.name = f"{network.name}-{index}"
        self.ip = f"10.77.0.{index + 1}"
        self._network, self._port = network, f"port{index}"

    def start(self, *args, env=None, **options):
        """Run Python here, in a process group of its own. Output is piped, as text."""
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.name, sys.executable, *map(str, args)],
            env={
                **os.environ,
                "GLOO_SOCKET_IFNAME": "eth0",
                "PYTHONUNBUFFERED": "1",
                **(env or {}),
            },
            start_new_session=True,
            **{"text": True, "stdout": subprocess.PIPE, "stdin": subprocess.PIPE, **options},
        )
        self._network.processes.append(process)
        return process

    def wire_bytes(self):
        """Received and sent, by the kernel's count."""
        counters = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx")]
        output = subprocess.check_output(["ip", "netns", "exec", self.name, "cat", *counters])
        return tuple(map(int, output.split()))

    def cut(self):
        ip("-n", self._network.name, "link", "set", self._port, "nomaster")

    def mend(self):
        ip("-n", self._network.name, "link", "set", self._port, "master", "bridge0")


class Client:
    """A process on a host that awaits a test module's functions: `client(function, *args)`."""

    def __init__(self, host, env=None):
        self.process = host.start("-c", "import network; network.answer()", env=env, text=False)

    def __call__(self, function, *args):
        return self.send(function, *args).result()

    def send(self, function, *args):
        pickle.dump((function, args), self.process.stdin)
        self.process.stdin.flush()
        return self

    def result(self):
        value, failure = pickle.load(self.process.stdout)
        assert failure is None, failure
        return value


def answer():
    """A client's main function."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    while sys.stdin.buffer.peek(1):
        function, args = pickle.load(sys.stdin.buffer)
        try:
            reply = asyncio.run(function(*args)), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


class Network:
    def __init__(self, size):
        self.name = f"meshstore-{uuid.uuid4().hex[:8]}"
        self.hosts = [Host(self, index) for index in range(size)]
        self.processes = []

    def build(self):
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

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for name in [self.name, *(host.name for host in self.hosts)]:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


@contextlib.contextmanager
def hosts(count):
    """Skips the test where namespaces cannot be made, except in CI, which must run it."""
    network = Network(count)
    try:
        try:
            network.build()
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("MESHSTORE_REQUIRE_NETNS"):
                raise
            pytest.skip(f"cannot make network namespaces (needs root and iproute2): {error}")
        yield network.hosts
    finally:
        network.close()
