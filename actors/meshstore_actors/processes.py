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
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Any

from monarch.actor import Actor, HostMesh, ProcMesh, this_host
from msgspec.structs import replace

from meshstore_core import addresses, host, signals, workers
from meshstore_core.errors import StoreError, UnavailableError
from meshstore_core.messages.records import Address, Endpoint, Settings, VolumeInfo
from meshstore_core.messages.requests import Request, ask
from meshstore_core.messages.to_controller import Exists, Join
from meshstore_core.messages.to_volume import Alive, ReturnMemory
from meshstore_core.net.interfaces import Interface
from meshstore_core.net.link import Link

from .actor import shielded_command, use_uvloop
from .controller.actor import Controller
from .fencing import HUNG_SECONDS, fence
from .volume.actor import Volume, VolumeSpec

logger = logging.getLogger("meshstore")

STOP_SECONDS = 5.0
PULSE_SECONDS = 0.5
SUSPECT_SECONDS = 3.0
REJOIN_PULSES = 10
SPAWN_SECONDS = 30.0
MAX_BACKOFF_SECONDS = 10.0


def _prepare_process() -> None:
    signals.ignore_job_signals()
    host.use_the_jobs_cpus()
    workers.fit_to_cpus()
    use_uvloop()


class _Process:
    """One actor in a proc mesh of its own, so that it can be replaced alone."""

    def __init__(self, on: HostMesh, name: str, actor: type[Actor]) -> None:
        self.procs: ProcMesh = on.spawn_procs(
            name=name, bootstrap=_prepare_process, bootstrap_command=shielded_command(on)
        )
        self.actor: Any = self.procs.spawn(name, actor)

    async def stop(self) -> None:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.procs.stop().as_asyncio(), STOP_SECONDS)


class StoreProcesses:
    """One job's processes for a store: volumes, and the controller if the job started it."""

    def __init__(
        self, address: Address, settings: Settings, interface: Interface | None = None
    ) -> None:
        """`interface` is where the controller listens, and `address` has its port, if any."""
        self.address = address
        self.is_ready = False
        self._settings = settings
        self._running: dict[_Process, VolumeInfo | Endpoint | None] = {}  # None while starting
        self._keepers: list[asyncio.Task[None]] = []
        self._retiring: set[asyncio.Task[None]] = set()
        self._interface = interface
        self._controller_pid = 0
        self._restarts = 0
        self._journal: list[int] = []
        self._address_file: int | None = None
        self._is_ending = False
        # At exit Monarch stops every process, and they must not be replaced.
        atexit.register(self._end)

    async def start(self, volumes: list[tuple[HostMesh, VolumeSpec]]) -> None:
        """Start the controller and the volumes, and write the store's address file."""
        self._journal = [os.memfd_create("journal-of-meshstore") for _ in range(2)]
        controller = self._spawn_controller()
        started = [self._spawn_volume(*volume) for volume in volumes]
        await asyncio.gather(
            self._start_controller(controller),
            *(
                self._start_volume(each, spec)
                for each, (_, spec) in zip(started, volumes, strict=True)
            ),
        )
        await self._adopt(started, volumes)
        self._keep(self._keep_controller(controller))
        self._address_file = addresses.publish(self.address)
        self.is_ready = True

    async def extend(self, volumes: list[tuple[HostMesh, VolumeSpec]]) -> None:
        """Start volumes for a store whose controller belongs to another job."""
        started = [self._spawn_volume(*volume) for volume in volumes]
        await asyncio.gather(*map(self._start_volume, started, (spec for _, spec in volumes)))
        await self._adopt(started, volumes)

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
            raise UnavailableError(f"store {self.address.name!r} was shut down while it started")

    # Starting and stopping one

    def _spawn_controller(self) -> _Process:
        process = _Process(this_host(), "meshstore_controller", Controller)
        self._running[process] = None
        return process

    def _spawn_volume(self, on: HostMesh, spec: VolumeSpec) -> _Process:
        process = _Process(on, f"meshstore_volume_{spec.rank}", Volume)
        self._running[process] = None
        return process

    async def _start_controller(self, process: _Process) -> None:
        journal = [f"/proc/{os.getpid()}/fd/{fd}" for fd in self._journal]
        address, self._controller_pid = self.address, 0
        port = address.controller.tcp[1] if address.controller.tcp else 0
        endpoint, self._controller_pid = await ask(
            process.actor.start,
            address,
            self._interface,
            port,
            self._settings,
            journal,
            self._restarts,
        )
        self._running[process] = endpoint
        # Without a port of its own, it still passes the choice of TLS on to the volumes.
        endpoint = replace(endpoint, is_tls=address.controller.is_tls)
        self.address = replace(self.address, controller=endpoint)

    async def _start_volume(self, process: _Process, spec: VolumeSpec) -> None:
        actor = process.actor
        self._running[process] = await ask(actor.start, actor, spec, self._settings, self.address)

    async def _adopt(
        self, started: list[_Process], volumes: list[tuple[HostMesh, VolumeSpec]]
    ) -> None:
        """Register started volumes with the controller, and begin to watch them."""
        self.check_not_ending()
        joins = (Join(self._info(process)) for process in started)
        await self._call(self.address.controller, max(self.address.timeout, SPAWN_SECONDS), *joins)
        self.check_not_ending()
        for process, (on, spec) in zip(started, volumes, strict=True):
            self._keep(self._keep_volume(process, on, spec))

    async def _stop(self, process: _Process) -> None:
        found = self._running.pop(process)
        endpoint = found.endpoint if isinstance(found, VolumeInfo) else found
        if endpoint is not None and endpoint.domain == host.domain():
            # A volume's pid may be of another container, which only shares this one's network.
            pid = 0 if isinstance(found, VolumeInfo) else self._controller_pid
            with contextlib.suppress(TimeoutError):  # Monarch cannot stop a frozen process
                await asyncio.wait_for(fence(endpoint, self.address.secret, pid), STOP_SECONDS)
        if isinstance(found, VolumeInfo):
            with contextlib.suppress(StoreError):
                await self._call(found.endpoint, SUSPECT_SECONDS, ReturnMemory())
        await process.stop()

    def _retire(self, process: _Process) -> None:
        """Stop a dead or unused process in the background."""
        self._running.pop(process)
        task = asyncio.create_task(process.stop())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    def _info(self, process: _Process) -> VolumeInfo:
        found = self._running[process]
        assert isinstance(found, VolumeInfo)
        return found

    # Keeping them alive

    def _keep(self, keeper: Coroutine[Any, Any, None]) -> None:
        self._keepers.append(asyncio.create_task(keeper))

    async def _keep_controller(self, process: _Process) -> None:
        """Restart the controller whenever it dies. Its successor listens at the same address."""
        failures = 0
        while True:
            await self._until_silent(self.address.controller, Exists(""), None)
            if self._is_ending:
                return
            if await fence(self.address.controller, self.address.secret, self._controller_pid):
                logger.warning("the controller of store %r died; restarting it", self.address.name)
                self._retire(process)
                self._restarts += 1
                process = self._spawn_controller()
                # No deadline: a large catalog takes as long as it takes to replay.
                is_up = await _succeeds(self._start_controller(process), None)
                failures = 0 if is_up else failures + 1
                await asyncio.sleep(min(failures, MAX_BACKOFF_SECONDS))

    async def _keep_volume(self, process: _Process, on: HostMesh, spec: VolumeSpec) -> None:
        """Replace a volume whenever it dies.

        The successor is spawned first, because it is the only process of ours on that host that can
        check on the silent volume. If the old one turns out to be alive, the successor is retired.
        """
        join, failures = Join(self._info(process)), 0
        while True:
            await self._until_silent(join.volume.endpoint, Alive([]), join)
            if self._is_ending:
                return
            successor = self._spawn_volume(on, spec)
            seconds = SPAWN_SECONDS + HUNG_SECONDS + self._settings.reserve / 100e6
            await _succeeds(self._take_over(successor, spec, join.volume), seconds)
            if self._running[successor] is None:
                self._retire(successor)
                failures += 1
                await asyncio.sleep(min(failures, MAX_BACKOFF_SECONDS))
                continue
            logger.warning(
                "volume %d of store %r died; replacing it with an empty one",
                spec.rank,
                self.address.name,
            )
            self._retire(process)
            process, join, failures = successor, Join(self._info(successor), join.volume.id), 0

    async def _take_over(self, successor: _Process, spec: VolumeSpec, suspect: VolumeInfo) -> None:
        if await ask(successor.actor.fence, suspect.endpoint, self.address.secret, suspect.pid):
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
            closed, due = asyncio.get_running_loop().create_future(), 0
            link.on_close.append(partial(closed.set_result, None))
            try:
                while True:
                    await link.call(probe)
                    if join is not None and (due := due - 1) < 0:
                        with contextlib.suppress(StoreError):
                            await self._call(self.address.controller, SUSPECT_SECONDS, join)
                            due = REJOIN_PULSES
                    await asyncio.wait([closed], timeout=PULSE_SECONDS)
            finally:
                link.close()

    async def _call(self, endpoint: Endpoint, seconds: float, *requests: Request[None]) -> None:
        link = await Link.open("the store", endpoint, self.address.secret, seconds)
        try:
            await asyncio.gather(*map(link.call, requests))
        finally:
            link.close()


async def _succeeds(step: Awaitable[None], seconds: float | None) -> bool:
    try:
        await asyncio.wait_for(step, seconds)
    except Exception as error:
        logger.info("a service process did not start: %r", error)
        return False
    return True
