"""Starts, finds and stops stores. This is the client's way into the service.

A store's processes are children of the caller, unless they need Monarch: to reach other hosts of a
mesh, to run a custom strategy, or for one of its transports. `job` is imported only then, because
it imports Monarch.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from meshstore_core import host
from meshstore_core.addresses import store_label
from meshstore_core.errors import DeadlineError, StoreError
from meshstore_core.messages.records import Address, Endpoint, OwnChoices, Settings
from meshstore_core.messages.to_controller import ReserveRanks
from meshstore_core.net import sockets, tls
from meshstore_core.net.interfaces import Interface
from meshstore_core.net.link import BrokenLinkError, Link

from . import supervisor
from .child import Child
from .processes import Placed, StoreProcesses, StoreSpec
from .volume.role import VolumeSpec

START_SECONDS = 120.0
GONE_SECONDS = 15  # well above the time that a controller takes to come back


async def place(
    count: int | None,
    mesh: object,
    volume_id: Callable[[], object] | None,
    interface: Interface | None,
    allowed: tuple[str, ...] | None = None,
    in_job: bool = False,
) -> Placed:
    """Choose a host for each volume, spreading them evenly over the hosts of `mesh`'s ranks.

    With `in_job`, they are Monarch's actors even without a mesh. See `VolumeInfo` for `allowed`.
    """
    hosts: Sequence[tuple[int, Any]] = [(0, None)]
    if in_job or mesh is not None or volume_id is not None:
        from . import job

        hosts = job.hosts_by_rank(mesh)
    count = len(hosts) if count is None else count
    chosen = [hosts[rank * len(hosts) // count] for rank in range(count)]
    names: Sequence[str | None] = [None] * count
    if volume_id is not None and count:
        names = await job.volume_names(volume_id, count, mesh)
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
    tcp = (interface.advertise, port) if interface else None
    controller = Endpoint(host.domain(), sockets.new_unix_name(), tcp, tls.is_wanted())
    address = Address(name, os.urandom(32), controller, timeout, own=own or OwnChoices())
    return await _start(address, StoreSpec(settings, True, interface), volumes)


async def extend(address: Address, volumes: Placed, first_rank: int | None) -> None:
    """Add volumes to another job's store. `stop` takes them away again."""
    link = await Link.open("the store", address.controller, address.secret, address.timeout)
    with closing(link):
        settings, first_rank = await link.call(ReserveRanks(len(volumes), first_rank))
    ranked = [(on, replace(spec, rank=spec.rank + first_rank)) for on, spec in volumes]
    await _start(address, StoreSpec(settings, has_controller=False), ranked)


async def _start(address: Address, spec: StoreSpec, volumes: Placed) -> Address:
    starting: Awaitable[Address]
    in_job = spec.settings.needs_monarch or any(on is not None for on, _ in volumes)
    if in_job:
        from . import job

        starting = job.start(address, spec, volumes)
    else:
        store = StoreProcesses(address, spec, Child)
        starting = supervisor.on_own_thread(supervisor.start(store, volumes))
    seconds = max(address.timeout, START_SECONDS) + spec.settings.reserve * len(volumes) / 100e6
    try:
        return await asyncio.wait_for(starting, seconds)
    except StoreError:
        raise
    except TimeoutError:
        await stop(address.name, in_job)
        raise DeadlineError(
            f"{store_label(address.name)} did not start in {seconds:.0f} s"
        ) from None


async def stop(name: str, in_job: bool) -> None:
    """Stop a store of this process's children, or with `in_job` one of its Monarch job's."""
    if _is_of_children(name):
        await supervisor.stop(name)
    elif in_job:
        from . import job

        await job.stop(name)


async def addresses(in_job: bool) -> dict[str, Address]:
    """Return the stores of this process's children, and with `in_job` those of its Monarch job."""
    running = [address for address in supervisor.addresses() if _is_of_children(address.name)]
    if in_job:
        from . import job

        running = await job.addresses() + running
    return {address.name: address for address in running}


def _is_of_children(name: str) -> bool:
    store = supervisor.stores.get(name)
    return store is not None and store.is_of_children


def outlast_pauses() -> None:
    """See `actor.outlast_pauses`. Only a driver that opens Monarch to the network need call it."""
    from . import actor

    actor.outlast_pauses()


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
            refusals = 0
            await link.wait_closed()
        await asyncio.sleep(1)
    return False
