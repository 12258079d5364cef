"""The actor that owns every store of a Monarch job, and tells the job's actors where they are.

It lives in the driver's process and is on no data path. As the owner it takes the faults of the
service's processes, which Monarch would otherwise raise in the user's job.
"""

import asyncio
import contextlib
import logging
import os
from typing import Any

from monarch.actor import Actor, HostMesh, MeshFailure, ProcMesh, this_host
from msgspec.structs import replace

from . import host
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
    def __init__(self, name: str, settings: Settings, timeout: float) -> None:
        endpoint = Endpoint(host.domain(), sockets.new_unix_name())
        self.address = Address(name, os.urandom(32), endpoint, timeout)
        self.is_ready = False
        self._settings = settings
        self._controller: _Process | None = None
        self._volumes: list[_Process] = []

    async def start(self, volumes: list[tuple[HostMesh, VolumeSpec]]) -> None:
        self._controller = _Process(this_host(), "meshstore_controller", Controller)
        endpoint, *started = await asyncio.gather(
            ask(self._controller.actor.start, self.address, self._settings),
            *(self._start_volume(*volume) for volume in volumes),
        )
        self.address = address = replace(self.address, controller=endpoint)
        link = await Link.open("the controller", endpoint, address.secret, address.timeout)
        try:
            await asyncio.gather(*(link.call(Join(volume)) for volume in started))
        finally:
            link.close()
        self.is_ready = True

    async def stop(self) -> None:
        self.is_ready = False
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
    ) -> Address:
        if name in self._stores:
            raise InvalidValueError(
                f"store {name!r} is already running; await ts.shutdown({name!r}) first, "
                "or pass another store_name"
            )
        store = self._stores[name] = _Store(name, settings, timeout)
        try:
            await store.start(volumes)
        except BaseException:
            await self._stores.pop(name).stop()
            raise
        return store.address

    @guarded_endpoint
    async def stop_store(self, name: str) -> None:
        if store := self._stores.pop(name, None):
            await store.stop()

    @guarded_endpoint
    async def addresses(self) -> dict[str, Address]:
        return {name: store.address for name, store in self._stores.items() if store.is_ready}
