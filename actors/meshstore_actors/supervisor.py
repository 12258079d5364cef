"""The actor that owns every store of a Monarch job, and tells the job's actors where they are.

It lives in the driver's process and is on no data path. As the owner it takes the faults of the
service's processes, which Monarch would otherwise raise in the user's job.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from monarch.actor import Actor, HostMesh, MeshFailure, ProcMesh, this_host
from msgspec.structs import replace

from . import addresses, host
from .actor import ask, guarded_endpoint, use_uvloop
from .controller.actor import Controller
from .net import sockets
from .net.link import Link
from .protocol.errors import InvalidValueError
from .protocol.messages import Join
from .protocol.records import Address, Endpoint, Settings, VolumeInfo
from .volume.actor import Volume, VolumeSpec

logger = logging.getLogger(__name__)

SUPERVISOR_NAME = "meshstore_supervisor"
STOP_SECONDS = 5.0


class _Process:
    """One actor in a proc mesh of its own, so that it can be stopped alone."""

    def __init__(self, on: HostMesh, name: str, actor: type[Actor]) -> None:
        self.procs: ProcMesh = on.spawn_procs(name=name, bootstrap=use_uvloop)
        self.actor: Any = self.procs.spawn(name, actor)

    async def stop(self) -> None:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.procs.stop().as_asyncio(), STOP_SECONDS)


class _Store:
    """The processes that this job runs for one store: its controller too, unless it joined."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.is_ready = False
        self._settings = settings
        self._controller: _Process | None = None
        self._volumes: list[_Process] = []
        self._address_file: int | None = None

    async def start(self, volumes: list[tuple[HostMesh, VolumeSpec]]) -> None:
        self._controller = _Process(this_host(), "meshstore_controller", Controller)
        endpoint, *started = await asyncio.gather(
            ask(self._controller.actor.start, self.address, self._settings),
            *(self._start_volume(*volume) for volume in volumes),
        )
        self.address = replace(self.address, controller=endpoint)
        await self._join(started)
        self._address_file = addresses.publish(self.address)
        self.is_ready = True

    async def extend(self, volumes: list[tuple[HostMesh, VolumeSpec]]) -> None:
        await self._join(await asyncio.gather(*(self._start_volume(*each) for each in volumes)))

    async def _join(self, volumes: list[VolumeInfo]) -> None:
        address = self.address
        link = await Link.open(
            "the controller", address.controller, address.secret, address.timeout
        )
        try:
            await asyncio.gather(*(link.call(Join(volume)) for volume in volumes))
        finally:
            link.close()

    async def stop(self) -> None:
        self.is_ready = False
        if self._address_file is not None:
            addresses.withdraw(self.address, self._address_file)
        stops = [self._stop_volume(volume) for volume in self._volumes]
        if self._controller is not None:
            stops.append(self._controller.stop())
        await asyncio.gather(*stops)

    async def _start_volume(self, on: HostMesh, spec: VolumeSpec) -> VolumeInfo:
        process = _Process(on, f"meshstore_volume_{spec.rank}", Volume)
        self._volumes.append(process)
        started: VolumeInfo = await ask(
            process.actor.start, process.actor, spec, self._settings, self.address
        )
        return started

    async def _stop_volume(self, volume: _Process) -> None:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(ask(volume.actor.close), STOP_SECONDS)
        await volume.stop()


class Supervisor(Actor):
    def __init__(self) -> None:
        self._stores: dict[str, _Store] = {}

    def __supervise__(self, failure: MeshFailure) -> bool:
        logger.debug("a service process failed: %s", failure)
        return True

    @guarded_endpoint
    async def start_store(
        self,
        name: str,
        settings: Settings,
        timeout: float,
        volumes: list[tuple[HostMesh, VolumeSpec]],
        tcp: tuple[str, int] | None,
    ) -> Address:
        endpoint = Endpoint(host.domain(), sockets.new_unix_name(), tcp)
        store = _Store(Address(name, os.urandom(32), endpoint, timeout), settings)
        async with self._claiming(store):
            await store.start(volumes)
        return store.address

    @guarded_endpoint
    async def extend_store(
        self, address: Address, settings: Settings, volumes: list[tuple[HostMesh, VolumeSpec]]
    ) -> None:
        store = _Store(address, settings)
        async with self._claiming(store):
            await store.extend(volumes)

    @contextlib.asynccontextmanager
    async def _claiming(self, store: _Store) -> AsyncIterator[None]:
        name = store.address.name
        if name in self._stores:
            raise InvalidValueError(
                f"store {name!r} is already running; await ts.shutdown({name!r}) first, "
                "or pass another store_name"
            )
        self._stores[name] = store
        try:
            yield
        except BaseException:
            if self._stores.pop(name, None):
                await store.stop()
            raise

    @guarded_endpoint
    async def stop_store(self, name: str) -> None:
        if store := self._stores.pop(name, None):
            await store.stop()

    @guarded_endpoint
    async def addresses(self) -> dict[str, Address]:
        return {name: store.address for name, store in self._stores.items() if store.is_ready}
