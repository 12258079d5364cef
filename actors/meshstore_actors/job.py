"""Starts, finds and stops the stores of the calling Monarch job, whose processes are actors.

Each function passes its request on to the job's `Supervisor`, which is spawned on first use. That
lives in the driver's process, and no put or get goes through it. Monarch reports a process's
failure to the actor that spawned it, so spawning from there keeps failures out of the user's job.

Monarch's `tcp` is not encrypted, so an address travels only sealed (see `handover.py`).
"""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from monarch.actor import (
    Actor,
    HostMesh,
    MeshFailure,
    ProcMesh,
    endpoint,
    get_or_spawn_controller,
    this_host,
)

from meshstore_core.errors import InvalidTypeError
from meshstore_core.handover import Recipient, seal
from meshstore_core.messages.records import Address
from meshstore_core.messages.requests import ask

from . import supervisor
from .actor import ActorProcess, guarded_endpoint, monarch_place, outlast_pauses
from .processes import Placed, StoreProcesses, StoreSpec

logger = logging.getLogger(__name__)

SUPERVISOR_NAME = "meshstore_supervisor"


class Supervisor(Actor):
    def __init__(self) -> None:
        self._recipient = Recipient()

    def __supervise__(self, failure: MeshFailure) -> bool:
        """Tell Monarch that the failure is handled. `StoreProcesses` replaces the process."""
        logger.debug("a service process failed: %s", failure)
        return True

    def _handle_undeliverable_message(self, message: object) -> bool:
        # It was sent to a dead process. By default Monarch would fail this actor for that.
        return True

    @guarded_endpoint
    async def public_key(self) -> bytes:
        return self._recipient.public_key

    @guarded_endpoint
    async def start(self, sealed: bytes, spec: StoreSpec, volumes: Placed, key: bytes) -> bytes:
        if monarch_place()[0] == "ipc":
            outlast_pauses()
        store = StoreProcesses(self._recipient.open(sealed), spec, ActorProcess)
        return seal(await supervisor.start(store, volumes), key)

    @guarded_endpoint
    async def stop_store(self, name: str) -> None:
        await supervisor.stop(name)

    @guarded_endpoint
    async def addresses(self, key: bytes) -> list[bytes]:
        return [seal(address, key) for address in supervisor.addresses()]


class _Namer(Actor):
    """Runs a custom strategy's function on each rank, to get the name of that rank's volume."""

    @endpoint
    async def name(self, volume_id: Callable[[], object]) -> str:
        return str(volume_id())


async def start(address: Address, spec: StoreSpec, volumes: Placed) -> Address:
    [(_, here)] = hosts_by_rank(None)
    volumes = [(here if on is None else on, volume) for on, volume in volumes]
    actor, recipient = await _supervisor(), Recipient()
    sealed = seal(address, await ask(actor.public_key))
    return recipient.open(await ask(actor.start, sealed, spec, volumes, recipient.public_key))


async def stop(name: str) -> None:
    await ask((await _supervisor()).stop_store, name)


async def addresses() -> list[Address]:
    recipient = Recipient()
    sealed = await ask((await _supervisor()).addresses, recipient.public_key)
    return list(map(recipient.open, sealed))


async def _supervisor() -> Any:
    return await get_or_spawn_controller(SUPERVISOR_NAME, Supervisor)


def hosts_by_rank(mesh: object) -> list[tuple[int, HostMesh]]:
    """Return the number and the host of each rank of a mesh. None means this host."""
    mesh = this_host() if mesh is None else mesh
    if not isinstance(mesh, HostMesh | ProcMesh):
        raise InvalidTypeError(f"mesh must be a Monarch ProcMesh or HostMesh, got {mesh!r}")
    flat = mesh.flatten("rank")
    members = (flat.slice(rank=rank) for rank in range(flat.size()))
    hosts = [member if isinstance(member, HostMesh) else member.host_mesh for member in members]
    return [(on.region.slice().offset, on) for on in hosts]


async def volume_names(volume_id: Callable[[], object], count: int, mesh: Any) -> Sequence[str]:
    """Get a custom strategy's volume names. Its code may import torch, so no volume runs it."""
    if isinstance(mesh, ProcMesh):
        procs = mesh
    else:
        hosts = mesh or this_host()
        procs = hosts.spawn_procs({"gpus": -(-count // hosts.size())})
    try:
        namers = procs.spawn(f"meshstore_namer_{os.urandom(4).hex()}", _Namer)
        names = list((await namers.name.call(volume_id)).values())
    finally:
        if procs is not mesh:
            await procs.stop()
    return [names[rank * len(names) // count] for rank in range(count)]
