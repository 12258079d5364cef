"""The store under test: a `meshstore serve`, watched from outside."""

import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import meshstore as ts
from meshstore._tensors.client import bridge
from meshstore._tensors.client.queries import key_status
from meshstore_core import addresses
from meshstore_core.net import sockets

VOLUMES, REPLICAS = 3, 2
FLAGS = (f"--volumes={VOLUMES}", f"--replicas={REPLICAS}", "--capacity=1GiB")
HEAL_SECONDS = 90


class UnhealedError(Exception):
    pass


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
        in_volumes = [part for part in parts if part.nbytes and part.inline is None]
        return all(len(part.locations) >= REPLICAS for part in in_volumes)

    def megabytes(self):
        usage = asyncio.run(ts.usage())
        return {
            "reserved": usage.reserved_bytes / 1e6,
            "volumes": sum(_resident(volume.pid) for volume in usage.volumes),
            "controller": _resident(self.controller()),
            "supervisor": _resident(self._supervisor),
        }


class MonarchAlone:
    def __init__(self, process):
        self._process = process
        self._expect("ready")

    def replace_a_process(self):
        print(file=self._process.stdin, flush=True)
        self._expect("replaced")

    def megabytes(self):
        return {"Monarch alone": _resident(self._process.pid)}

    def _expect(self, word):
        if self._process.stdout.readline().strip() != word:
            sys.exit("The driver without meshstore has failed.")


@contextmanager
def serving(*flags):
    """Gives the store's address, and the pid of its driver."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "address")
        with _running("-m", "meshstore", "serve", *flags, f"--address-file={file}") as process:
            if "is ready" not in process.stdout.readline():
                sys.exit("The store did not start.")
            yield file.read_text().strip(), process.pid


@contextmanager
def monarch_alone():
    with _running(Path(__file__).with_name("monarch_alone.py")) as process:
        yield MonarchAlone(process)


@contextmanager
def _running(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def until(what, is_done):
    deadline, error = time.monotonic() + HEAL_SECONDS, None
    while time.monotonic() < deadline:
        try:
            if is_done():
                return
        except (ts.StoreError, OSError) as caught:
            error = caught
        time.sleep(0.05)
    raise UnhealedError(f"waited {HEAL_SECONDS} s for {what}; the last error was {error!r}")


def _resident(pid):
    """RSS without the arena's pages, which "reserved" counts, and without mapped files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024 / 1e6
