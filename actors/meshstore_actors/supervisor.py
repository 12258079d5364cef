"""The actor that owns every store of a Monarch job, and tells the job's actors where they are.

It lives in the driver's process, and no put or get goes through it. Monarch reports a process's
failure to the actor that spawned it. Spawning the service's processes from here keeps their
failures from being raised in the user's job.
"""

import contextlib
import logging
import os
from collections.abc import AsyncIterator

from monarch.actor import Actor, HostMesh, MeshFailure

from meshstore_core import host
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address, Endpoint, OwnChoices, Settings
from meshstore_core.net import sockets, tls
from meshstore_core.net.interfaces import Interface

from .actor import guarded_endpoint, monarch_place, outlast_pauses
from .processes import StoreProcesses
from .volume.actor import VolumeSpec

logger = logging.getLogger(__name__)

SUPERVISOR_NAME = "meshstore_supervisor"


class Supervisor(Actor):
    def __init__(self) -> None:
        self._stores: dict[str, StoreProcesses] = {}

    def __supervise__(self, failure: MeshFailure) -> bool:
        """Tell Monarch that the failure is handled. `StoreProcesses` replaces the process."""
        logger.debug("a service process failed: %s", failure)
        return True

    def _handle_undeliverable_message(self, message: object) -> bool:
        # It was sent to a dead process. By default Monarch would fail this actor for that.
        return True

    @guarded_endpoint
    async def start_store(
        self,
        name: str,
        settings: Settings,
        timeout: float,
        volumes: list[tuple[HostMesh, VolumeSpec]],
        interface: Interface | None,
        port: int,
        own: OwnChoices,
    ) -> Address:
        tcp = (interface.advertise, port) if interface else None
        wanted = Endpoint(host.domain(), sockets.new_unix_name(), tcp, tls.is_wanted())
        address = Address(name, os.urandom(32), wanted, timeout, own=own)
        store = StoreProcesses(address, settings, interface)
        async with self._claiming(store):
            await store.start(volumes)
        return store.address

    @guarded_endpoint
    async def extend_store(
        self, address: Address, settings: Settings, volumes: list[tuple[HostMesh, VolumeSpec]]
    ) -> None:
        store = StoreProcesses(address, settings)
        async with self._claiming(store):
            await store.extend(volumes)

    @contextlib.asynccontextmanager
    async def _claiming(self, store: StoreProcesses) -> AsyncIterator[None]:
        """Reserve a store's name while it starts, and stop its processes if the start fails."""
        name = store.address.name
        if name in self._stores:
            raise InvalidValueError(
                f"store {name!r} is already running. Use it as it is, or pass another store_name. "
                f"To replace it and drop its data, call ts.shutdown({name!r}) first."
            )
        if monarch_place()[0] == "ipc":
            outlast_pauses()
        self._stores[name] = store
        try:
            yield
        except BaseException:
            # If it was shut down meanwhile, it is stopped already and a new store may have its
            # name.
            store.check_not_ending()
            del self._stores[name]
            await store.stop()
            raise

    @guarded_endpoint
    async def stop_store(self, name: str) -> None:
        if store := self._stores.pop(name, None):
            await store.stop()

    @guarded_endpoint
    async def addresses(self) -> dict[str, Address]:
        return {name: store.address for name, store in self._stores.items() if store.is_ready}
