"""Hosts as network namespaces on one bridge, and commands that run on them.

`MESHSTORE_TEST_IPV6=1` gives the hosts IPv6 addresses only. `make test-clusters` sets it.
"""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
import traceback

import pytest

from meshstore_bench.namespaces import Network, ip
from support.forked import Python

# A program for `python -c`: a Monarch worker that listens at the address in its argument.
MONARCH_WORKER = """
import sys
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(address=sys.argv[1], ca="trust_all_connections")
"""


class Client:
    """A process on a host that awaits a test module's functions: `client(function, *args)`."""

    def __init__(self, host, env=None):
        env = {"GLOO_SOCKET_IFNAME": "eth0", **(env or {})}
        pipe = subprocess.PIPE
        self.process = Python(__file__, env=env, netns=host.name, stdin=pipe, stdout=pipe)
        host._network.processes.append(self.process)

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


def on_all(clients, function, *args):
    """Call `function(*args, rank, size)` on all clients at once, and return their results."""
    for rank, client in enumerate(clients):
        client.send(function, *args, rank, len(clients))
    return [client.result() for client in clients]


def answer():
    """The main function of a `Client`'s process: run each function that arrives on stdin."""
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


@contextlib.contextmanager
def hosts(count):
    """Make `count` hosts for the length of the block.

    Skips the test where namespaces cannot be made, unless `MESHSTORE_REQUIRE_NETNS` is set.
    """
    network = Network(count)
    try:
        try:
            network.build()
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("MESHSTORE_REQUIRE_NETNS"):
                raise
            pytest.skip(f"cannot make network namespaces (needs root and iproute2): {error}")
        if os.environ.get("MESHSTORE_TEST_IPV6"):
            _move_to_ipv6(network.hosts)
        yield network.hosts
    finally:
        network.close()


def monarch_url(host, port):
    """The address of a Monarch worker at an IPv4 or IPv6 address."""
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _move_to_ipv6(all_hosts):
    for number, host in enumerate(all_hosts, 1):
        host.ip = f"fd77::{number}"
        ip("-n", host.name, "address", "flush", "dev", "eth0")
        ip("-n", host.name, "address", "add", f"{host.ip}/64", "dev", "eth0", "nodad")


if __name__ == "__main__":
    answer()
