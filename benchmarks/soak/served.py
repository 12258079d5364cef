"""The store under test: a `meshstore serve`, watched from outside."""

import asyncio
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import meshstore as ts
from meshstore._client import bridge
from meshstore._client.queries import key_status
from meshstore_core import addresses
from meshstore_core.net import sockets

VOLUMES, REPLICAS = 3, 2


class Served:
    def __init__(self, address, supervisor):
        self.address, self._supervisor = address, supervisor
        asyncio.run(ts.connect(address))

    def controller(self):
        with sockets.dial(addresses.parse(self.address).controller.unix) as connection:
            return sockets.peer_pid(connection)

    def volumes(self):
        return [volume.pid for volume in asyncio.run(ts.usage()).volumes]

    def pids(self):
        return {*self.volumes(), self.controller()}

    def has_all_copies(self, key):
        status = asyncio.run(bridge.run(key_status(ts.DEFAULT_TORCHSTORE_NAME, key)))
        parts = status.newest.stored if status.newest else []
        return all(len(part.locations) >= REPLICAS for part in parts if part.nbytes)

    def megabytes(self):
        usage = asyncio.run(ts.usage())
        return {
            "reserved": usage.reserved_bytes / 1e6,
            "volumes": sum(_resident(volume.pid) for volume in usage.volumes),
            "controller": _resident(self.controller()),
            "supervisor": _resident(self._supervisor),
        }


@contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "address")
        flags = [f"--volumes={VOLUMES}", f"--replicas={REPLICAS}", "--capacity=1GiB"]
        command = [sys.executable, "-m", "meshstore", "serve", *flags, f"--address-file={file}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                if "is ready" not in process.stdout.readline():
                    sys.exit("The store did not start.")
                yield Served(file.read_text().strip(), process.pid)
            finally:
                process.terminate()


def _resident(pid):
    """RSS without the arena's pages, which "reserved" counts, and without mapped files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024 / 1e6
