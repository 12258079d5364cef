"""`meshstore serve` as a subprocess, and direct connections to the store that it runs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from meshstore_core import addresses
from meshstore_core.messages.to_controller import Hello
from meshstore_core.net.link import Link


class Standing:
    """Starts `meshstore serve` with some flags, and stops it at the end of a `with` block."""

    def __init__(self, *flags, env=None, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "meshstore", "serve", "--capacity", "64MiB", *map(str, flags)],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def ready(self):
        """Wait until the store serves, and set `file`, `text` and `address` to its address."""
        line = self.process.stdout.readline()
        assert "is ready" in line
        self.file = Path(line.split("Its address is in ")[1].strip())
        self.text = self.file.read_text().strip()
        self.address = addresses.parse(self.text)
        return self

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def free_ports(count):
    """Consecutive free ports on loopback, below those that the kernel gives to clients."""
    for first in range(20_000 + os.getpid() % 1000 * 10, 32_000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return list(range(first, first + count))
    raise AssertionError("no ports are free")


async def open_link(address, endpoint=None):
    """Connect to one of a store's processes: by default, its controller."""
    return await Link.open("it", endpoint or address.controller, address.secret, 60)


async def welcome(address):
    """The controller's reply to a new client, which lists the volumes."""
    link = await open_link(address)
    try:
        return await link.call(Hello(os.urandom(4).hex()))
    finally:
        link.close()
