"""The *keeper*: a process that writes a run's last steps if rank 0 dies before it has.

A save returns while its step is only in memory. If SIGTERM then comes to every process of the job,
and the user has asked for no handler, rank 0 dies at once and its writer with it. So rank 0 has a
child that ignores such signals, and tells it over a pipe which steps are waiting.

The invariant: from before `save` returns until its step is durable, the keeper knows of that step.
Say that step 20 is being written and 30 waits, when rank 0 dies. The keeper pins both, and takes
the run's lease over as a finisher, for which a restarted job waits. Only then does it import torch,
write both steps with a `Writer` of its own, and end.

The store has to last that long too, so a `Checkpointer`'s own store has the keeper as its driver.
On each further host the first rank has a keeper that only runs volumes, until the store stops.

`Keeper` is a rank's end of the pipe, and `main` is the process.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from meshstore._api.settings import checked_settings
from meshstore._tensors.checkpoint_files.run_folder import RunFolder, read_facts
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.following import Pinned, pin
from meshstore._tensors.client.joined import Joined
from meshstore.strategy import LocalRankStrategy
from meshstore_core import signals
from meshstore_core.errors import NotFoundError, StoreError, UnavailableError
from meshstore_core.messages.records import Address
from meshstore_core.messages.to_controller import Exists
from meshstore_core.net import interfaces
from meshstore_core.net.link import Link
from meshstore_core.storage import location_of

logger = logging.getLogger("meshstore")

POLL_SECONDS = 0.1
DYING_SECONDS = 5.0  # from the closing of a process's files to its end
STORE_TIMEOUT = 60.0


class Volumes(NamedTuple):
    """Asks a keeper to run one host's volumes."""

    store_name: str
    count_here: int
    first_rank: int
    ip: str | None  # where other hosts reach them, if there are any
    store: Address | None  # the store to add them to, or None to start it


class Pending(NamedTuple):
    """The steps that wait in memory, in the order of their saves."""

    root: str
    lease_token: str
    keys: list[str]
    work: bytes  # a pickle of the retention, `allow_pickle` and the saves, which needs torch


class _Surroundings(NamedTuple):
    """What rank 0 would write with: its store, its cloud keys and the modules of its classes."""

    store: Address
    variables: dict[str, str]
    import_path: list[str]
    working_folder: str


class Keeper:
    """Starts a keeper, without waiting for it. Dropping this object closes it."""

    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._surroundings: _Surroundings | None = None
        self._sending = threading.RLock()  # a finalizer may run in the middle of `tell`
        program = f"from {__name__} import main; main({theirs.fileno()}, {os.getpid()})"
        with theirs, signals.job_signals_deferred():
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,  # torchrun ends with SIGKILL to a rank's process group
            )
        self._reaper = threading.Thread(None, process.wait, "meshstore-keeper", daemon=True)
        self._reaper.start()
        self._dismiss = weakref.finalize(self, _dismiss, self._pipe, os.getpid())
        self._dismiss.atexit = False  # an exit handler may still save

    def run(self, volumes: Volumes) -> Address:
        """Have the keeper start volumes, and return their store's address."""
        try:
            self._pipe.send(volumes)
            answer: Address | StoreError = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise UnavailableError(
                "the process that was to run the Checkpointer's store has ended. Its error is "
                "on standard error, unless it was killed."
            ) from None
        if isinstance(answer, StoreError):
            raise answer
        return answer

    def tell(self, store: Address, pending: Pending) -> None:
        """Replace what the keeper would write. The pipe keeps this even if we die right away."""
        surroundings = _Surroundings(store, dict(os.environ), _import_path(), _working_folder())
        # Without a keeper, rank 0 still writes its steps itself.
        with self._sending, contextlib.suppress(OSError):
            if surroundings != self._surroundings:
                self._pipe.send(surroundings)
                self._surroundings = surroundings
            self._pipe.send(pending)

    def close(self, wait: bool) -> None:
        """Have the keeper end without writing anything, and perhaps wait until it has."""
        with self._sending:
            self._dismiss()
        if wait:
            self._reaper.join()


def _dismiss(pipe: Connection, owner: int) -> None:
    with pipe, contextlib.suppress(OSError):
        if os.getpid() == owner:  # a forked child may drop its copy
            pipe.send(None)


def _import_path() -> list[str]:
    return [os.fspath(folder) or _working_folder() for folder in sys.path]


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


# The keeper's own process


def main(fd: int, rank_pid: int) -> None:
    signals.ignore_job_signals()
    os.set_inheritable(fd, False)
    pipe = Connection(fd)
    surroundings, pending = None, None
    with contextlib.ExitStack() as at_end:
        for message in _messages(pipe, rank_pid):
            if message is None:
                return
            if isinstance(message, Volumes):
                answer = _run_volumes(message, at_end)
                with contextlib.suppress(OSError):
                    pipe.send(answer)
            elif isinstance(message, _Surroundings):
                surroundings = message
            else:
                pending = message
        if surroundings is not None and pending is not None and pending.keys:
            try:
                _finish(surroundings, pending)
            except StoreError as error:
                logger.error("%s: the last steps were not written: %s", pending.root, error)


def _messages(pipe: Connection, rank_pid: int) -> Iterator[Any]:
    """Yield all that the rank sends, until it has died.

    The pipe alone cannot tell that. A DataLoader's workers keep it open, and it closes a moment
    before the lease would count the rank as dead.
    """
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == rank_pid or pipe.poll():
            if pipe.poll(POLL_SECONDS):
                yield pipe.recv()
    deadline = time.monotonic() + DYING_SECONDS
    while os.getppid() == rank_pid and time.monotonic() < deadline:
        time.sleep(0.001)


def _run_volumes(volumes: Volumes, at_end: contextlib.ExitStack) -> Address | StoreError:
    from meshstore_actors import launch

    async def start() -> Address:
        interface = interfaces.from_environment(volumes.ip)
        placed = await launch.place(volumes.count_here, None, None, interface)
        if volumes.store is not None:
            await launch.extend(volumes.store, placed, volumes.first_rank)
            return volumes.store
        settings = checked_settings(LocalRankStrategy(), None, 0, 1, None)
        return await launch.start(volumes.store_name, settings, STORE_TIMEOUT, placed, interface)

    async def stop() -> None:
        if volumes.store is not None:  # rank 0, or its keeper, may still be writing from them
            await _until_gone(volumes.store)
        await launch.stop(volumes.store_name, in_job=False)

    try:
        address = bridge.block(start())
    except StoreError as error:
        return error
    at_end.callback(lambda: bridge.block(stop()))
    return address


async def _until_gone(store: Address) -> None:
    """Return once the store's controller has stopped, or been silent for the store's timeout."""
    with contextlib.suppress(StoreError):
        link = await Link.open("the store", store.controller, store.secret, store.timeout)
        with contextlib.closing(link):
            while True:
                await link.call(Exists(""))
                await asyncio.sleep(POLL_SECONDS)


def _finish(surroundings: _Surroundings, pending: Pending) -> None:
    """Write the steps that rank 0 has left in memory."""
    os.environ.clear()
    os.environ.update(surroundings.variables)
    sys.path[:] = surroundings.import_path
    with contextlib.suppress(OSError):
        os.chdir(surroundings.working_folder)
    pins = bridge.call(_pin_all(surroundings.store, pending.keys))
    folder = RunFolder(location_of(pending.root))
    lease = folder.new_lease()
    lease.inherit(pending.lease_token)
    logger.warning("%s: rank 0 has died, so its keeper writes the last steps", folder.root)
    try:
        from .writer import Writer  # it takes seconds, so the pins and the lease come first

        retention, allow_pickle, saves = pickle.loads(pending.work)
        writer = Writer(folder, surroundings.store.name, retention, allow_pickle)
        writer.lease = lease
        for save in saves:
            is_written = save.key.endswith(f"/{read_facts(save.target(folder)).get('id')}")
            if is_written:  # only its clean-up is missing, and it must not set itself aside
                save.parent = None
            if save.key in pins:
                writer.write_behind(save)
                pins[save.key].release_now()
            elif not is_written:
                logger.error("%s: step %d is no longer in the store", folder.root, save.step)
        writer.drain()
    finally:
        lease.release()


async def _pin_all(store: Address, keys: list[str]) -> dict[str, Pinned]:
    """Pin the keys that the store still has. It may drop them, now that rank 0's pins are gone."""
    await stores.join(Joined(store, is_foreign=False))
    pins = {}
    for key in keys:
        with contextlib.suppress(NotFoundError):
            pins[key] = await pin(store.name, key, None)
    return pins
