"""Hosts as network namespaces on one bridge, and commands that run on them."""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
import traceback

import pytest

from meshstore._bench.namespaces import Network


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
