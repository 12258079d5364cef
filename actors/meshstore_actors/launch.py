"""Starts, finds and stops the stores of the calling Monarch job."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from monarch.actor import Actor, HostMesh, ProcMesh, endpoint, get_or_spawn_controller, this_host

from .actor import ask
from .protocol.errors import DeadlineError, InvalidTypeError
from .protocol.records import Address, Settings
from .supervisor import SUPERVISOR_NAME, Supervisor
from .volume.actor import VolumeSpec

START_SECONDS = 120.0


class _Namer(Actor):
    @endpoint
    async def name(self, volume_id: Callable[[], object]) -> str:
        return str(volume_id())


async def start(
    name: str,
    settings: Settings,
    timeout: float,
    count: int | None,
    mesh: object,
    volume_id: Callable[[], object] | None,
) -> Address:
    """Volumes get processes of their own, spread evenly over the hosts of `mesh`'s ranks."""
    if mesh is not None and not isinstance(mesh, HostMesh | ProcMesh):
        raise InvalidTypeError(f"mesh must be a Monarch ProcMesh or HostMesh, got {mesh!r}")
    hosts = _hosts_by_rank(mesh or this_host())
    count = count or len(hosts)
    chosen = [hosts[rank * len(hosts) // count] for rank in range(count)]
    names = await _names(volume_id, count, mesh) if volume_id else list(map(str, range(count)))
    load = Counter(host_rank for host_rank, _ in chosen)
    volumes = [
        (on, VolumeSpec(rank, names[rank], load[host_rank]))
        for rank, (host_rank, on) in enumerate(chosen)
    ]
    starting = ask((await _supervisor()).start_store, name, settings, timeout, volumes)
    seconds = max(timeout, START_SECONDS) + settings.reserve * count / 100e6
    try:
        address: Address = await asyncio.wait_for(starting, seconds)
    except TimeoutError:
        await stop(name)
        raise DeadlineError(f"store {name!r} did not start in {seconds:.0f} s") from None
    return address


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


async def _names(volume_id: Callable[[], object], count: int, mesh: Any) -> list[str]:
    """A custom strategy's ids. User code may import torch, so it never runs in a volume."""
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
