"""Starts, finds and stops the stores of the calling Monarch job.

This is the client's way into the service. Most functions here pass the request on to the job's
`Supervisor`, which is spawned on first use.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from monarch.actor import Actor, HostMesh, ProcMesh, endpoint, get_or_spawn_controller, this_host
from msgspec.structs import replace

from meshstore_core.errors import DeadlineError, InvalidTypeError, StoreError
from meshstore_core.messages.records import Address, OwnChoices, Settings
from meshstore_core.messages.requests import ask
from meshstore_core.messages.to_controller import ReserveRanks
from meshstore_core.net.interfaces import Interface
from meshstore_core.net.link import BrokenLinkError, Link

from .actor import outlast_pauses as outlast_pauses
from .supervisor import SUPERVISOR_NAME, Supervisor
from .volume.actor import VolumeSpec

START_SECONDS = 120.0
GONE_SECONDS = 15  # well above the time that a controller takes to come back


class _Namer(Actor):
    """Runs a custom strategy's function on each rank, to get the name of that rank's volume."""

    @endpoint
    async def name(self, volume_id: Callable[[], object]) -> str:
        return str(volume_id())


Placed = list[tuple[HostMesh, VolumeSpec]]


async def place(
    count: int | None,
    mesh: object,
    volume_id: Callable[[], object] | None,
    interface: Interface | None,
    allowed: tuple[str, ...] | None = None,
) -> Placed:
    """Choose a host for each volume, spreading them evenly over the hosts of `mesh`'s ranks.

    See `VolumeInfo` for `allowed`.
    """
    if mesh is not None and not isinstance(mesh, HostMesh | ProcMesh):
        raise InvalidTypeError(f"mesh must be a Monarch ProcMesh or HostMesh, got {mesh!r}")
    hosts = _hosts_by_rank(mesh or this_host())
    count = len(hosts) if count is None else count
    chosen = [hosts[rank * len(hosts) // count] for rank in range(count)]
    names = await _names(volume_id, count, mesh) if volume_id and count else [None] * count
    load = Counter(host_rank for host_rank, _ in chosen)
    return [
        (on, VolumeSpec(rank, names[rank], load[host_rank], interface, allowed))
        for rank, (host_rank, on) in enumerate(chosen)
    ]


async def start(
    name: str,
    settings: Settings,
    timeout: float,
    volumes: Placed,
    interface: Interface | None = None,
    port: int = 0,
    own: OwnChoices | None = None,
) -> Address:
    """Start a store, and return its address.

    The controller listens on `port` of `interface`, or on a free port if that is 0 or taken.
    """
    starting = ask(
        (await _supervisor()).start_store,
        name,
        settings,
        timeout,
        volumes,
        interface,
        port,
        own or OwnChoices(),
    )
    seconds = max(timeout, START_SECONDS) + settings.reserve * len(volumes) / 100e6
    address: Address = await _in_time(name, starting, seconds)
    return address


async def extend(address: Address, volumes: Placed, first_rank: int | None) -> None:
    """Add volumes to another job's store. `stop` takes them away again."""
    link = await Link.open("the store", address.controller, address.secret, address.timeout)
    try:
        settings, first_rank = await link.call(ReserveRanks(len(volumes), first_rank))
    finally:
        link.close()
    ranked = [(on, replace(spec, rank=spec.rank + first_rank)) for on, spec in volumes]
    starting = ask((await _supervisor()).extend_store, address, settings, ranked)
    seconds = max(address.timeout, START_SECONDS) + settings.reserve * len(volumes) / 100e6
    await _in_time(address.name, starting, seconds)


async def outlive(address: Address, is_replaced: Callable[[], Awaitable[bool]]) -> bool:
    """Wait until a store has stopped, and return whether another has taken its place.

    The store has stopped if it cannot be reached and `is_replaced` says so, or if its host has
    refused connections to the controller for about `GONE_SECONDS`. A host that does not answer at
    all may only be cut off, so the wait goes on.
    """
    refusals = 0
    while refusals < GONE_SECONDS:
        try:
            link = await Link.open("the store", address.controller, address.secret, address.timeout)
        except BrokenLinkError as error:
            if await is_replaced():
                return True
            refusals = refusals + 1 if error.is_refusal else 0
        else:
            refusals, closed = 0, asyncio.Event()
            link.on_close.append(closed.set)
            await closed.wait()
        await asyncio.sleep(1)
    return False


async def _in_time(name: str, starting: Awaitable[Any], seconds: float) -> Any:
    try:
        return await asyncio.wait_for(starting, seconds)
    except StoreError:
        raise
    except TimeoutError:
        await stop(name)
        raise DeadlineError(f"store {name!r} did not start in {seconds:.0f} s") from None


async def stop(name: str) -> None:
    await ask((await _supervisor()).stop_store, name)


async def addresses() -> dict[str, Address]:
    found: dict[str, Address] = await ask((await _supervisor()).addresses)
    return found


async def _supervisor() -> Any:
    return await get_or_spawn_controller(SUPERVISOR_NAME, Supervisor)


def _hosts_by_rank(mesh: HostMesh | ProcMesh) -> list[tuple[int, HostMesh]]:
    flat = mesh.flatten("rank")
    members = (flat.slice(rank=rank) for rank in range(flat.size()))
    hosts = [each if isinstance(each, HostMesh) else each.host_mesh for each in members]
    return [(each.region.slice().offset, each) for each in hosts]


async def _names(volume_id: Callable[[], object], count: int, mesh: Any) -> Sequence[str | None]:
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
