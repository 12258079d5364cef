"""Starts the processes of one store, watches them, and replaces those that die.

Each process is probed twice a second. One that does not answer is checked on its own host before it
is replaced (see `fencing.py`), so that neither a cut link nor a stall of the driver costs any data.
A new controller recovers its state from the journal, whose files are held here. A new volume starts
empty.
"""

import asyncio
import atexit
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meshstore_core import addresses, host
from meshstore_core.addresses import store_label
from meshstore_core.errors import StoreError, UnavailableError
from meshstore_core.messages.records import Address, Endpoint, Settings, VolumeInfo
from meshstore_core.messages.requests import Request
from meshstore_core.messages.to_controller import Exists, Join
from meshstore_core.messages.to_volume import Alive, ReturnMemory
from meshstore_core.net.interfaces import Interface
from meshstore_core.net.link import Link

from .child import Child
from .controller.role import Controller
from .fencing import HUNG_SECONDS, fence
from .role import Process, Role
from .volume.role import Volume, VolumeSpec

logger = logging.getLogger("meshstore")

STOP_SECONDS = 5.0
PULSE_SECONDS = 0.5
SUSPECT_SECONDS = 3.0
REJOIN_PULSES = 10
SPAWN_SECONDS = 30.0
MAX_BACKOFF_SECONDS = 10.0


# Each volume with its Monarch host mesh, or with None for the driver's host.
Placed = list[tuple[Any, VolumeSpec]]


class StoreSpec(Struct, frozen=True):
    """What to start for a store, besides volumes."""

    settings: Settings
    has_controller: bool  # or else another job runs that, and this one adds volumes
    interface: Interface | None = None  # where the controller listens; the address has its port


class StoreProcesses:
    """One job's processes for a store: volumes, and the controller if the job started it."""

    def __init__(
        self, address: Address, spec: StoreSpec, spawn: Callable[[str, type[Role], Any], Process]
    ) -> None:
        self.address = address
        self.is_ready = False
        self.is_of_children = spawn is Child
        self._spec = spec
        self._settings = spec.settings
        self._spawn = spawn
        self._running: dict[Process, VolumeInfo | Endpoint | None] = {}  # None while starting
        self._keepers: list[asyncio.Task[None]] = []
        self._retiring: set[asyncio.Task[None]] = set()
        self._controller_pid = 0
        self._restarts = 0
        self._journal: list[int] = []
        self._address_file: int | None = None
        self._is_ending = False
        # At exit Monarch stops its processes, and they must not be replaced.
        atexit.register(self._end)

    async def start(self, volumes: Placed) -> None:
        """Start the processes. With the controller goes the store's address file."""
        controller = None
        if self._spec.has_controller:
            self._journal = [os.memfd_create("journal-of-meshstore") for _ in range(2)]
            controller = self._spawn_controller()
        started = [self._spawn_volume(*volume) for volume in volumes]
        starts = [] if controller is None else [self._start_controller(controller)]
        starts += map(self._start_volume, started, (spec for _, spec in volumes))
        await asyncio.gather(*starts)
        await self._adopt(started, volumes)
        if controller is not None:
            self._keep(self._keep_controller(controller))
            self._address_file = addresses.publish(self.address)
            self.is_ready = True

    async def stop(self) -> None:
        self.is_ready = False
        self._end()
        atexit.unregister(self._end)
        for keeper in self._keepers:
            keeper.cancel()
        if self._address_file is not None:
            addresses.withdraw(self.address, self._address_file)
        await asyncio.gather(*map(self._stop, list(self._running)), *self._retiring)
        for fd in self._journal:
            os.ftruncate(fd, 0)  # a forked child may hold it open
            os.close(fd)

    def _end(self) -> None:
        self._is_ending = True

    def check_not_ending(self) -> None:
        if self._is_ending:
            raise UnavailableError(
                f"{store_label(self.address.name)} was shut down while it started"
            )

    # Starting and stopping one

    def _spawn_controller(self) -> Process:
        process = self._spawn("meshstore_controller", Controller, None)
        self._running[process] = None
        return process

    def _spawn_volume(self, on: Any, spec: VolumeSpec) -> Process:
        process = self._spawn(f"meshstore_volume_{spec.rank}", Volume, on)
        self._running[process] = None
        return process

    async def _start_controller(self, process: Process) -> None:
        journal = [f"/proc/{os.getpid()}/fd/{fd}" for fd in self._journal]
        address, self._controller_pid = self.address, 0
        port = address.controller.tcp[1] if address.controller.tcp else 0
        endpoint, self._controller_pid = await process.call(
            "start",
            address,
            self._spec.interface,
            port,
            self._settings,
            journal,
            self._restarts,
        )
        self._running[process] = endpoint
        # Without a port of its own, it still passes the choice of TLS on to the volumes.
        endpoint = replace(endpoint, is_tls=address.controller.is_tls)
        self.address = replace(self.address, controller=endpoint)

    async def _start_volume(self, process: Process, spec: VolumeSpec) -> None:
        self._running[process] = await process.call("start", self.address, spec, self._settings)

    async def _adopt(self, started: list[Process], volumes: Placed) -> None:
        """Register started volumes with the controller, and begin to watch them."""
        self.check_not_ending()
        joins = (Join(self._info(process)) for process in started)
        await self._call(self.address.controller, max(self.address.timeout, SPAWN_SECONDS), *joins)
        self.check_not_ending()
        for process, (on, spec) in zip(started, volumes, strict=True):
            self._keep(self._keep_volume(process, on, spec))

    async def _stop(self, process: Process) -> None:
        running = self._running.pop(process)
        endpoint = running.endpoint if isinstance(running, VolumeInfo) else running
        if endpoint is not None and endpoint.domain == host.domain():
            # A volume's pid may be of another container, which only shares this one's network.
            pid = 0 if isinstance(running, VolumeInfo) else self._controller_pid
            with contextlib.suppress(TimeoutError):  # Monarch cannot stop a frozen process
                await asyncio.wait_for(fence(endpoint, self.address.secret, pid), STOP_SECONDS)
        if isinstance(running, VolumeInfo):
            with contextlib.suppress(StoreError):
                await self._call(running.endpoint, SUSPECT_SECONDS, ReturnMemory())
        await process.stop()

    def _retire(self, process: Process) -> None:
        """Stop a dead or unused process in the background."""
        self._running.pop(process)
        task = asyncio.create_task(process.stop())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    def _info(self, process: Process) -> VolumeInfo:
        running = self._running[process]
        assert isinstance(running, VolumeInfo)
        return running

    # Keeping them alive

    def _keep(self, keeper: Coroutine[Any, Any, None]) -> None:
        self._keepers.append(asyncio.create_task(keeper))

    async def _keep_controller(self, process: Process) -> None:
        """Restart the controller whenever it dies. Its successor listens at the same address."""
        failures = 0
        while True:
            await self._until_silent(self.address.controller, Exists(""), None)
            if self._is_ending:
                return
            if await fence(self.address.controller, self.address.secret, self._controller_pid):
                logger.warning(
                    "the controller of %s died; restarting it", store_label(self.address.name)
                )
                self._retire(process)
                self._restarts += 1
                process = await _spawned(self._spawn_controller)
                # No deadline: a large catalog takes as long as it takes to replay.
                is_up = await _succeeds(self._start_controller(process), None)
                failures = 0 if is_up else failures + 1
                await asyncio.sleep(min(failures, MAX_BACKOFF_SECONDS))

    async def _keep_volume(self, process: Process, on: Any, spec: VolumeSpec) -> None:
        """Replace a volume whenever it dies.

        The successor is spawned first, because it is the only process of ours on that host that can
        check on the silent volume. If the old one turns out to be alive, the successor is retired.
        """
        join, failures = Join(self._info(process)), 0
        while True:
            await self._until_silent(join.volume.endpoint, Alive([]), join)
            if self._is_ending:
                return
            successor = await _spawned(partial(self._spawn_volume, on, spec))
            seconds = SPAWN_SECONDS + HUNG_SECONDS + self._settings.reserve / 100e6
            await _succeeds(self._take_over(successor, spec, join.volume), seconds)
            if self._running[successor] is None:
                self._retire(successor)
                failures += 1
                await asyncio.sleep(min(failures, MAX_BACKOFF_SECONDS))
                continue
            logger.warning(
                "volume %d of %s died; replacing it with an empty one",
                spec.rank,
                store_label(self.address.name),
            )
            self._retire(process)
            process, join, failures = successor, Join(self._info(successor), join.volume.id), 0

    async def _take_over(self, successor: Process, spec: VolumeSpec, suspect: VolumeInfo) -> None:
        if await successor.call("fence", self.address, suspect.endpoint, suspect.pid):
            await self._start_volume(successor, spec)

    async def _until_silent(
        self, endpoint: Endpoint, probe: Request[Any], join: Join | None
    ) -> None:
        """Probe a process, and return when it fails to answer.

        Meanwhile send `join` to the controller every few seconds. That registers a replacement
        volume, or one that the controller had given up for lost.
        """
        with contextlib.suppress(StoreError):
            link = await Link.open(
                "a service process", endpoint, self.address.secret, SUSPECT_SECONDS
            )
            due = 0
            with contextlib.closing(link):
                while True:
                    await link.call(probe)
                    if join is not None and (due := due - 1) < 0:
                        with contextlib.suppress(StoreError):
                            await self._call(self.address.controller, SUSPECT_SECONDS, join)
                            due = REJOIN_PULSES
                    await link.wait_closed(PULSE_SECONDS)

    async def _call(self, endpoint: Endpoint, seconds: float, *requests: Request[None]) -> None:
        link = await Link.open("the store", endpoint, self.address.secret, seconds)
        with contextlib.closing(link):
            await asyncio.gather(*map(link.call, requests))


async def _spawned(spawn: Callable[[], Process]) -> Process:
    """Spawn a replacement, and keep trying while the host is out of processes, files or memory."""
    failures = 0
    while True:
        try:
            return spawn()
        except OSError as error:
            logger.warning("cannot replace a process of the store yet: %s", error)
        failures += 1
        await asyncio.sleep(min(failures, MAX_BACKOFF_SECONDS))


async def _succeeds(step: Awaitable[None], seconds: float | None) -> bool:
    try:
        await asyncio.wait_for(step, seconds)
    except Exception as error:
        logger.info("a service process did not start: %r", error)
        return False
    return True
